"""Extends the methods of `PreTrainedModel` for which transformers has no hook. Other models go straight to its own.

They look at what a model holds when they are called. So they also serve its body, its copies, a model around it, and a
float model that is given quantised weights.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from moe_hal.integrations.peft.loading import check_report
from moe_hal.integrations.peft.targets import runs_on_moe_hal
from moe_hal.integrations.transformers.dense_layers import has_quantized_dense
from moe_hal.integrations.transformers.experts import experts_modules
from moe_hal.integrations.transformers.matrices import (
    all_matrices,
    expert_matrices,
    has_quantized_entries,
    has_quantized_weights,
)
from moe_hal.integrations.transformers.model_config import has_foreign_quantizer, update_config
from moe_hal.integrations.transformers.quantize_model import dequantize_model
from moe_hal.integrations.transformers.quantizer import ExpertsQuantizer
from moe_hal.integrations.transformers.resuming import convert_saved_layout, trainer_is_loading
from moe_hal.integrations.transformers.save_pretrained import involves_moe_hal, save
from moe_hal.integrations.transformers.selection import check_as_configured, set_implementation
from moe_hal.integrations.transformers.shards import regroup, shards_being_loaded
from moe_hal.integrations.transformers.tying import check_resizable, extend_to_tied, tie_weights
from moe_hal.layers import weight_loading
from moe_hal.layers.host import keep_adapters_on_host
from moe_hal.layers.linear import Linear, adopt, is_ordinary

Method = Callable[..., Any]


def _overrides(name: str, kind: type = PreTrainedModel) -> Callable[[Method], Method]:
    """The decorated function takes the method that it replaces, and then that method's arguments."""

    def install(override: Method) -> Method:
        original = getattr(kind, name)

        @functools.wraps(original)
        def method(*arguments: Any, **options: Any) -> Any:
            return override(original, *arguments, **options)

        setattr(kind, name, method)
        return override

    return install


@_overrides("save_pretrained")
def _save_pretrained(original: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    named = dict(zip(list(inspect.signature(original).parameters)[1:], arguments, strict=False)) | options
    _check_gathered(model, named)
    if "save_directory" in named and involves_moe_hal(model, named["save_directory"], named.get("state_dict")):
        return save(original, model, **named)
    return original(model, *arguments, **options)


def _check_gathered(model: Any, options: dict[str, Any]) -> None:
    """After `shard_experts`, transformers would delete the folder's old weights, and only then fail on the new."""
    if options.get("distributed_checkpoint") or getattr(model, "_hf_peft_config_loaded", False):
        return
    if any("dispatcher" in module._modules for module in experts_modules(model)):
        given = options.get("state_dict")
        if given is None or any(hasattr(tensor, "device_mesh") for tensor in given.values()):
            raise ValueError(
                "this rank holds only a share of the experts; on every rank, pass state_dict=get_model_state_dict("
                "model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))"
            )


@_overrides("_load_from_state_dict")
def _load_from_state_dict(
    original: Method, model: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *arguments: Any
) -> None:
    # Torch comes here before it loads any of the model's parts.
    if not prefix and trainer_is_loading() and any(map(runs_on_moe_hal, model.modules())):
        convert_saved_layout(model, state_dict)
    original(model, state_dict, prefix, metadata, *arguments)
    if (files := shards_being_loaded()) or has_quantized_entries(state_dict) or has_quantized_weights(model):
        every = {prefix + key: matrix for key, matrix in all_matrices(model).items()}
        # Dense floats that stay floats are torch's to check, since they may be a shard or another library's.
        coded = {key.rpartition(".")[0] for key in (*state_dict, *files)}
        matrices = {
            key: slot for key, slot in every.items() if key in coded or slot.is_quantized or slot.name != "weight"
        }
        regroup(state_dict, files, matrices)
        forms = weight_loading.read_forms(matrices, state_dict)
        extend_to_tied(forms, every)
        weight_loading.drop_placeholders(matrices, state_dict)
        if weight_loading.take_forms(forms, weight_loading.assigned_type(model, state_dict, prefix, metadata)):
            update_config(model)


@_overrides("load_adapter")
def _load_adapter(
    original: Method, model: Any, peft_model_id: Any = None, adapter_name: Any = None, *arguments: Any, **options: Any
) -> Any:
    if not any(map(runs_on_moe_hal, model.modules())):
        return original(model, peft_model_id, adapter_name, *arguments, **options)
    settings = options.get("load_config")
    waived = options.get("ignore_mismatched_sizes", getattr(settings, "ignore_mismatched_sizes", False))
    # Its own error for a wrong shape names nothing. It writes this option into the settings, hence the copy.
    options |= {"ignore_mismatched_sizes": True} | ({"load_config": copy.copy(settings)} if settings else {})
    report = original(model, peft_model_id, adapter_name, *arguments, **options)
    keep_adapters_on_host(model)  # It loads them onto the model's device.
    if report is not None:
        check_report(model, report, adapter_name or "default", waived)
    return report


@_overrides("__setstate__")
def _setstate(original: Method, model: Any, state: dict[str, Any]) -> None:
    original(model, state)
    if isinstance(quantizer := state.get("hf_quantizer"), ExpertsQuantizer):  # As 0.1.0 pickled it.
        for matrix in expert_matrices(model).values():
            if matrix.is_quantized:
                matrix.held.float_type = model.dtype
        quantizer.withdraw_from(model)


@_overrides("dequantize")
def _dequantize(original: Method, model: Any, dtype: torch.dtype | None = None) -> Any:
    if not has_quantized_weights(model):
        return original(model, dtype)
    return dequantize_model(original(model, dtype) if has_foreign_quantizer(model) else model, dtype)


@_overrides("tie_weights")
def _tie_weights(original: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    tie = functools.partial(tie_weights, original) if has_quantized_dense(model) else original
    return tie(model, *arguments, **options)


@_overrides("_resize_token_embeddings")
def _resize_token_embeddings(
    original: Method,
    model: Any,
    new_num_tokens: int | None,
    pad_to_multiple_of: int | None = None,
    *rest: Any,
    **options: Any,
) -> Any:
    if has_quantized_dense(model):
        if new_num_tokens in (None, model.get_input_embeddings().weight.shape[0]) and pad_to_multiple_of is None:
            return model.get_input_embeddings()
        check_resizable(model)
    head = model.get_output_embeddings()
    embedding = original(model, new_num_tokens, pad_to_multiple_of, *rest, **options)
    if isinstance(head, Linear) and is_ordinary(resized := model.get_output_embeddings()):  # It is a new layer.
        adopt(resized)
        vars(resized).update({name: vars(head)[name] for name in vars(head).keys() & Linear.__annotations__})
    return embedding


@_overrides("post_init")
def _post_init(original: Method, model: Any) -> None:
    check_as_configured(model)
    original(model)


@_overrides("set_experts_implementation")
def _set_experts_implementation(original: Method, model: Any, experts_implementation: Any) -> None:
    set_implementation(original, model, experts_implementation)


@_overrides("preprocess_model", HfQuantizer)
def _preprocess_model(original: Method, quantizer: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """Here other libraries' quantisers swap the experts for modules of their own, before any weight is read."""
    result = original(quantizer, model, *arguments, **options)
    check_as_configured(model)
    return result
