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

from moe_hal import convert, quantize

# Written by fixtures/make_int4_packings.py.
PACKINGS = load_file(Path(__file__).parents[1] / "fixtures" / "int4_packings.safetensors")
CONVERTERS = {
    "gptq": partial(convert.from_gptq, checkpoint_format="gptq"),
    "awq": convert.from_awq,
    "compressed": convert.from_compressed_tensors,
    "sglang": convert.from_sglang_int4,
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
def test_int4_gives_the_librarys_values(case, options):
    converter, fields, values = packing(case)
    assert torch.equal(converter(**fields, **options).dequantize(), values[None])


@pytest.mark.parametrize(("case", "options"), EXACT)
def test_int4_with_an_expert_axis(case, options):
    converter, fields, values = packing(case)
    stacked = {
        name: torch.stack((tensor, tensor * 4 if "scale" in name else tensor)) for name, tensor in fields.items()
    }
    assert torch.equal(converter(**stacked, **options).dequantize(), torch.stack((values, values * 4)))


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
    assert convert.from_sglang_int4(packed, scale).dequantize().tolist() == [[[1, -1, 7, -8]]]
    assert convert.from_sglang_int4(packed, scale, 3 * scale).dequantize().tolist() == [[[-2, 12, 4, 5]]]


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq_act_order", {}, "act-order"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"qzeros": torch.zeros(2, 8, dtype=torch.int32)}, "8 bits for each value"),
        ("gptq", {"qzeros": torch.zeros(2, 3, dtype=torch.int32)}, "3 bits for each value"),
        ("gptq", {"group_size": 128}, "does not fit rows of 64"),
        ("gptq", {"qweight": torch.zeros(8, 32)}, "must be int32"),
        ("gptq_short_last_group", {}, "pass group_size"),
        ("awq", {"qweight": torch.zeros(32, 8, dtype=torch.int32), "scales": torch.ones(32, 8)}, "GEMV"),
        ("compressed", {"weight_g_idx": torch.arange(64) % 2}, "act-order"),
        ("compressed_8_bit", {}, "8 bits for each value"),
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
    ],
    ids=["fp8-block-128", "fp8-block-64", "fp8-one-scale", "fp8-mixed", "int4-some-symmetric", "mxfp4"],
)
def test_joining_and_stacking_keep_every_value(make):
    gates, ups = [make(n) for n in range(3)], [make(n) for n in range(3, 6)]
    values = [torch.cat([weight.dequantize() for weight in weights]) for weights in (gates, ups)]
    joined = [convert.join_gate_up(gate, up) for gate, up in zip(gates, ups, strict=True)]
    assert torch.equal(convert.stack(joined).dequantize(), torch.cat(values, 1))


def test_unlike_weights_are_not_joined():
    with pytest.raises(ValueError, match=r"block \(100, 128\).*block \(128, 128\)"):
        convert.stack([fp8((1, 2), (128, 128)), fp8((1, 2), (100, 128))])
    with pytest.raises(ValueError, match="different forms"):
        convert.join_gate_up(converted("gptq"), quantize(torch.ones(1, 32, 64), "mxfp4"))
