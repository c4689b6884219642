"""The whole expert block. Its backward keeps the input, the routing and the pre-activation, and no [N, H] tensor."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from moe_hal.backend.contract import ExpertWeights
from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.activation_grad import ACTIVATION_AND_DEVICE, ACTIVATION_GRAD, as_activation
from moe_hal.ops.combine import COMBINE
from moe_hal.ops.gather_rows import GATHER_ROWS, gather_values
from moe_hal.ops.grouped_gemm import GROUPED_GEMM
from moe_hal.ops.lora import NO_LORA, LoraInBackward, as_lora, lora_arguments, lora_flops, lora_schema
from moe_hal.ops.op import Op, Values
from moe_hal.ops.plans import Call, Output
from moe_hal.ops.sort_routes import SORT_ROUTES
from moe_hal.ops.weight_arguments import (
    as_bias,
    as_weight,
    is_transposed,
    kept_weight,
    weight_arguments,
    weight_schema,
)
from moe_hal.ops.weight_grad import sum_runs, weight_grad
from moe_hal.options import Activation
from moe_hal.reference.formulas import sum_dtype
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.lora import Lora

_ALPHA, _BETA = Activation.alpha, Activation.beta


def fused_experts(
    x: Tensor,
    w13: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str | Activation = "silu",
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    expert_map: Tensor | None = None,
    quantize_activations: bool = False,
    lora13: Lora | None = None,
    lora2: Lora | None = None,
    recompute: bool = False,
    device: Device = None,
) -> Tensor:
    """Gives y[t] = Σ_k weights[t, k] · (w2_e · act(w13_e · x[t] + b13_e) + b2_e), where e = ids[t, k].

    Args:
        x: [T, H].
        w13: [E, 2I, H] with the gate rows first, or [E, I, H] for an activation with no gate.
        w2: [E, H, I]. Either weight may have any strides, or be quantised.
        weights: [T, K], in any float type.
        ids: [T, K], in any integer type; -1 adds nothing.
        activation: An `Activation`, or its kind.
        b13: [E, 2I] or [E, I], in any float type.
        b2: [E, H].
        expert_map: Global id to local id, or -1 for elsewhere. `ids` are then global, and the weights local.
        quantize_activations: Lets the backend round the input rows of each quantised weight's GEMM to 8 bits.
            Backward treats that rounding as the identity.
        lora13: Makes `w13` act as w13 + scale · b · a. Its own products never get 8-bit rows.
        lora2: Does the same for `w2`, at any rank.
        recompute: Keep no pre-activation for backward, which then runs the first GEMM again.
    """
    if _is_any_autocast_enabled():
        x = checks.autocast("x", x)
    up, down = weight_arguments("w13", w13), weight_arguments("w2", w2)
    name = "" if device is None else checks.device_name(device)
    rounding = quantize_activations is not False and checks.check_flag("quantize_activations", quantize_activations)
    rest: tuple[object, ...]
    if type(activation) is str or not isinstance(activation, Activation):
        rest = b13, b2, activation, None, False, name, _ALPHA, _BETA, rounding
    else:
        rest = (
            b13,
            b2,
            activation.kind,
            activation.clamp,
            activation.interleaved,
            name,
            activation.alpha,
            activation.beta,
            rounding,
        )
    first = NO_LORA if lora13 is None else lora_arguments("lora13", lora13)
    second = NO_LORA if lora2 is None else lora_arguments("lora2", lora2)
    training = is_grad_enabled() and _any_requires_grad(x, up[0], down[0], weights, b13, b2, *first[:2], *second[:2])
    keep = training and not checks.check_flag("recompute", recompute)
    result = FUSED_EXPERTS(x, weights, ids, expert_map, keep, *up, *down, *rest, *first, *second)
    return result[0] if type(result) is tuple else result  # type: ignore[no-any-return]


def _any_requires_grad(*arguments: object) -> bool:
    return any(getattr(each, "requires_grad", False) for each in arguments)


def _validate(x: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None, keep: bool, *rest: Any) -> Call:
    checks.check_floats("x", x, "[T, H]", (None, None))
    (tokens, hidden), activation, rounding = x.shape, as_activation(*rest[12:18]), rest[18]
    w2 = as_weight("w2", rest[5:10], "[E, H, I]", (None, hidden, None), x, rounding)
    experts, rows, legend = w2.shape[0], activation.projections * w2.shape[2], "2I" if activation.gated else "I"
    w13 = as_weight("w13", rest[:5], f"[E, {legend}, H]", (experts, rows, hidden), x, rounding)
    b13 = as_bias("b13", rest[10], f"[E, {legend}]", (experts, rows), x)
    b2 = as_bias("b2", rest[11], "[E, H]", (experts, hidden), x)
    chosen = checks.as_ids("ids", ids, "[T, K]", (tokens, None), x)
    factors = checks.as_wide_floats("weights", weights, "[T, K]", ids.shape, x)
    out, preactivation = Output(x.shape, x.dtype), Output((ids.numel() if keep else 0, rows), x.dtype)
    lora13 = as_lora("lora13", rest[19:22], w13.shape, (legend, "H"), x)
    lora2 = as_lora("lora2", rest[22:25], w2.shape, ("H", "I"), x)
    kernel, adapters = ("fused_lora_experts", (lora13, lora2)) if lora13 or lora2 else ("fused_experts", ())
    inputs = (
        x,
        ExpertWeights._make((w13, w2, b13, b2, activation)),
        *adapters,
        factors,
        chosen,
        checks.as_expert_map(expert_map, x),
    )
    if keep:
        return Call(kernel, (*inputs, out, preactivation), (out, preactivation))
    return Call(kernel, (*inputs, out, None), (out,), unused=(preactivation,))


def _flops(x: Any, weights: Any, ids: Any, *rest: Any, out_shape: Any) -> int:
    routes, rows = ids[0] * ids[1], out_shape[1][1]
    adapters = *rest[21:], *(None,) * 5  # Torch leaves out trailing defaults.
    low_rank = lora_flops(routes, *adapters[:2]) + lora_flops(routes, *adapters[3:5])
    return int(2 * routes * x[1] * (rows + rows // Activation(rest[14]).projections)) + low_rank


def _save(given: Values, out: Tensor, preactivation: Tensor) -> dict[str, Any]:
    reads_input = given.wanted & {"w13", "lora13_a", "lora13_b"} or not given.keep_preactivation
    return vars(given) | {"x": given.x if reads_input else None, "preactivation": preactivation}


class _Backward:
    """Goes back through the second GEMM and then the first, so that only one [N, H] tensor is alive at a time."""

    def __init__(self, kept: Values, dtype: torch.dtype) -> None:
        self.kept, self.wanted, self.device = kept, kept.wanted, kept.device
        self.order, self.offsets, self.slots = SORT_ROUTES(kept.ids, kept.expert_map, kept.w13.shape[0], kept.device)
        self.lora13 = None if kept.lora13_a is None else LoraInBackward(kept, "lora13", self.offsets, dtype)
        self.lora2 = None if kept.lora2_a is None else LoraInBackward(kept, "lora2", self.offsets, dtype)
        self.found: dict[str, Tensor] = {}

    def preactivation(self) -> Any:
        """For a call that kept none: it was asked not to, or traced with no gradient in view, as for an export."""
        kept = self.kept
        rows, w13 = self._rows_of(kept.x), kept_weight(kept, "w13")
        result = GROUPED_GEMM(rows, self.offsets, kept.b13, False, False, *w13, self.device, kept.quantize_activations)
        return result if self.lora13 is None else result + self.lora13.update(rows)

    def through_down(self, grad: Tensor, preactivation: Tensor) -> Any:
        """Gives the pre-activation's gradient."""
        kept, wanted, offsets, device, lora = self.kept, self.wanted, self.offsets, self.device, self.lora2
        grad_rows = self._rows_of(grad)
        row_weights = gather_values(kept.weights.to(sum_dtype(grad.dtype)), self.order, device)
        grad_hidden = self._rows_grad(grad_rows, "w2")
        if lora is not None:
            reduced_grad = lora.reduce_grad(grad_rows)
            grad_hidden += lora.rows_grad(reduced_grad)
        activation = kept.kind, kept.clamp, kept.interleaved, device, kept.alpha, kept.beta
        grad_preactivation, weighted_hidden, grad_row_weights = ACTIVATION_GRAD(
            preactivation, grad_hidden, row_weights, *activation
        )
        del grad_hidden

        if "weights" in wanted:
            if kept.b2 is not None:
                b2 = kept.b2.to(grad.dtype)[:, None], None, None, "dense", (0, 0, 1)
                through_bias = GROUPED_GEMM(grad_rows, offsets, None, False, True, *b2, device, False)
                grad_row_weights = grad_row_weights + through_bias[:, 0]
            self.found["weights"] = gather_values(grad_row_weights, self.slots, device)
        if "w2" in wanted:
            self._weight_grad("w2", grad_rows, weighted_hidden)
        if "b2" in wanted:
            self.found["b2"] = sum_runs(grad_rows, row_weights, offsets, device, wide=True)
        if lora is not None:
            self.found |= lora.factor_grads(weighted_hidden, grad_rows, reduced_grad)
        return grad_preactivation

    def through_up(self, grad: Tensor) -> None:
        wanted, device, lora = self.wanted, self.device, self.lora13
        if lora is not None and (lora.wanted or "x" in wanted):
            reduced_grad = lora.reduce_grad(grad)
        if "x" in wanted:
            self.found["x"] = COMBINE(self._rows_grad(grad, "w13"), self.slots, None, device)
            if lora is not None:
                self.found["x"] += COMBINE(lora.rows_grad(reduced_grad), self.slots, None, device)
        if "w13" in wanted or (lora is not None and lora.wanted):
            rows = self._rows_of(self.kept.x)
            if "w13" in wanted:
                self._weight_grad("w13", grad, rows)
            if lora is not None and lora.wanted:
                self.found |= lora.factor_grads(rows, grad, reduced_grad)
        if "b13" in wanted:
            self.found["b13"] = sum_runs(grad, None, self.offsets, device, wide=True)

    def _rows_of(self, tokens: Tensor) -> Tensor:
        rows: Tensor = GATHER_ROWS(tokens, self.order, self.kept.ids.shape[1], self.device)
        return rows

    def _rows_grad(self, grad: Tensor, name: str) -> Tensor:
        weight = kept_weight(self.kept, name)
        result: Tensor = GROUPED_GEMM(grad, self.offsets, None, True, False, *weight, self.device, False)
        return result

    def _weight_grad(self, name: str, grad: Tensor, rows: Tensor) -> None:
        transposed = is_transposed(getattr(self.kept, name))
        self.found[name] = weight_grad(grad, rows, self.offsets, self.device, transposed=transposed)


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    backward = _Backward(kept, grad.dtype)
    preactivation = kept.preactivation if kept.keep_preactivation else backward.preactivation()
    backward.through_up(backward.through_down(grad, preactivation))
    return backward.found


FUSED_EXPERTS = Op(
    "fused_experts(Tensor x, Tensor weights, Tensor ids, Tensor? expert_map, bool keep_preactivation, "
    f"{weight_schema('w13')}, {weight_schema('w2')}, Tensor? b13, Tensor? b2, {ACTIVATION_AND_DEVICE}, "
    f"bool quantize_activations=False, {lora_schema('lora13')}, {lora_schema('lora2')}) -> (Tensor, Tensor)",
    _validate,
    _flops,
)
FUSED_EXPERTS.differentiate(_save, _backward)
