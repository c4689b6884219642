"""Quantised weights in every layout and block shape, forward and backward, through each of the CPU's kernels."""

import pytest
import torch

import moe_hal
from moe_hal import Fp8Weight
from moe_hal.conformance.kit.kernel_calls import untransposed_gemm

DTYPES = [torch.float32, torch.bfloat16]
# Streamed in one pass and in two, then panels of one tile and of several.
COUNTS = (1, 2, 3, 6, 7, 13)
LAYOUTS = {
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "gapped": lambda tensor: torch.cat([tensor, tensor], 2)[..., : tensor.shape[2]],
    "strided": lambda tensor: torch.stack([tensor, tensor], 3)[..., 0],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def product(rows, weight, backward):
    """The first expert has no rows, so that the second's place in memory matters."""
    offsets = torch.tensor([0, len(rows)], dtype=torch.int32)
    if backward:
        return untransposed_gemm(rows, weight, offsets, "cpu", wide=True)
    return moe_hal.grouped_gemm(rows, weight, offsets, out_dtype=torch.float32)


def check_any_number_of_rows(weight, dtype, backward, size=1.0):
    values = weight.dequantize(torch.float64)[1]
    values = values if backward else values.T
    rows = (torch.randn(20, len(values)) * size).to(dtype)
    together = product(rows, weight, backward)
    # With bf16 rows, some instruction sets round the scaled weights to bf16.
    bound = rows.double().abs() @ values.abs() * (1e-5 if dtype == torch.float32 else 2**-8)
    assert ((together - rows.double() @ values).abs() <= bound).all()
    for count in COUNTS:
        assert torch.equal(product(rows[:count], weight, backward), together[:count])


def fp8(rows, columns, block, parts=1, size=1.0):
    codes = (torch.randn(2, rows, columns) * 10 ** torch.empty(2, rows, columns).uniform_(-3, 2)).clamp(-448, 448)
    scale = torch.randn(2, parts * -(-rows // parts // block[0]), -(-columns // block[1])) * size
    return Fp8Weight(codes.to(torch.float8_e4m3fn), scale, block, parts)


def laid_out(weight, layout, names=None):
    grids = {name: each for name, each in weight.tensors().items() if each.ndim == 3}
    tensors = {name: LAYOUTS[layout](each) for name, each in grids.items() if name in (names or [name])}
    return type(weight)(**vars(weight) | tensors)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "block", [(128, 128), (96, 96), (1, 24), (1, 600), (300, 1), (1, 1), (100, 100), (7, 5), (3, 160)], ids=str
)
def test_fp8_blocks_of_any_shape(block, backward, dtype):
    for rows, columns, parts in ((288, 576, 1), (300, 599, 2)):
        weight = fp8(rows, columns, block, parts)
        for form in (weight, laid_out(weight, "transposed")):
            check_any_number_of_rows(form, dtype, backward)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("block", [(1, 8), (16, 24), (1, 96)], ids=str)
def test_more_groups_than_are_gathered_at_once(block, backward):
    check_any_number_of_rows(fp8(32, 6240, block), torch.float32, backward)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("block", [(64, 64), (64, 1)], ids=str)
def test_fp8_scales_near_the_largest_float(block, backward):
    weight = fp8(64, 64, block, size=1e37)
    small = Fp8Weight(weight.codes.float().clamp(-2, 2).to(torch.float8_e4m3fn), weight.scale, block)
    check_any_number_of_rows(small, torch.float32, backward, size=1e-6)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("block", [(128, 128), (128, 1)], ids=str)
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_code_shows_in_its_own_column_alone(code, block, backward):
    weight = fp8(160, 160, block)
    places = [(3, 4), (70, 37), (141, 158), (159, 159)]
    for place in places:
        weight.codes.view(torch.uint8)[1][place] = code
    for count in COUNTS:
        found = product(torch.randn(count, 160), weight, backward).isnan()
        assert all(row.nonzero().flatten().tolist() == [place[backward] for place in places] for row in found)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (608, {"format": "mxfp4"}),
        (624, {"format": "nvfp4"}),
        (601, {"format": "int8"}),
        (608, {"format": "int8", "group_size": 32}),
        (608, {"format": "int4"}),
        (640, {"format": "int4", "group_size": 128, "zero_points": True}),
        (602, {"format": "int4", "group_size": -1, "zero_points": True}),
    ],
)
def test_integer_and_fp4_weights_give_the_same_bits_in_any_layout(columns, options, backward, dtype):
    """They are wider than one staged strip, both ways, and end raggedly."""
    weight = moe_hal.quantize(torch.randn(2, 300, columns), **options)
    check_any_number_of_rows(weight, dtype, backward)
    rows = torch.randn(20, 300 if backward else columns, dtype=dtype)
    expected = product(rows, weight, backward)
    for layout in LAYOUTS:
        for form in (laid_out(weight, layout), laid_out(weight, layout, ["scale", "zeros"])):
            for count in (1, 7, 20):
                assert torch.equal(product(rows[:count], form, backward), expected[:count])


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_layer_stages_gate_and_up_apart(tokens):
    w13, w2 = (moe_hal.quantize(torch.randn(shape), "int4") for shape in ((3, 576, 320), (3, 320, 288)))
    x, weights, ids = torch.randn(tokens, 320).bfloat16(), torch.rand(tokens, 2), torch.randint(3, (tokens, 2))
    found = moe_hal.fused_experts(x, laid_out(w13, "transposed"), laid_out(w2, "transposed"), weights, ids)
    assert torch.equal(found, moe_hal.fused_experts(x, w13, w2, weights, ids))
