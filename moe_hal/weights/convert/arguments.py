"""What the converters share."""

from torch import Tensor


class NoExactFormError(ValueError):
    """The values are known, but none of our weight types holds them."""


def with_expert_axis(name: str, tensor: Tensor, legend: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {legend}, but is {type(tensor).__name__}")
    if tensor.ndim not in (2, 3):
        raise ValueError(f"{name} must have shape {legend}, with or without E in front, but has {list(tensor.shape)}")
    return tensor.detach() if tensor.ndim == 3 else tensor.detach()[None]


def by_matrix_or_row(name: str, scale: Tensor, experts: int, rows: int) -> Tensor:
    """Scales that whole rows share, in any shape, as [E, 1, 1] or [E, out, 1]."""
    if scale.numel() == 1:
        return scale.detach().reshape(1, 1, 1).repeat(experts, 1, 1)
    if scale.numel() not in (experts, experts * rows):
        raise ValueError(f"{name} must have one value a matrix or row, but has shape {list(scale.shape)}")
    return scale.detach().reshape(experts, 1 if scale.numel() == experts else rows, 1)
