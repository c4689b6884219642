"""A layer's expert weights."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers.holder import WeightHolder
from moe_hal.layers.placement import place
from moe_hal.operators.checks import check_count, check_shape
from moe_hal.operators.experts import fused_experts
from moe_hal.options import Activation, as_activation
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.quantize import quantize
from moe_hal.weights.stored import StoredWeight, read_stored, replace_weight, unwrap

_LEGENDS = {"w13": "[E, 2I, H], or [E, I, H] with no gate", "w2": "[E, H, I]"}
_BIAS_LEGENDS = {"b13": "[E, 2I], or [E, I] with no gate", "b2": "[E, H]"}


class Experts(WeightHolder):
    """E feed-forward networks, held as the `w13`, `w2`, `b13` and `b2` of `fused_experts`.

    `w13` and `w2` are each a parameter or, once quantised, a frozen `StoredWeight`. `load_state_dict` gives them the
    form that it finds, so a quantised checkpoint loads into a freshly built layer.
    """

    w13: nn.Parameter | StoredWeight
    w2: nn.Parameter | StoredWeight

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        *,
        activation: str | Activation = "silu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        hidden_size, num_experts = check_count("hidden_size", hidden_size), check_count("num_experts", num_experts)
        intermediate_size = check_count("intermediate_size", intermediate_size)
        self.hidden_size, self.intermediate_size, self.num_experts = hidden_size, intermediate_size, num_experts
        self.activation = as_activation(activation)
        where, self.backend = place(device)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=where, dtype=dtype))

        projected = self.activation.projections * intermediate_size
        self.w13 = parameter(projected, hidden_size)
        self.w2 = parameter(hidden_size, intermediate_size)
        self.b13 = parameter(projected) if bias else None
        self.b2 = parameter(hidden_size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Starts each expert's weights as `nn.Linear` would, and its biases at zero."""
        for weight in (self.w13, self.w2):
            if isinstance(weight, StoredWeight):
                raise RuntimeError("quantised experts are frozen and cannot be reset; call dequantize() first")
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        for bias in (self.b13, self.b2):
            if bias is not None:
                nn.init.zeros_(bias)

    def quantize(self, format: str, *, group_size: int | None = None, zero_points: bool = False) -> "Experts":
        """Replaces both weights with what `moe_hal.quantize` makes of them, or neither if it raises."""
        if isinstance(self.w13, StoredWeight) or isinstance(self.w2, StoredWeight):
            raise ValueError("these experts are quantised already; to round them again, call dequantize() first")
        return self.set_weights(
            quantize(self.w13, format, group_size=group_size, zero_points=zero_points),
            quantize(self.w2, format, group_size=group_size, zero_points=zero_points),
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> "Experts":
        """Turns quantised weights back into parameters, of the layer's float type unless `dtype` is given.

        They are trainable if they were before.
        """
        for name in _LEGENDS:
            weight = unwrap(getattr(self, name))
            if isinstance(weight, QuantizedWeight):
                self._hold(name, weight.dequantize(dtype or self._dtype()))
        return self

    def set_weights(self, w13: Tensor | QuantizedWeight, w2: Tensor | QuantizedWeight) -> "Experts":
        """Takes these weights, such as `moe_hal.convert` gives. Frozen parameters stay frozen.

        They are copied only to reach the layer's device and float type. A layer on `meta` takes them as they are.
        """
        weights = {"w13": w13, "w2": w2}
        for name, weight in weights.items():
            if not isinstance(weight, QuantizedWeight) and not _holds_plain_floats(weight):
                found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
                raise TypeError(f"{name} must be a float tensor, Fp8Weight, Int4Weight or Mxfp4Weight, but is {found}")
            check_shape(name, weight.shape, _LEGENDS[name], getattr(self, name).shape)
        dtype = self._dtype()
        for name, weight in weights.items():
            device = getattr(self, name).device
            if device.type != "meta":
                weights[name] = weight.to(device, dtype) if isinstance(weight, Tensor) else weight.to(device)
        for name, weight in weights.items():
            self._hold(name, weight if isinstance(weight, Tensor) else StoredWeight(weight))
        return self

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return fused_experts(
            x,
            unwrap(self.w13),
            unwrap(self.w2),
            weights,
            ids,
            activation=self.activation,
            b13=self.b13,
            b2=self.b2,
            device=self.backend,
        )

    def _hold(self, name: str, weight: Tensor | StoredWeight) -> None:
        self._remember(name)
        held = nn.Parameter(weight, self._trainable[name]) if isinstance(weight, Tensor) else weight
        replace_weight(self, name, held)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        # Loading copies values, and must not leave inference tensors in the layer.
        with torch.inference_mode(False):
            rooms = {name: self._room_for(name, state_dict, prefix + name) for name in _LEGENDS}
            if changing := {name: room for name, room in rooms.items() if room is not None}:
                # The room is uninitialised, so nothing may fail between taking it and filling it.
                for name, legend in (_LEGENDS | _BIAS_LEGENDS).items():
                    if (key := prefix + name) in state_dict and (current := getattr(self, name)) is not None:
                        _check_loadable(key, state_dict[key], legend, current)
                for name, room in changing.items():
                    self._hold(name, room)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def _room_for(self, name: str, state_dict: dict[str, Any], key: str) -> Tensor | StoredWeight | None:
        """An empty weight of the form in `state_dict`, for torch to copy into. None if the present one will do."""
        current = getattr(self, name)
        if any(found.startswith(f"{key}.") for found in state_dict):
            stored = StoredWeight(read_stored(state_dict, key))
            check_shape(key, stored.shape, _LEGENDS[name], current.shape)
            if not (isinstance(current, StoredWeight) and current.has_form_of(stored)):
                return stored.to_empty(device=current.device)
        elif key in state_dict and isinstance(current, StoredWeight):
            return torch.empty(current.shape, dtype=self._dtype(), device=current.device)
        return None

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size}), {self.activation}"


def _check_loadable(key: str, found: Any, legend: str, current: Tensor | StoredWeight) -> None:
    if not _holds_plain_floats(found):
        raise TypeError(f"{key} must be a float tensor, but is {getattr(found, 'dtype', type(found).__name__)}")
    if found.is_meta and current.device.type != "meta":
        raise ValueError(f"{key} is on the meta device, so it has no values to load")
    check_shape(key, found.shape, legend, current.shape)


def _holds_plain_floats(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.element_size() > 1
