"""The layer's losses, its load, and balancing by bias."""

import copy
import math
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_hal import MoE
from moe_hal.layers.balancing import rebalance

H, E, K, RATE = 8, 4, 2, 0.001
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]]).bool()
CLOSE_BIAS = torch.tensor([7.0, 7.01, 0, 0])

WRAPPERS = {
    "plain": lambda run, x: run(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda run, x: checkpoint(partial(checkpoint, run, use_reentrant=False), x, use_reentrant=True),
}
wrappers = pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_layer(**options):
    return MoE(H, 6, E, K, **{"bias_update_rate": RATE, **options})


def load_of(layer, x):
    with torch.no_grad():
        return layer(x, return_losses=True).tokens_per_expert


def plain_aux_loss(logits, score):
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    share_of_routes = scores.topk(K).indices.flatten().bincount(minlength=E) / (K * len(logits))
    return E * ((scores / scores.sum(1, keepdim=True)).mean(0) * share_of_routes).sum()


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("mask", [None, MASK])
def test_losses_follow_their_definitions(score, mask):
    layer, x = make_layer(score=score), torch.randn(4, 5, H)
    real = torch.ones_like(MASK) if mask is None else mask
    x[~real] = torch.nan
    sequences = [row[kept] @ layer.router.weight.T for row, kept in zip(x, real, strict=True) if kept.any()]
    expected = (
        plain_aux_loss(torch.cat(sequences), score),
        torch.stack([plain_aux_loss(logits, score) for logits in sequences]).mean(),
        torch.cat(sequences).logsumexp(1).square().mean(),
    )
    out = layer(x, mask, return_losses=True)
    for pair in zip((out.aux_loss, out.sequence_aux_loss, out.z_loss), expected, strict=True):
        torch.testing.assert_close(*pair)
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, layer.router.weight, retain_graph=True) for loss in pair)
        )
    assert out.tokens_per_expert.sum() == K * real.sum()


@pytest.mark.parametrize(("score", "expected"), [("softmax", 1.5), ("sigmoid", 1.2)])
def test_the_loss_of_one_token_with_and_without_padding(score, expected):
    layer = MoE(2, 2, 2, 1, renormalize=True, score=score)
    layer.router.weight.data = torch.eye(2)
    x = torch.tensor([[0, math.log(3)], [9, 0]])
    assert layer(x[:1], return_losses=True).aux_loss.item() == pytest.approx(expected)
    assert layer(x, torch.tensor([1, 0]), return_losses=True).aux_loss.item() == pytest.approx(expected)


def test_balanced_routing_loads_all_experts_alike():
    out = make_layer(balanced=True)(torch.randn(3, 4, H), return_losses=True)
    assert out.tokens_per_expert.tolist() == [6] * E
    assert [out.aux_loss.item(), out.sequence_aux_loss.item()] == pytest.approx([1, 1])


@wrappers
def test_checkpointed_losses_keep_their_gradient_and_tokens_count_once(wrapper):
    def step(layer, wrapper):
        y, aux, sequence_aux, z, load = wrapper(partial(layer, mask=MASK, return_losses=True), x)
        (y.sum() + 3 * aux + 5 * sequence_aux + 7 * z).backward()
        assert torch.equal(layer.load, load)
        return layer.router.weight.grad

    layer, x = make_layer(), torch.randn(4, 5, H, requires_grad=True)
    torch.testing.assert_close(step(copy.deepcopy(layer), wrapper), step(layer, WRAPPERS["plain"]))


@wrappers
def test_counts_in_bf16(wrapper):
    layer = MoE(2, 2, 2, 1, renormalize=True, bias_update_rate=RATE).to(torch.bfloat16)
    layer.router.weight.data.copy_(torch.eye(2))
    x = torch.eye(2, dtype=torch.bfloat16).repeat_interleave(torch.tensor([1025, 1023]), dim=0).requires_grad_()
    wrapper(layer, x).sum().backward()
    assert layer.load.tolist() == [1025, 1023]
    assert not layer.router.bias.any()
    assert rebalance(layer)[""].tolist() == [1025, 1023]
    assert torch.equal(layer.router.bias, torch.tensor([-RATE, RATE]))
    assert layer.load.tolist() == [0, 0]


def test_the_bias_step_is_exact_for_counts_past_fp32():
    layer = make_layer()
    layer.load.copy_(2**40 + torch.tensor([1, 0, -1, 0]))
    rebalance(layer)
    assert torch.equal(layer.router.bias, torch.tensor([-RATE, 0, RATE, 0]))


@wrappers
def test_accumulated_micro_batches_equal_one_batch(wrapper):
    whole, x = make_layer(), torch.randn(4, 5, H, requires_grad=True)
    split = copy.deepcopy(whole)
    y, _, loss, _, _ = whole(x, return_losses=True)
    (y.mean() + loss).backward()
    # All forwards come first, as in a pipeline.
    for y, _, loss, _, _ in [wrapper(partial(split, return_losses=True), part) for part in x.chunk(2)]:
        ((y.mean() + loss) / 2).backward()
    torch.testing.assert_close(split.router.weight.grad, whole.router.weight.grad)
    torch.testing.assert_close(rebalance(split), rebalance(whole))
    assert torch.equal(split.router.bias, whole.router.bias)


