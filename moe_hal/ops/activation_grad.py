"""The elementwise step between the GEMMs of the experts' backward."""

from typing import Any

from torch import Tensor

from moe_hal.ops import checks
from moe_hal.ops.op import Op
from moe_hal.ops.plans import Call, Output
from moe_hal.options import Activation

# An `Activation`'s fields, around the argument that was last before alpha and beta were added.
ACTIVATION_AND_DEVICE = (
    "str kind, float? clamp, bool interleaved, str device, "
    f"float alpha={Activation.alpha}, float beta={Activation.beta}"
)


def as_activation(kind: str, clamp: float | None, interleaved: bool, device: str, *alpha_and_beta: float) -> Activation:
    return Activation(kind, clamp, interleaved, *alpha_and_beta)


def _validate(preactivation: Tensor, grad_hidden: Tensor, weights: Tensor, *rest: Any) -> Call:
    activation = as_activation(*rest)
    checks.check_floats("grad_hidden", grad_hidden, "[N, I]", (None, None))
    count, width = grad_hidden.shape
    sizes = count, activation.projections * width
    checks.check_floats("preactivation", preactivation, "[N, 2I]", sizes, grad_hidden, same_type=True)
    factors = checks.as_wide_floats("weights", weights, "[N]", (count,), grad_hidden)
    dtype = grad_hidden.dtype
    outputs = Output(sizes, dtype), Output((count, width), dtype), Output((count,), factors.dtype)
    return Call("fused_activation_grad", (preactivation, grad_hidden, factors, activation, *outputs), outputs)


ACTIVATION_GRAD = Op(
    f"activation_grad(Tensor preactivation, Tensor grad_hidden, Tensor weights, {ACTIVATION_AND_DEVICE}) "
    "-> (Tensor, Tensor, Tensor)",
    _validate,
)
