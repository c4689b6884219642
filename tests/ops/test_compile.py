"""Real routing under `torch.compile` and `torch.export`. Inductor is slow, so most tests stop at AOTAutograd."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_hal
from moe_hal import Groups, MoE
from moe_hal.layers.balancing import rebalance
from moe_hal.replay import record_routes, replay_routes

H, E, K = 16, 6, 2


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    # That cache's keys leave out our Python backward, so an edit to it would go untested. Floats are constants to our
    # ops anyway, and saying so saves tracing everything twice.
    with torch._functorch.config.patch(enable_autograd_cache=False), torch._dynamo.config.patch(specialize_float=True):
        yield


def make_layer(**options):
    return MoE(
        H,
        10,
        E,
        K,
        score="sigmoid",
        scale=2.5,
        groups=Groups(3, 2),
        bias_update_rate=0.05,
        num_shared_experts=1,
        **options,
    )


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def graphs_at_most(count):
    """With fullgraph=True, one more compilation is an error."""
    return torch._dynamo.config.patch(recompile_limit=count)


def training_loss(layer, x, mask):
    y, aux, sequence_aux, z, _ = layer(x, mask, return_losses=True)
    return y.float().square().mean() + aux + sequence_aux + z


def train_step(layer, loss_of, shapes):
    """Every forward and then every backward, as in a pipeline. The inputs' offset makes the routing uneven."""
    generator = torch.Generator().manual_seed(1)
    layer.zero_grad()
    inputs = [(torch.randn(*shape, H, generator=generator) + 1).requires_grad_() for shape in shapes]
    losses = [loss_of(x, torch.rand(x.shape[:-1], generator=generator) < 0.8) for x in inputs]
    for loss in losses:
        loss.backward()
    return losses, [tensor.grad for tensor in (*inputs, *layer.parameters())], rebalance(layer), layer.router.bias


def check_training(layer, loss_of, twin, twin_loss_of=None):
    for shapes in ([(3, 7), (4, 9)], [(5, 11)]):
        expected = train_step(twin, twin_loss_of or partial(training_loss, twin), shapes)
        assert expected[2][""].max() > 1.5 * expected[2][""].min()
        torch.testing.assert_close(train_step(layer, loss_of, shapes), expected)


@graphs_at_most(1)
def test_training_is_one_graph_for_every_shape_and_routing():
    layer = make_layer(expert_bias=True)
    loss_of = compiled(partial(checkpoint, training_loss, layer, use_reentrant=False), "inductor")
    check_training(layer, loss_of, copy.deepcopy(layer))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_around_a_compiled_layer(reentrant):
    layer = make_layer()
    loss_of = compiled(partial(training_loss, layer))
    check_training(layer, partial(checkpoint, loss_of, use_reentrant=reentrant), copy.deepcopy(layer))


def test_autocast_under_compile():
    layer = make_layer()
    twin, autocast = copy.deepcopy(layer), torch.autocast("cpu")
    check_training(
        layer, autocast(compiled(partial(training_loss, layer))), twin, autocast(partial(training_loss, twin))
    )


@graphs_at_most(1)
@torch._dynamo.config.patch(specialize_float=False)
def test_layers_compiled_singly_share_a_graph_and_keep_their_own_loads():
    layers, x = [make_layer(), make_layer()], torch.randn(9, H)
    for layer in layers:
        layer.router.requires_grad_(False)
        expected = layer(x, return_losses=True).tokens_per_expert
        layer.compile(backend="aot_eager", fullgraph=True, dynamic=True)
        layer(x).sum().backward()
        assert torch.equal(layer.load, expected)


@graphs_at_most(1)
@torch._dynamo.config.patch(specialize_float=False)
def test_the_separate_operators_are_one_graph():
    def run(x, logits, weight, bias):
        weights, ids = moe_hal.route(logits, K)
        rows, offsets, slots = moe_hal.permute(x, ids, E)
        y = moe_hal.combine(moe_hal.grouped_gemm(rows, weight, offsets, bias=bias), slots, weights)
        loss = moe_hal.aux_loss(moe_hal.router_probs(logits), moe_hal.count_tokens(ids, E), top_k=K, coeff=0.1)
        return y.square().sum() + loss, moe_hal.pack_routes(ids, E), *moe_hal.align(ids, E, 4)

    fast = compiled(run)
    for tokens in (9, 20):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((tokens, H), (tokens, E), (E, 5, H), (E, 5))]
        found, expected = fast(*inputs), run(*inputs)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found[0], inputs), torch.autograd.grad(expected[0], inputs))


def test_compiled_packing_checks_every_call():
    pack = compiled(lambda ids: moe_hal.pack_routes(ids, 128))
    assert pack(torch.tensor([127, -1])).dtype == torch.int8
    with pytest.raises(ValueError, match="300"):
        pack(torch.tensor([300, 0]))


@pytest.mark.parametrize("whole", [True, False])
@graphs_at_most(2)
def test_a_model_compiled_before_records_and_replays(whole):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x + checkpoint(layer, x, use_reentrant=False)
            return x

    twin = Checkpointed(MoE(H, 10, E, K), MoE(H, 10, E, K))
    model = copy.deepcopy(twin)
    for part in [model] if whole else model:
        part.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(7, H, requires_grad=True)
    model(x)
    with record_routes(model) as found, record_routes(twin) as expected:
        model(x), twin(x)
    assert torch.equal(found.routes, expected.routes)

    for tokens in (7, 9, 11):
        x, routes = torch.randn(tokens, H, requires_grad=True), torch.randint(E, (tokens, 2, K))
        with replay_routes(model, routes), replay_routes(twin, routes):
            outputs = model(x), twin(x)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))
    torch.testing.assert_close(model(x), twin(x))


@pytest.mark.parametrize(("strict", "training"), [(False, False), (False, True), (True, True)])
def test_an_exported_layer_routes_for_itself_and_trains(strict, training):
    layer = make_layer().train(training)
    with torch.set_grad_enabled(training):
        program = torch.export.export(
            layer, (torch.zeros(2, 5, H),), dynamic_shapes=({1: torch.export.Dim("length", max=4096)},), strict=strict
        )
    torch.export.save(program, stored := io.BytesIO())
    stored.seek(0)
    exported = torch.export.load(stored).module()

    x = torch.randn(2, 13, H, requires_grad=True)
    results = []
    for module in (exported, layer):
        y = module(x)
        results.append((y, torch.autograd.grad(y.square().sum(), (x, module.router.weight, module.experts.w13))))
    torch.testing.assert_close(*results)


def test_losses_can_be_exported():
    layer, mask = make_layer(), torch.rand(2, 5) < 0.8
    program = torch.export.export(layer, (torch.zeros(2, 5, H), mask), {"return_losses": True})
    x = torch.randn(2, 5, H)
    torch.testing.assert_close(program.module()(x, mask, return_losses=True), layer(x, mask, return_losses=True))
