"""Runs a loaded model's dense layers on moe_hal, as floats or quantised."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from moe_hal.backend.selection import Device, get_backend
from moe_hal.integrations.transformers.dense_layers import dense_layers
from moe_hal.integrations.transformers.dense_plan import plan_dense
from moe_hal.integrations.transformers.model_config import update_config
from moe_hal.integrations.transformers.quantize_model import bytes_by_form, check_roundable, round_weights
from moe_hal.layers.linear import DenseMatrix, Linear, adopt, is_ordinary
from moe_hal.ops.checks import check_flag


def replace_linears(
    model: Any,
    format: str | None = None,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    tied: bool = False,
    exclude: Sequence[str] = (),
    device: Device = None,
    quantize_activations: bool | None = None,
    progress: bool = True,
    low_memory: bool = False,
) -> Any:
    """Runs a model's attention projections, shared experts, dense blocks and head on moe_hal. It returns the model.

    The layers are changed in place, and an error changes none. Routers, and layers with a `forward` of their own or
    that another library has quantised, are left alone. One that `format` does not fit stays in floats, with a warning.

    Args:
        model: Any module, such as a `PreTrainedModel` or a `PeftModel`.
        format, group_size, zero_points: As for `moe_hal.quantize`. With no format, the weights stay as they are.
        tied: Round a head that is tied to the embedding too. The two then share the codes.
        exclude: Modules to keep in floats, like `"lm_head"` or `"layers.0"`. A `*` matches anything.
        device, quantize_activations: Left out, the layers follow the last call of `register`.
        progress, low_memory: As for `quantize_experts`.
    """
    given, model = model, model.get_base_model() if hasattr(model, "get_base_model") else model  # Inside PEFT's.
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, but is {type(model).__name__}")
    settings = _checked_settings(device, quantize_activations)
    check_flag("tied", tied)
    if format is not None:
        recipe: dict[str, Any] = {"format": format, "group_size": group_size, "zero_points": zero_points}
        _check_not_sharded(model)
        plan = plan_dense(model, **recipe, tied=tied, exclude=exclude)
        matrices = {key: matrix for slots in plan.rounded for key, matrix in slots.items()}
        check_roundable(matrices)
        plan.warn()
        try:
            round_weights(matrices, recipe, "dense layers", progress, low_memory)
        finally:
            if any(matrix.is_quantized for matrix in matrices.values()):
                _update_configs(model)
    elif group_size is not None or zero_points or tied or exclude:
        raise ValueError("group_size, zero_points, tied and exclude say how to quantise, so they need a format")
    for _, module, _ in dense_layers(model):
        if isinstance(module, nn.Linear) and is_ordinary(module):
            adopt(module)
        if isinstance(module, Linear):
            vars(module).update(settings)
    return given


def dense_bytes(model: nn.Module) -> dict[str, int]:
    """The memory that the linear layers' weights take, by format or float type. Routers are not counted."""
    linears = (layer.module for layer in dense_layers(model) if isinstance(layer.module, nn.Linear))
    return bytes_by_form(DenseMatrix(module) for module in linears if getattr(module, "weight", None) is not None)


def _checked_settings(device: Device, quantize_activations: bool | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if device is not None:
        get_backend(device)
        settings["backend"] = device
    if quantize_activations is not None:
        settings["quantize_activations"] = check_flag("quantize_activations", quantize_activations)
    return settings


def _check_not_sharded(model: nn.Module) -> None:
    """Sharding may give a layer another class or `forward`, for which it would be passed over in silence."""
    for key, module, _ in dense_layers(model):
        weight = module._parameters.get("weight")
        sharded = hasattr(weight, "device_mesh") or getattr(module, "_is_fsdp_managed_module", False)
        misshapen = weight is not None and is_ordinary(module) and weight.shape != DenseMatrix(module).float_shape
        if isinstance(module, nn.Linear) and (sharded or (misshapen and type(weight) is nn.Parameter)):
            raise ValueError(f"{key} is sharded, so it cannot be quantised; call replace_linears before sharding")


def _update_configs(module: nn.Module) -> None:
    if isinstance(module, PreTrainedModel):
        update_config(module)
    else:
        for child in module.children():
            _update_configs(child)
