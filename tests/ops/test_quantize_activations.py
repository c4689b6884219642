"""`quantize_activations` in the operators. The reference rounds by a fixed rule, so its results show where."""

import dataclasses
from functools import partial

import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from moe_hal import fused_experts, grouped_gemm, quantize
from moe_hal.backend import BackendSpec, Kernels
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import temporary_backend
from moe_hal.reference.rounding import round_rows

CODES = {"int4": torch.int8, "mxfp4": torch.int8, "fp8": torch.float8_e4m3fn}
IDS, OFFSETS = torch.zeros(5, 1, dtype=torch.int32), torch.tensor([5])
rounding_experts = partial(fused_experts, ids=IDS, quantize_activations=True, device="reference")


def arguments(format="int4"):
    torch.manual_seed(0)
    w13, w2 = (quantize(torch.randn(1, *shape) / 12, format) for shape in ((64, 160), (160, 32)))
    return torch.randn(5, 160, requires_grad=True), w13, w2, torch.rand(5, 1, requires_grad=True)


def straight_through(rows, format):
    return rows + (round_rows(rows, CODES[format]) - rows).detach()


def with_gradients(y, *inputs):
    return y, *torch.autograd.grad(y, inputs, torch.linspace(-1, 2, y.numel()).view_as(y))


def plugin(kernels):
    return temporary_backend(BackendSpec(name="trial", contract_version=1, device_type="cpu", load=lambda: kernels))


@pytest.mark.parametrize("format", CODES)
def test_a_gemm_rounds_its_rows_and_not_their_gradient(format):
    x, weight, *_ = arguments(format)
    found = grouped_gemm(x, weight, OFFSETS, quantize_activations=True, device="reference")
    expected = straight_through(x, format) @ weight.dequantize()[0].T
    assert_close(with_gradients(found, x), with_gradients(expected, x))


@pytest.mark.parametrize("format", CODES)
def test_the_experts_round_before_both_gemms_and_backward_takes_that_for_the_identity(format):
    x, w13, w2, weights = arguments(format)
    gate, up = (straight_through(x, format) @ w13.dequantize()[0].T).chunk(2, dim=1)
    hidden, down = silu(gate) * up, w2.dequantize()[0].T
    y = weights * (straight_through(hidden, format) @ down)
    # The routing weights' gradient comes from the hidden rows before their rounding.
    expected = y, with_gradients(weights * (hidden @ down), x, weights)[1:]
    found, *gradients = with_gradients(rounding_experts(x, w13, w2, weights), x, weights)
    assert_close((found, tuple(gradients)), expected)


def test_a_program_exported_for_inference_has_the_eager_gradients():
    """It kept no pre-activation, so backward makes that again, and must round as the forward did."""
    x, w13, w2, weights = arguments()

    class Block(torch.nn.Module):
        def forward(self, x, weights):
            return rounding_experts(x, w13, w2, weights)

    program = torch.export.export(Block(), (x.detach(), weights.detach())).module()
    assert_close(*(with_gradients(call(x, weights), x, weights) for call in (program, Block())))


@torch.no_grad()
def test_plans_tell_the_two_settings_apart():
    x, w13, w2, weights = arguments()
    gemm = partial(grouped_gemm, x, w13, OFFSETS, device="reference")
    for call in (gemm, partial(rounding_experts, x, w13, w2, weights)):
        results = [call(quantize_activations=allowed) for allowed in (False, True, False, True)]
        assert [torch.equal(result, results[0]) for result in results] == [True, False, True, False]


def test_only_a_declared_format_s_weight_carries_the_permission_into_a_composed_call():
    seen = []

    def gemm(rows, weight, *rest):
        format, _, _, _, _, _, _ = weight  # Version 1 of the contract has seven fields.
        seen.append((format, weight.quantize_activations))
        KERNELS.grouped_gemm(rows, weight, *rest)

    (x, w13, _, weights), w2 = arguments("int4"), arguments("fp8")[2]
    with plugin(dataclasses.replace(KERNELS, grouped_gemm=gemm, quantizes_activations=("int4",))):
        rounding_experts(x, w13, w2, weights, device="trial").sum().backward()
    assert seen == [("int4", True), ("fp8", False), ("fp8", False), ("int4", False)]


def test_the_reference_keeps_floats_when_it_stands_in_for_a_backend_that_does():
    with plugin(Kernels()):
        found = rounding_experts(*arguments(), device="trial")
    assert torch.equal(found, rounding_experts(*arguments(), quantize_activations=False))


@pytest.mark.parametrize("bad", ["false", "int8", 1, 0, None, torch.tensor(True)], ids=repr)
def test_only_a_bool_will_do(bad):
    x, w13, w2, weights = arguments()
    for call in (partial(grouped_gemm, x, w13, OFFSETS), partial(rounding_experts, x, w13, w2, weights)):
        with pytest.raises(TypeError, match="quantize_activations must be True or False, but is"):
            call(quantize_activations=bad)
