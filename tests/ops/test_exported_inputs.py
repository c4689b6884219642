"""An exported program has lost the conversions that its example did not need, so the ops must make them."""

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


@pytest.mark.parametrize(
    ("name", "dtype", "blamed"),
    [("x", torch.bfloat16, "w13"), ("offsets", torch.int64, "offsets"), ("ids", torch.int8, "ids")],
)
def test_other_types_are_refused(example, program, name, dtype, blamed):
    with pytest.raises(TypeError, match=f"^{blamed} is .* traced with"):
        program(*(example | {name: example[name].to(dtype)}).values())
