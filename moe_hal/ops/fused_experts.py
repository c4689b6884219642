"""The whole expert block. Its backward keeps the input, the routing and the pre-activation, and no [N, H] tensor."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from moe_hal.backend.contract import ExpertWeights
from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.activation_grad import ACTIVATION_AND_DEVICE, ACTIVATION_GRAD, as_activation
from moe_hal.ops.combine import COMBINE
from moe_hal.ops.gather_rows import GATHER_ROWS, gather_values
from moe_hal.ops.grouped_gemm import GROUPED_GEMM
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
    training = is_grad_enabled() and _any_requires_grad(x, up[0], down[0], weights, b13, b2)
    result = FUSED_EXPERTS(x, weights, ids, expert_map, training, *up, *down, *rest)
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
    inputs = (
        x,
        ExpertWeights._make((w13, w2, b13, b2, activation)),
        factors,
        chosen,
        checks.as_expert_map(expert_map, x),
    )
    if keep:
        return Call("fused_experts", (*inputs, out, preactivation), (out, preactivation))
    return Call("fused_experts", (*inputs, out, None), (out,), unused=(preactivation,))


def _flops(x: Any, weights: Any, ids: Any, *rest: Any, out_shape: Any) -> int:
    rows = out_shape[1][1]
    return int(2 * ids[0] * ids[1] * x[1] * (rows + rows // Activation(rest[14]).projections))


def _save(given: Values, out: Tensor, preactivation: Tensor) -> dict[str, Any]:
    reads_input = "w13" in given.wanted or not given.keep_preactivation
    return vars(given) | {"x": given.x if reads_input else None, "preactivation": preactivation}


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    wanted, device, top_k = kept.wanted, kept.device, kept.ids.shape[1]
    w13, w2 = kept_weight(kept, "w13"), kept_weight(kept, "w2")
    order, offsets, slots = SORT_ROUTES(kept.ids, kept.expert_map, kept.w13.shape[0], device)
    preactivation = kept.preactivation
    if not kept.keep_preactivation:  # The call was traced with no gradient in view, as an exported program may be.
        rows = GATHER_ROWS(kept.x, order, top_k, device)
        preactivation = GROUPED_GEMM(rows, offsets, kept.b13, False, False, *w13, device, kept.quantize_activations)
        del rows

    grad_rows = GATHER_ROWS(grad, order, top_k, device)
    row_weights = gather_values(kept.weights.to(sum_dtype(grad.dtype)), order, device)
    activation = kept.kind, kept.clamp, kept.interleaved, device, kept.alpha, kept.beta
    grad_preactivation, weighted_hidden, grad_row_weights = ACTIVATION_GRAD(
        preactivation, GROUPED_GEMM(grad_rows, offsets, None, True, False, *w2, device, False), row_weights, *activation
    )

    found = {}
    if "weights" in wanted:
        if kept.b2 is not None:
            b2 = kept.b2.to(grad.dtype)[:, None], None, None, "dense", (0, 0, 1)
            through_bias = GROUPED_GEMM(grad_rows, offsets, None, False, True, *b2, device, False)
            grad_row_weights = grad_row_weights + through_bias[:, 0]
        found["weights"] = gather_values(grad_row_weights, slots, device)
    if "w2" in wanted:
        found["w2"] = weight_grad(grad_rows, weighted_hidden, offsets, device, transposed=is_transposed(kept.w2))
    if "b2" in wanted:
        found["b2"] = sum_runs(grad_rows, row_weights, offsets, device, wide=True)
    del grad_rows, weighted_hidden  # So that only one [N, H] tensor is alive at a time.
    if "x" in wanted:
        rows = GROUPED_GEMM(grad_preactivation, offsets, None, True, False, *w13, device, False)
        found["x"] = COMBINE(rows, slots, None, device)
        del rows
    if "w13" in wanted:
        rows = GATHER_ROWS(kept.x, order, top_k, device)
        found["w13"] = weight_grad(grad_preactivation, rows, offsets, device, transposed=is_transposed(kept.w13))
    if "b13" in wanted:
        found["b13"] = sum_runs(grad_preactivation, None, offsets, device, wide=True)
    return found


FUSED_EXPERTS = Op(
    "fused_experts(Tensor x, Tensor weights, Tensor ids, Tensor? expert_map, bool keep_preactivation, "
    f"{weight_schema('w13')}, {weight_schema('w2')}, Tensor? b13, Tensor? b2, {ACTIVATION_AND_DEVICE}, "
    "bool quantize_activations=False) -> (Tensor, Tensor)",
    _validate,
    _flops,
)
FUSED_EXPERTS.differentiate(_save, _backward)
