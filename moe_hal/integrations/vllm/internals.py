"""Each internal name of vLLM that the plugin uses, and each place where it hooks in.

`quantized/` has its own list. Before `refusals.VERSIONS` takes in a release, check both against its source.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dp_group, get_pp_group
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.logger import init_logger
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import BaseModelLoader

from moe_hal.integrations.vllm.refusals import UnservedError

__all__ = ["FusedMoEMethodBase", "LinearBase", "ParallelLMHead", "RoutedExperts", "UnquantizedFusedMoEMethod"]

CpuLinear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# vLLM shows only the loggers below its own.
logger = init_logger("vllm.moe_hal")


def engine_config() -> Any:
    """The `VllmConfig` of the model that is being loaded."""
    return get_current_vllm_config()


def wants_batch_invariance() -> bool:
    return bool(envs.VLLM_BATCH_INVARIANT)


def can_gather_tokens() -> bool:
    """Whether data-parallel workers can pool their tokens. On a CPU, 0.32 finds that it cannot at the first request."""
    return type(get_dp_group().device_communicator).all_gatherv is not DeviceCommunicatorBase.all_gatherv


def on_any_stage(*facts: bool) -> list[bool]:
    """Whether each holds on some stage of the pipeline. Every stage must call this."""
    counts, stages = torch.tensor(facts, dtype=torch.int32, device="cpu"), get_pp_group()
    if stages.world_size > 1:
        torch.distributed.all_reduce(counts, group=stages.cpu_group)
    return counts.bool().tolist()


def prepare_cpu_pipelines() -> None:
    """Gives each later stage its input buffers. 0.32 leaves that to a warm-up, which `--enforce-eager` skips."""

    def load(original: Any, runner: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
            )

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module.CPUModelRunner, "load_model", load),
        "vllm.v1.worker.cpu_model_runner",
    )


def replace_float_experts(method: type) -> None:
    """Makes every `UnquantizedFusedMoEMethod(...)` a `method`, also where a quantised checkpoint leaves floats."""
    name = UnquantizedFusedMoEMethod.__name__
    if (rival := op_registry_oot.get(name)) is not None:
        raise UnservedError("float experts", f"another plugin has claimed them, with {rival.__module__}")
    CustomOp.register_oot(method, name=name)


def allow_ungated_experts() -> None:
    """The last check of a layer's settings refuses these wherever vLLM has no kernel of its own for them."""

    def check(original: Any, _: Any, args: Any, kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except NotImplementedError as error:
            if "is_act_and_mul=False" not in str(error):
                raise

    wrapt.wrap_function_wrapper(FusedMoEConfig, "__post_init__", check)


def around_choice_of_method(check_layer: Callable[[Any], None], check_method: Callable[[Any, Any], None]) -> None:
    """Checks each layer of experts before vLLM chooses its method, and that method before it makes any weight."""

    def choose(original: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        check_layer(layer)
        method = original(*args, **kwargs)
        check_method(layer, method)
        return method

    wrapt.wrap_function_wrapper(RoutedExperts, "_get_quant_method", choose)


def offer_cpu_linears(kernel_for: Callable[[nn.Module], CpuLinear | None]) -> None:
    """Asks `kernel_for` about each float linear layer and head on the CPU, before vLLM repacks its weight."""

    def dispatch(original: Any, _: None, args: Any, kwargs: Any) -> None:
        layer = args[0]
        if (kernel := kernel_for(layer)) is None:
            original(*args, **kwargs)
        else:
            layer.cpu_linear = kernel

    name = "dispatch_cpu_unquantized_gemm"
    utils = importlib.import_module("vllm.model_executor.layers.utils")
    wrapt.wrap_function_wrapper(utils, name, dispatch)
    # Later releases import it at the top of the heads' module.
    heads = importlib.import_module(ParallelLMHead.__module__)
    if hasattr(heads, name):
        setattr(heads, name, getattr(utils, name))


def cpu_linear_of(layer: nn.Module) -> CpuLinear | None:
    return getattr(layer, "cpu_linear", None)


def after_loading(inspect: Callable[[nn.Module, Any, Any], None]) -> None:
    """Calls `inspect` with each model that a loader has finished, its `ModelConfig` and the `VllmConfig`."""

    def load(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        model = original(*args, **kwargs)
        given = dict(zip(("vllm_config", "model_config"), args, strict=False)) | kwargs
        inspect(model, given["model_config"], given["vllm_config"])
        return model

    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        if "load_model" in vars(loader):
            wrapt.wrap_function_wrapper(loader, "load_model", load)


def key_compiled_graphs(name: str, value: Callable[[], str]) -> None:
    """Adds to the key of vLLM's cache of compiled models, which counts only the variables that vLLM knows."""
    envs.environment_variables[name] = value
