"""What whole and sharded experts have in common: weights that may leave their float form and come back to it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from moe_hal.ops.checks import check_shape
from moe_hal.options import Activation
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.quantize import quantize
from moe_hal.weights.stored import StoredWeight, replace_weight, unwrap
from moe_hal.weights.stored_form import entries_of, read_stored

AnyWeight = Tensor | QuantizedWeight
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

    `w13` and `w2` are each a parameter or, once quantised, a frozen `StoredWeight`. For that, it remembers the type,
    through casts too, and the trainability that it would have as a parameter. `load_state_dict` gives them the form
    that it finds, so a quantised checkpoint loads into a freshly built layer.
    """

    w13: nn.Parameter | StoredWeight
    w2: nn.Parameter | StoredWeight
    b13: nn.Parameter | None
    b2: nn.Parameter | None

    def __init__(
        self, hidden_size: int, intermediate_size: int, num_experts: int, activation: Activation, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.hidden_size, self.intermediate_size, self.num_experts = hidden_size, intermediate_size, num_experts
        self.activation = activation
        self._float_type = dtype
        self._trainable = dict.fromkeys(WEIGHTS, True)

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
        rounded = [quantize(self.local(n), format, group_size=group_size, zero_points=zero_points) for n in WEIGHTS]
        for name, weight in zip(WEIGHTS, rounded, strict=True):
            self._hold(name, weight)
        return self

    def dequantize(self: _Self, dtype: torch.dtype | None = None) -> _Self:
        """Turns quantised weights back into parameters, of the layer's float type unless `dtype` is given.

        They are trainable if they were before.
        """
        self._check_form_may_change("dequantize")
        for name in WEIGHTS:
            if isinstance(weight := self.local(name), QuantizedWeight):
                self._hold(name, weight.dequantize(dtype or self._dtype()))
        return self

    def set_weights(self: _Self, w13: AnyWeight, w2: AnyWeight) -> _Self:
        """Takes the whole layer's weights, such as `moe_hal.convert` gives. Frozen parameters stay frozen.

        They are copied only to reach the layer's device and float type; a layer on `meta` takes them as they are.
        Sharded experts copy this rank's part, and never read the rest of a memory-mapped checkpoint.
        """
        weights = {"w13": w13, "w2": w2}
        for name, weight in weights.items():
            if not isinstance(weight, QuantizedWeight) and not _holds_plain_floats(weight):
                found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
                raise TypeError(f"{name} must be a float tensor, Fp8Weight, Int4Weight or Mxfp4Weight, but is {found}")
            self._check_whole_shape(name, weight.shape)
        placed = {name: self._placed(name, part) for name, part in self._choose_parts(weights).items()}
        for name, part in placed.items():
            self._hold(name, part)
        return self

    def _choose_parts(self, weights: dict[str, AnyWeight]) -> dict[str, AnyWeight]:
        """What this process is now going to hold of these whole weights."""
        return weights

    def _check_form_may_change(self, action: str) -> None:
        """Raises where weights cannot be quantised or dequantised in place."""

    def _as_held(self, name: str, tensor: Tensor) -> Tensor:
        """The inverse of `local`, for floats."""
        return tensor

    def _hold(self, name: str, weight: AnyWeight) -> None:
        if isinstance(current := getattr(self, name), Tensor):
            self._float_type, self._trainable[name] = current.dtype, current.requires_grad
        if isinstance(weight, QuantizedWeight):
            replace_weight(self, name, StoredWeight(weight))
        else:
            replace_weight(self, name, nn.Parameter(self._as_held(name, weight), self._trainable[name]))

    def _placed(self, name: str, weight: AnyWeight) -> AnyWeight:
        """`weight` on the device and in the float type of the one that it replaces."""
        device = getattr(self, name).device
        if device.type == "meta":
            return weight
        return weight.to(device, self._dtype()) if isinstance(weight, Tensor) else weight.to(device)

    def _dtype(self) -> torch.dtype:
        return next((parameter.dtype for parameter in self.parameters(recurse=False)), self._float_type)

    def _is_quantized(self) -> bool:
        return isinstance(self.w13, StoredWeight) or isinstance(self.w2, StoredWeight)

    def _whole_shape(self, name: str) -> tuple[int, ...]:
        hidden, width = self.hidden_size, self.intermediate_size
        projected = self.activation.projections * width
        sizes = {"w13": (projected, hidden), "w2": (hidden, width), "b13": (projected,), "b2": (hidden,)}
        return (self.num_experts, *sizes[name])

    def _check_whole_shape(self, name: str, shape: tuple[int, ...], prefix: str = "") -> None:
        check_shape(prefix + name, shape, _LEGENDS[name], self._whole_shape(name))

    @torch.inference_mode(False)  # Loading copies values, and must not leave inference tensors in the layer.
    def _take_forms(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Gives the weights the form that they have in `state_dict`, for torch to copy into."""
        forms: dict[str, AnyWeight] = {}
        for name in WEIGHTS:
            if stored := entries_of(state_dict, prefix + name):
                forms[name] = read_stored({key: _blank(key, found) for key, found in stored.items()}, prefix + name)
                self._check_whole_shape(name, forms[name].shape, prefix)
        if not forms and not self._is_quantized():
            return
        # A new form is uninitialised, so nothing may fail between taking it and filling it.
        for name in (*WEIGHTS, *BIASES):
            if prefix + name in state_dict and getattr(self, name) is not None:
                self._check_loadable(name, state_dict[prefix + name], prefix)
                if name in WEIGHTS:
                    forms.setdefault(name, torch.empty(self._whole_shape(name), device="meta"))
        if forms:
            for name, form in self._choose_parts(forms).items():
                self._make_room(name, form)

    def _check_loadable(self, name: str, found: Any, prefix: str) -> None:
        key = prefix + name
        if not _holds_plain_floats(found):
            raise TypeError(f"{key} must be a float tensor, but is {getattr(found, 'dtype', type(found).__name__)}")
        if found.is_meta and getattr(self, name).device.type != "meta":
            raise ValueError(f"{key} is on the meta device, so it has no values to load")
        self._check_whole_shape(name, found.shape, prefix)

    def _make_room(self, name: str, form: AnyWeight) -> None:
        """Keeps a weight that has this form already, since graphs may hold its address."""
        current = getattr(self, name)
        if isinstance(form, QuantizedWeight):
            if not (isinstance(current, StoredWeight) and current.has_form_of(form)):
                self._hold(name, StoredWeight(form).to_empty(device=current.device).unwrap())
        elif isinstance(current, StoredWeight):
            self._hold(name, torch.empty(form.shape, dtype=self._dtype(), device=current.device))

    def _draw(self, name: str, bound: float) -> None:
        nn.init.uniform_(getattr(self, name), -bound, bound)

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        self._float_type = fn(torch.empty(0, dtype=self._dtype(), device=self.w13.device)).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size}), {self.activation}"


def _blank(key: str, found: Any) -> Any:
    """A plain tensor with the whole shape of what may be a DTensor. Only a layout's values tell the form."""
    if key == "layout" or not isinstance(found, Tensor):
        return found
    return torch.empty(found.shape, dtype=found.dtype, device="meta")


def _holds_plain_floats(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.element_size() > 1
