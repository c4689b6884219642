"""The converters, against what each layout's own library packs and reads back."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moe_hal import Fp8Weight, convert, quantize

# Written by fixtures/make_int4_packings.py and make_packings.py.
FIXTURES = Path(__file__).parents[1] / "fixtures"
PACKINGS = load_file(FIXTURES / "int4_packings.safetensors") | load_file(FIXTURES / "packings.safetensors")
CONVERTERS = {
    "gptq": partial(convert.from_gptq, checkpoint_format="gptq"),
    "awq": convert.from_awq,
    "compressed": partial(convert.from_compressed_tensors, weight_zero_point=None, weight_g_idx=None),
    "sglang": partial(convert.from_sglang_int4, zeros=None),
    "gptq8": partial(convert.from_gptq, checkpoint_format="gptq"),
    "int8": partial(convert.from_int8, zero_point=None, g_idx=None),
    "autoround": convert.from_auto_round,
    "modelopt": convert.from_modelopt_nvfp4,
    "nvfp4": convert.from_compressed_tensors_nvfp4,
    "mxfp4": convert.from_mxfp4,
    "mxfp8": convert.from_mxfp8,
}
EXACT = [
    ("gptq", {}),
    ("gptq_symmetric", {}),
    ("gptq_whole_row", {"group_size": -1}),
    ("gptq_short_last_group", {"group_size": 64}),
    ("awq", {}),
    ("compressed", {}),
    ("compressed_symmetric", {}),
    ("compressed_channel", {}),
    ("compressed_wide_group", {"group_size": 512}),
    ("sglang", {}),
    ("compressed_8_bit", {}),
    *((f"compressed_{bits}_bit_asymmetric", {}) for bits in (2, 3, 6)),
    ("compressed_tensor", {}),
    ("gptq8", {}),
    ("gptq_3_bit", {}),
    ("int8_channel", {}),
    ("int8_group", {}),
    *((f"autoround_gptq_{bits}", {"packing_format": "auto_round:auto_gptq"}) for bits in (2, 4, 8)),
    *((f"autoround_own_{bits}", {"packing_format": "auto_round"}) for bits in (2, 3, 4, 8)),
    ("autoround_awq", {"packing_format": "auto_round:auto_awq"}),
    *((f"{format}_{owner}", {}) for format in ("mxfp4", "mxfp8") for owner in ("compressed", "modelopt", "autoround")),
]


def packing(case):
    """The case's converter, its arguments, and the values that the library reads."""
    fields = {key.partition(".")[2]: tensor for key, tensor in PACKINGS.items() if key.startswith(f"{case}.")}
    values = fields.pop("values").float()
    return CONVERTERS[case.partition("_")[0]], fields, values


def converted(case, **changes):
    converter, fields, _ = packing(case)
    return converter(**{**fields, **changes})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("case", "options"), EXACT)
def test_each_gives_the_librarys_values(case, options):
    converter, fields, values = packing(case)
    assert torch.equal(converter(**fields, **options).dequantize(), values[None])


@pytest.mark.parametrize(("case", "options"), EXACT)
def test_each_with_an_expert_axis(case, options):
    converter, fields, values = packing(case)
    larger = {
        name: each * 4 if each.is_floating_point() else each + 2 for name, each in fields.items() if "scale" in name
    }
    stacked = {name: torch.stack((tensor, larger.get(name, tensor))) for name, tensor in fields.items()}
    assert torch.equal(converter(**stacked, **options).dequantize(), torch.stack((values, values * 4)))


@pytest.mark.parametrize("case", ["modelopt", "nvfp4_compressed", "nvfp4_autoround"])
def test_nvfp4_keeps_the_codes_and_gives_the_librarys_values(case):
    converter, fields, values = packing(case)
    weight = converter(**fields)
    assert weight.packed.data_ptr() == fields.get("weight", fields.get("weight_packed")).data_ptr()
    # Libraries multiply and divide by the global scale in different orders.
    torch.testing.assert_close(weight.dequantize()[0], values, atol=0, rtol=2**-22)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1), (2, 2), (2, 1, 1)])
def test_nvfp4_factors_by_expert_or_by_gate_and_up(shape):
    _, fields, _ = packing("modelopt")
    codes, scale = (torch.stack([fields[name]] * 2) for name in ("weight", "weight_scale"))
    factor = 2.0 ** torch.randint(-9, 9, shape)
    plain = convert.from_modelopt_nvfp4(codes, scale, torch.ones(())).dequantize().view(2, 2, -1)
    expected = plain * factor.reshape((*shape, 1, 1, 1)[:3])
    assert torch.equal(convert.from_modelopt_nvfp4(codes, scale, factor).dequantize().view(2, 2, -1), expected)


