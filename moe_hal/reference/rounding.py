"""The coarsest rounding of a GEMM's input rows that `quantize_activations` allows."""

import torch
from torch import Tensor
from torch.nn import functional

# A backend may cut each such run of a row into smaller groups.
GROUP = 128


def group_peaks(rows: Tensor) -> Tensor:
    """For each element, the largest magnitude in its group. The last group of a row may be short."""
    width = rows.shape[-1]
    groups: Tensor = functional.pad(rows.abs(), (0, -width % GROUP)).unflatten(-1, (-1, GROUP))
    return groups.amax(-1).repeat_interleave(GROUP, -1)[..., :width]


def round_rows(rows: Tensor, code_type: torch.dtype) -> Tensor:
    """The nearest values that int8 or e4m3 codes can give, when each group's peak has the largest code.

    `rows` are fp32 or float64. A group that holds NaN or infinity stays as it is.
    """
    peaks = group_peaks(rows)
    top = torch.finfo(code_type).max if code_type.is_floating_point else torch.iinfo(code_type).max
    # The scale, peak / top, is never formed: it would underflow for tiny rows.
    scaled = rows / peaks * top
    codes = scaled.to(code_type).to(rows.dtype) if code_type.is_floating_point else scaled.round()
    return torch.where(peaks.isfinite() & (peaks > 0), codes / top * peaks, rows)
