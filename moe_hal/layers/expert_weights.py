"""What whole and sharded experts have in common: weights that may leave their float form and come back to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers import weight_loading
from moe_hal.layers.drawing import draw
from moe_hal.layers.weight_slots import AnyWeight, WeightSlot, check_replaceable, replace_weights
from moe_hal.ops.checks import check_shape
from moe_hal.ops.experts_in_steps import experts_in_steps
from moe_hal.ops.fused_experts import fused_experts
from moe_hal.options import Activation
from moe_hal.weights.borrowing import copy_or_borrow, note_alias, stop_borrowing
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.lora import Lora
from moe_hal.weights.quantize import quantize
from moe_hal.weights.stored import StoredWeight, unwrap

WEIGHTS, BIASES = ("w13", "w2"), ("b13", "b2")

_LEGENDS = {
    "w13": "[E, 2I, H], or [E, I, H] with no gate",
    "w2": "[E, H, I]",
    "b13": "[E, 2I], or [E, I] with no gate",
    "b2": "[E, H]",
}
_Self = TypeVar("_Self", bound="ExpertWeights")


class ExpertWeights(nn.Module):
    """Holds the `w13`, `w2`, `b13` and `b2` of `fused_experts`, or one rank's part of them.

    `w13` and `w2` are each a parameter or, once quantised, a frozen `StoredWeight`. `load_state_dict` gives them the
    form that it finds, so a quantised checkpoint loads into a freshly built layer.

    Attributes:
        quantize_activations: As for `fused_experts`. It may be set at any time.
    """

    w13: nn.Parameter | StoredWeight
    w2: nn.Parameter | StoredWeight
    b13: nn.Parameter | None
    b2: nn.Parameter | None
    backend: Device
    quantize_activations = False
    # The layer sets it for the load that is under way.
    assigned_type: torch.dtype | None = None

    def __init__(self, hidden_size: int, intermediate_size: int, num_experts: int, activation: Activation) -> None:
        super().__init__()
        self.hidden_size, self.intermediate_size, self.num_experts = hidden_size, intermediate_size, num_experts
        self.activation = activation

    def local(self, name: str) -> Any:
        """What this process holds of a weight or a bias, as `fused_experts` takes it. It shares the layer's memory."""
        return unwrap(getattr(self, name))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts each expert's weights as `nn.Linear` would, and its biases at zero."""
        if self._is_quantized():
            raise RuntimeError("quantised experts are frozen and cannot be reset; call dequantize() first")
        for name in WEIGHTS:
            self._draw(name, self._whole_shape(name)[2] ** -0.5)
        for bias in (self.b13, self.b2):
            if bias is not None:
                bias.zero_()

    def quantize(self: _Self, format: str, *, group_size: int | None = None, zero_points: bool = False) -> _Self:
        """Replaces both weights with what `moe_hal.quantize` makes of them, or neither if it raises."""
        self._check_form_may_change("quantize")
        if self._is_quantized():
            raise ValueError("these experts are quantised already; to round them again, call dequantize() first")
        self._check_replaceable()
        self._hold(
            {n: quantize(self.local(n), format, group_size=group_size, zero_points=zero_points) for n in WEIGHTS}
        )
        return self

    def dequantize(self: _Self, dtype: torch.dtype | None = None) -> _Self:
        """Turns quantised weights back into parameters, of the layer's float type unless `dtype` is given.

        They are trainable if they were before, unless `requires_grad_` or PEFT has since said otherwise.
        """
        self._check_form_may_change("dequantize")
        slots = {name: slot for name, slot in self._slots().items() if slot.is_quantized}
        for name, slot in slots.items():
            check_replaceable(slot, name)
        self._hold({name: slot.held.dequantize(dtype or slot.float_type) for name, slot in slots.items()})
        return self

    def set_weights(self: _Self, w13: AnyWeight, w2: AnyWeight) -> _Self:
        """Takes the whole layer's weights, such as `moe_hal.convert` gives. Frozen parameters stay frozen.

        They are copied to the layer's device and float type; a layer on `meta` takes theirs. Memory-mapped ones that
        need neither stay mapped until a load. Sharded experts copy this rank's part, and never read the rest.
        """
        weights = {"w13": w13, "w2": w2}
        for name, weight in weights.items():
            if not isinstance(weight, QuantizedWeight) and not weight_loading.holds_plain_floats(weight):
                found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
                raise TypeError(f"{name} must be a float tensor or a quantised weight, but is {found}")
            check_shape(name, weight.shape, _LEGENDS[name], self._whole_shape(name))
            if weight.device.type == "meta" and getattr(self, name).device.type != "meta":
                raise ValueError(f"{name} is on the meta device, so it has no values to take")
        self._check_replaceable()
        parts = self._choose_parts(weights)
        self._hold({name: _kept(self._placed(name, part), weights[name]) for name, part in parts.items()})
        return self

    def check_loadable(self, state_dict: Mapping[str, Any], prefix: str) -> dict[WeightSlot, AnyWeight]:
        """Changes nothing. It gives the forms that loading would leave, if any weight is or would be quantised."""
        forms = weight_loading.read_forms(self._slots(prefix), state_dict, self._own_parts)
        for name in BIASES if forms else ():
            if prefix + name in state_dict and (bias := getattr(self, name)) is not None:
                found, shape = state_dict[prefix + name], self._whole_shape(name)
                weight_loading.check_floats(prefix + name, found, _LEGENDS[name], shape, bias.device)
        return forms

    def _run(
        self,
        x: Tensor,
        w13: AnyWeight,
        w2: AnyWeight,
        weights: Tensor,
        ids: Tensor,
        b13: Tensor | None,
        b2: Tensor | None,
        lora13: Lora | None,
        lora2: Lora | None,
        expert_map: Tensor | None = None,
    ) -> Tensor:
        """In one fused call, unless the activation is Python code."""
        gate = self._modules.get("custom_gate")
        run: Any = fused_experts if gate is None else experts_in_steps
        y: Tensor = run(
            x,
            w13,
            w2,
            weights,
            ids,
            activation=self.activation if gate is None else gate,
            b13=b13,
            b2=b2,
            expert_map=expert_map,
            quantize_activations=self.quantize_activations,
            lora13=lora13,
            lora2=lora2,
            device=self.backend,
        )
        return y

    def _check_replaceable(self) -> None:
        """Raises if something, such as a parametrization or FSDP, has a hold on a weight."""
        for name, slot in self._slots().items():
            check_replaceable(slot, name)

    def _choose_parts(self, weights: dict[str, AnyWeight]) -> dict[str, AnyWeight]:
        """What this process is now going to hold of these whole weights."""
        return weights

    def _own_parts(self, forms: dict[WeightSlot, AnyWeight]) -> dict[WeightSlot, AnyWeight]:
        """As `_choose_parts`, but it changes nothing."""
        return forms

    def _check_form_may_change(self, action: str) -> None:
        """Raises where weights cannot be quantised or dequantised in place."""

    def _as_held(self, name: str, tensor: Tensor) -> Tensor:
        """The inverse of `local`, for floats."""
        return tensor

    def _slots(self, prefix: str = "") -> dict[str, WeightSlot]:
        return {prefix + name: _LayerSlot(self, name) for name in WEIGHTS}

    def _hold(self, weights: dict[str, AnyWeight]) -> None:
        replace_weights({(_LayerSlot(self, name),): weight for name, weight in weights.items()})

    def _placed(self, name: str, weight: AnyWeight) -> AnyWeight:
        """`weight` on the device and in the float type of the one that it replaces."""
        device = getattr(self, name).device
        if device.type == "meta":
            return weight
        return weight.to(device, _LayerSlot(self, name).float_type) if isinstance(weight, Tensor) else weight.to(device)

    def _is_quantized(self) -> bool:
        return isinstance(self.w13, StoredWeight) or isinstance(self.w2, StoredWeight)

    def _whole_shape(self, name: str) -> tuple[int, ...]:
        hidden, width = self.hidden_size, self.intermediate_size
        projected = self.activation.projections * width
        sizes = {"w13": (projected, hidden), "w2": (hidden, width), "b13": (projected,), "b2": (hidden,)}
        return (self.num_experts, *sizes[name])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._parameters.items():
            if parameter is not None:
                note_alias(destination[prefix + name], parameter)

    def _take_forms(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Gives the weights the form that they have in `state_dict`, for torch to copy into."""
        float_type = vars(self).pop("assigned_type", None)
        if forms := self.check_loadable(state_dict, prefix):
            parts = self._choose_parts({slot.name: form for slot, form in forms.items()})
            weight_loading.take_forms({slot: parts[slot.name] for slot in forms}, float_type)
            weight_loading.drop_placeholders(self._slots(prefix), state_dict)
        stop_borrowing(self._parameters.get(name) for name in WEIGHTS if prefix + name in state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # 0.1.0 kept these here, and not in each weight.
        float_type, trainable = state.pop("_float_type", None), state.pop("_trainable", {})
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in trainable:
            if isinstance(held := self._modules.get(name), StoredWeight):
                held.float_type, held.trainable = float_type, trainable[name]

    def _draw(self, name: str, bound: float) -> None:
        draw(getattr(self, name), bound)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size})"
        activation = "" if "custom_gate" in self._modules else f", {self.activation}"
        return sizes + activation + (", quantize_activations=True" if self.quantize_activations else "")


class _LayerSlot(WeightSlot):
    takes_subclasses = True

    @property
    def float_type(self) -> torch.dtype:
        # A load with assign=True changes the parameters' type with no cast.
        return next((parameter.dtype for parameter in self.module.parameters(recurse=False)), super().float_type)

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.module._whole_shape(self.name)
        return shape

    @property
    def legend(self) -> str:
        return _LEGENDS[self.name]

    def as_held(self, values: Tensor) -> Tensor:
        held: Tensor = self.module._as_held(self.name, values)
        return held


def _kept(weight: AnyWeight, given: AnyWeight) -> AnyWeight:
    """`weight`, apart from the caller's memory."""
    theirs = [given] if isinstance(given, Tensor) else list(given.tensors().values())
    if isinstance(weight, Tensor):
        return copy_or_borrow(weight, theirs)
    return dataclasses.replace(weight, **{field: copy_or_borrow(t, theirs) for field, t in weight.tensors().items()})
