"""How DDP or FSDP makes one gradient of the ranks' gradients, and what sharded experts do to match it.

A wrapper gives each parameter the sum of the ranks' gradients over a divisor, by default their number. Backward gives
an expert the plain sum over the ranks that send it tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_hal.parallel.collectives import used_by_copies


class Convention(NamedTuple):
    """What a wrapper asks of one layer's experts.

    Attributes:
        gradient_scale: The part of the wrapper's division that it does not apply to the experts itself.
        copy_groups: The ranks that hold this same share, where the wrapper does not sum over them.
        dtype: The type that the wrapper would have cast the weights to, had it held them.
    """

    gradient_scale: float = 1.0
    copy_groups: tuple[str, ...] = ()
    dtype: torch.dtype | None = None

    def applied_to(self, part: Tensor) -> Tensor:
        """A rank's part of a parameter, ready for a forward. Its gradient is cast back before it is summed."""
        if self.copy_groups or self.gradient_scale != 1:
            part = used_by_copies(part, self.copy_groups, self.gradient_scale)
        return part if self.dtype is None else part.to(self.dtype)


def applied(convention: Convention | None, part: Any) -> Any:
    return part if convention is None or not isinstance(part, Tensor) else convention.applied_to(part)