@pytest.mark.parametrize("frozen", ["router", "experts"])
def test_a_partly_frozen_layer_counts(frozen):
    layer, x = make_layer(), torch.randn(9, H)
    layer.get_submodule(frozen).requires_grad_(False)
    layer(x).sum().backward()
    assert torch.equal(layer.load, load_of(layer, x))


@pytest.mark.parametrize(
    ("mode", "training"), [(torch.no_grad, True), (torch.inference_mode, True), (torch.enable_grad, False)]
)
def test_inference_runs_only_the_router_and_the_experts(mode, training):
    ops = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
                ops.append(func.name())
            return func(*args, **(kwargs or {}))

    layer, x = make_layer().train(training), torch.randn(9, H)
    with mode(), Log():
        y = layer(x)
    assert ops == ["moe_hal::router_logits", "moe_hal::route", "moe_hal::fused_experts"]
    if y.requires_grad:
        y.sum().backward()
    assert not layer.load.any()


def test_the_bias_alone_evens_out_a_skewed_router():
    layer, x = make_layer(score="sigmoid", bias_update_rate=0.01), torch.randn(256, H) + 2
    assert load_of(layer, x).max() > 1.5 * 128
    for _ in range(100):
        layer(x).sum().backward()
        rebalance(layer)
    assert load_of(layer, x).max() < 1.15 * 128


def test_rebalance_reports_every_layer_and_leaves_a_fixed_bias_alone():
    model = nn.Sequential(make_layer(bias_update_rate=0, router_bias=True), MoE(H, 6, 3, 1, renormalize=True))
    model(torch.randn(9, H)).sum().backward()
    assert {name: (len(load), load.sum()) for name, load in rebalance(model).items()} == {"0": (E, 18), "1": (3, 9)}
    assert not model[0].router.bias.any()
    with pytest.raises(ValueError, match="Linear holds no"):
        rebalance(nn.Linear(2, 2))


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.half(),
        lambda model: model.double().float(),
        lambda model: model.type(torch.bfloat16),
        lambda model: copy.deepcopy(model.bfloat16()),
    ],
)
def test_casting_keeps_the_bias_fp32_and_the_load_integer(cast):
    model = nn.Sequential(MoE(H, 6, E, 1, renormalize=True, bias_update_rate=RATE))
    model[0].router.bias.copy_(CLOSE_BIAS)
    model[0].load.fill_(1025)
    (layer,) = cast(model)
    torch.testing.assert_close(layer.router.bias, CLOSE_BIAS, rtol=0, atol=0)
    torch.testing.assert_close(layer.load, torch.full((E,), 1025))
    assert load_of(layer, torch.zeros(1, H, dtype=layer.router.weight.dtype)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(("device", "assign"), [("cpu", False), ("cpu", True), ("meta", True)])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_loading_keeps_the_bias_fp32(device, assign, stored):
    state = make_layer(dtype=torch.bfloat16).state_dict() | {"router.bias": CLOSE_BIAS.to(stored)}
    layer = make_layer(device=device, dtype=torch.bfloat16)
    layer.load_state_dict(state, assign=assign)
    torch.testing.assert_close(layer.router.bias, CLOSE_BIAS.to(stored).float(), rtol=0, atol=0)
    layer(torch.randn(9, H, dtype=torch.bfloat16)).sum().backward()
    assert layer.load.sum() == 18


def test_a_layer_built_on_meta_starts_from_zero():
    with torch.device("meta"):
        layer = make_layer().bfloat16()
        assert layer(torch.empty(3, H, dtype=torch.bfloat16), return_losses=True).output.is_meta
    torch.use_deterministic_algorithms(True)  # It fills new memory with NaN and the largest integer.
    try:
        layer.to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(layer.router.bias, torch.zeros(E))
    torch.testing.assert_close(layer.load, torch.zeros(E, dtype=torch.int64))


def test_a_copy_made_in_mid_step_counts_for_itself():
    layer, x = make_layer(), torch.randn(9, H)
    out = layer(x, return_losses=True)
    twin = copy.deepcopy(layer)
    out.output.sum().backward()
    assert layer.load.sum() == 18
    assert not twin.load.any()


def data_parallel_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(0)
    alone, x = make_layer(device="reference"), torch.randn(2, 3, 20, H)
    layer = copy.deepcopy(alone)
    model = nn.parallel.DistributedDataParallel(layer)
    alone(x).sum().backward()
    for micro_batch in x[rank]:  # Each forward copies rank 0's buffers to the others.
        y, loss, *_ = model(micro_batch, return_losses=True)
        (y.sum() + loss).backward()
    assert torch.equal(layer.load, load_of(alone, x[rank]))
    with pytest.raises(ValueError, match="group="):
        rebalance(layer)
    assert torch.equal(rebalance(model)["module"], alone.load)
    assert torch.equal(layer.router.bias, RATE * (alone.load.float().mean() - alone.load).sign())
    layer.load.fill_(rank + 1)
    assert rebalance(layer, group=distributed.group.WORLD)[""].tolist() == [3] * E
    distributed.destroy_process_group()


def test_data_parallel_ranks_sum_their_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(data_parallel_rank, (tmp_path / "store",), nprocs=2)
