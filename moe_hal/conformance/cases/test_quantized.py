"""Quantised weights, through `grouped_gemm` in both directions and through `fused_experts`."""

from functools import partial

import pytest
import torch
from torch import Tensor

from moe_hal import (
    Fp8Weight,
    Int4Weight,
    Int8Weight,
    Mxfp4Weight,
    Nvfp4Weight,
    QuantizedWeight,
    fused_experts,
    grouped_gemm,
)
from moe_hal.conformance.kit import compare, inputs, kernel_calls
from moe_hal.conformance.kit.bounds import assert_equal, assert_near
from moe_hal.conformance.kit.inputs import LAYOUTS, ints, normal, offsets_of, run_rows
from moe_hal.conformance.kit.quantized import FORMATS, Maker, fp8, int4, int8, mxfp4, nvfp4
from moe_hal.conformance.kit.shapes import ACTIVATIONS, named, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_tensors

BF16, FP16 = torch.bfloat16, torch.float16

# How to make the weight, `out` and `in`.
FORMS = {
    "fp8_per_expert": (fp8, 19, 37),
    "fp8_per_expert_2d": (partial(fp8, grid=(1,), scale_dtype=BF16), 16, 64),
    "fp8_per_expert_3d": (partial(fp8, grid=(1, 1), scale_dtype=FP16), 16, 64),
    "fp8_per_half": (partial(fp8, grid=(2,)), 42, 37),
    "fp8_per_row": (partial(fp8, grid=(-1, 1), scale_dtype=BF16), 35, 67),
    "fp8_blocks": (partial(fp8, block=(16, 32), scale_dtype=FP16), 32, 64),
    "fp8_short_blocks": (partial(fp8, block=(128, 128)), 130, 133),
    "fp8_odd_blocks": (partial(fp8, block=(5, 7)), 19, 37),
    "fp8_blocks_of_one_row": (partial(fp8, block=(1, 32)), 19, 70),
    "fp8_blocks_in_two_parts": (partial(fp8, block=(16, 32), parts=2), 42, 70),
    "int4_32": (int4, 19, 96),
    "int4_32_zeros": (partial(int4, zeros=True, scale_dtype=BF16), 35, 64),
    "int4_64": (partial(int4, group=64, scale_dtype=FP16), 9, 192),
    "int4_128_zeros": (partial(int4, group=128, zeros=True, scale_dtype=FP16), 9, 256),
    "int4_256": (partial(int4, group=256, scale_dtype=BF16), 9, 512),
    "int4_whole_row": (partial(int4, group=None), 19, 70),
    "int4_whole_row_zeros": (partial(int4, group=None, zeros=True), 9, 10),
    "mxfp4_one_group": (mxfp4, 35, 32),
    "mxfp4_three_groups": (mxfp4, 19, 96),
    "mxfp4_nine_groups": (mxfp4, 8, 288),
    "int8_32": (partial(int8, scale_dtype=BF16), 35, 96),
    "int8_128": (partial(int8, group=128, scale_dtype=FP16), 9, 256),
    "int8_whole_row": (partial(int8, group=None), 19, 71),
    "nvfp4_one_group": (nvfp4, 35, 16),
    "nvfp4_five_groups_in_halves": (nvfp4, 42, 80),
    "fp8_large": standard(partial(fp8, block=(128, 128)), 391, 1100),
    "fp8_large_per_row": standard(partial(fp8, grid=(-1, 1)), 391, 1100),
    "int4_large": standard(partial(int4, group=128, zeros=True), 391, 1152),
    "int4_large_64_zeros": standard(partial(int4, group=64, zeros=True), 130, 576),
    "int4_large_256_zeros": standard(partial(int4, group=256, zeros=True), 130, 768),
    "int4_large_whole_row": standard(partial(int4, group=None), 391, 1102),
    "mxfp4_large": standard(mxfp4, 391, 1120),
    "int8_large_64": standard(partial(int8, group=64), 130, 576),
    "int8_large_256": standard(partial(int8, group=256), 130, 768),
    "int8_large_whole_row": standard(partial(int8, group=None), 391, 1101),
    "nvfp4_large": standard(nvfp4, 390, 1136),
    "nvfp4_large_one_factor": standard(partial(nvfp4, halves=False), 128, 1152),
}

