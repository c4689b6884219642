"""Loads other libraries' quantised checkpoints with their experts still quantised, on any device.

transformers' own loaders turn these into floats unless they find a GPU and its kernels. So we take the experts out of
the checkpoint, and give it the rest as floats. Sharding does the same with a float checkpoint.
"""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.core_model_loading import dot_natural_key

from moe_hal.integrations.transformers.checkpoint_files import CheckpointFiles, quantization_settings
from moe_hal.integrations.transformers.experts import IMPLEMENTATION, ensure_registered
from moe_hal.integrations.transformers.foreign_checkpoint import ForeignCheckpoint
from moe_hal.integrations.transformers.key_mapping import locator
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.integrations.transformers.model_config import names_moe_hal, update_config
from moe_hal.integrations.transformers.placement import Placement
from moe_hal.layers.weight_slots import replace_weights, tied_groups
from moe_hal.ops.checks import check_shape
from moe_hal.weights.foreign.schemes import FETCH_AGAIN

# By parameter name, the calls that read expert matrices as [E, out, in].
Pending = dict[str, Callable[[], Any]]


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

    Its routed experts keep their codes and scales, and are converted a stack at a time. A stack that no one form holds
    exactly becomes floats, with a warning. So do the other quantised matrices, with none.

    Args:
        name: A folder, or a name on the Hugging Face Hub. It must have safetensors, and none of its code is run.
        dtype: For everything but the experts' codes and scales. Left out, the config's, or else bf16.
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
            f"{files.name!r} has no quantization_config; load it with from_pretrained, then quantize_experts"
        )
    placement.check(skeleton_of(config))
    with torch.device("cpu"):  # The placement has taken note of any other default.
        model, pending, sizes = _load_but_experts(files, config, _as_dtype(dtype))
        if placement.needs_sizes:
            placement.choose_devices(model, sizes())
        matrices = expert_matrices(model)
        tied = {matrix: group for group in tied_groups(matrices.values()) for matrix in group}
        for key, read in pending.items():
            replace_weights({tied[matrices[key]]: placement.place(key, read())})
    ensure_registered()
    update_config(model)
    if matrices:
        model.set_experts_implementation(IMPLEMENTATION)
    placement.dispatch(model)
    return model


def load_but_experts(name: str, dtype: torch.dtype | None) -> tuple[Any, Pending]:
    """A model with blanks for its expert matrices, and the calls that read them.

    Our own quantised checkpoints need no blanks, since their experts stay mapped.
    """
    files = CheckpointFiles(name)
    return _load_but_experts(files, files.config(), dtype)[:2]


def skeleton_of(config: Any) -> Any:
    """The float model that a config describes, with no weights."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"it is a {config.model_type} model, which is not a causal language model")
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        for setting in ("quantization_config", "expert_dtype"):
            vars(part).pop(setting, None)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def load_whole(model_class: Any, name: str | None, **options: Any) -> Any:
    """`from_pretrained`, which by itself fills missing weights with random numbers and carries on."""
    # Its own error for a wrong shape names no tensor.
    checked = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = model_class.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, **checked, **options
    )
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


def _load_but_experts(
    files: CheckpointFiles, config: Any, dtype: torch.dtype | None
) -> tuple[Any, Pending, Callable[[], dict[str, int]]]:
    """The last result gives the bytes that the blank matrices will take, once quantised ones are read."""
    settings, dtype = quantization_settings(config), dtype or config.dtype
    if names_moe_hal(settings):
        files.tensors()  # It explains a damaged file.
        return load_whole(AutoModelForCausalLM, files.name, dtype=dtype or torch.bfloat16, **files.options), {}, dict

    skeleton = skeleton_of(config)
    sizes: Callable[[], dict[str, int]] = dict
    if settings is None:
        state_dict = files.tensors()
        dtype = dtype or next(tensor.dtype for tensor in state_dict.values() if tensor.is_floating_point())
        experts = _take_float_experts(skeleton, state_dict)
    else:
        dtype = dtype or torch.bfloat16
        checkpoint = ForeignCheckpoint(files, settings, skeleton, dtype)
        state_dict, sizes = checkpoint.all_but_experts(), checkpoint.stack_sizes
        experts = {key: partial(checkpoint.read_stack, key) for key in checkpoint.plan.stacks}
    for key in experts:
        # It has the shape that transformers expects, and takes no memory.
        state_dict[key] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(key).shape)

    options = {"config": skeleton.config, "generation_config": files.generation_config() or skeleton.generation_config}
    model = load_whole(type(skeleton), None, state_dict=state_dict, dtype=dtype, **options)
    model.config.name_or_path = model.name_or_path = files.name
    model._weight_conversions = None  # It lists those that the load used, which leaves out the experts'.
    return model, experts, sizes


def _take_float_experts(skeleton: Any, state_dict: dict[str, Tensor]) -> Pending:
    """Moves the experts' tensors out of `state_dict`, into calls that convert them as transformers would."""
    locate, matrices = locator(skeleton), expert_matrices(skeleton)
    sources: dict[str, list[tuple[str, Any, str | None, Tensor]]] = {}
    for key in sorted(state_dict, key=dot_natural_key):
        target, converter, pattern = locate(key)
        if target in matrices and (converter is None or len(converter.target_patterns) == 1):
            sources.setdefault(target, []).append((key, converter, pattern, state_dict.pop(key)))

    def read(target: str) -> Tensor:
        found = sources.pop(target)
        _, converter, _, weight = found[0]
        if converter is not None:
            converter = copy.deepcopy(converter)  # It serves every layer, and keeps what it is given.
            for key, _, pattern, tensor in found:
                converter.add_tensor(target, key, pattern, tensor)
            weight = converter.convert(target, model=skeleton, config=skeleton.config)[target]
            weight = weight[0] if isinstance(weight, list) else weight
        check_shape(target, weight.shape, "of the config's experts", matrices[target].held.shape)
        return matrices[target].as_stack(weight)

    return {target: partial(read, target) for target in sources}
