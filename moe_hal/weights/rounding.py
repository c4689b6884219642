"""Choosing scales and codes for groups of values.

Each function takes finite fp32 `groups` [G, size], and gives uint8 codes of that shape with one scale [G, 1] for each
group. No decoded value exceeds `limit`, the largest number of the weight's own type, and no scale is subnormal, since
some hardware reads those as zero.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.weights.operand import INT4_DEFAULT_ZERO, MXFP4_MAGNITUDES

INT4_SCALE_DTYPE = torch.bfloat16

_TINY = torch.finfo(torch.float32).tiny
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_INT4_MAX = 15
_MXFP4_MAX = MXFP4_MAGNITUDES[-1]
_MXFP4_BIAS = 127
_MXFP4_SIGN = 8

# How many steps to try from zero to a group's extreme value, or with a zero point, across its range. The first of each
# is plain rounding.
_STEPS_TO_EXTREME = (8.0, 7.0, 7.5, 8.4, 8.9)
_STEPS_ACROSS_RANGE = (15.0, 14.3, 15.6, 16.2, 16.9)


class Rounded(NamedTuple):
    codes: Tensor
    scale: Tensor
    zeros: Tensor | None = None


def round_fp8(groups: Tensor, limit: float) -> Rounded:
    """Maps the largest value to the largest code. Floating codes are equally fine at any scale, so none is searched."""
    scale = _bounded(groups.abs().amax(1, keepdim=True), _FP8_MAX, limit / _FP8_MAX, torch.float32)
    codes = (groups / _nonzero(scale)).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return Rounded(codes.view(torch.uint8), scale)


def round_int4(groups: Tensor, limit: float, zero_points: bool = False) -> Rounded:
    """Tries a few grids, fits a scale to each one's codes by least squares, and keeps the best.

    With no zero point, codes run from -8 to 7, so the scale takes the sign that gives -8 to the extreme value.
    """
    low, high = groups.amin(1, keepdim=True).clamp_(max=0), groups.amax(1, keepdim=True).clamp_(min=0)
    largest = torch.maximum(-low, high)
    # The search sees values within ±1, whose squares neither overflow nor vanish.
    unit = _nonzero(largest)
    values, low, high = groups / unit, low / unit, high / unit

    if zero_points:
        steps = _nonzero(high - low) / groups.new_tensor(_STEPS_ACROSS_RANGE)
        zeros = (_INT4_MAX / 2 - (high + low) / (2 * steps)).round_().clamp_(0, _INT4_MAX)
    else:
        steps = torch.where(high > -low, -1.0, 1.0) / groups.new_tensor(_STEPS_TO_EXTREME)
        zeros = torch.full_like(steps, INT4_DEFAULT_ZERO)

    def levels(numbers: Tensor, step: Tensor, zero: Tensor) -> Tensor:
        rounded = (numbers / step).round_()
        if zero_points:
            return rounded.clamp_(-zero, _INT4_MAX - zero)
        return rounded.clamp_(-INT4_DEFAULT_ZERO, _INT4_MAX - INT4_DEFAULT_ZERO)

    products, squares = torch.empty_like(steps), torch.empty_like(steps)
    for trial in range(steps.shape[1]):
        tried = levels(values, steps[:, trial, None], zeros[:, trial, None])
        products[:, trial] = (tried * values).sum(1)
        squares[:, trial] = tried.square_().sum(1)

    ceiling = limit / torch.maximum(zeros, _INT4_MAX - zeros)
    scales = _bounded(products / _nonzero(squares) * largest, 1.0, ceiling, INT4_SCALE_DTYPE)
    # The squared error with the scale as it will be stored, less the term that every trial shares.
    fitted = scales.float() / unit
    best = (fitted * (fitted * squares - 2 * products)).argmin(1, keepdim=True)

    scale, zero = scales.gather(1, best), zeros.gather(1, best)
    codes = levels(groups, _nonzero(scale.float()), zero).add_(zero).to(torch.uint8)
    return Rounded(codes, scale, zero.to(torch.uint8) if zero_points else None)


def round_mxfp4(groups: Tensor, limit: float) -> Rounded:
    """Keeps the better of two scales: the smallest power of two that clips nothing, and half of it."""
    magnitudes = groups.abs()
    mantissa, exponent = torch.frexp(magnitudes.amax(1, keepdim=True))
    top_mantissa, top_exponent = math.frexp(_MXFP4_MAX)
    highest = math.floor(math.log2(limit / _MXFP4_MAX))
    exponent = (exponent - top_exponent + (mantissa > top_mantissa)).clamp_(2 - _MXFP4_BIAS, highest)

    coarse = magnitudes.mul_(torch.exp2(-exponent.float()))
    # An error on the finer grid is half as large once it is scaled back.
    finer = _e2m1_error(2 * coarse) < 2 * _e2m1_error(coarse)
    codes = _e2m1_codes(coarse.mul_(1 + finer.float())).to(torch.uint8)
    codes.add_(groups.signbit().view(torch.uint8), alpha=_MXFP4_SIGN)
    return Rounded(codes, (exponent + _MXFP4_BIAS - finer.int()).to(torch.uint8))


def _e2m1_codes(magnitudes: Tensor) -> Tensor:
    """The nearest code, as a float. Codes rise along three lines: by 2 a unit up to 2, by 1 up to 4, and then by ½."""
    position = torch.minimum(2 * magnitudes, magnitudes + 2)
    return position.clamp_(max=(magnitudes / 2).add_(4)).clamp_(max=len(MXFP4_MAGNITUDES) - 1).round_()


def _e2m1_error(magnitudes: Tensor) -> Tensor:
    codes = _e2m1_codes(magnitudes)
    nearest = torch.maximum(codes / 2, codes - 2).clamp_(min=codes.mul_(2).sub_(8))
    error: Tensor = torch.linalg.vector_norm(nearest.sub_(magnitudes), dim=1, keepdim=True)
    return error


def _bounded(span: Tensor, steps: float, ceiling: Tensor | float, dtype: torch.dtype) -> Tensor:
    """span / steps as a scale of `dtype`: zero, or a normal number that rounding has not lifted above `ceiling`."""
    size = (span.abs() / steps).clamp_(min=_TINY).clamp_(max=ceiling * (1 - torch.finfo(dtype).eps))
    return (size * span.sign()).to(dtype)


def _nonzero(divisor: Tensor) -> Tensor:
    """Only a group of zeros has a zero divisor, and any other number divides it as well."""
    return divisor.masked_fill(divisor == 0, 1)
