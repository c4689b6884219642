"""`quantize`: how close it comes, and what it does with extreme and bad input."""

import numpy
import pytest
import torch

import moe_hal
from moe_hal import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight, quantize

RECIPES = {
    "fp8": {"format": "fp8"},
    "fp8-short-last-group": {"format": "fp8", "group_size": 48},
    "int4": {"format": "int4"},
    "int4-64-zero-points": {"format": "int4", "group_size": 64, "zero_points": True},
    "int4-whole-row": {"format": "int4", "group_size": -1},
    "mxfp4": {"format": "mxfp4"},
    "int8": {"format": "int8"},
    "int8-32": {"format": "int8", "group_size": 32},
    "nvfp4": {"format": "nvfp4"},
}
TYPES = {"fp8": Fp8Weight, "int4": Int4Weight, "mxfp4": Mxfp4Weight, "int8": Int8Weight, "nvfp4": Nvfp4Weight}
ERRORS = {"fp8": 0.03, "int4": 0.11, "mxfp4": 0.125, "int8": 0.008, "nvfp4": 0.095}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def error(values, weight):
    return (values.double() - weight.double()).norm() / weight.double().norm()


def same(first, second):
    pairs = zip(first.tensors().values(), second.tensors().values(), strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_comes_close_and_leaves_its_input_alone(recipe, dtype):
    weight = normal(3, 10, 128).to(dtype).requires_grad_()
    before = weight.detach().clone()
    result = quantize(weight, **recipe)
    assert type(result) is TYPES[recipe["format"]]
    assert result.shape == weight.shape
    assert error(result.dequantize(), weight) < ERRORS[recipe["format"]]
    assert torch.equal(weight, before)
    assert not any(tensor.requires_grad for tensor in result.tensors().values())


@each_recipe
def test_experts_of_any_size_keep_their_precision(recipe):
    sizes = torch.tensor([1e-34, 1e-20, 1e-6, 1, 1e20, 1e37])
    weight = normal(6, 10, 128) * sizes[:, None, None]
    for values, expert in zip(quantize(weight, **recipe).dequantize(), weight, strict=True):
        assert error(values, expert) < ERRORS[recipe["format"]]


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_stays_finite_at_both_ends_of_the_type(recipe, dtype):
    info = torch.finfo(dtype)
    spread = normal(4, 128).tanh()
    experts = [0 * spread, spread * info.tiny / 4, spread * info.max, spread.sign() * info.max, 0 * spread + info.max]
    weight = torch.stack(experts).to(dtype)
    result = quantize(weight, **recipe)
    values = result.dequantize(dtype)
    assert values.isfinite().all()
    assert not values[0].any()
    assert values[1].abs().max() <= info.tiny
    assert error(values[2:], weight[2:]) < 0.26
    scale = (result.scale.view(torch.float8_e8m0fnu) if recipe["format"] == "mxfp4" else result.scale).float()
    scale = scale * result.factor[:, None, None] if recipe["format"] == "nvfp4" else scale
    assert ((scale == 0) | (scale.abs() >= torch.finfo(torch.float32).tiny)).all()


@each_recipe
def test_strides_and_neighbouring_rows_change_nothing(recipe):
    weight = normal(1, 128, 1100 * torch.get_num_threads()).mT  # More rows than are taken at once.
    result = quantize(weight, **recipe)
    assert same(result, quantize(weight.contiguous(), **recipe))
    assert torch.equal(result.dequantize()[:, -3:], quantize(weight[:, -3:], **recipe).dequantize())


@pytest.mark.parametrize("size", [32, 128])
def test_int4_beats_plain_rounding(size):
    groups = normal(2, 64, 256 // size, size)
    weight = groups.flatten(2)
    step = groups.abs().amax(-1, keepdim=True) / 7.5
    plain = error((groups / step).round().clamp(-8, 7) * step, groups)
    searched = error(quantize(weight, "int4", group_size=size).dequantize(), weight)
    assert searched < 0.93 * plain
    assert error(quantize(weight, "int4", group_size=size, zero_points=True).dequantize(), weight) < 0.98 * searched


def test_zero_points_use_every_code_on_values_of_one_sign():
    weight = torch.arange(16.0).repeat(1, 1, 2) * torch.tensor([[0.5], [-4]])
    result = quantize(weight, "int4", zero_points=True)
    assert result.zeros.flatten().tolist() == [0, 15]
    assert torch.equal(result.dequantize(), weight)


def test_nvfp4_beats_plain_rounding_and_is_exact_in_bf16():
    groups = normal(1, 512, 1, 16)
    scale = (groups.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
    nearest = E2M1[(groups.abs()[..., None] / scale[..., None] - E2M1).abs().argmin(-1)] * scale
    values = quantize(groups.flatten(2), "nvfp4").dequantize()
    assert error(values, groups.flatten(2)) < 0.92 * error(nearest, groups.abs())
    assert torch.equal(values.bfloat16().float(), values)


def test_mxfp4_gives_a_group_of_zeros_a_negligible_scale():
    weight = torch.cat((torch.zeros(1, 1, 32), torch.full((1, 1, 32), 2.0**-20)), 2)
    result = quantize(weight, "mxfp4")
    assert result.scale[0, 0, 0] < result.scale[0, 0, 1] - 10
    assert torch.equal(result.dequantize(), weight)


def test_mxfp4_finds_each_group_its_best_power_of_two():
    groups = normal(512, 32)
    scales = 2.0 ** torch.arange(-5, 3)[:, None, None, None]
    errors = (groups.abs()[..., None] - E2M1 * scales).square().amin(-1).sum(-1)
    found = (quantize(groups[None], "mxfp4").dequantize()[0] - groups).square().sum(-1)
    torch.testing.assert_close(found, errors.amin(0))


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("int4", torch.arange(-8.0, 8).repeat(2)),
        ("int4", torch.arange(-7.0, 9).repeat(2)),
        ("int4", torch.arange(32.0) % 15 - 7),
        ("int4", torch.ones(32)),
        ("mxfp4", torch.cat((E2M1, -E2M1)).repeat(2)),
        ("nvfp4", torch.cat((E2M1, -E2M1, 0.75 * E2M1.clamp(max=4), E2M1.clamp(max=4) * 0))),
        ("int8", torch.arange(-127.0, 128)),
        ("fp8", torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()),
    ],
)
def test_values_on_the_grid_are_kept(format, row):
    weight = row[None, None] * torch.tensor([[1], [2.0**-9], [-32]])
    assert torch.equal(quantize(weight, format).dequantize(), weight)


@each_recipe
def test_no_experts_and_meta_tensors(recipe):
    assert quantize(torch.empty(0, 4, 128), **recipe).dequantize().shape == (0, 4, 128)
    result = quantize(torch.empty(3, 4, 128, device="meta"), **recipe)
    assert (result.device.type, result.shape) == ("meta", (3, 4, 128))


def test_a_group_size_may_be_a_numpy_integer():
    weight = normal(1, 2, 256)
    assert same(quantize(weight, "int4", group_size=numpy.int8(64)), quantize(weight, "int4", group_size=64))


@each_recipe
def test_operators_take_the_result(recipe):
    weight, rows = quantize(normal(2, 6, 128), **recipe), normal(5, 128)
    found = moe_hal.grouped_gemm(rows, weight, torch.tensor([2, 5]))
    values = weight.dequantize()
    expected = torch.cat((rows[:2] @ values[0].T, rows[2:] @ values[1].T))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), float("-inf"), 1e300])