@pytest.mark.parametrize("scale_type", [torch.float8_e8m0fnu, torch.uint8, torch.float32])
def test_deepseek_v4_s_fp4_gives_transformers_values(scale_type):
    codes = torch.randint(-128, 128, (6, 32), dtype=torch.int8)
    scale = torch.randint(100, 150, (6, 2), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    scale = scale.float() if scale_type == torch.float32 else scale.view(scale_type)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    assert torch.equal(convert.from_mxfp4(codes, scale).dequantize()[0], expected)


@pytest.mark.parametrize(
    ("case", "name"),
    [("compressed", "weight_zero_point"), ("compressed", "weight_g_idx"), ("sglang", "zeros"), ("int8", "zero_point")],
)
def test_a_tensor_that_would_change_the_values_cannot_be_forgotten(case, name):
    with pytest.raises(TypeError, match=f"missing . required .*'{name}'"):
        CONVERTERS[case].func(**{key: None for key in packing(case.replace("int8", "int8_group"))[1] if key != name})


def test_symmetric_checkpoints_need_no_zero_points():
    assert converted("gptq_symmetric").zeros is None


@pytest.mark.parametrize(
    ("checkpoint_format", "zeros"), [("gptq", [0, 1, 2, 3, 4, 5, 6, 15]), ("gptq_v2", [15, 0, 1, 2, 3, 4, 5, 14])]
)
def test_gptq_zero_points_wrap_without_carrying(checkpoint_format, zeros):
    qzeros = torch.tensor([[0xE543210F - 2**32]], dtype=torch.int32)
    qweight = torch.zeros(4, 8, dtype=torch.int32)
    weight = convert.from_gptq(qweight, torch.ones(1, 8), qzeros, None, checkpoint_format=checkpoint_format)
    assert weight.zeros.flatten().tolist() == zeros


@pytest.mark.parametrize("name", ["g_idx", "checkpoint_format"])
def test_what_gptq_s_other_tensors_cannot_show_has_no_default(name):
    arguments = packing("gptq")[1] | {"checkpoint_format": "gptq"}
    del arguments[name]
    with pytest.raises(TypeError, match=f"missing 1 required .* '{name}'"):
        convert.from_gptq(**arguments)


def test_sglang_nibbles_are_unsigned_beside_zero_points():
    packed, scale = torch.tensor([[[0xF1, 0x87]]], dtype=torch.uint8).view(torch.int8), torch.ones(1, 1, 1).half()
    assert convert.from_sglang_int4(packed, scale, None).dequantize().tolist() == [[[1, -1, 7, -8]]]
    assert convert.from_sglang_int4(packed, scale, 3 * scale).dequantize().tolist() == [[[-2, 12, 4, 5]]]


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq_act_order", {}, "act-order"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"qzeros": torch.zeros(2, 8, dtype=torch.int32)}, "g_idx must give one of 2 groups for each of 32"),
        ("gptq", {"qzeros": torch.zeros(2, 9, dtype=torch.int32)}, "fits no width"),
        ("gptq8", {"qzeros": torch.zeros(2, 8, dtype=torch.int32)}, "asymmetric int8"),
        ("autoround_own_4", {"packing_format": "mlx"}, "packing_format must be one of"),
        ("mxfp4_modelopt", {"scale": torch.full((8, 2), 0.3)}, "powers of two"),
        ("modelopt", {"weight_scale_2": torch.ones(8)}, "global scale must have one value"),
        ("nvfp4_compressed", {"weight_global_scale": torch.zeros(1)}, "holds a zero"),
        ("gptq", {"group_size": 128}, "does not fit rows of 64"),
        ("gptq", {"qweight": torch.zeros(8, 32)}, "must be int32"),
        ("gptq_short_last_group", {}, "pass group_size"),
        ("awq", {"qweight": torch.zeros(32, 8, dtype=torch.int32), "scales": torch.ones(32, 8)}, "GEMV"),
        ("compressed", {"weight_g_idx": torch.arange(64) % 2}, "act-order"),
        ("compressed_narrow_group", {"group_size": 16}, "groups of 16"),
        ("sglang", {"zeros": torch.full((8, 2), 7.5)}, "fractional zero points"),
        ("sglang", {"zeros": torch.full((8, 2), -1.0)}, "outside 0 to 15"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(case, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        converted(case, **changes)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_block_fp8_gives_transformers_values(scale_fmt):
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scale_fmt))
    weight = torch.randn(48, 64) * torch.logspace(-3, 3, 48)[:, None] * torch.logspace(0, 2, 64)
    codes, scale = Fp8Quantize(owner).convert({"w.weight": weight}).values()
    expected = Fp8Dequantize(owner)._dequantize_one(codes, scale, torch.float32)
    result = convert.from_fp8(codes, scale, block=(16, 32))
    assert torch.equal(result.dequantize()[0], expected)
    assert result.codes.data_ptr() == codes.data_ptr()


@pytest.mark.parametrize("experts", [(), (4,)])
@pytest.mark.parametrize("columns", [4, 6])
@pytest.mark.parametrize("by_column", [False, True])
def test_fp8_scales_lie_along_the_axis_that_their_shape_says(experts, columns, by_column):
    codes = torch.randn(*experts, 4, columns).to(torch.float8_e4m3fn)
    scale = torch.rand(*experts, *((1, columns) if by_column else (4, 1)))
    assert torch.equal(convert.from_fp8(codes, scale, block=None).dequantize().view(codes.shape), codes.float() * scale)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_other_kinds_of_fp8_are_refused(dtype):
    with pytest.raises(ValueError, match=str(dtype)):
        convert.from_fp8(torch.ones(4, 4).to(dtype), torch.ones(1, 1))


def test_gpt_oss_gives_transformers_values():
    blocks = torch.randint(256, (3, 6, 2, 16), dtype=torch.uint8)
    scales = torch.randint(100, 150, (3, 6, 2), dtype=torch.uint8)
    result = convert.from_gpt_oss(blocks, scales)
    assert torch.equal(result.dequantize().mT, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    assert result.packed.data_ptr() == blocks.data_ptr()
    with pytest.raises(ValueError, match="blocks must have shape"):
        convert.from_gpt_oss(blocks.flatten(-2), scales)


def fp8(scale_shape, block):
    codes = torch.randn(96, 160).to(torch.float8_e4m3fn)
    return convert.from_fp8(codes, 2.0 ** torch.randint(-9, 9, scale_shape), block=block)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: fp8((1, 2), (128, 128)),
        lambda n: fp8((2, 3), (64, 64)),
        lambda n: fp8((), None),
        lambda n: fp8((96, 1) if n % 2 else (1,), None),
        lambda n: converted("gptq" if n % 3 else "gptq_symmetric"),
        lambda n: quantize(torch.randn(1, 4, 64), "mxfp4"),
        lambda n: quantize(torch.randn(1, 4, 64) * 3**n, "nvfp4"),
        lambda n: quantize(torch.randn(1, 4, 64), "int8"),
    ],
    ids=[
        "fp8-block-128",
        "fp8-block-64",
        "fp8-one-scale",
        "fp8-mixed",
        "int4-some-symmetric",
        "mxfp4",
        "nvfp4",
        "int8",
    ],
)
def test_joining_and_stacking_keep_every_value(make):
    gates, ups = [make(n) for n in range(3)], [make(n) for n in range(3, 6)]
    values = [torch.cat([weight.dequantize() for weight in weights]) for weights in (gates, ups)]
    joined = [convert.join_gate_up(gate, up) for gate, up in zip(gates, ups, strict=True)]
    assert torch.equal(convert.stack(joined).dequantize(), torch.cat(values, 1))


