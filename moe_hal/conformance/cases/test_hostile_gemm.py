"""The GEMMs across the range of each type. Each expert's rows come from one of `hostile.RANGES`."""

import pytest
import torch
from torch import Tensor

from moe_hal import Int4Weight, grouped_gemm
from moe_hal.conformance.kit import elementwise, estimates, hostile, kernel_calls
from moe_hal.conformance.kit.estimates import Estimate, exact
from moe_hal.conformance.kit.hostile_weights import FORMATS, GROUP, OTHER_FORMS, Maker
from moe_hal.conformance.kit.inputs import ints, offsets_of
from moe_hal.conformance.kit.probes import FEW, MANY
from moe_hal.conformance.kit.shapes import standard
from moe_hal.conformance.kit.subject import Subject

# Whole vectors and one ragged edge.
OUT, WIDTH = 72, 96


def check_forward(
    subject: Subject, make: Maker, count: int, dtype: torch.dtype, bias_dtype: torch.dtype, rounding: bool = False
) -> None:
    """An fp32 bias goes with an fp32 result, so that both pass the range of the rows' type."""
    rows = hostile.in_every_range(count, WIDTH, dtype, run=1 if make is hostile.within else GROUP)
    sums = torch.stack([hostile.dealt(hostile.sum_sizes(bias_dtype, WIDTH), OUT) for _ in rows])
    weight = make(torch.stack([hostile.partner(*pair) for pair in zip(rows, sums, strict=True)]), dtype)
    # Where the weights are 0, the bias is the result, and may be of any size.
    bias = hostile.within(
        torch.where(sums > 0, sums / 32, hostile.dealt(hostile.ladder(bias_dtype), *sums.shape)), bias_dtype
    )
    elementwise.check_gemm(subject, rows, weight, bias, out_dtype=bias_dtype, quantize_activations=rounding)


def check_untransposed(subject: Subject, make: Maker, count: int, dtype: torch.dtype) -> None:
    """The sum runs across the scales, so here the weights' rows take the ladder, and the input is their partner."""
    sizes = hostile.dealt(hostile.ladder(dtype), 3, OUT, 1).repeat(1, 1, WIDTH)
    sizes[1] = hostile.in_every_range(WIDTH, OUT, dtype)[0].T.abs()
    weight = make(sizes, dtype)
    values = Estimate(*(part.mT for part in estimates.decoded(weight, dtype)))
    sums = hostile.sum_sizes(dtype, OUT)
    rows = hostile.within(hostile.partners(values.value, sums if count >= len(sums) else sums[-5:], count), dtype)
    arguments = {"rows": rows.flatten(0, 1), "weight": weight, "offsets": offsets_of([count] * len(rows))}
    estimates.linear(exact(rows), values, dtype).check(subject.run(kernel_calls.untransposed_gemm, **arguments))


@pytest.mark.every_dtype
@pytest.mark.parametrize("count", [FEW, MANY, standard(150)])
@pytest.mark.parametrize("format", FORMATS)
def test_hostile_gemm(subject: Subject, format: str, count: int, dtype: torch.dtype) -> None:
    check_forward(subject, FORMATS[format], count, dtype, dtype if count == FEW else torch.float32)


@pytest.mark.every_dtype
@pytest.mark.parametrize("count", [FEW, standard(MANY)])
@pytest.mark.parametrize("format", [name for name in FORMATS if name != "dense"])
def test_hostile_rounded_gemm(subject: Subject, format: str, count: int, dtype: torch.dtype) -> None:
    subject.require_rounding(format.partition("_")[0])
    check_forward(subject, FORMATS[format], count, dtype, torch.float32, rounding=True)


@pytest.mark.every_dtype
@pytest.mark.parametrize("count", [MANY, standard(FEW), standard(150)])
@pytest.mark.parametrize("format", FORMATS)
def test_hostile_untransposed_gemm(subject: Subject, format: str, count: int, dtype: torch.dtype) -> None:
    check_untransposed(subject, FORMATS[format], count, dtype)


@pytest.mark.parametrize("count", [FEW, standard(MANY)])
@pytest.mark.parametrize("form", OTHER_FORMS)
def test_hostile_weight_forms(subject: Subject, form: str, count: int, dtype: torch.dtype) -> None:
    check_forward(subject, OTHER_FORMS[form], count, dtype, dtype)
    check_untransposed(subject, OTHER_FORMS[form], count, dtype)


@pytest.mark.parametrize("size", [1e37, 1e-37], ids=["huge", "tiny"])
def test_hostile_sums_fit_only_once_scaled(subject: Subject, size: float) -> None:
    """Every term has one sign, so a group's sum leaves fp32's range unless its scale is applied first."""
    scale = torch.full((1, OUT, 1), 1e-5 if size > 1 else 1e30)
    weight, rows = Int4Weight(torch.full((1, OUT, 64), 0xFF, dtype=torch.uint8), scale), torch.full((1, 128), size)
    result: Tensor = subject.run(grouped_gemm, rows=rows, weight=weight, offsets=ints([1]))
    estimates.linear(exact(rows[None]), estimates.decoded(weight, rows.dtype), rows.dtype).check(result)


@pytest.mark.every_dtype
@pytest.mark.parametrize("wide", [False, True], ids=["rounded", "fp32_result"])
@pytest.mark.parametrize("out", [1, 20])
def test_hostile_weight_grad(subject: Subject, out: int, wide: bool, dtype: torch.dtype) -> None:
    """The depth is a run of rows. With one column, this is how backward sums a bias gradient."""
    run, width = 24, 28
    grad = hostile.in_every_range(out + 1, run, dtype)[:, :out]
    rows = hostile.within(
        hostile.partners(grad, hostile.sum_sizes(torch.float32 if wide else dtype, run), width), dtype
    )
    arguments = {"grad": grad.mT.flatten(0, 1), "rows": rows.mT.flatten(0, 1), "offsets": offsets_of([run] * len(grad))}
    result = subject.run(kernel_calls.grouped_weight_grad, **arguments, wide=wide)
    estimates.linear(exact(grad), exact(rows), dtype).check(result)
