"""What the losses need of a router's logits. These are plain torch, and reach no kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from moe_hal.backend.selection import Device, backend_for
from moe_hal.ops import checks
from moe_hal.ops.route import check_score
from moe_hal.reference.formulas import widen
from moe_hal.storage import check_storage

# Below this, log(softplus(x)) equals x to float64's precision, and further down softplus underflows.
_SOFTPLUS_TAIL = -40.0


def router_probs(
    logits: Tensor, *, score: str = "softmax", mask: Tensor | None = None, device: Device = None
) -> Tensor:
    """The fp32 scores of `logits` [T, E], divided by each row's sum. Rows where `mask` [T] is false are 0."""
    check_score(score)
    logits, real = _without_padding(logits, mask, device)
    # Normalising the logarithms keeps a row's sum at 1 even when every score underflows.
    if score == "sigmoid":
        logits = functional.logsigmoid(logits)
    elif score == "sqrtsoftplus":
        body = functional.softplus(logits.clamp(min=_SOFTPLUS_TAIL)).log()
        logits = 0.5 * torch.where(logits < _SOFTPLUS_TAIL, logits, body)
    return torch.where(real[:, None], logits.softmax(1), 0)


def z_loss(logits: Tensor, *, mask: Tensor | None = None, device: Device = None) -> Tensor:
    """The mean of logsumexp(logits)² over the rows where `mask` is true, and 0 if there are none."""
    logits, real = _without_padding(logits, mask, device)
    return torch.where(real, logits.logsumexp(1).square(), 0).sum() / real.sum().clamp(min=1)


def _without_padding(logits: Tensor, mask: Tensor | None, device: Device) -> tuple[Tensor, Tensor]:
    """The widened logits with padding rows zeroed, since a NaN there would reach the gradient; and the real rows."""
    checks.check_floats("logits", logits, "[T, E]", (None, None))
    check_storage("logits", logits)
    if device is not None and not torch.compiler.is_compiling():
        backend_for(checks.device_name(device), logits.device)
    if mask is None:
        return widen(logits), logits.new_ones(logits.shape[0], dtype=torch.bool)
    mask = checks.as_mask(mask, logits.shape[0], logits).value()
    return torch.where(mask[:, None], widen(logits), 0), mask