def rounded(format, **options):
    return quantize(torch.randn(1, 96, 128), format, **options)


def halves():
    return convert.join_gate_up(*(quantize(torch.randn(1, 48, 128) * size, "nvfp4") for size in (1, 9)))


def blocks(block, parts=1):
    codes = torch.randn(1, 96, 128).to(torch.float8_e4m3fn)
    return Fp8Weight(codes, torch.rand(1, parts * -(-96 // parts // block[0]), -(-128 // block[1])), block, parts)


@pytest.mark.parametrize(
    ("make", "format"),
    [
        (lambda: [rounded("int4", group_size=128), rounded("int4", zero_points=True)], "int4"),
        (lambda: [rounded("int4", group_size=64, zero_points=True), rounded("int8")], "int8"),
        (lambda: [rounded("mxfp4"), rounded("int4", group_size=-1)], "int8"),
        (lambda: [rounded("mxfp4"), rounded("nvfp4"), halves()], "nvfp4"),
        (lambda: [blocks((64, 48)), blocks((32, 64), 2), blocks((128, 128))], "fp8"),
        (lambda: [blocks((64, 48)), rounded("mxfp4"), rounded("int4", zero_points=True)], "fp8"),
        (lambda: [fp8((), None), fp8((96, 1), None), fp8((1, 2), (128, 128))], "fp8"),
    ],
)
def test_a_common_form_keeps_every_value(make, format):
    weights = make()
    whole = convert.stack(convert.common_form(weights))
    assert whole.format == format
    assert torch.equal(whole.dequantize(), torch.cat([weight.dequantize() for weight in weights]))


def test_some_weights_have_no_common_form():
    with pytest.raises(ValueError, match="no format holds int4 and nvfp4"):
        convert.common_form([rounded("int4"), rounded("nvfp4")])
    wide = quantize(torch.randn(1, 96, 128) * torch.logspace(-9, 0, 96)[:, None], "mxfp4")
    with pytest.raises(ValueError, match="wider range"):
        convert.common_form([wide, rounded("nvfp4")])


def test_unlike_weights_are_not_joined():
    with pytest.raises(ValueError, match=r"block \(100, 128\).*block \(128, 128\)"):
        convert.stack([fp8((1, 2), (128, 128)), fp8((1, 2), (100, 128))])
    with pytest.raises(ValueError, match="different forms"):
        convert.join_gate_up(converted("gptq"), quantize(torch.ones(1, 32, 64), "mxfp4"))
