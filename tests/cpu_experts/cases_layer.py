"""moe_hal's own layer, with its experts on the CPU and the rest on the second device."""

import copy
import io

import pytest
import torch
from beside import assert_same_gradients, card_backend, devices, kernels_of, no_experts_cross  # noqa: F401
from second_device import CARD, crossings
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_hal import MoE, keep_experts_on_cpu, record_routes, replay_routes
from moe_hal.bench.presets import Layer
from moe_hal.gpu_check.cpu_experts import CPU_EXPERTS
from moe_hal.gpu_check.log import Log
from moe_hal.gpu_check.settings import Settings
from moe_hal.gpu_check.summary import summary

T, H, K = 5, 64, 2


def pair(format=None, **options):
    twin = MoE(H, 32, 8, K, **options)
    with no_experts_cross():
        layer = keep_experts_on_cpu(copy.deepcopy(twin), CARD)
        for each in (layer, twin) if format else ():
            each.experts.quantize(format)
    return layer, twin


def assert_alike(layer, twin, run=lambda layer, x: layer(x), **tolerance):
    x = torch.randn(T, H, dtype=twin.router.weight.dtype, requires_grad=True)
    there = x.detach().to(CARD).requires_grad_()
    with no_experts_cross():
        y = run(layer, there)
        y.square().sum().backward()
    expected = run(twin, x)
    expected.square().sum().backward()
    assert y.device == CARD
    torch.testing.assert_close((y.cpu(), there.grad.cpu()), (expected, x.grad), **tolerance)
    assert_same_gradients(layer, twin, **tolerance)


@pytest.mark.parametrize("format", [None, "int4"])
def test_only_activations_cross(format):
    layer, _ = pair(format)
    x, weights, ids = torch.randn(T, H).to(CARD), torch.rand(T, K).to(CARD), torch.randint(8, (T, K)).to(CARD)
    with crossings() as forward, kernels_of("cpu") as kernels:
        y = layer.experts(x.requires_grad_(), weights.requires_grad_(), ids)
    with crossings() as backward:
        y.sum().backward()
    assert kernels == ["fused_experts"]
    assert [each[:2] for each in forward] == [("cpu", (T, H)), ("cpu", (T, K)), ("cpu", (T, K)), ("card", (T, H))]
    assert sorted(each[:2] for each in backward) == [("card", (T, K)), ("card", (T, H)), ("cpu", (T, H))]


@pytest.mark.parametrize(
    "options",
    [{"expert_bias": True, "num_shared_experts": 1}, {"format": "nvfp4"}, {"activation": nn.PReLU()}],
    ids=["shared", "quantised", "own activation"],
)
def test_results_and_gradients(options):
    layer, twin = pair(**options)
    assert_alike(layer, twin)
    assert (devices(layer.experts), devices(layer.router), devices(layer.shared or layer.router)) == (
        {"cpu"},
        {"card"},
        {"card"},
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing(reentrant):
    def run(layer, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = checkpoint(layer, x, use_reentrant=reentrant)
        assert y.dtype == torch.bfloat16
        return y

    assert_alike(*pair(), run)


def test_the_cpus_own_autocast_does_not_reach_the_experts():
    layer, twin = pair()
    x = torch.randn(T, H)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x.to(CARD))
    torch.testing.assert_close(y.cpu(), twin(x))


@pytest.mark.parametrize("format", [None, "fp8"])
def test_later_moves_and_casts(format):
    layer, twin = pair(format)
    with no_experts_cross():
        layer.cpu().card().to(CARD, torch.bfloat16).experts.to(CARD)
        layer.experts.dequantize()
    twin.bfloat16().experts.dequantize()
    assert layer.experts.w2.dtype == torch.bfloat16
    assert_alike(layer, twin, atol=0.02, rtol=0.02)


def test_a_layer_that_is_built_empty_for_the_cards_backend():
    with torch.device("meta"):
        layer = MoE(H, 32, 8, K, device="card")
    with pytest.raises(ValueError, match="to_empty"):
        keep_experts_on_cpu(layer, CARD)
    keep_experts_on_cpu(layer, None).to_empty(device=CARD).load_state_dict((twin := MoE(H, 32, 8, K)).state_dict())
    assert (devices(layer.experts), devices(layer.router)) == ({"cpu"}, {"card"})
    assert_alike(layer, twin)


def test_copies_and_loads_keep_their_own_experts_on_the_cpu():
    layer, twin = pair()
    copied = copy.deepcopy(layer)
    torch.save(layer.cpu(), file := io.BytesIO())
    layer.experts.w2.data.zero_()
    layer.load_state_dict({key: value.to(CARD) for key, value in twin.state_dict().items()}, assign=True)
    for each in (layer, copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert devices(each.to(CARD).experts) == {"cpu"}
        assert_alike(each, copy.deepcopy(twin))


def test_choosing_layers_and_choosing_again():
    model = nn.Sequential(nn.Linear(H, H), *(MoE(H, 32, 8, K) for _ in range(3)))
    x = torch.randn(T, H)
    expected = model(x)
    for layers, kept in [(2, [1]), (99, [1, 2, 3]), ([0, 3], [3]), (0, [])]:
        keep_experts_on_cpu(model, CARD, layers)
        assert [number for number in (1, 2, 3) if devices(model[number].experts) == {"cpu"}] == kept
        torch.testing.assert_close(model(x.to(CARD)).cpu(), expected)
    model[3].experts.w2 = model[1].experts.w2
    assert devices(keep_experts_on_cpu(model, CARD, [1])[3].experts) == {"cpu"}


@pytest.mark.parametrize(
    ("device", "layers", "error"),
    [
        (CARD, -1, ValueError),
        (CARD, [1], ValueError),
        (CARD, "all", TypeError),
        (CARD, True, TypeError),
        ("abacus", 1, RuntimeError),
    ],
)
def test_a_refusal_changes_nothing(device, layers, error):
    layer = MoE(H, 32, 8, K)
    with pytest.raises(error):
        keep_experts_on_cpu(layer, device, layers)
    assert devices(layer) == {"cpu"}
    assert devices(layer.to(CARD)) == {"card"}


def test_replay():
    layer, _ = pair()
    x = torch.randn(1, T, H).to(CARD)
    with record_routes(layer) as recording:
        y = layer(x)
    with replay_routes(layer, recording.routes):
        assert torch.equal(layer(x), y)


def test_compiling():
    def run(layer, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (torch.compile(layer, backend="aot_eager", fullgraph=True) if x.device == CARD else layer)(x)

    assert_alike(*pair(), run)


def test_gpu_checks_stage(tmp_path):
    jobs, log = {}, Log(tmp_path)
    CPU_EXPERTS.offer(Settings("card", tmp_path, Layer(32, 32, 8, 2, gpt_oss=True), [1, 3], emulate=True), jobs.update)
    log.add("card", CPU_EXPERTS.name, "begin", layer="", emulated=False)
    for name, job in jobs.items():
        with no_experts_cross() as crossed:
            log.add("card", CPU_EXPERTS.name, "result", job=name, outcome="passed", **job())
        assert crossed
    assert list(jobs) == ["T=1 dense MoE", "T=3 dense MoE", "T=3 dense backward", "T=1 int4 MoE"]
    assert "with the experts on the CPU" in summary(log)
