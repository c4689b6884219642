"""Loads other libraries' quantised checkpoints with their experts and linear layers still quantised, on any device.

transformers' own loaders turn these into floats unless they find a GPU and its kernels. So we take those weights out of
the checkpoint, and give it the rest as floats. Sharding does the same with a float checkpoint's experts.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM

from moe_hal.integrations.transformers.checkpoint_files import CheckpointFiles, check_has_floats, quantization_settings
from moe_hal.integrations.transformers.checkpoint_floats import StoredFloats, find_floats
from moe_hal.integrations.transformers.experts import IMPLEMENTATION, ensure_registered
from moe_hal.integrations.transformers.foreign_checkpoint import ForeignCheckpoint
from moe_hal.integrations.transformers.key_mapping import locator
from moe_hal.integrations.transformers.linears import replace_linears
from moe_hal.integrations.transformers.matrices import all_matrices, expert_matrices
from moe_hal.integrations.transformers.model_config import names_moe_hal, update_config
from moe_hal.integrations.transformers.placement import Placement
from moe_hal.integrations.transformers.rounding_config import MoeHalConfig
from moe_hal.layers.weight_slots import AnyWeight, replace_weights, tied_groups
from moe_hal.weights.foreign.schemes import FETCH_AGAIN

# An expert matrix that is still in the checkpoint: its floats, or the call that converts another library's codes.
Unread = StoredFloats | Callable[[], AnyWeight]


def load_quantized(
    name: str | Path,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    max_memory: dict[Any, Any] | None = None,
    offload_folder: str | Path | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
) -> Any:
    """A causal language model from a quantised checkpoint, whether moe_hal or another library wrote it.

    Its routed experts and linear layers keep their codes and scales, and are converted a weight at a time. One that no
    form holds exactly becomes floats, with a warning. So do quantised routers and embeddings, with none.

    Args:
        name: A folder, or a name on the Hugging Face Hub. It must have safetensors, and none of its code is run.
        dtype: For everything but the codes and scales. Left out, the config's, or else bf16.
        device_map, max_memory, offload_folder, revision, token, cache_dir, local_files_only: As for `from_pretrained`.

    Raises:
        ValueError: The checkpoint is not quantised, is incomplete, or has a form that is not supported. What its
            config and its index show is refused before any weight is fetched.
    """
    placement = Placement(device_map, max_memory, offload_folder)
    files = CheckpointFiles(
        name, revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only
    )
    config = files.config()
    if quantization_settings(config) is None:
        raise ValueError(
            f"{files.name!r} has no quantization_config; load it with from_pretrained, and quantization_config="
            "MoeHalConfig('int4') to quantise it"
        )
    return load_codes(files, config, _as_dtype(dtype), placement=placement)


def load_codes(
    files: CheckpointFiles,
    config: Any,
    dtype: torch.dtype | None,
    model_class: Any = AutoModelForCausalLM,
    placement: Placement | None = None,
) -> Any:
    """`load_quantized`, into any class of model."""
    placement, skeleton = placement or Placement(None, None, None), skeleton_of(config, model_class)
    placement.check(skeleton)
    with torch.device("cpu"):  # The placement has taken note of any other default.
        if names_moe_hal(quantization_settings(config)):
            model, checkpoint = _load_our_own(files, config, dtype, model_class), None
        else:
            model, checkpoint = _load_but_codes(files, config, dtype, skeleton)
        if placement.needs_sizes:
            placement.choose_devices(model, checkpoint.sizes() if checkpoint else {})
        if checkpoint:
            _install(model, checkpoint.coded_keys, lambda key: placement.place(key, checkpoint.read(key)))
    ensure_registered()
    update_config(model)
    if expert_matrices(model):
        model.set_experts_implementation(IMPLEMENTATION)
    placement.dispatch(model)
    return model


def load_but_experts(
    name: str, dtype: torch.dtype | None, recipe: MoeHalConfig | None
) -> tuple[Any, dict[str, Unread]]:
    """A model with blanks for its expert matrices, and what reads them. Its dense layers are as `recipe` asks.

    Our own quantised checkpoints need no blanks, since their experts stay mapped.
    """
    files = CheckpointFiles(name)
    config = files.config()
    skeleton = skeleton_of(config)
    if recipe is not None:
        if recipe.format:
            check_has_floats(name, config)
        recipe.check_model(skeleton)
    if (settings := quantization_settings(config)) is None:
        return _load_but_float_experts(files, dtype or config.dtype, skeleton, recipe)
    unread: dict[str, Unread] = {}
    if names_moe_hal(settings):
        model = _load_our_own(files, config, dtype, AutoModelForCausalLM)
    else:
        model, checkpoint = _load_but_codes(files, config, dtype, skeleton)
        _install(model, checkpoint.linears, checkpoint.read)
        unread = {key: partial(checkpoint.read, key) for key in checkpoint.plan.stacks}
    if recipe is not None and recipe.dense_options:
        replace_linears(model, **recipe.dense_options, progress=recipe.progress, low_memory=True)
    return model, unread


def skeleton_of(config: Any, model_class: Any = AutoModelForCausalLM) -> Any:
    """The float model that a config describes, with no weights."""
    if model_class is AutoModelForCausalLM and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"it is a {config.model_type} model, which is not a causal language model")
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        for setting in ("quantization_config", "expert_dtype"):
            vars(part).pop(setting, None)
    with torch.device("meta"):
        if model_class is AutoModelForCausalLM:
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        return model_class._from_config(config)


def whole_model_class(config: Any) -> Any:
    """The class that reads all of a checkpoint. `AutoModelForCausalLM` would leave out a vision tower."""
    for kind in (getattr(transformers, name, None) for name in config.architectures or ()):
        if getattr(kind, "config_class", None) is type(config):
            return kind
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), AutoModelForCausalLM)


def load_whole(model_class: Any, name: str | None, **options: Any) -> Any:
    """`from_pretrained`, which by itself fills missing weights with random numbers and carries on."""
    # Its own error for a wrong shape names no tensor.
    checked = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    # Left to itself, transformers fetches kernels from the Hub for a model on an accelerator.
    no_code = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
    model, report = model_class.from_pretrained(name, **no_code, **checked, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}. {FETCH_AGAIN}"
        )
    for key, found, needed in sorted(report["mismatched_keys"]):
        raise ValueError(f"{key} has shape {list(found)}, but the config needs {list(needed)}. {FETCH_AGAIN}")
    return model


def _as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = None if dtype in (None, "auto") else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found is not None and not (isinstance(found, torch.dtype) and found.is_floating_point and found.itemsize > 1):
        raise TypeError(f"dtype must be a float type such as torch.bfloat16, or 'auto', but is {dtype!r}")
    return found


def _load_our_own(files: CheckpointFiles, config: Any, dtype: torch.dtype | None, model_class: Any) -> Any:
    files.tensors()  # It explains a damaged file.
    dtype = dtype or config.dtype or torch.bfloat16
    return load_whole(model_class, files.name, config=config, dtype=dtype, **files.options)


def _load_but_codes(
    files: CheckpointFiles, config: Any, dtype: torch.dtype | None, skeleton: Any
) -> tuple[Any, ForeignCheckpoint]:
    dtype = dtype or config.dtype or torch.bfloat16
    checkpoint = ForeignCheckpoint(files, quantization_settings(config) or {}, skeleton, dtype)
    return _load_with_blanks(files, skeleton, checkpoint.the_rest(), checkpoint.coded_keys, dtype), checkpoint


def _load_but_float_experts(
    files: CheckpointFiles, dtype: torch.dtype | None, skeleton: Any, recipe: MoeHalConfig | None
) -> tuple[Any, dict[str, Unread]]:
    tensors = files.tensors()
    dtype = dtype or next(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    experts = find_floats(skeleton, tensors, expert_matrices(skeleton), locator(skeleton))
    for stored in experts.values():
        stored.check_fits()
        for key in stored.found.tensors:
            tensors.pop(key, None)
    options = {}
    if recipe is not None and recipe.dense:
        options["quantization_config"] = MoeHalConfig(dense=recipe.dense, tied=recipe.tied, progress=recipe.progress)
    return _load_with_blanks(files, skeleton, tensors, experts, dtype, **options), dict(experts)


def _load_with_blanks(
    files: CheckpointFiles,
    skeleton: Any,
    tensors: dict[str, Tensor],
    blanks: Iterable[str],
    dtype: torch.dtype,
    **options: Any,
) -> Any:
    for key in blanks:
        # It has the shape that transformers expects, and takes no memory.
        tensors[key] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(key).shape)
    options |= {"config": skeleton.config, "generation_config": files.generation_config() or skeleton.generation_config}
    model = load_whole(type(skeleton), None, state_dict=tensors, dtype=dtype, **options)
    model.config.name_or_path = model.name_or_path = files.name
    model._weight_conversions = None  # It lists those that the load used, which leaves out the blanks'.
    return model


def _install(model: Any, keys: Iterable[str], read: Callable[[str], AnyWeight]) -> None:
    matrices = all_matrices(model)
    tied = {matrix: group for group in tied_groups(matrices.values()) for matrix in group}
    for key in keys:
        replace_weights({tied[matrices[key]]: read(key)})
