"""`quantize_activations=True`. Each element may be off by what the permitted rounding of its inputs can do to it."""

from functools import partial

import pytest
import torch
from torch import Tensor

from moe_hal import fused_experts, grouped_gemm
from moe_hal.conformance.kit import compare, elementwise, inputs, probes
from moe_hal.conformance.kit.bounds import assert_equal, assert_same_bits
from moe_hal.conformance.kit.inputs import LAYOUTS, ints, normal
from moe_hal.conformance.kit.probes import EXTREME_WEIGHTS, FEW, MANY
from moe_hal.conformance.kit.quantized import FORMATS, Maker, fp8, int4, int8, mxfp4, nvfp4
from moe_hal.conformance.kit.shapes import ACTIVATIONS, named, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_tensors
from moe_hal.reference.rounding import GROUP

BF16, FP16 = torch.bfloat16, torch.float16

# How to make the weight, and `in`.
FORMS = {
    "fp8_per_row": (partial(fp8, grid=(-1, 1)), 165),
    "fp8_blocks": (partial(fp8, block=(16, 128), scale_dtype=BF16), 288),
    "int4_32": (int4, 160),
    "int4_32_zeros": (partial(int4, zeros=True, scale_dtype=BF16), 160),
    "int4_64": (partial(int4, group=64, scale_dtype=FP16), 192),
    "int4_64_zeros": (partial(int4, group=64, zeros=True), 192),
    "int4_128": (partial(int4, group=128, scale_dtype=BF16), 256),
    "int4_128_zeros": (partial(int4, group=128, zeros=True, scale_dtype=FP16), 256),
    "int4_256": (partial(int4, group=256), 512),
    "int4_256_zeros": (partial(int4, group=256, zeros=True), 256),
    "int4_whole_row": (partial(int4, group=None), 352),
    "int4_whole_row_zeros": (partial(int4, group=None, zeros=True), 134),
    "mxfp4": (mxfp4, 160),
    "int8_32": (partial(int8, scale_dtype=BF16), 160),
    "int8_128": (partial(int8, group=128), 256),
    "int8_whole_row": (partial(int8, group=None), 165),
    "nvfp4": (nvfp4, 176),
}


