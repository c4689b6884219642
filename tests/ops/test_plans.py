"""A cached plan never gives a stale answer, and keeps nothing alive."""

import gc
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import moe_hal
from moe_hal.backend import BackendSpec, Kernels, PlannedKernel
from moe_hal.backend.selection import temporary_backend
from moe_hal.ops import plans
from moe_hal.ops.fused_experts import FUSED_EXPERTS
from moe_hal.ops.route import ROUTE

E, H, WIDTH = 4, 64, 32


def block(tokens=3):
    weights, ids = moe_hal.route(torch.randn(tokens, E), 2)
    w13, w2 = torch.randn(E, 2 * WIDTH, H) / 8, torch.randn(E, H, WIDTH) / 8
    return {"x": torch.randn(tokens, H), "w13": w13, "w2": w2, "weights": weights, "ids": ids}


def assert_right(**arguments):
    expected = moe_hal.fused_experts(**arguments, device="reference")
    assert_close(moe_hal.fused_experts(**arguments), expected, rtol=1e-4, atol=1e-5)


def shifted(tensor, elements):
    return tensor.new_empty(tensor.numel() + elements)[elements:].view(tensor.shape).copy_(tensor)


class Spy(PlannedKernel):
    """An aux_loss that notes what it was planned for, and then leaves each call to the reference."""

    def __init__(self):
        self.planned, self.launched = [], []

    def plan(self, probs, counts, factor, out):
        self.planned.append(facts := (torch.get_num_threads(), probs.data_ptr() % 16))
        return lambda addresses: self.launched.append((facts, addresses[0])) or NotImplemented

    def __call__(self, *arguments):
        return NotImplemented


def spec_of(name, aux_loss, **fields):
    return BackendSpec(
        name=name, contract_version=1, device_type="cpu", load=lambda: Kernels(aux_loss=aux_loss), **fields
    )


def loss(probs, device):
    return moe_hal.aux_loss(probs, torch.ones(1), top_k=1, device=device).item()


def test_a_repeated_call_is_neither_checked_nor_planned_again(monkeypatch):
    arguments = block() | {"w2": moe_hal.quantize(torch.randn(E, H, WIDTH), "int4")}
    first = moe_hal.fused_experts(**arguments)
    monkeypatch.setattr(FUSED_EXPERTS, "_validate", lambda *_: pytest.fail("it was checked again"))
    assert torch.equal(moe_hal.fused_experts(**arguments), first)


@pytest.mark.parametrize("name", ["x", "w13", "w2", "weights"])
def test_a_tensor_that_is_updated_replaced_moved_or_laid_out_afresh(name):
    arguments = block()
    tensor = arguments[name]
    for change in (
        lambda: tensor.mul_(2),
        lambda: setattr(tensor, "data", torch.rand_like(tensor)),
        lambda: tensor.share_memory_(),
        lambda: tensor.set_(shifted(tensor, 1)),
        lambda: tensor.set_(tensor.mT.contiguous().mT),
        lambda: tensor.set_(tensor[:1].expand_as(tensor)),
    ):
        assert_right(**arguments)
        change()
    assert_right(**arguments)


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4", "int8", "nvfp4"])
def test_codes_and_scales_that_change_under_a_layer(format):
    layer, x = moe_hal.MoE(H, WIDTH, E, 2), torch.randn(3, H)
    layer.experts.quantize(format)
    other = moe_hal.MoE(H, WIDTH, E, 2)
    other.experts.quantize(format)
    with torch.no_grad():
        before, state = layer(x), {key: value.clone() for key, value in layer.state_dict().items()}
        layer.load_state_dict(other.state_dict())
        assert torch.equal(layer(x), other(x))
        layer.load_state_dict(state, assign=True)
        assert torch.equal(layer(x), before)


def test_optional_tensors_and_options_that_come_and_go():
    arguments = block()
    extras = [
        {},
        {"b13": torch.randn(E, 2 * WIDTH)},
        {"b2": torch.randn(E, H)},
        {"expert_map": torch.tensor([3, 2, -1, 0])},
    ]
    extras += [
        {"activation": moe_hal.Activation("gpt_oss", clamp, alpha=alpha)} for clamp in (None, 0.1) for alpha in (1, 2)
    ]
    expected = [moe_hal.fused_experts(**arguments, **extra, device="reference") for extra in extras]
    assert len({each.sum().item() for each in expected}) == len(extras)
    for _ in range(2):
        assert_close([moe_hal.fused_experts(**arguments, **extra) for extra in extras], expected, rtol=1e-4, atol=1e-5)


def test_one_tensor_as_two_arguments():
    square, other, offsets = torch.randn(1, 4, 4), torch.randn(4, 4), torch.tensor([4])
    ids, weights = torch.tensor([[0, 0]] * 4), torch.rand(4, 2)
    for w13, w2 in [(square, square), (square, other[None]), (other[None], square), (square, square)] * 2:
        hidden = (other @ w13[0].T).relu()
        found = moe_hal.fused_experts(other, w13, w2, weights, ids, activation="relu")
        assert_close(found, hidden @ w2[0].T * weights.sum(1, keepdim=True))
    assert_close(moe_hal.grouped_gemm(other, other[None], offsets), other @ other.T)


@pytest.mark.parametrize("top_k", [2.0, True, torch.tensor(2)])
def test_a_bad_count_that_equals_a_planned_one(top_k):
    logits = torch.randn(3, E)
    moe_hal.route(logits, int(top_k))
    with pytest.raises(TypeError, match="top_k must be an int"):
        moe_hal.route(logits, top_k)