# How to make w13 and w2, H, I and the activation.
EXPERT_FORMS = {
    "fp8_per_half": (partial(fp8, grid=(2,)), fp8, 37, 21, "silu"),
    "fp8_per_row": (partial(fp8, grid=(-1, 1)), partial(fp8, grid=(-1, 1)), 37, 21, "gpt_oss"),
    # With I = 96 the scale has two rows either way, so only `parts` says where the second block starts.
    "fp8_blocks_meet": (partial(fp8, block=(128, 128), parts=2), partial(fp8, block=(128, 128)), 24, 96, "silu"),
    "fp8_blocks_straddle": (partial(fp8, block=(128, 128)), partial(fp8, block=(128, 128)), 24, 96, "silu"),
    "int4": (int4, int4, 64, 32, "silu"),
    "int4_zeros": (FORMATS["int4"], FORMATS["int4"], 32, 64, "relu2"),
    "int4_whole_row": (partial(int4, group=None), partial(int4, group=None, zeros=True), 38, 22, "gelu_interleaved"),
    "mxfp4_gpt_oss": (mxfp4, mxfp4, 64, 32, "gpt_oss"),
    "mxfp4_silu": (mxfp4, mxfp4, 32, 64, "silu"),
    "mxfp4_relu2": (mxfp4, mxfp4, 32, 32, "relu2"),
    "int8": (partial(int8, group=None), int8, 37, 32, "silu"),
    "nvfp4": (nvfp4, partial(nvfp4, halves=False), 48, 16, "silu"),
    "nvfp4_gpt_oss": (nvfp4, nvfp4, 32, 48, "gpt_oss"),
    "two_formats": (fp8, mxfp4, 37, 32, "silu"),
    "fp8_large": standard(partial(fp8, block=(128, 128), parts=2), partial(fp8, block=(128, 128)), 400, 300, "silu"),
    "int4_large": standard(partial(int4, group=128, zeros=True), partial(int4, group=64), 384, 320, "silu"),
    "mxfp4_large": standard(mxfp4, mxfp4, 352, 288, "gpt_oss"),
    "int8_large": standard(partial(int8, group=128), partial(int8, group=None), 384, 300, "silu"),
    "nvfp4_large": standard(nvfp4, nvfp4, 352, 304, "silu"),
}


@pytest.mark.parametrize(("make", "out", "width"), named(FORMS))
def test_quantized_gemm(subject: Subject, make: Maker, out: int, width: int, dtype: torch.dtype) -> None:
    sizes = [1, 0, 18] if out < 100 else [1, 0, 3, 70]
    arguments = {"weight": make(len(sizes), out, width), "offsets": offsets_of(sizes)}
    bias = normal(len(sizes), out, dtype=dtype, scale=0.1)
    compare.by_rows(subject, grouped_gemm, rows=run_rows(sizes, width, dtype, tail=2), **arguments, bias=bias)
    compare.by_rows(subject, kernel_calls.untransposed_gemm, rows=run_rows(sizes, out, dtype, tail=2), **arguments)


@pytest.mark.parametrize("half", [BF16, standard(FP16)], ids=inputs.dtype_name)
@pytest.mark.parametrize("format", FORMATS)
def test_quantized_whole_lines(subject: Subject, format: str, half: torch.dtype) -> None:
    """As in real models, every row is aligned and fills a cache line, which a matrix unit's loads may need."""
    test_quantized_gemm(subject, FORMATS[format], 40, 128, half)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantized_strides(subject: Subject, format: str, layout: str, dtype: torch.dtype) -> None:
    weight = map_tensors(lambda _, tensor: LAYOUTS[layout](tensor), FORMATS[format](2, 21, 64))
    arguments = {"weight": weight, "offsets": ints([1, 10])}
    compare.by_rows(subject, grouped_gemm, rows=normal(10, 64, dtype=dtype), **arguments)
    compare.by_rows(subject, kernel_calls.untransposed_gemm, rows=normal(10, 21, dtype=dtype), **arguments)


