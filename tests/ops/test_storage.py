"""No kernel is handed memory that it cannot read, on any path into an op."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import moe_hal
from moe_hal.integrations import ipex

FREED = "its storage has only"


def tensors():
    ids = torch.tensor([[1, 2], [0, 3], [3, 1]])
    return {
        "x": torch.randn(3, 32),
        "logits": torch.randn(3, 4),
        "w13": torch.randn(4, 64, 32),
        "w2": torch.randn(4, 32, 32),
        "b13": torch.randn(4, 64),
        "b2": torch.randn(4, 32),
        "weights": torch.rand(3, 2).bfloat16(),
        "ids": ids,
        "slots": ids % 3,
        "expert_map": torch.arange(4),
        "offsets": torch.tensor([1, 2, 2, 3]),
        "bias": torch.randn(4),
        "mask": torch.ones(3, dtype=torch.int64),
    }


OPERATORS = {
    "route": lambda logits, bias, mask, ids, **on: moe_hal.route(logits, 2, bias=bias, mask=mask, ids=ids, **on),
    "align": lambda ids, expert_map, **on: moe_hal.align(ids, 4, 2, expert_map=expert_map, **on),
    "permute": lambda x, ids, expert_map, **on: moe_hal.permute(x, ids, 4, expert_map=expert_map, **on),
    "combine": lambda x, slots, weights, **on: moe_hal.combine(x, slots, weights, **on),
    "grouped_gemm": lambda x, w13, offsets, b13, **on: moe_hal.grouped_gemm(x, w13, offsets, bias=b13, **on),
    "fused_experts": lambda x, w13, w2, weights, ids, b13, b2, expert_map, **on: moe_hal.fused_experts(
        x, w13, w2, weights, ids, b13=b13, b2=b2, expert_map=expert_map, **on
    ),
    "count_tokens": lambda ids, **on: moe_hal.count_tokens(ids, 4, **on),
    "pack_routes": lambda ids, **on: moe_hal.pack_routes(ids, 4, **on),
    "aux_loss": lambda logits, offsets, **on: moe_hal.aux_loss(logits, offsets, top_k=2, **on),
    "router_probs": lambda logits, mask, **on: moe_hal.router_probs(logits, mask=mask, **on),
    "z_loss": lambda logits, mask, **on: moe_hal.z_loss(logits, mask=mask, **on),
}
PATHS = {
    "direct": nullcontext,
    "autocast": lambda: torch.autocast("cpu"),
    "mode": lambda: FlopCounterMode(display=False),
    "inference": torch.inference_mode,
}


def shrink(tensor, by=None):
    storage = tensor.untyped_storage()
    storage.resize_(0 if by is None else storage.nbytes() - by)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_each_argument_with_and_without_a_plan(operator, path, device):
    names = operator.__code__.co_varnames[: operator.__code__.co_argcount]
    for name in names:
        for by in (None, 1):
            arguments = {key: tensor for key, tensor in tensors().items() if key in names}
            shrink(arguments[name], by)
            with PATHS[path]():
                with pytest.raises(ValueError, match=FREED):
                    operator(**arguments, device=device)
                operator(**{key: tensors()[key] for key in names}, device=device)


def test_tensors_that_torch_would_read_first():
    negated, total, matrix = torch._neg_view(torch.randn(3, 4)), torch.tensor([3]), torch.randn(2, 4)
    for tensor, call in [
        (negated, lambda: moe_hal.route(negated, 2)),
        (total, lambda: moe_hal.aux_loss(torch.ones(3, 4), torch.ones(4), top_k=1, total_tokens=total)),
        (matrix, lambda: moe_hal.grouped_gemm(torch.ones(3, 4), matrix, torch.tensor([3]))),
    ]:
        shrink(tensor)
        with pytest.raises(ValueError, match=FREED):
            call()


def test_a_view_that_starts_too_late():
    whole = torch.randn(6, 4)
    early, late = whole[:3], whole[3:]
    shrink(whole, 4)
    moe_hal.route(early, 2)
    with pytest.raises(ValueError, match=f"logits has shape .* {FREED} 92 bytes"):
        moe_hal.route(late, 2)


def test_views_of_a_storage_that_is_freed():
    """Torch refuses to make a view of one, which is an error too."""
    given = tensors()
    weight = moe_hal.Fp8Weight(given["w13"].to(torch.float8_e4m3fn), torch.ones(4))
    shrink(weight.scale)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        moe_hal.grouped_gemm(given["x"], weight, given["offsets"])


@pytest.mark.parametrize("format", [None, "fp8", "int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("training", [False, True])
def test_each_tensor_of_a_layer(format, training):
    def build():
        layer = moe_hal.MoE(32, 32, 4, 2, expert_bias=True, router_bias=True, num_shared_experts=1)
        if format:
            layer.experts.quantize(format, zero_points=format == "int4")
        inputs = {"x": torch.randn(3, 2, 32).transpose(0, 1), "mask": torch.ones(3, 2).long().T}
        inputs["ids"] = torch.ones(3, 2, 2).long().transpose(0, 1)
        return layer, inputs, inputs | dict(layer.named_parameters()) | dict(layer.named_buffers())

    for name in (name for name in build()[2] if not name.endswith("layout")):
        layer, inputs, everything = build()
        with torch.set_grad_enabled(training):
            layer(**inputs)
            shrink(everything[name])
            with pytest.raises((ValueError, RuntimeError), match="storage"):
                layer(**inputs)


@pytest.mark.parametrize("name", ["x", "w13", "w2", "weights", "ids", "b2"])
def test_a_tensor_that_is_freed_before_backward(name):
    given = {key: tensors()[key] for key in ("x", "w13", "w2", "weights", "ids", "b2")}
    y = moe_hal.fused_experts(**{key: each.requires_grad_(each.is_floating_point()) for key, each in given.items()})
    shrink(given[name])
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        y.sum().backward()


@pytest.mark.parametrize("operator", ["route", "combine", "aux_loss"])
def test_other_operators_inputs_that_are_freed_before_backward(operator):
    names = OPERATORS[operator].__code__.co_varnames[: OPERATORS[operator].__code__.co_argcount]
    for name in {"route": ["logits"], "combine": names, "aux_loss": ["offsets"]}[operator]:
        given = {key: each.requires_grad_(each.is_floating_point()) for key, each in tensors().items() if key in names}
        result = OPERATORS[operator](**given)
        shrink(given[name])
        with pytest.raises(ValueError, match=FREED):
            (result[0] if operator == "route" else result).sum().backward()


@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_a_traced_layer(how):
    layer, x = moe_hal.MoE(32, 32, 4, 2), torch.randn(3, 32)
    traced = (
        torch.compile(layer, backend="aot_eager") if how == "compiled" else torch.export.export(layer, (x,)).module()
    )
    traced(x)
    shrink(traced.experts.w13)
    with pytest.raises(ValueError, match=f"w13 .* {FREED} 0 bytes"):
        traced(x)


def test_quantising_and_dequantising():
    floats = torch.randn(2, 4, 32)
    weight = moe_hal.quantize(floats, "int4")
    shrink(floats)
    shrink(weight.packed)
    for call in (lambda: moe_hal.quantize(floats, "int4"), weight.dequantize):
        with pytest.raises(ValueError, match=FREED):
            call()


@pytest.mark.parametrize("name", ["x", "logits", "w13", "w2"])
def test_the_ipex_module(name):
    given = tensors()
    module = ipex.GatedMLPMOE(given["w13"], given["w2"])
    shrink(given[name])
    with pytest.raises(ValueError, match=FREED):
        module(given["x"], False, 2, given["logits"], True)
