"""Runs `transformers serve` with moe_hal in each model's process.

That server starts a fresh process for a model, and sends it a pickled loader. Ours brings moe_hal along by its name.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
import typer
from transformers import ContinuousBatchingConfig, PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import parse_model_id

from moe_hal.integrations.transformers.checkpoint_files import CheckpointFiles, quantization_settings
from moe_hal.integrations.transformers.checkpoints import load_quantized
from moe_hal.integrations.transformers.experts import IMPLEMENTATION, register
from moe_hal.integrations.transformers.host_experts import keep_experts_on_cpu
from moe_hal.integrations.transformers.linears import replace_linears
from moe_hal.integrations.transformers.model_config import names_moe_hal


@dataclass(frozen=True)
class Options:
    """What moe_hal adds to the server's own.

    Attributes:
        backend, quantize_activations: As for `register`.
        cpu_experts: How many of the first layers keep their experts on the CPU.
    """

    backend: str | None = None
    quantize_activations: bool = False
    cpu_experts: int = 0


def serve(arguments: Sequence[str], options: Options) -> None:
    """`arguments` are those of `transformers serve`. It runs until it is stopped."""
    if options.cpu_experts and "--continuous-batching" in arguments:
        arguments = [*arguments, "--no-cb-use-cuda-graph"]  # A graph cannot hold work on the CPU.
    _Server.options = options
    _Server.names_attention = any(argument.startswith("--attn-implementation") for argument in arguments)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(_Server)
    app(list(arguments), prog_name="moe-hal serve")


class Loader(ModelLoader):
    """The server's own loader, with the same settings."""

    def __init__(self, theirs: ModelLoader, options: Options) -> None:
        vars(self).update(vars(theirs))
        if self.trust_remote_code:
            raise ValueError("moe_hal runs no code that comes with a model; leave --trust-remote-code out")
        self.options, self.accelerator = options, None
        if options.cpu_experts:
            self.accelerator, self.device = _one_device(theirs.device), "cpu"

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        register(self.options.backend, quantize_activations=self.options.quantize_activations)
        name, revision, gguf_file = parse_model_id(model_id)
        # This refuses a GGUF file, which transformers would run on kernels from the Hub.
        settings = quantization_settings(CheckpointFiles(gguf_file or name, revision=revision).config())
        if settings and not names_moe_hal(settings):  # transformers would turn its experts into floats.
            model = load_quantized(name, revision=revision, dtype=self.dtype, device_map=self.device)
            processor = self.load_processor(model_id)
            if self.attn_implementation is not None:
                model.set_attn_implementation(self.attn_implementation)
        else:
            with _moe_hal_by_default():
                model, processor = super().load_model_and_processor(model_id, on_progress)
        replace_linears(model)
        if self.options.cpu_experts:
            keep_experts_on_cpu(model, self.accelerator, self.options.cpu_experts)
        return model, processor


class _Server(Serve):
    """Its constructor ends by calling one of these two methods."""

    options: ClassVar[Options]
    names_attention: ClassVar[bool]

    def run(self, *arguments: Any, **options: Any) -> None:
        self._take_over_loading()
        super().run(*arguments, **options)

    def run_api_servers(self, count: int) -> None:
        self._take_over_loading()
        super().run_api_servers(count)

    def _take_over_loading(self) -> None:
        if not isinstance(self.loader, Loader):
            self.loader = Loader(self.loader, self.options)
            self._keep_off_hub_kernels()

    def _keep_off_hub_kernels(self) -> None:
        """Continuous batching would fetch flash attention from the Hub, for a 16-bit model or on Apple's GPUs."""
        state = self.generation_state
        state.cb_config = replace(state.cb_config or ContinuousBatchingConfig(), auto_switch_to_flash=False)
        if not self.names_attention:
            self.loader.attn_implementation = None


def _one_device(device: Any) -> Any:
    if device == "auto" and (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        raise ValueError("--cpu-experts keeps experts off an accelerator, but torch finds none")
    return device


@contextmanager
def _moe_hal_by_default() -> Iterator[None]:
    """The server passes no `experts_implementation`, and a device map must know of it as the model loads."""
    original = vars(PreTrainedModel)["from_pretrained"]
    # transformers would also fetch kernels from the Hub.
    ours = partial(original.__func__, experts_implementation=IMPLEMENTATION, use_kernels=False)
    PreTrainedModel.from_pretrained = classmethod(ours)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = original  # type: ignore[method-assign]
