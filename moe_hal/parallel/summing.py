"""Sums gradients over ranks, and knows which are sums already, so that none is summed twice or used before it is."""

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor

from moe_hal.layers.steps import Note
from moe_hal.parallel.agreement import fingerprint

Groups = list[distributed.ProcessGroup]

# On a gradient that `Summed` has emptied, its version then. `autograd.grad` adds nothing, and leaves it so.
_EMPTIED_AT = "_moe_hal_emptied_at"


class Summed(Note):
    """This parameter's gradient is the sum, on all ranks.

    When backward adds to it again, only the first rank keeps it, so that the next sum counts it exactly once.
    """

    def __init__(self, parameter: Tensor, keeps: bool) -> None:
        super().__init__(parameter)
        self.parameter, self.keeps = parameter, keeps

    def __call__(self, _: object = None) -> None:
        self.remove()
        if not self.keeps and self.parameter.grad is not None:
            setattr(self.parameter.grad, _EMPTIED_AT, local(self.parameter.grad).zero_()._version)


def is_partial(parameter: Tensor) -> bool:
    """Zeros need no sum, unless they stand in for one. Torch's `get_state_dict` takes a step with them."""
    if parameter.grad is None or Summed.on(parameter):
        return False
    grad = local(parameter.grad)
    return getattr(parameter.grad, _EMPTIED_AT, None) == grad._version or bool(grad.any())


def local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sum_over(groups: Groups, parameters: list[nn.Parameter], device: torch.device) -> None:
    if not groups or not parameters:
        return
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    survey = torch.tensor([_survey(parameter) for parameter in parameters], device=device)
    for group in groups:
        distributed.all_reduce(survey, distributed.ReduceOp.MAX, group)

    grads = []
    for parameter, (used, reached, highest, minus_lowest) in zip(parameters, survey.tolist(), strict=True):
        # With no backward since the last sum, gradients that differ between ranks were set by hand, and are parts.
        if not used or (not reached and highest == -minus_lowest):
            continue
        if note := Summed.on(parameter):
            note() if reached else note.remove()
        if parameter.grad is None:  # Only other ranks used it. One that none used keeps its None.
            parameter.grad = torch.zeros_like(parameter)
        grads.append(local(parameter.grad))
    for group in groups:
        for work in [distributed.all_reduce(grad, group=group, async_op=True) for grad in grads]:
            work.wait()

    for parameter in parameters:
        if parameter.grad is not None and not Summed.on(parameter):
            Summed(parameter, keeps=not any(group.rank() for group in groups))


def _survey(parameter: Tensor) -> tuple[float, float, float, float]:
    """Whether it has a gradient, whether that is new, and for an old one, a value by which ranks can compare it."""
    if parameter.grad is None or not Summed.on(parameter):
        return float(parameter.grad is not None), float(parameter.grad is not None), 0.0, 0.0
    value = float(fingerprint(local(parameter.grad)) % 2**24)  # fp32 holds it exactly.
    return 1.0, 0.0, value, -value
