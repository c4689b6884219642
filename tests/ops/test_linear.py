"""`linear` is torch's, on a backend's GEMM."""

import dataclasses

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import moe_hal
from moe_hal.backend import BackendSpec
from moe_hal.backend.selection import temporary_backend
from moe_hal.ops.linear import LINEAR, torch_is_faster
from moe_hal.weights.stored import StoredWeight
from moe_hal_cpu import instruction_sets, library

INPUTS = {
    "a vector": lambda: torch.randn(64),
    "rows": lambda: torch.randn(5, 64),
    "a batch": lambda: torch.randn(2, 3, 64),
    "last tokens": lambda: torch.randn(2, 3, 64)[:, -1:],
    "transposed": lambda: torch.randn(3, 2, 64).transpose(0, 1),
    "expanded": lambda: torch.randn(1, 64).expand(4, 64),
    "no rows": lambda: torch.randn(2, 0, 64),
}


def with_gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, torch.linspace(-1, 1, y.numel()).view(y.shape))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("kind", INPUTS)
def test_results_and_gradients_are_torchs(kind, device):
    for weight in (torch.randn(40, 64), torch.randn(64, 40).T):
        inputs = INPUTS[kind](), weight, torch.randn(80)[::2]
        expected = with_gradients(functional.linear, *inputs)
        assert_close(with_gradients(lambda *each: moe_hal.linear(*each, device=device), *inputs), expected)
        for _ in range(2):
            assert_close(moe_hal.linear(*inputs, device=device), expected[0])


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "mxfp4", "nvfp4"])
def test_a_quantised_weight_acts_as_its_values(format):
    weight, x = moe_hal.quantize(torch.randn(1, 40, 64), format), torch.randn(2, 3, 64)
    expected = with_gradients(lambda x: functional.linear(x, weight.dequantize(torch.float32)[0]), x)
    for given in (weight, StoredWeight(weight)):
        assert_close(with_gradients(lambda x: moe_hal.linear(x, given), x), expected, atol=1e-4, rtol=1e-4)  # noqa: B023


def test_activations_are_rounded_only_when_asked():
    weight, x = moe_hal.quantize(torch.randn(1, 40, 64), "int4"), torch.randn(5, 64)
    rounded = moe_hal.grouped_gemm(x, weight, torch.tensor([5]), quantize_activations=True)
    assert torch.equal(moe_hal.linear(x, weight, quantize_activations=True), rounded)
    assert not torch.equal(moe_hal.linear(x, weight), rounded)


def test_autocast_chooses_the_type_and_gradients_keep_their_own():
    inputs = torch.randn(3, 64), torch.randn(40, 64), torch.randn(40)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (with_gradients(function, *inputs) for function in (moe_hal.linear, functional.linear))
    assert_close(ours, theirs, atol=0.1, rtol=0.02)


def test_it_compiles_whole_and_is_counted():
    def forward(x, weight):
        return functional.linear(x, weight) if torch_is_faster(weight, "cpu") else moe_hal.linear(x, weight)

    weight = torch.randn(40, 64).bfloat16()
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(2, 3, 64), (4, 5, 64)]:
        x = torch.randn(shape).bfloat16()
        assert torch.equal(compiled(x, weight), forward(x, weight))
    with FlopCounterMode(display=False) as counter:
        moe_hal.linear(x, weight)
    assert counter.get_total_flops() == 2 * 20 * 64 * 40


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(()), torch.ones(4, 1)), r"x must have shape \[..., in\]"),
        ((torch.ones(2, 8), torch.ones(4, 9)), r"weight must have shape \[out, in\], here \[any, 8\]"),
        ((torch.ones(2, 8), torch.ones(4, 8), torch.ones(3)), r"bias must have shape \[out\]"),
        ((torch.ones(2, 8), torch.ones(4, 8).half()), "weight is torch.float16, but the input is"),
        ((torch.ones(2, 32), moe_hal.quantize(torch.ones(2, 4, 32), "int4")), r"\[1, out, in\]"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moe_hal.linear(*arguments)


@pytest.mark.parametrize(
    ("features", "ours"),
    [({"avx2"}, (torch.bfloat16, torch.float16)), ({"amx_bf16"}, (torch.float16,)), ({"amx_bf16", "amx_fp16"}, ())],
)
def test_torch_keeps_the_types_that_it_has_matrix_instructions_for(features, ours, monkeypatch):
    monkeypatch.setattr(instruction_sets, "processor_features", lambda: features)
    assert library.types_beating_torch("avx2") == ours


def test_a_backend_that_claims_nothing_leaves_dense_floats_to_torch():
    kernels = dataclasses.replace(moe_hal.get_backend("cpu").kernels, beats_torch=(torch.bfloat16,))
    weight = torch.ones(4, 8)
    with temporary_backend(BackendSpec(name="quick", contract_version=1, device_type="cpu", load=lambda: kernels)):
        assert [torch_is_faster(each, "quick") for each in (weight, weight.bfloat16())] == [True, False]
        with torch.autocast("cpu", torch.bfloat16):
            assert not torch_is_faster(weight, "quick")
    assert torch_is_faster(weight.bfloat16(), "reference")


def test_a_programs_call_skips_the_dispatcher_only_where_an_eager_one_would(monkeypatch):
    def spy(*arguments, **named):
        dispatched.append(len(named))
        return dispatch(*arguments, **named)

    dispatched, dispatch, overload = [], LINEAR._dispatch, torch.ops.moe_hal.linear.default
    monkeypatch.setattr(LINEAR, "_dispatch", spy)
    x, weight = torch.randn(3, 8), torch.randn(4, 8)
    rest, expected = (None, None, "dense", [0, 0, 1]), functional.linear(x, weight)
    assert_close(overload(x, None, weight, *rest, "", False), expected)
    assert_close(overload(x, None, weight, *rest, device="", quantize_activations=False), expected)
    assert dispatched == []
    assert_close(overload(x, None, weight, *rest, quantize_activations=False, device=""), expected)
    assert overload(x.clone().requires_grad_(), None, weight, *rest, "", False).requires_grad
    assert dispatched == [2, 0]
    weight.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, ValueError), match=r"weight.*storage"):
        overload(x, None, weight, *rest, "", False)