@pytest.mark.parametrize("tokens", [5, standard(1), standard(150)])
@pytest.mark.parametrize(("make_w13", "make_w2", "hidden", "width", "activation"), named(EXPERT_FORMS))
def test_quantized_experts(
    subject: Subject,
    make_w13: Maker,
    make_w2: Maker,
    hidden: int,
    width: int,
    activation: str,
    tokens: int,
    dtype: torch.dtype,
) -> None:
    kind = ACTIVATIONS[activation]
    arguments = inputs.experts_arguments(tokens, 3, 2, hidden, width, dtype, activation=kind, biases=kind.interleaved)
    weights = {"w13": make_w13(*arguments["w13"].shape), "w2": make_w2(*arguments["w2"].shape)}
    compare.by_rows(subject, fused_experts, **arguments | weights)


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_pass_through_frozen_weights(subject: Subject, format: str, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(9, 3, 2, 64, 32, dtype, dropped=0.1, local=2)
    weights = {name: FORMATS[format](*arguments[name].shape) for name in ("w13", "w2")}
    operator = compare.gradients(fused_experts, "x", "weights")
    compare.by_rows(subject, operator, **arguments | weights, upstream=normal(9, 64, dtype=dtype))


@pytest.mark.standard
@pytest.mark.parametrize("format", FORMATS)
def test_many_quantized_experts(subject: Subject, format: str) -> None:
    arguments = inputs.experts_arguments(20, 385, 8, 64, 32, BF16)
    weights = {name: FORMATS[format](*arguments[name].shape) for name in ("w13", "w2")}
    compare.by_rows(subject, fused_experts, **arguments | weights)


@pytest.mark.parametrize("grid", [(), (1,), (1, 1), (2,), (16, 1)], ids=["E", "Ex1", "Ex1x1", "Ex2", "Ex16x1"])
def test_fp8_scale_shapes(subject: Subject, grid: tuple[int, ...], dtype: torch.dtype) -> None:
    scale = torch.stack((torch.full(grid, 1.0), torch.full(grid, 4.0)))
    weight = Fp8Weight(torch.ones(2, 16, 128).to(torch.float8_e4m3fn), scale)
    result = subject.run(grouped_gemm, rows=torch.ones(2, 128, dtype=dtype), weight=weight, offsets=ints([1, 2]))
    assert_equal(result, [[128] * 16, [512] * 16])


@pytest.mark.parametrize(("parts", "boundary"), [(1, 128), (2, 96)])
def test_fp8_blocks_at_the_gate_boundary(subject: Subject, parts: int, boundary: int) -> None:
    codes = torch.ones(1, 192, 1).to(torch.float8_e4m3fn)
    weight = Fp8Weight(codes, torch.tensor([[[1.0], [100.0]]]), (128, 128), parts)
    result = subject.run(grouped_gemm, rows=torch.ones(1, 1), weight=weight, offsets=ints([1]))
    assert_equal(result, [[1] * boundary + [100] * (192 - boundary)])


def test_every_fp8_code(subject: Subject, dtype: torch.dtype) -> None:
    """Row r holds code r throughout. Every code, subnormals too, is exact in every float type."""
    code = torch.arange(256)
    exponent, fraction = code >> 3 & 15, (code & 7) / 8
    values = torch.where(exponent == 0, fraction * 2**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    values = torch.where(code & 127 == 127, torch.nan, torch.where(code < 128, values, -values))
    weight = Fp8Weight(code.to(torch.uint8)[None, :, None].repeat(1, 1, 35).view(torch.float8_e4m3fn), torch.ones(1))
    assert_equal(decoded(subject, weight, dtype), values[:, None].expand(256, 35))
    alone = subject.run(grouped_gemm, rows=torch.eye(35, dtype=dtype)[:1], weight=weight, offsets=ints([1]))
    assert_equal(alone[0], values)


@pytest.mark.parametrize("nan", [0x7F, 0xFF], ids=["positive", "negative"])
def test_a_lone_fp8_nan_spoils_only_its_row(subject: Subject, nan: int) -> None:
    """Rows 0, 3, 6 and so on hold one each, at every depth in turn. The other codes are 1.0."""
    codes, depths = torch.full((1, 192, 64), 0x38, dtype=torch.uint8), torch.arange(64)
    codes[0, 3 * depths, depths] = nan
    weight = Fp8Weight(codes.view(torch.float8_e4m3fn), torch.ones(1))
    result = subject.run(grouped_gemm, rows=torch.ones(1, 64), weight=weight, offsets=ints([1]))
    assert_equal(result, [[torch.nan, 64, 64] * 64])


@pytest.mark.parametrize("zeros", [False, True], ids=["symmetric", "zero_points"])
def test_every_int4_code(subject: Subject, zeros: bool, dtype: torch.dtype) -> None:
    packed, nibbles = every_byte()
    points = torch.arange(16, dtype=torch.uint8).view(1, 16, 1) if zeros else None
    weight = Int4Weight(packed, torch.full((1, 16, 1), 0.25), points)
    assert_equal(decoded(subject, weight, dtype), (nibbles - (8 if points is None else points[0])) / 4)


def test_every_mxfp4_code(subject: Subject, dtype: torch.dtype) -> None:
    packed, nibbles = every_byte()
    magnitudes, exponents = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), torch.arange(-8, 8)[:, None]
    weight = Mxfp4Weight(packed, (exponents + 127).to(torch.uint8)[None])
    assert_equal(decoded(subject, weight, dtype), torch.cat((magnitudes, -magnitudes))[nibbles] * 2.0**exponents)


def test_mxfp4_scales_far_from_one(subject: Subject) -> None:
    """Code 2 is 1.0, and scale 255 is NaN."""
    scales = torch.tensor([2, 40, 200, 250, 255], dtype=torch.uint8)
    weight = Mxfp4Weight(torch.full((1, 5, 16), 0x22, dtype=torch.uint8), scales.view(1, 5, 1))
    result = subject.run(grouped_gemm, rows=torch.eye(32)[:1], weight=weight, offsets=ints([1]))
    assert_near(result, [[2.0**-125, 2.0**-87, 2.0**73, 2.0**123, torch.nan]])


def test_every_int8_code(subject: Subject, dtype: torch.dtype) -> None:
    codes = torch.arange(-128, 128).view(8, 32)
    weight = Int8Weight(codes.to(torch.int8)[None], torch.full((1, 8, 1), 0.25))
    assert_equal(decoded(subject, weight, dtype), codes / 4)


def test_every_nvfp4_code(subject: Subject, dtype: torch.dtype) -> None:
    """Each half of a row has its own scale, and each half of the rows its own factor."""
    packed, nibbles = every_byte()
    magnitudes, scale = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), torch.tensor([[0.875, -20]]).repeat(16, 1)
    weight = Nvfp4Weight(packed, scale.to(torch.float8_e4m3fn)[None], torch.tensor([[0.5, 4]]))
    expected = torch.cat((magnitudes, -magnitudes))[nibbles] * scale.repeat_interleave(16, 1)
    assert_equal(decoded(subject, weight, dtype), expected * torch.tensor([0.5, 4]).repeat_interleave(8)[:, None])


def test_every_nvfp4_scale(subject: Subject, dtype: torch.dtype) -> None:
    """Row r has scale r, and code 2, which is 1.0."""
    scale = torch.arange(256).to(torch.uint8).view(1, 256, 1).view(torch.float8_e4m3fn)
    weight = Nvfp4Weight(torch.full((1, 256, 8), 0x22, dtype=torch.uint8), scale, torch.ones(1))
    result = subject.run(grouped_gemm, rows=torch.eye(16, dtype=dtype)[:1], weight=weight, offsets=ints([1]))
    assert_equal(result[0], scale.float().flatten())


def every_byte() -> tuple[Tensor, Tensor]:
    """All 256 bytes as [1, 16, 16], and their nibbles as [16, 32], the low one first."""
    packed = torch.arange(256).view(16, 16)
    return packed.to(torch.uint8)[None], torch.stack((packed % 16, packed // 16), 2).flatten(1)


def decoded(subject: Subject, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The only expert's [out, in] values, as the kernel reads them."""
    width = weight.shape[2]
    result: Tensor = subject.run(grouped_gemm, rows=torch.eye(width, dtype=dtype), weight=weight, offsets=ints([width]))
    return result.T