def test_a_value_that_is_not_finite_is_pointed_out(bad):
    weight = torch.zeros(3, 4, 32, dtype=torch.float64)
    weight[2, 1, 7] = bad
    with pytest.raises(ValueError, match=r"weight\[2, 1, 7\] is"):
        quantize(weight, "int4")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (64, {"format": "int3"}, r"one of \('fp8', 'int4', 'mxfp4', 'int8', 'nvfp4'\)"),
        (96, {"format": "int8", "group_size": 64}, r"32 or -1 \(the whole row\) for rows of 96.*an int8 group"),
        (64, {"format": "nvfp4", "group_size": 32}, "always has groups of 16"),
        (24, {"format": "nvfp4"}, "multiple of 16"),
        (192, {"format": "int4", "group_size": 128}, r"32 or 64 or -1 \(the whole row\) for rows of 192"),
        (64, {"format": "int4", "group_size": 16}, "32 or 64 or -1"),
        (24, {"format": "int4"}, r"must be -1 \(the whole row\) for rows of 24"),
        (33, {"format": "int4", "group_size": -1}, "even width"),
        (64, {"format": "int4", "group_size": 32.0}, "must be an int"),
        (64, {"format": "mxfp4", "group_size": 64}, "always has groups of 32"),
        (48, {"format": "mxfp4"}, "multiple of 32"),
        (64, {"format": "fp8", "group_size": 0}, "must be positive"),
        (64, {"format": "fp8", "zero_points": True}, "only int4"),
    ],
)
def test_bad_options(columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantize(torch.ones(1, 2, columns), **options)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(2, 32), r"\[E, out, in\]"),
        (torch.ones(1, 2, 32, dtype=torch.int8), "but is torch.int8"),
        (torch.ones(1, 2, 32).to(torch.float8_e4m3fn), "but is torch.float8_e4m3fn"),
        (quantize(torch.ones(1, 2, 32), "fp8"), "quantised already"),
    ],
)
def test_bad_weights(weight, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantize(weight, "fp8")
