"""Floats from the whole range of their type: both signs, both zeros, and every size from the smallest to the largest.

Extremes that were drawn blindly would overflow, or drown every other term of their sum. So one factor of a product is
drawn first, and the other is sized to suit it. A *size* is a float64 limit on a value's magnitude.
"""

from collections.abc import Callable

import torch
from torch import Tensor

ZERO_SHARE = 0.12


def largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


def smallest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def ladder(dtype: torch.dtype) -> Tensor:
    """Sizes from the smallest subnormal number to the largest number."""
    low, normal, high = smallest(dtype), torch.finfo(dtype).tiny, largest(dtype)
    rungs = [low, (low * normal) ** 0.5, 4 * normal, normal ** (2 / 3), normal ** (1 / 3), 1]
    return torch.tensor([*rungs, high ** (1 / 3), high ** (2 / 3), high / 64, high], dtype=torch.float64)


def ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float64)


def dealt(choices: Tensor, *shape: int) -> Tensor:
    """The choices in random places, each as often as the others."""
    places = torch.randperm(max(torch.Size(shape).numel(), len(choices)))[: torch.Size(shape).numel()]
    return choices[places % len(choices)].view(shape)


def signs(*shape: int) -> Tensor:
    return torch.randint(0, 2, shape).double() * 2 - 1


def within(sizes: Tensor, dtype: torch.dtype, zero_share: float = ZERO_SHARE) -> Tensor:
    """Values from a quarter of their sizes up. Some are right on them, and some are 0 or -0."""
    shares = (0.25 + torch.rand(sizes.shape)).clamp(max=1) * (torch.rand(sizes.shape) >= zero_share)
    return (sizes.clamp(max=largest(dtype)) * shares * signs(*sizes.shape)).to(dtype)


def sum_sizes(dtype: torch.dtype, depth: int) -> Tensor:
    """Sizes for sums of `depth` terms that must fit `dtype`.

    The fixed ones are where the largest number of a type times its smallest, or times a smallest scale, is one term.
    """
    meetings = depth * torch.tensor([2.0**-19, 2.0**-6, 2.0**-3, 4], dtype=torch.float64)
    return torch.cat((torch.zeros(1), 0.95 * ladder(dtype)[1:], meetings))


def partner(left: Tensor, sums: Tensor) -> Tensor:
    """[len(sums), depth] sizes, whose row o times any row of `left` [n, depth] stays within sums[o].

    Every term counts about equally. A column of zeros is met by infinity, and so by the largest value of a type.
    """
    left = left.double().abs()
    peaks = left.amax(0)
    fullest = (left / peaks).nan_to_num(0).sum(1).max().clamp(min=1)
    return (sums[:, None] / fullest / peaks).nan_to_num(0, posinf=torch.inf)


def _outliers(rows: int, depth: int, dtype: torch.dtype, run: int) -> Tensor:
    """Ordinary values, but for three columns: two with outliers in every other row, and one of zeros."""
    sizes, columns = ones(rows, depth), torch.randperm(depth)[:3]
    sizes[::2, columns[:2]] = ladder(dtype)[[-4, -1]]
    sizes[:, columns[2]] = 0
    return sizes


def _spread(rows: int, depth: int, dtype: torch.dtype, run: int) -> Tensor:
    return dealt(ladder(dtype), -(-depth // run)).repeat_interleave(run)[:depth].expand(rows, depth)


def _lone(rows: int, depth: int, dtype: torch.dtype, run: int) -> Tensor:
    """A last row of zeros, and one value in each of the others, so that results are as extreme as their partners."""
    sizes = torch.eye(depth, dtype=torch.float64)[dealt(torch.arange(depth), rows)]
    sizes[-1] = 0
    return sizes


# The sizes of a product's first factor, from its rows, its depth, its type, and how many columns share a scale.
RANGES: dict[str, Callable[[int, int, torch.dtype, int], Tensor]] = {
    "outliers": _outliers,
    "largest": lambda rows, depth, dtype, run: ones(rows, depth) * largest(dtype),
    "barely_normal": lambda rows, depth, dtype, run: ones(rows, depth) * 4 * torch.finfo(dtype).tiny,
    "smallest": lambda rows, depth, dtype, run: ones(rows, depth) * 2 * smallest(dtype),
    "spread": _spread,
    "lone": _lone,
}


def in_every_range(rows: int, depth: int, dtype: torch.dtype, run: int = 1) -> Tensor:
    """[len(RANGES), rows, depth] first factors."""
    return within(torch.stack([sizes(rows, depth, dtype, run) for sizes in RANGES.values()]), dtype)


def partners(lefts: Tensor, sums: Tensor, count: int) -> Tensor:
    """[E, count, depth] sizes: a `partner` for each of `lefts` [E, n, depth], with `sums` dealt among its rows."""
    return torch.stack([partner(left, dealt(sums, count)) for left in lefts])
