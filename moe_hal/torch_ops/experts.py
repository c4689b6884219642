"""The `fused_experts` op. Its backward keeps the input, the routing and the pre-activation, and no [N, H] tensor."""

from typing import Any, NamedTuple

from torch import Tensor

from moe_hal.backend.contract import ExpertWeights
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.memory import empty
from moe_hal.options import Activation
from moe_hal.torch_ops.gemm import is_transposed, multiply, sum_runs, weight_grad
from moe_hal.torch_ops.layout import combine, gather_rows, gather_values, sort_routes
from moe_hal.torch_ops.library import define, differentiate, flatten, unflatten, weight_schema
from moe_hal.weights.operand import Weight

_ACTIVATION_SCHEMA = "str kind, float? clamp, bool interleaved"


class _Call(NamedTuple):
    """The op's arguments, with the experts put together again."""

    x: Tensor
    weights: Tensor
    ids: Tensor
    expert_map: Tensor | None
    keep_preactivation: bool
    experts: ExpertWeights


def apply_experts(
    x: Tensor, experts: ExpertWeights, weights: Tensor, ids: Tensor, expert_map: Tensor | None, keep: bool, device: str
) -> Tensor:
    """Calls the op. `keep` says that a backward may follow, for which the pre-activation is worth keeping."""
    w13, w2, b13, b2, activation = experts
    flat = (*flatten(w13), *flatten(w2), b13, b2, *_flatten_activation(activation))
    result: Tensor = fused_experts(x, weights, ids, expert_map, keep, *flat, device)[0]
    return result


def _flatten_activation(activation: Activation) -> tuple[str, float | None, bool]:
    """`define` wants `device` last, so alpha and beta follow the kind in its string where they are not the usual."""
    numbers = "" if activation.name == activation.kind else f" {float(activation.alpha)} {float(activation.beta)}"
    return activation.kind + numbers, activation.clamp, activation.interleaved


def _unflatten_activation(words: str, clamp: float | None, interleaved: bool) -> Activation:
    kind, *numbers = words.split()
    return Activation(kind, clamp, interleaved, *map(float, numbers))


def _parse(x: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None, keep: bool, *flat: Any) -> _Call:
    activation = _unflatten_activation(*flat[12:])
    experts = ExpertWeights(unflatten(*flat[:5]), unflatten(*flat[5:10]), flat[10], flat[11], activation)
    return _Call(x, weights, ids, expert_map, keep, experts)


def _outputs(
    x: Tensor, weights: Tensor, ids: Tensor, expert_map: object, keep: bool, w13: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return empty(x.shape, x.dtype, x.device), empty((ids.numel() if keep else 0, w13.shape[1]), x.dtype, x.device)


def _run(kernels: Dispatcher, results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    x, weights, ids, expert_map, keep, experts = _parse(*arguments)
    kernels.fused_experts(x, experts, weights, ids, expert_map, results[0], results[1] if keep else None)


def _save(ctx: Any, results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    ctx.mark_non_differentiable(results[1])
    ctx.set_materialize_grads(False)
    kept = arguments[4]
    if kept and "w13" not in ctx.wanted:  # Nothing else reads the input.
        arguments = (None, *arguments[1:])
    ctx.is_tensor = [isinstance(argument, Tensor) for argument in arguments]
    ctx.others = [argument for argument in arguments if not isinstance(argument, Tensor)]
    ctx.save_for_backward(results[1], *(argument for argument in arguments if isinstance(argument, Tensor)))


def _restore(ctx: Any) -> tuple[Tensor, _Call]:
    tensors, others = iter(ctx.saved_tensors), iter(ctx.others)
    return next(tensors), _parse(*(next(tensors if is_tensor else others) for is_tensor in ctx.is_tensor))


def _backward(ctx: Any, grad: Tensor | None, _: object) -> dict[str, Tensor]:
    if grad is None:
        return {}
    preactivation, (x, weights, ids, expert_map, kept, (w13, w2, b13, b2, activation)) = _restore(ctx)
    wanted, device, top_k = ctx.wanted, ctx.device, ids.shape[1]
    order, offsets, slots = sort_routes(ids, expert_map, w13.shape[0], device)
    if not kept:  # The call was traced with no gradient in view, as an exported program may be.
        preactivation = multiply(gather_rows(x, order, top_k, device), w13, offsets, device, bias=b13)

    grad_rows = gather_rows(grad, order, top_k, device)
    row_weights = gather_values(weights, order, device)
    grad_preactivation, weighted_hidden, grad_row_weights = activation_grad(
        preactivation,
        multiply(grad_rows, w2, offsets, device, untransposed=True),
        row_weights,
        *_flatten_activation(activation),
        device,
    )

    found = {}
    if "weights" in wanted:
        if b2 is not None:
            bias_as_weight = Weight("dense", b2.to(grad.dtype)[:, None])
            grad_row_weights = grad_row_weights + multiply(grad_rows, bias_as_weight, offsets, device, wide=True)[:, 0]
        found["weights"] = gather_values(grad_row_weights, slots, device)
    if "w2" in wanted:
        found["w2"] = weight_grad(grad_rows, weighted_hidden, offsets, device, transposed=is_transposed(w2.data))
    if "b2" in wanted:
        found["b2"] = sum_runs(grad_rows, row_weights, offsets, device, wide=True)
    del grad_rows, weighted_hidden  # So that only one [N, H] tensor is alive at a time.
    if "x" in wanted:
        found["x"] = combine(multiply(grad_preactivation, w13, offsets, device, untransposed=True), slots, None, device)
    if "w13" in wanted:
        rows = gather_rows(x, order, top_k, device)
        found["w13"] = weight_grad(grad_preactivation, rows, offsets, device, transposed=is_transposed(w13.data))
    if "b13" in wanted:
        found["b13"] = sum_runs(grad_preactivation, None, offsets, device, wide=True)
    return found


fused_experts = define(
    "fused_experts(Tensor x, Tensor weights, Tensor ids, Tensor? expert_map, bool keep_preactivation, "
    f"{weight_schema('w13')}, {weight_schema('w2')}, Tensor? b13, Tensor? b2, {_ACTIVATION_SCHEMA}, str device) "
    "-> (Tensor, Tensor)",
    _outputs,
    _run,
)
differentiate(fused_experts, _save, _backward)


def _activation_grad_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(empty(tensor.shape, tensor.dtype, tensor.device) for tensor in arguments[:3])


def _run_activation_grad(kernels: Dispatcher, results: tuple[Tensor, ...], *arguments: Any) -> None:
    kernels.fused_activation_grad(*arguments[:3], _unflatten_activation(*arguments[3:]), *results)


activation_grad = define(
    f"activation_grad(Tensor preactivation, Tensor grad_hidden, Tensor weights, {_ACTIVATION_SCHEMA}, str device) "
    "-> (Tensor, Tensor, Tensor)",
    _activation_grad_outputs,
    _run_activation_grad,
)
