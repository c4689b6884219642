"""An exported program has lost the conversions that its example did not need, so the ops must make them."""

import re

import pytest
import torch

import moe_hal


def exported(function, *example):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *arguments: function(*arguments)})()
    return torch.export.export(module, example).module()


def strided(tensor):
    return torch.stack((tensor, torch.zeros_like(tensor)), dim=-1)[..., 0]


def every_operator(x, w13, w2, weights, ids, expert_map, offsets, bias, mask, counts):
    return (
        moe_hal.fused_experts(x, w13, w2, weights, ids, expert_map=expert_map),
        moe_hal.route(x[:, :4], 2, bias=bias, mask=mask, ids=ids),
        moe_hal.align(ids, 4, 2, expert_map=expert_map),
        moe_hal.permute(x, ids, 4, expert_map=expert_map),
        moe_hal.grouped_gemm(x, w13, offsets),
        moe_hal.combine(x, ids, weights),
        moe_hal.aux_loss(x[:, :4], counts, top_k=2),
    )


@pytest.fixture(scope="module")
def example():
    torch.manual_seed(0)
    ids = torch.tensor([[1, 2], [-1, -1], [3, 1], [2, 0], [1, 3]], dtype=torch.int32)
    return {
        "x": torch.randn(5, 8),
        "w13": torch.randn(4, 12, 8),
        "w2": torch.randn(4, 8, 6),
        "weights": torch.rand(5, 2),
        "ids": ids,
        "expert_map": torch.tensor([3, 2, 1, 0], dtype=torch.int32),
        "offsets": torch.tensor([1, 2, 4, 5], dtype=torch.int32),
        "bias": torch.tensor([0.0, 0.0, 9.0, 5.0]),
        "mask": torch.tensor([True, True, False, True, True]),
        "counts": torch.tensor([1, 2, 3, 4]),
    }


@pytest.fixture(scope="module")
def program(example):
    return exported(every_operator, *example.values())


def test_other_strides(example, program):
    found = program(*map(strided, example.values()))
    torch.testing.assert_close(found, every_operator(*example.values()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["weights", "bias"])
def test_narrow_routing_weights_or_bias(example, program, name):
    arguments = (example | {name: example[name].bfloat16()}).values()
    torch.testing.assert_close(program(*arguments), every_operator(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "dtype"), [("offsets", torch.int64), ("ids", torch.int8), ("mask", torch.int64)])
def test_other_integer_types(example, program, name, dtype):
    found = program(*(example | {name: example[name].to(dtype)}).values())
    torch.testing.assert_close(found, every_operator(*example.values()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("x", torch.bfloat16),
        ("x", torch.int32),
        ("w13", torch.float8_e4m3fn),
        ("w2", torch.uint8),
        ("w2", torch.float16),
        ("weights", torch.int32),
        ("ids", torch.float32),
        ("offsets", torch.float32),
        ("mask", torch.float32),
        ("counts", torch.uint8),
    ],
)
def test_what_an_eager_call_refuses_is_refused_in_the_same_words(example, program, name, dtype):
    arguments = (example | {name: example[name].to(dtype)}).values()
    with pytest.raises(TypeError) as eager:
        every_operator(*arguments)
    with pytest.raises(TypeError, match=re.escape(str(eager.value))):
        program(*arguments)


def test_fp8_codes_in_place_of_a_dense_weight(example):
    x, w13, offsets = example["x"], example["w13"], example["offsets"]
    with pytest.raises(TypeError, match=r"weight is torch\.float8_e4m3fn"):
        exported(moe_hal.grouped_gemm, x, w13, offsets)(x, w13.to(torch.float8_e4m3fn), offsets)


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4", "int8", "nvfp4"])
@pytest.mark.parametrize("place", [0, 1])
def test_codes_or_scales_of_another_type(format, place):
    weight, rows, offsets = moe_hal.quantize(torch.randn(2, 8, 64), format), torch.randn(3, 64), torch.tensor([1, 3])
    parts = list(weight.tensors().values())
    program = exported(
        lambda rows, offsets, *parts: moe_hal.grouped_gemm(rows, type(weight)(*parts), offsets), rows, offsets, *parts
    )
    assert torch.equal(program(rows, offsets, *parts), moe_hal.grouped_gemm(rows, weight, offsets))
    parts[place] = torch.zeros(parts[place].shape, dtype=torch.int16)
    with pytest.raises(TypeError, match="must be a tensor of"):
        program(rows, offsets, *parts)
