"""A plan is made once, holds no tensor, and never serves a call that it does not fit."""

import gc
import weakref
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from cuda_targets import BF16, Recorder
from torch.testing import assert_close

from moe_hal.backend import BackendSpec, Weight
from moe_hal.backend.selection import temporary_backend
from moe_hal.ops.router_logits import router_logits
from moe_hal.weights.operand import WeightForRoundedRows
from moe_hal_cuda.interpreter import Interpreter
from moe_hal_cuda.plans import PlannedFunction, forget_plans
from moe_hal_cuda.target import H100


@pytest.fixture(scope="module")
def interpreter():
    return Interpreter()


@pytest.fixture
def planned(interpreter):
    return partial(PlannedFunction, runner_for=lambda device: interpreter)


@pytest.fixture
def recorder(interpreter):
    recorder = Recorder(H100, interpreter)
    with temporary_backend(
        BackendSpec(name="recorded", contract_version=1, device_type="cpu", load=lambda: recorder.kernels)
    ):
        yield recorder


@triton.jit
def add_kernel(pair, out):
    places = tl.arange(0, 4)
    tl.store(out + places, tl.load(pair[0] + places) + tl.load(pair[1][0] + places))


def add_halves_and(target, both, other, out):
    """out = both[:4] + 2 · both[4:] + other, by way of views, nested tuples and two pieces of scratch."""
    first, second = target.empty((4,), both.dtype), target.empty((5,), both.dtype)[1:]
    target.launch(add_kernel, (1,), (both[:4], (both[4:],)), first)
    target.launch(add_kernel, (1,), (other, (both[4:],)), second)
    target.launch(add_kernel, (1,), (first, (second,)), out)


def test_a_plan_follows_new_tensors_even_if_the_first_ones_were_one(planned):
    kernel, shared, out = planned(add_halves_and), torch.ones(8), torch.empty(4)
    kernel(shared, shared[:4], out)
    assert out.tolist() == [4] * 4
    kernel(torch.arange(8.0), torch.full((4,), 100.0), out := torch.empty(4))
    assert out.tolist() == [108, 111, 114, 117]


def test_a_plan_keeps_no_tensor_nor_even_a_stand_in(planned):
    seen = []

    def noting(target, *tensors):
        seen.extend(map(weakref.ref, tensors))
        add_halves_and(target, *tensors)

    kernel, tensors = planned(noting), [torch.ones(8), torch.ones(4), torch.empty(4)]
    kernel(*tensors)
    seen.extend(map(weakref.ref, tensors))
    del tensors
    gc.collect()
    assert [each() for each in seen] == [None] * 6


def test_a_host_function_runs_once_for_each_signature(planned):
    runs = []
    kernel, memory = planned(lambda target, x, weight: runs.append(x.data_ptr() % 16)), torch.ones(16)
    weight = Weight("dense", memory)
    for x in (memory[:4], memory[4:8], memory[1:5], memory[5:9], memory[:4].clone()):
        kernel(x, weight)
    assert runs == [0, 4]
    for x in (memory[:5], memory[:8:2], memory[:4].half()):
        kernel(x, weight)
    kernel(memory[:4], WeightForRoundedRows(*weight))
    forget_plans()
    kernel(memory[:4], weight)
    assert len(runs) == 7


def test_a_declined_signature_stays_declined(planned):
    kernel = planned(lambda target, x: NotImplemented)
    assert kernel(torch.ones(1)) is kernel(torch.ones(1)) is NotImplemented


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda target, x: target.launch(add_kernel, (1,), (x, (x + 1,)), x), r"target\.empty"),
        (lambda target, x: target.launch(add_kernel, (1,), (x, (x,)), out=x), "by position"),
    ],
)
def test_a_tensor_that_a_replay_could_not_supply_is_refused(planned, function, message):
    with pytest.raises(TypeError, match=message):
        planned(function)(torch.ones(4))


def test_a_plan_follows_the_tensors_and_not_the_default_device(planned):
    tensors = torch.ones(8), torch.ones(4), torch.empty(4)
    with torch.device("meta"):
        planned(add_halves_and)(*tensors)
    assert tensors[2].tolist() == [4] * 4


def test_an_unaligned_address_gets_a_plan_of_its_own(recorder):
    memory, weight = torch.randn(40).to(BF16), torch.randn(4, 32).to(BF16)
    for start in (0, 1, 8):
        rows = memory[start : start + 32].view(1, 32)
        assert_close(router_logits(rows, weight, device="recorded"), rows.float() @ weight.float().T)
    aligned, unaligned, again = recorder.launches
    assert again is aligned
    assert unaligned.options["STEP"] < aligned.options["STEP"]


def test_a_plan_follows_torchs_tf32_setting(request, recorder):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for matmul.fp32_precision in (settings := ["ieee", "tf32", "ieee"]):
        router_logits(torch.ones(1, 16), torch.ones(4, 16), device="recorded")
    assert [launch.options["DOT_PRECISION"] for launch in recorder.launches] == settings
