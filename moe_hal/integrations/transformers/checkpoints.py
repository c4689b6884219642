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
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    dot_natural_key,
)
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from moe_hal.integrations.transformers.key_mapping import locator
from moe_hal.integrations.transformers.matrices import ExpertMatrix, expert_matrices
from moe_hal.integrations.transformers.model_config import names_moe_hal, update_config
from moe_hal.ops.checks import check_shape
from moe_hal.weights import convert
from moe_hal.weights.foreign_layouts import layouts_for, split_checkpoint
from moe_hal.weights.formats import Fp8Weight, Mxfp4Weight, QuantizedWeight

Pending = Callable[[], QuantizedWeight]


def load_quantized(name: str | Path, *, dtype: torch.dtype | None = None) -> Any:
    """A causal language model on the CPU, from an FP8, MXFP4, GPTQ, AWQ, compressed-tensors or moe_hal checkpoint.

    Its routed experts keep their codes and scales. Its other quantised matrices become floats.

    Args:
        name: A folder, or a name on the Hugging Face Hub. It must have safetensors, and none of its code is run.
        dtype: For everything but the experts' codes and scales. Left out, the config's, or else bf16.

    Raises:
        ValueError: The checkpoint is not quantised, is incomplete, or holds what cannot be converted exactly.
    """
    name = str(name)
    if quantization_settings(AutoConfig.from_pretrained(name, trust_remote_code=False)) is None:
        raise ValueError(f"{name!r} has no quantization_config; load it with from_pretrained, then quantize_experts")
    model, experts = load_but_experts(name, dtype)
    matrices = expert_matrices(model)
    for key, read in experts.items():
        matrices[key].install(read())
    update_config(model)
    return model


def load_but_experts(name: str, dtype: torch.dtype | None) -> tuple[Any, dict[str, Callable[[], Any]]]:
    """A model with blanks for its expert matrices, and by name, the calls that read them as [E, out, in].

    Our own quantised checkpoints need no blanks, since their experts stay mapped.
    """
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    settings = quantization_settings(config)
    dtype = dtype or config.dtype
    if names_moe_hal(settings):
        return load_whole(AutoModelForCausalLM, name, dtype=dtype or torch.bfloat16), {}

    layouts = None if settings is None else layouts_for(settings)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    state_dict = _read_tensors(name)
    experts: dict[str, Callable[[], Any]]
    if layouts is None:
        dtype = dtype or next(tensor.dtype for tensor in state_dict.values() if tensor.is_floating_point())
        experts = _take_float_experts(skeleton, state_dict)
    else:
        dtype = dtype or torch.bfloat16
        state_dict, quantized = split_checkpoint(state_dict, layouts)
        experts = _take_experts(skeleton, quantized, state_dict, dtype)
    for key in experts:
        # It has the shape that transformers expects, and takes no memory.
        state_dict[key] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(key).shape)

    options = {"config": skeleton.config, "generation_config": _generation_config(name, skeleton)}
    model = load_whole(type(skeleton), None, state_dict=state_dict, dtype=dtype, **options)
    model.config.name_or_path = model.name_or_path = name
    model._weight_conversions = None  # It lists those that the load used, which leaves out the experts'.
    return model, experts


def quantization_settings(config: Any) -> dict[str, Any] | None:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), None)


def load_whole(model_class: Any, name: str | None, **options: Any) -> Any:
    """`from_pretrained`, which by itself fills missing weights with random numbers and carries on."""
    model, report = model_class.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return model


def _read_tensors(name: str) -> dict[str, Tensor]:
    """Every tensor of the checkpoint, mapped rather than read."""
    if whole := _fetch(name, SAFE_WEIGHTS_NAME):
        files = [whole]
    elif index := _fetch(name, SAFE_WEIGHTS_INDEX_NAME):
        files, _ = get_checkpoint_shard_files(name, index)
    else:
        raise ValueError(f"{name!r} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def _generation_config(name: str, skeleton: Any) -> Any:
    return (
        GenerationConfig.from_pretrained(name) if _fetch(name, GENERATION_CONFIG_NAME) else skeleton.generation_config
    )


def _fetch(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _take_float_experts(skeleton: Any, state_dict: dict[str, Tensor]) -> dict[str, Callable[[], Any]]:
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
        return weight.mT if matrices[target].module.is_transposed else weight

    return {target: partial(read, target) for target in sources}


def _take_experts(
    skeleton: Any, quantized: dict[str, Pending], state_dict: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, Callable[[], Any]]:
    """The experts' weights by parameter name. Every other quantised matrix goes into `state_dict`, as floats."""
    locate, parameters, matrices = locator(skeleton), skeleton.state_dict(), expert_matrices(skeleton)

    # For each parameter, the matrices that each of its patterns matched: the gates, say, and then the ups.
    sources: dict[str, dict[str | None, list[Pending]]] = {}
    for key in sorted(quantized, key=dot_natural_key):
        target, converter, pattern = locate(key)
        if target in matrices:
            patterns = [None] if converter is None else _merging_patterns(key, converter)
            sources.setdefault(target, {each: [] for each in patterns})[pattern].append(quantized[key])
        elif target in parameters:  # Checkpoints hold more than the model reads, such as layers that draft tokens.
            values = quantized[key]().dequantize(dtype)
            state_dict[key] = values if parameters[target].ndim == 3 and len(values) > 1 else values[0]
    return {key: partial(_assemble, key, matrices[key], list(found.values())) for key, found in sources.items()}


def _merging_patterns(key: str, converter: Any) -> list[str | None]:
    for operation in converter.operations:
        if not isinstance(operation, (MergeModulelist, Concatenate)):
            raise ValueError(f"transformers loads {key} through {type(operation).__name__}, which needs float weights")
    return list(converter.source_patterns)


def _assemble(key: str, matrix: ExpertMatrix, projections: list[list[Pending]]) -> QuantizedWeight:
    parts = []
    for pending in projections:
        weights = [read() for read in pending]
        count = sum(weight.shape[0] for weight in weights)
        if count != matrix.shape[0]:
            raise ValueError(f"{key} needs {matrix.shape[0]} quantised experts, but the checkpoint has {count}")
        parts.append(weights[0] if len(weights) == 1 else convert.stack(weights))
    weight = parts[0] if len(parts) == 1 else convert.join_gate_up(*parts)
    # MXFP4 is stored by output row, however the module holds its floats. FP8 codes lie as the floats did.
    if matrix.module.is_transposed and not isinstance(weight, Mxfp4Weight):
        if not isinstance(weight, Fp8Weight) or weight.parts != 1:
            raise ValueError(f"{key} is stored transposed, so its groups do not lie along its inputs")
        operand = weight.operand()
        scale = weight.scale.reshape(len(weight.codes), -(-weight.shape[1] // operand.block_rows), -1)
        weight = Fp8Weight(weight.codes.mT, scale.mT, (operand.block_columns, operand.block_rows))
    check_shape(key, weight.shape, "[E, out, in]", matrix.shape)
    return weight
