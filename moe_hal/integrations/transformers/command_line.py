"""Loads a pretrained language model for the command line. It runs no code from it, and reads no pickle."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from moe_hal.integrations.transformers.checkpoint_files import CheckpointFiles, check_has_floats, quantization_settings
from moe_hal.integrations.transformers.checkpoints import load_codes, load_whole, skeleton_of
from moe_hal.integrations.transformers.dense_plan import plan_dense
from moe_hal.integrations.transformers.experts import IMPLEMENTATION, ensure_registered, experts_modules
from moe_hal.integrations.transformers.linears import replace_linears
from moe_hal.integrations.transformers.quantize_model import check_recipe
from moe_hal.integrations.transformers.rounding_config import MoeHalConfig

Recipe = dict[str, Any]


def load_model(
    name: str,
    dtype: torch.dtype | None,
    device: torch.device,
    recipe: Recipe | None = None,
    split: str | None = None,
    dense: Recipe | None = None,
) -> tuple[Any, Any]:
    """A model whose experts run on moe_hal, and its tokenizer. Call `register` first.

    Args:
        name: A folder, or a name on the Hugging Face Hub. A quantised checkpoint's experts stay quantised.
        dtype: None keeps the checkpoint's.
        recipe: The arguments of `moe_hal.quantize`. Experts are rounded as they load, before they move to `device`.
        split: How all the ranks of the default process group divide the experts, as for `AllReduce`.
        dense: The arguments of `replace_linears`, so `{}` for floats. None leaves those layers to torch.

    Raises:
        ValueError: The model cannot be found or read, or has no experts that moe_hal can serve. All that can be known
            without the weights is checked before they are fetched.
    """
    config = check_model(name, [recipe] if recipe else [], dense)
    name = resolve(name)
    with explaining(f"cannot load the tokenizer of {name!r}"):
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)

    if split is None:
        model = load_weights(CheckpointFiles(name), config, dtype, recipe, dense)
    else:
        with explaining(f"cannot load the weights of {name!r}"):
            model = _load_share(name, dtype, device, _rounding(recipe, dense), split)
    if dense is not None:
        replace_linears(model)
    return model.to(device), tokenizer


def load_weights(
    files: CheckpointFiles,
    config: Any,
    dtype: torch.dtype | None,
    recipe: Recipe | None,
    dense: Recipe | None,
    model_class: Any = AutoModelForCausalLM,
) -> Any:
    """The model on the CPU, once `check_recipes` has passed it."""
    # Given a repository with only pickles, transformers would ask the Hub to open a pull request that converts them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with explaining(f"cannot load the weights of {files.name!r}"):
        if quantization_settings(config):
            model = load_codes(files, config, dtype, model_class)
            return replace_linears(model, **dense, low_memory=True) if dense else model
        options = {"config": config, "dtype": dtype or "auto", "experts_implementation": IMPLEMENTATION}
        ensure_registered()
        rounding = _rounding(recipe, dense)
        return load_whole(model_class, files.name, quantization_config=rounding, **options, **files.options)


def check_model(name: str, recipes: Sequence[Recipe] = (), dense: Recipe | None = None) -> Any:
    """The model's config, if that shows no reason why it could not be loaded, and quantised by each recipe."""
    name = resolve(name)
    with explaining(f"cannot load model {name!r}"):
        config = CheckpointFiles(name).config()
    check_recipes(name, config, recipes, dense)
    return config


def check_recipes(
    name: str, config: Any, recipes: Sequence[Recipe], dense: Recipe | None, model_class: Any = AutoModelForCausalLM
) -> None:
    with explaining(f"cannot load model {name!r}"):
        skeleton = skeleton_of(config, model_class)
    if not experts_modules(skeleton):
        raise ValueError(
            f"model {name!r} ({type(skeleton).__name__}) has no experts that moe_hal can serve; choose a "
            "Mixture-of-Experts model that takes transformers' experts_implementation, such as Granite MoE or Qwen3-MoE"
        )
    if recipes:
        check_has_floats(name, config)
    for recipe in recipes:
        check_recipe(skeleton, **recipe)
    if dense:
        plan_dense(skeleton, **dense)


def check_adapter(name: str) -> None:
    """Raises if `load_adapter` would not take it, whatever the model."""
    from peft import PeftConfig  # It is optional.

    name = resolve(name, "adapter")
    with explaining(f"cannot load adapter {name!r}"):
        if Path(name).is_dir() and not (Path(name) / ADAPTER_CONFIG_NAME).is_file():  # PEFT would go on to the Hub.
            raise ValueError(f"it has no {ADAPTER_CONFIG_NAME}")
        if (kind := PeftConfig.from_pretrained(name).peft_type) != "LORA":
            raise ValueError(f"it is of type {getattr(kind, 'value', kind)}, and only LoRA is served")
        if not cached_file(name, ADAPTER_SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
            raise ValueError(f"it has no {ADAPTER_SAFE_WEIGHTS_NAME}, and pickles are not read")


def load_adapter(model: Any, name: str) -> None:
    """Puts a checked LoRA adapter into `model`, unmerged. Every tensor must have a place, and every place a tensor."""
    from peft import PeftModel

    name = resolve(name, "adapter")
    with explaining(f"cannot load adapter {name!r}"):
        PeftModel.from_pretrained(model, name, torch_device="cpu", strict_adapter_check="error")


def _rounding(recipe: Recipe | None, dense: Recipe | None) -> MoeHalConfig | None:
    options = dict(dense or {})
    tied = options.pop("tied", False)
    return MoeHalConfig(**recipe or {}, dense=options or None, tied=tied) if recipe or dense else None


def _load_share(
    name: str, dtype: torch.dtype | None, device: torch.device, recipe: MoeHalConfig | None, split: str
) -> Any:
    # Imported here, since some builds of torch have no torch.distributed.
    from torch.distributed.device_mesh import init_device_mesh

    from moe_hal.integrations.transformers.sharding import load_sharded
    from moe_hal.parallel import AllReduce

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    return load_sharded(name, mesh, AllReduce(split), dtype=dtype, quantization=recipe)


def resolve(name: str, kind: str = "model") -> str:
    if name.startswith(("/", ".", "~")):
        name = str(Path(name).expanduser().absolute())
        if not Path(name).is_dir() and not (kind == "model" and Path(name).is_file()):  # A file has its own error.
            raise ValueError(f"cannot load {kind} {name!r}: there is no such folder")
    return name


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """A bad checkpoint can make transformers, the Hub client or safetensors raise nearly any type."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{failure}: {error}") from error