def test_a_bad_index_under_a_plan_that_has_run():
    arguments = block()
    assert_right(**arguments)
    arguments["ids"][1, 0] = E
    with pytest.raises(ValueError, match=r"ids\[1, 0\] is 4"):
        moe_hal.fused_experts(**arguments)


def test_a_launcher_gets_only_its_own_alignment_and_thread_count():
    threads, spy = torch.get_num_threads(), Spy()
    with temporary_backend(spec_of("spy", spy)):
        try:
            for count, elements in [(1, 0), (1, 1), (2, 0), (1, 2), (2, 1)] * 2:
                torch.set_num_threads(count)
                probs = shifted(torch.ones(1, 1), elements)
                assert loss(probs, "spy") == 1
                assert spy.launched[-1] == ((count, 4 * elements), probs.data_ptr())
        finally:
            torch.set_num_threads(threads)
    assert len(spy.planned) == 5


def test_no_kernel_or_launcher_runs_under_autocast():
    seen = []

    class Watcher(PlannedKernel):
        def plan(self, *_):
            return lambda _: seen.append(torch.is_autocast_enabled("cpu")) or NotImplemented

    with temporary_backend(spec_of("watcher", Watcher())):
        for enabled in (False, True, False, True):
            with torch.autocast("cpu", enabled=enabled):
                assert loss(torch.ones(1, 1), "watcher") == 1
    assert seen == [False] * 8


def test_autocast_and_gradients_that_come_and_go():
    arguments = block()
    narrow = arguments | {name: arguments[name].bfloat16() for name in ("x", "w13", "w2")}
    arguments["x"].requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            plain = moe_hal.fused_experts(**arguments)
        with torch.autocast("cpu"):
            assert torch.equal(moe_hal.fused_experts(**arguments), moe_hal.fused_experts(**narrow))
        with torch.inference_mode():
            assert moe_hal.fused_experts(**arguments).is_inference()
        trained = moe_hal.fused_experts(**arguments)
        assert trained.requires_grad and torch.equal(trained, plain) and not plain.is_inference()


def test_a_kernel_sees_the_tf32_setting_of_each_call(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))

    def kernel(probs, counts, factor, out):
        out.fill_(matmul.fp32_precision == "tf32")

    with temporary_backend(spec_of("reader", kernel)):
        for setting in ("ieee", "tf32", "ieee"):
            matmul.fp32_precision = setting
            assert loss(torch.ones(1, 1), "reader") == (setting == "tf32")


def test_emulation_and_backends_that_come_and_go(monkeypatch):
    def giving(value):
        return lambda *arguments: arguments[-1].fill_(value)

    for value in (1, 2):
        with temporary_backend(spec_of("chip", giving(value), emulator=spec_of("chip", giving(-value)))):
            for setting, expected in [("0", value), ("1", -value)] * 2:
                monkeypatch.setenv("MOE_HAL_EMULATE", setting)
                assert loss(torch.ones(1, 1), "chip") == expected
    with pytest.raises(ValueError, match="names no installed backend"):
        loss(torch.ones(1, 1), "chip")


def test_threads_share_plans_while_they_are_evicted(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEYS", 3)
    FUSED_EXPERTS.plans.clear()
    cases = [block(tokens) for tokens in (1, 2, 3, 5, 40)]
    expected = [moe_hal.fused_experts(**case) for case in cases]
    start = threading.Barrier(4)

    def work(offset):
        start.wait()
        places = [(offset + step) // 3 % len(cases) for step in range(300)]
        return all(torch.equal(moe_hal.fused_experts(**cases[place]), expected[place]) for place in places)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_plan_keeps_no_tensor(device):
    FUSED_EXPERTS.plans.clear()
    arguments = block() | {"b2": torch.randn(E, H), "expert_map": torch.arange(E)}
    result = moe_hal.fused_experts(**arguments, device=device)
    alive = [weakref.ref(tensor) for tensor in (result, *arguments.values())]
    gc.disable()  # Nor does a cycle, which would hold a GPU's memory until the next collection.
    try:
        del arguments, result
        assert FUSED_EXPERTS.plans and not any(each() is not None for each in alive)
    finally:
        gc.enable()


def test_memory_is_flat_over_thousands_of_token_counts():
    logits = torch.randn(4000, E)
    expected = logits.topk(2).indices.int()

    def memory_after(counts):
        for tokens in counts:
            assert torch.equal(moe_hal.route(logits[:tokens], 2).ids, expected[:tokens])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = memory_after(range(1, 1000)), memory_after(range(1000, 4000))
    finally:
        tracemalloc.stop()
    assert len(ROUTE.plans) == plans.MOST_KEYS and late < 1.1 * early


def test_an_option_that_is_a_tensor_and_changes():
    logits, renormalize = torch.randn(3, E), torch.tensor(True)
    for value in (True, False, True):
        found = moe_hal.route(logits, 2, renormalize=renormalize.fill_(value))
        assert_close(found, moe_hal.route(logits, 2, renormalize=value, device="reference"))


def test_finding_a_plan_compares_no_tensor(monkeypatch):
    """Torch takes longer to compare one with None than a small call takes in all."""
    cases = [arguments := block(), arguments | {"b2": torch.randn(E, H)}] * 2
    compared = []
    monkeypatch.setattr(torch.Tensor, "__eq__", lambda *pair: compared.append(pair))
    for case in cases:
        moe_hal.fused_experts(**case)
    assert not compared
