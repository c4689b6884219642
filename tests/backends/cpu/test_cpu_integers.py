"""Integer arithmetic: its error on inputs that 16 bits cannot hold, and its bits in every kernel."""

import pytest
import torch

import moe_hal
from moe_hal import Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight

# As docs/cpu.md promises, as shares of Σ|x·w|.
TOLERANCES = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-10}
# The depth, and the group. Depths pass one batch of 64 groups, or end inside a block, a segment or a span.
FORMS = [(32, 32), (352, 32), (2240, 32), (320, 64), (640, 128), (768, 256), (70, 70), (416, 416), (1072, 1072)]
COLUMNS = 150


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def weights(depth, group, zero_share=0.1):
    """Each format, with about this share of the weights zero."""

    def packed(zero):
        nibbles = torch.randint(0, 16, (1, COLUMNS, depth), dtype=torch.uint8)
        nibbles = torch.where(torch.rand(nibbles.shape) < zero_share, zero, nibbles)
        return nibbles[..., ::2] + 16 * nibbles[..., 1::2]

    scale = torch.randn(1, COLUMNS, depth // group).bfloat16()
    zeros = torch.randint(0, 16, scale.shape, dtype=torch.uint8)
    yield Int4Weight(packed(8), scale)
    yield Int4Weight(packed(zeros.repeat_interleave(group, 2)), scale.half(), zeros)
    if group == 32:
        yield Mxfp4Weight(packed(0), torch.randint(120, 130, scale.shape, dtype=torch.uint8))
    codes = torch.randint(-128, 128, (1, COLUMNS, depth), dtype=torch.int8)
    yield Int8Weight(codes * (torch.rand(codes.shape) >= zero_share), scale / 16)
    if group in (32, 1072):
        fp8_scale = (30 * torch.randn(1, COLUMNS, depth // 16)).to(torch.float8_e4m3fn)
        yield Nvfp4Weight(packed(0), fp8_scale, torch.tensor([[0.01, -0.03]]))


def rows_of_every_range(depth, dtype):
    rows = torch.randn(14, depth)
    rows[1] *= torch.randn(depth) ** 3
    rows[2, depth // 3] = 1e4
    rows[3, ::32] *= 300
    rows[4] *= torch.randn(depth).mul(3).exp().clamp(max=1e3)
    rows[5] = 0
    rows[6] = torch.finfo(dtype).eps - 2
    rows[7, 1::2] *= 1e-4
    rows[8] *= torch.finfo(dtype).tiny * 16
    rows[9, -1] = min(torch.finfo(dtype).max, 1e30)
    return rows.to(dtype)


def multiply(rows, weight, **options):
    return moe_hal.grouped_gemm(rows, weight, torch.tensor([len(rows)]), out_dtype=torch.float32, **options)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("zero_share", [0.1, 0.97])
@pytest.mark.parametrize(("depth", "group"), FORMS)
def test_every_result_is_within_the_tolerance(depth, group, zero_share, dtype):
    rows = rows_of_every_range(depth, dtype)
    for weight in weights(depth, group, zero_share):
        values = weight.dequantize(torch.float64)[0].T
        error = (multiply(rows, weight) - rows.double() @ values).abs()
        assert (error <= TOLERANCES[dtype] * (rows.double().abs() @ values.abs()) + 1e-44).all()


@pytest.mark.parametrize(
    ("dtype", "quantize"),
    [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True), (torch.float32, True)],
)
@pytest.mark.parametrize(("depth", "group"), FORMS)
def test_every_kernel_gives_the_same_bits(depth, group, dtype, quantize):
    rows = rows_of_every_range(depth, dtype)
    for weight in weights(depth, group, zero_share=0.5):
        expected = multiply(rows, weight, quantize_activations=quantize)
        for count in range(1, len(rows)):
            found = [multiply(part, weight, quantize_activations=quantize) for part in rows.split(count)]
            assert torch.equal(torch.cat(found), expected)


@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize(("depth", "group"), FORMS)
def test_a_lone_weight_is_not_taken_for_a_row_of_zeros(depth, group, count):
    """The inputs that meet the few weights round to 0, so every integer sum is 0."""
    rows = torch.full((count, depth), 2.0**-20).bfloat16()
    rows[:, ::32] = 1
    for weight in weights(depth, group, zero_share=1 - 1 / depth):
        values = weight.dequantize(torch.float64)[0].T
        error = (multiply(rows, weight) - rows.double() @ values).abs()
        assert (error <= TOLERANCES[rows.dtype] * (rows.double() @ values.abs())).all()


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(("depth", "group"), FORMS)
def test_infinity_and_nan_spread_as_in_floats(depth, group, quantize):
    rows = torch.randn(5, depth).bfloat16()
    rows[1, 3], rows[2, -1], rows[3, depth // 2] = torch.inf, -torch.inf, torch.nan
    for weight in weights(depth, group):
        found = multiply(rows, weight, quantize_activations=quantize)
        expected = (rows.double()[:, None] * weight.dequantize(torch.float64)[0]).sum(2).float()
        torch.testing.assert_close(found[1:4], expected[1:4], equal_nan=True)
        assert torch.equal(found[::4], multiply(rows[::4], weight, quantize_activations=quantize))


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize(("depth", "group"), FORMS)
def test_eight_bit_integers_are_multiplied_exactly(depth, group, count):
    """Every span holds ±127, so nothing is rounded."""
    rows = torch.randint(-127, 128, (count, depth)).bfloat16()
    rows[:, ::32] = 127
    for weight in weights(depth, group):
        values = weight.dequantize(torch.float64)[0].T
        error = (multiply(rows, weight, quantize_activations=True) - rows.double() @ values).abs()
        assert (error <= 1e-6 * (rows.double().abs() @ values.abs())).all()


def test_only_quantize_activations_rounds_to_eight_bits():
    rows, weight = torch.tensor([[127, 0.25] + [0] * 30]).bfloat16(), moe_hal.quantize(torch.ones(1, 8, 32), "mxfp4")
    assert multiply(rows, weight).unique().tolist() == [127.25]
    assert multiply(rows, weight, quantize_activations=True).unique().tolist() == [127]


@pytest.mark.parametrize("quantize", [False, True])
def test_any_number_of_threads_gives_the_same_bits(quantize):
    """With many, the second pass divides the tokens as well as the columns."""
    layer = moe_hal.MoE(576, 64, 3, 2, device="cpu", dtype=torch.bfloat16, quantize_activations=quantize)
    layer.experts.quantize("int4")
    x, threads = torch.randn(301, 576, dtype=torch.bfloat16), torch.get_num_threads()
    try:
        found = [torch.set_num_threads(count) or layer(x) for count in (1, 2, 3, 7, 64)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(each, found[0]) for each in found)