def uneven_rows(experts: int, count: int, width: int, dtype: torch.dtype) -> Tensor:
    """Each row, and each group of it, has a size of its own. So a scale that spans two of them drowns one."""
    sizes = torch.exp2(torch.rand(experts, count, -(-width // GROUP)) * 10 - 5).repeat_interleave(GROUP, 2)
    return (normal(experts, count, width) * sizes[..., :width]).to(dtype)


@pytest.mark.parametrize("count", [FEW, MANY, standard(150)])
@pytest.mark.parametrize(("make", "width"), named(FORMS))
def test_rounded_gemm(subject: Subject, make: Maker, width: int, count: int, dtype: torch.dtype) -> None:
    """Expert 0's results each show one activation's rounding, expert 1's terms have one sign, and 2's are random."""
    weight, rows = make(3, 48, width), uneven_rows(3, count, width, dtype)
    subject.require_rounding(weight.format)
    blank = torch.stack((probes.all_but_one(48, width), weight.dequantize()[1] < 0, torch.zeros(48, width) != 0))
    rows[1] = rows[1].abs()
    bias, weight = normal(3, 48, dtype=dtype, scale=0.01), probes.zeroed(weight, blank)
    out_dtype = dtype if count == FEW else torch.float32
    elementwise.check_gemm(subject, rows, weight, bias, out_dtype=out_dtype, quantize_activations=True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["transposed", "unaligned", standard("reversed_axes"), standard("every_other")])
def test_rounded_gemm_strides(subject: Subject, format: str, layout: str, dtype: torch.dtype) -> None:
    subject.require_rounding(format)
    weight = map_tensors(lambda _, tensor: LAYOUTS[layout](tensor), probes.picking(FORMATS[format](1, 21, 160)))
    elementwise.check_gemm(subject, LAYOUTS[layout](uneven_rows(1, 5, 160, dtype)), weight, quantize_activations=True)


@pytest.mark.parametrize("count", [FEW, MANY])
@pytest.mark.parametrize("form", EXTREME_WEIGHTS)
def test_the_largest_rounded_sums(subject: Subject, form: str, count: int, dtype: torch.dtype) -> None:
    weight = EXTREME_WEIGHTS[form]()
    subject.require_rounding(weight.format)
    rows = probes.extreme_rows(count, weight.shape[2], dtype)
    elementwise.check_gemm(subject, rows, weight, quantize_activations=True)


@pytest.mark.parametrize(
    ("count", "activation", "keeps"),
    [(FEW, "silu", False), (MANY, "gpt_oss_plain", True), standard(FEW, "relu2", True), standard(60, "gelu", False)],
)
@pytest.mark.parametrize(("make", "width"), named(FORMS))
def test_rounded_experts(
    subject: Subject, make: Maker, width: int, count: int, activation: str, keeps: bool, dtype: torch.dtype
) -> None:
    """Each row of a weight has one value. Through two full matrices, the worst case would be as large as the result."""
    kind = ACTIVATIONS[activation]
    w13, w2 = (probes.picking(make(2, rows, width)) for rows in (kind.projections * width, width))
    subject.require_rounding(w13.format)
    b13, b2 = normal(2, w13.shape[1], dtype=dtype, scale=0.1), normal(2, width, dtype=dtype, scale=0.01)
    x, weights = 4 * uneven_rows(2, count, width, dtype), torch.rand(2 * count, 2) + 0.1
    elementwise.check_experts(subject, x, w13, w2, weights, kind, b13, b2, keeps=keeps, quantize_activations=True)


def experts_arguments(format: str, tokens: int, dtype: torch.dtype, local: int | None = None) -> inputs.Arguments:
    arguments = inputs.experts_arguments(tokens, 4, 2, 64, 32, dtype, biases=True, dropped=0.1, local=local)
    weights = {name: FORMATS[format](*arguments[name].shape) for name in ("w13", "w2") if format != "dense"}
    return arguments | weights | {"quantize_activations": True}


@pytest.mark.parametrize("format", FORMATS)
def test_rounded_experts_follow_an_expert_map(subject: Subject, format: str, dtype: torch.dtype) -> None:
    subject.require_rounding(format)
    arguments = experts_arguments(format, 9, dtype, local=3)
    ids = arguments["ids"]
    mapped_first = arguments | {"ids": arguments["expert_map"][ids].masked_fill(ids < 0, -1), "expert_map": None}
    mapped, local = (subject.run(fused_experts, **each) for each in (arguments, mapped_first))
    assert_same_bits(mapped, local, "calls with a map and with local ids")


@pytest.mark.parametrize("count", [4, MANY])
@pytest.mark.parametrize("format", FORMATS)
def test_rounding_keeps_nan_and_infinity_in_their_rows(
    subject: Subject, format: str, count: int, dtype: torch.dtype
) -> None:
    """Infinity may turn into NaN, as a group's scale makes it do."""
    subject.require_rounding(format)
    arguments = experts_arguments(format, count, dtype) | {"ids": ints([[0, 1]] * count)}
    x, spoiled = arguments["x"], torch.isin(torch.arange(count), torch.tensor([0, 2, 3]))
    x[spoiled, [3, 40, -1]] = torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=dtype)
    rows, weight = x[None], FORMATS[format](1, 32, 64)
    sums = elementwise.run_gemm(subject, rows, weight, quantize_activations=True)
    for result in (sums[0], subject.run(fused_experts, **arguments)):
        assert_equal(result.isfinite(), ~spoiled[:, None].expand_as(result), "which elements are finite")
    elementwise.check_sums(sums[:, ~spoiled], rows[:, ~spoiled], weight, quantize_activations=True)


@pytest.mark.parametrize("format", FORMATS)
def test_backward_never_rounds(subject: Subject, format: str, dtype: torch.dtype) -> None:
    subject.require_rounding(format)
    arguments = {"rows": normal(9, 64, dtype=dtype), "weight": FORMATS[format](2, 32, 64), "offsets": ints([2, 9])}
    operator, upstream = compare.gradients(grouped_gemm, "rows"), normal(9, 32, dtype=dtype)
    rounding, plain = (
        subject.run(operator, **arguments, upstream=upstream, quantize_activations=allowed) for allowed in (True, False)
    )
    assert_same_bits(rounding, plain, "calls with quantize_activations and without")


@pytest.mark.parametrize("format", ["dense", *map(standard, FORMATS)])
def test_other_formats_ignore_quantize_activations(subject: Subject, format: str, dtype: torch.dtype) -> None:
    if format != "dense" and format in subject.backend.kernels.quantizes_activations:
        pytest.skip(f"the backend rounds activations for {format}")
    arguments = experts_arguments(format, 3, dtype)
    plain = subject.run(fused_experts, **arguments | {"quantize_activations": False})
    assert_same_bits(subject.run(fused_experts, **arguments), plain, "calls with quantize_activations and without")
