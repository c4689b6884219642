"""How near a result must be to the oracle's. Nothing that a backend declares reaches these numbers."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.conformance.kit.fences import bits
from moe_hal.conformance.kit.trees import named_tensors

ROW_BOUNDS = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5}
# Times Σ|a·b|. It leaves room for any order of summation, and for matrix units that truncate as they add. TF32
# inputs, or one partial sum kept in 16 bits, miss it by far.
SUM_BOUND = 32 * 2.0**-24


def assert_equal(got: Tensor, expected: Any, name: str = "result") -> None:
    """Every element is exact. `expected` is a tensor, a nested list, or one number for all."""
    expected = _shaped_like(got, expected, name)
    _assert_within(got, expected, torch.zeros_like(expected), name, "differs")


def assert_all_equal(got: Any, expected: Any) -> None:
    """`assert_equal` for each tensor of a result."""
    for (name, tensor), wanted in zip(
        named_tensors(got, "result").items(), named_tensors(expected).values(), strict=True
    ):
        assert_equal(tensor, wanted, name)


def assert_near(got: Tensor, expected: Any, dtype: torch.dtype = torch.float32, name: str = "result") -> None:
    """Every element by itself has at most the relative error that a row may have in `dtype`."""
    expected = _shaped_like(got, expected, name)
    allowed = ROW_BOUNDS[dtype] * expected.abs() + torch.where(expected == 0, 0, underflow(got.dtype))
    _assert_within(got, expected, allowed, name, "is too far from its value")


def assert_sums(got: Tensor, expected: Tensor, magnitude: Tensor, name: str = "result") -> None:
    """Every element is a sum made in fp32 and rounded once. `magnitude` is the sum of its terms' absolute values."""
    rounding = torch.finfo(got.dtype).eps / 2 * expected.abs()
    allowed = rounding + SUM_BOUND * magnitude + torch.where(magnitude == 0, 0, underflow(got.dtype))
    _assert_within(got, _shaped_like(got, expected, name), allowed, name, "is not an fp32 sum rounded once")


def assert_rows(got: Tensor, expected: Tensor, dtype: torch.dtype, name: str = "result") -> None:
    """Each slice along the first axis is within `dtype`'s relative L2 error. So a row of zeros must be exact."""
    expected = _shaped_like(got, expected, name)
    error = _error(got, expected)
    norms = torch.where(expected.isfinite(), expected, 0).flatten(1).norm(dim=1)
    relative = (error.flatten(1).norm(dim=1) / norms).nan_to_num(nan=0, posinf=torch.inf)
    if (wrong := relative > ROW_BOUNDS[dtype]).any():
        row = int(relative.argmax())
        place = (row, *_place_of_maximum(error[row]))
        raise AssertionError(
            f"{name} has a relative L2 error of {relative[row]:.3g} in row {row}, above {ROW_BOUNDS[dtype]:g} "
            f"({int(wrong.sum())} of {len(wrong)} rows)\n{_worst(got, expected, place)}"
        )


def assert_estimated(got: Tensor, expected: Tensor, allowed: Tensor, name: str = "result") -> None:
    """Every element is within its own allowed error. An infinite one admits anything, so most must be finite."""
    if allowed.isinf().double().mean() > 0.5:
        raise ValueError(f"most of {name} may overflow, so this case would show little; pair its extremes")
    _assert_within(got, expected, allowed, name, "is beyond what rounding explains")


def assert_same_bits(got: Any, expected: Any, between: str) -> None:
    for (name, left), right in zip(named_tensors(got, "result").items(), named_tensors(expected).values(), strict=True):
        if (differs := bits(left) != bits(right)).any():
            place = _place_of_maximum(torch.where(differs, _error(left, right.double()), -1))
            raise AssertionError(
                f"{name} has different bits in {between} ({int(differs.sum())} of {differs.numel()} elements)\n"
                f"{_worst(left, right, place)}"
            )


def _assert_within(got: Tensor, expected: Tensor, allowed: Tensor, name: str, complaint: str) -> None:
    error = _error(got, expected)
    allowed = torch.where(expected.isfinite(), allowed, 0)
    if (wrong := error > allowed).any():
        place = _place_of_maximum(torch.where(wrong, error - allowed, -1))
        raise AssertionError(
            f"{name} {complaint} ({int(wrong.sum())} of {wrong.numel()} elements)\n"
            f"{_worst(got, expected, place)}, allowed error {allowed[place]:.3g}"
        )


def _error(got: Tensor, expected: Tensor) -> Tensor:
    """|got - expected|: 0 where both are NaN or the same infinity, and infinite where only one is NaN."""
    got = got.double()
    same = (got == expected) | (got.isnan() & expected.isnan())
    return torch.where(same, 0, (got - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf))


def underflow(dtype: torch.dtype) -> float:
    """fp16's subnormals are ordinary sizes and must be rounded like any others. Wider types' may be flushed."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps / 2 if dtype == torch.float16 else info.tiny


def _shaped_like(got: Tensor, expected: Any, name: str) -> Tensor:
    values = torch.as_tensor(expected, dtype=torch.float64)
    if isinstance(expected, (int, float)):
        return values.expand(got.shape)
    if values.shape != got.shape:
        raise AssertionError(f"{name} has shape {list(got.shape)}, but should have {list(values.shape)}")
    return values


def _place_of_maximum(values: Tensor) -> tuple[int, ...]:
    return tuple((values == values.max()).nonzero()[0].tolist())


def _worst(got: Tensor, expected: Tensor, place: tuple[int, ...]) -> str:
    return f"worst element {list(place)}: got {got[place].item():.10g}, expected {expected[place].item():.10g}"
