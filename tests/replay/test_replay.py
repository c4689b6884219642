"""Recording and replaying the routes of models made of `MoE`."""

import copy
import subprocess
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_hal
from moe_hal import MoE
from moe_hal.replay import record_routes, replay_routes

H, E, K, LAYERS = 8, 6, 2, 3
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
checkpointing = pytest.mark.parametrize("reentrant", [None, False, True])


class Stack(nn.Module):
    def __init__(self, num_experts=E, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(MoE(H, 4, num_experts, K) for _ in range(LAYERS))
        self.reentrant = reentrant

    def forward(self, x, mask=None):
        for layer in self.layers:
            plain = self.reentrant is None
            x = x + (layer(x, mask) if plain else checkpoint(layer, x, mask, use_reentrant=self.reentrant))
        return x

    def with_ids(self, x, routes):
        for layer, ids in zip(self.layers, routes.view(*x.shape[:-1], LAYERS, K).unbind(-2), strict=True):
            x = x + layer(x, ids=ids)
        return x


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 5, H, requires_grad=True)


def routes_of(model, *inputs):
    with record_routes(model) as recording:
        model(*inputs)
    return recording.routes


def random_routes():
    return torch.randint(E, (10, LAYERS, K))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_recording_gives_each_layers_choice(x):
    model = Stack()
    with record_routes(model) as recording:
        model(x, MASK)
    assert recording.layers == ["layers.0", "layers.1", "layers.2"]
    assert recording.routes.shape == (10, LAYERS, K)
    for layer, found in zip(model.layers, recording.routes.unbind(1), strict=True):
        chosen = (x @ layer.router.weight.T).topk(K).indices
        assert torch.equal(found.view(2, 5, K), torch.where(MASK.bool()[..., None], chosen, -1))
        x = x + layer(x, MASK)


@pytest.mark.parametrize(("num_experts", "dtype"), [(128, torch.int8), (129, torch.int16)])
def test_routes_have_the_narrowest_type_and_can_be_stored(x, num_experts, dtype, tmp_path):
    model = Stack(num_experts)
    with torch.inference_mode():
        routes = routes_of(model, x)
    assert routes.dtype == dtype
    safetensors.torch.save_file({"routes": routes}, tmp_path / "routes")
    torch.save(routes, tmp_path / "routes.pt")
    for stored in (
        routes,
        safetensors.torch.load_file(tmp_path / "routes")["routes"],
        torch.load(tmp_path / "routes.pt"),
    ):
        with replay_routes(model, stored):
            y = model(x)
        y.sum().backward()
        assert torch.equal(y, model(x))


def test_batches_follow_one_another_and_decoding_steps_join_their_sequences(x):
    model = Stack()
    with record_routes(model) as batches:
        assert batches.routes.shape == (0, LAYERS, K)
        model(x[:1]), model(x[1])
    with record_routes(model, decoding=True) as steps:
        model(x[:, :3]), model(x[:, 3:4]), model(x[:, 4:])
        with pytest.raises(ValueError, match="began with 2 sequences"):
            model(x[:1, :1])
    assert torch.equal(batches.routes, routes_of(model, x))
    assert torch.equal(steps.routes, routes_of(model, x))


@checkpointing
def test_recomputation_is_not_recorded(x, reentrant):
    model = Stack(reentrant=reentrant)
    with record_routes(model) as recording:
        model(x).sum().backward()
    assert torch.equal(recording.routes, routes_of(model, x))


@checkpointing
@pytest.mark.parametrize("backward_inside", [True, False])
def test_replay_holds_through_backward_and_trains_the_router(x, reentrant, backward_inside):
    model, routes = Stack(reentrant=reentrant), random_routes()
    twin, fresh = copy.deepcopy(model), model(x)
    with replay_routes(model, routes):
        y = model(x)
        if backward_inside:
            y.square().sum().backward()
    if not backward_inside:
        y.square().sum().backward()
    twin.with_ids(x, routes).square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(twin))
    assert all(layer.router.weight.grad.any() for layer in model.layers)
    assert torch.equal(model(x), fresh)


@checkpointing
def test_one_backward_over_forwards_with_and_without_replay(x, reentrant):
    model = Stack(reentrant=reentrant)
    twin, loss = copy.deepcopy(model), 0
    for routes in (None, random_routes(), random_routes(), None, random_routes(), None):
        with nullcontext() if routes is None else replay_routes(model, routes):
            loss = loss + model(x).square().mean()
        (twin(x) if routes is None else twin.with_ids(x, routes)).square().mean().backward()
    loss.backward(retain_graph=True)
    torch.testing.assert_close(gradients(model), gradients(twin))
    model.zero_grad()
    loss.backward()
    torch.testing.assert_close(gradients(model), gradients(twin))


class Headed(Stack):
    """Its output is a view, inside an object that torch cannot look into."""

    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x).flatten(0, 1).mul(2).view(x.shape))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("outer", [None, False, True])
def test_recomputation_is_replayed_whatever_becomes_of_the_outputs(x, inner, outer):
    model, routes = Headed(reentrant=inner), random_routes()
    twin = copy.deepcopy(model)
    with replay_routes(model, routes):
        y = model(x).logits if outer is None else checkpoint(lambda x: model(x).logits + 0, x, use_reentrant=outer)
    y.div_(2).square().sum().backward()
    twin.with_ids(x, routes).square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(twin))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", ["layers", "model"])
def test_compiled_code_is_replayed_inside_and_around_checkpoints(x, reentrant, compiled):
    torch.compiler.reset()
    model = Stack(reentrant=reentrant)
    twin = copy.deepcopy(model)
    for module in model.layers if compiled == "layers" else [model]:
        module.compile(fullgraph=True, backend="aot_eager")
    for routes in (random_routes(), random_routes()):
        with replay_routes(model, routes):
            y = model(x)
        y.square().sum().backward()
        with replay_routes(model, routes):
            model(x).sum().backward()
        expected = twin.with_ids(x, routes)
        (expected.square() + expected).sum().backward()
    torch.testing.assert_close(gradients(model), gradients(twin))
    if compiled == "layers":
        y = model(x)
        with pytest.raises(RuntimeError, match="ran without replay"), replay_routes(model, routes):
            y.sum().backward()


@checkpointing
def test_a_backward_inside_a_block_gives_each_forward_its_own_routes(x, reentrant):
    model, outer, inner = Stack(reentrant=reentrant), random_routes(), random_routes()
    twin, before = copy.deepcopy(model), model(x)
    with replay_routes(model, outer), torch.autograd.graph.save_on_cpu():
        with replay_routes(model, inner):
            nested = model(x)
        (before + nested + model(x)).sum().backward()
        assert torch.equal(routes_of(model, x), outer)
    (twin(x) + twin.with_ids(x, inner) + twin.with_ids(x, outer)).sum().backward()
    torch.testing.assert_close(gradients(model), gradients(twin))


@checkpointing
def test_replayed_routes_are_freed_with_the_graph(x, reentrant):
    model = Stack(reentrant=reentrant)
    with replay_routes(model, random_routes()):
        y, ids = model(x), weakref.ref(model.layers[0].replay.ids)
    y.sum().backward()
    del y
    assert ids() is None


def test_a_function_that_hides_its_node_is_refused(x):
    model = Stack()

    class Hidden(torch.autograd.Function):
        forward = staticmethod(model.forward)
        setup_context = staticmethod(lambda *_: None)

    with pytest.raises(RuntimeError, match="takes no ctx"), replay_routes(model, random_routes()):
        Hidden.apply(x)


def test_decoding_flattened_tokens_needs_the_count_of_sequences(x):
    model = Stack()
    with pytest.raises(ValueError, match="pass sequences="), record_routes(model, decoding=True):
        model(x[:, 0])
    with record_routes(model, decoding=True, sequences=2) as steps:
        model(x[:, :3].flatten(0, 1)), model(x[:, 3]), model(x[None, :, 4])
        for wrong in (x[0], x.transpose(0, 1)):
            with pytest.raises(ValueError, match="not 2 sequences"):
                model(wrong)
    assert torch.equal(steps.routes, routes_of(model, x))


@checkpointing
def test_a_failed_backward_leaves_no_replay_behind(x, reentrant):
    def fail(_):
        raise MemoryError

    model = Stack(reentrant=reentrant)
    fresh = model(x)
    with replay_routes(model, random_routes()):
        y = model(x)
    model.layers[1].experts.w2.register_hook(fail)
    with pytest.raises(MemoryError):
        y.sum().backward()
    assert torch.equal(model(x), fresh)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int16, torch.int32, torch.int64], ids=str
)
def test_foreign_integer_types(x, dtype):
    model, routes = Stack(256), torch.randint(128, 256, (2, 5, LAYERS, K))
    routes[0, 0] = 255
    with replay_routes(model, routes.to(dtype)):
        assert torch.equal(routes_of(model, x), routes.flatten(0, 1))


def test_a_mask_places_unpadded_routes_and_the_rest_are_routed_afresh(x):
    model, real = Stack(), MASK.flatten().bool()
    routes = random_routes()[real].to(torch.uint8)
    with replay_routes(model, routes, mask=MASK):
        used = routes_of(model, x)
    assert torch.equal(used[real], routes)
    assert torch.equal(used[~real], routes_of(model, x)[~real])


@pytest.mark.parametrize(
    ("routes", "mask", "error", "message"),
    [
        (torch.full((10, LAYERS, K), E), None, ValueError, r"is 6, but an id must be in \[0, 6\)"),
        (torch.full((10, LAYERS, K), -2), None, ValueError, "is -2"),
        (torch.full((10, LAYERS, K), 255, dtype=torch.uint8), None, ValueError, "is 255"),
        (torch.full((10, LAYERS, K), 257, dtype=torch.uint16), None, ValueError, "is 257"),
        (torch.full((10, LAYERS, K), 2**32 + 1), None, ValueError, "is 4294967297"),
        (torch.zeros(9, LAYERS, K).long(), None, ValueError, "cover 9 tokens, but this forward has 10"),
        (torch.zeros(11, LAYERS, K).long(), None, ValueError, "cover 11 tokens"),
        (torch.zeros(10, LAYERS + 1, K).long(), None, ValueError, r"here \[any, 3, 2\]"),
        (torch.zeros(10, LAYERS, K + 1).long(), None, ValueError, r"here \[any, 3, 2\]"),
        (torch.zeros(10, LAYERS, K).long(), MASK, ValueError, "mask is true for 8"),
        (torch.zeros(10, LAYERS, K), None, TypeError, "integers"),
        ([[[0, 1]]], None, TypeError, "routes must be a tensor"),
    ],
)
def test_bad_routes_fail_on_every_call(x, routes, mask, error, message):
    model = Stack()
    fresh = model(x)
    for _ in range(2):
        with replay_routes(model, random_routes()):
            model(x)
        with pytest.raises(error, match=message), replay_routes(model, routes, mask=mask):
            model(x)
    assert torch.equal(model(x), fresh)


def test_models_that_do_not_fit_are_refused_by_name(x):
    with pytest.raises(ValueError, match="routes of Linear"), record_routes(nn.Linear(2, 2)):
        pass
    with pytest.raises(ValueError, match=r"Sequential.*top_k of \[1, 2\]"):
        routes_of(nn.Sequential(MoE(H, 4, E, 1, renormalize=True), MoE(H, 4, E, 2)), x)
    model = Stack()
    with record_routes(model) as recording:
        model.layers[0](x)
    with pytest.raises(ValueError, match=r"'layers\.1' routed 0"):
        _ = recording.routes


@pytest.mark.parametrize(
    ("num_experts", "dtype"),
    [(128, torch.int8), (129, torch.int16), (32768, torch.int16), (32769, torch.int32), (None, torch.int16)],
)
def test_packing_keeps_the_last_id_and_refuses_the_next(num_experts, dtype):
    last = (num_experts or 32768) - 1
    packed = moe_hal.pack_routes(torch.tensor([last, -1]), num_experts)
    assert packed.dtype == moe_hal.route_dtype(num_experts) == dtype
    assert packed.tolist() == [last, -1]
    with pytest.raises(ValueError, match=str(last + 1)):
        moe_hal.pack_routes(torch.tensor([last + 1]), num_experts)


def test_replay_does_not_import_transformers():
    program = """
import sys, torch, moe_hal, moe_hal.replay
layer = moe_hal.MoE(4, 4, 2, 1, renormalize=True, device="reference")
with moe_hal.replay.record_routes(layer):
    layer(torch.ones(1, 4))
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class Flattening(Stack):
    def forward(self, x):
        return super().forward(x.flatten(0, 1))


@pytest.mark.parametrize("make", [Stack, Flattening, lambda: torch.compile(Stack(), backend="eager")])
@pytest.mark.parametrize("compiled", [False, True])
def test_routes_or_a_mask_for_a_transposed_batch_are_refused(x, make, compiled):
    torch.compiler.reset()
    model, routes = make(), random_routes()
    if compiled:
        model.compile(backend="eager")
    model(x)
    for given, mask in ((routes.unflatten(0, (5, 2)), None), (routes[:8], MASK.T)):
        with pytest.raises(ValueError, match=r"\[5, 2\], but .* \[2, 5\]"), replay_routes(model, given, mask=mask):
            model(x)
    results = []
    for shape in ((10,), (2, 5), (1, 10), (10, 1)):
        with replay_routes(model, routes.unflatten(0, shape)):
            results.append(model(x))
    assert all(torch.equal(result, results[0]) for result in results)


@torch._dynamo.config.patch(recompile_limit=2)
def test_batched_routes_of_any_shape_take_one_more_graph():
    torch.compiler.reset()
    model = Stack()
    twin = copy.deepcopy(model)
    model.compile(fullgraph=True, dynamic=True, backend="eager")
    model(torch.randn(2, 5, H))
    for shape in ((4, 7), (5, 9), (6, 11)):
        x, routes = torch.randn(*shape, H), torch.randint(E, (*shape, LAYERS, K))
        with replay_routes(model, routes):
            torch.testing.assert_close(model(x), twin.with_ids(x, routes))


def test_batched_routes_must_have_the_sequences_of_their_mask(x):
    model, routes, mask = Stack(), random_routes()[:8], torch.tensor([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]])
    with replay_routes(model, routes.unflatten(0, (2, 4)), mask=mask):
        assert torch.equal(routes_of(model, x)[1:4], routes[1:4])
    for shape, given in (((4, 2), mask), ((2, 4), MASK)):
        with (
            pytest.raises(ValueError, match="the rows of mask have"),
            replay_routes(model, routes.unflatten(0, shape), mask=given),
        ):
            pass


@pytest.mark.parametrize("compiled", [None, "in place", "wrapper"])
def test_another_micro_batch_in_one_block_is_refused(compiled):
    torch.compiler.reset()
    model, tokens = nn.Sequential(nn.Embedding(20, H), Stack()), torch.arange(10).view(2, 5)
    if compiled == "in place":
        model.compile(backend="eager", fullgraph=True)
    model = torch.compile(model, backend="eager", fullgraph=True) if compiled == "wrapper" else model
    with replay_routes(model, random_routes()):
        assert torch.equal(model(tokens), model(tokens.clone()))
        with pytest.raises(ValueError, match="one block for each micro-batch"):
            model(tokens.add_(1))


@pytest.mark.parametrize(
    "shapes",
    [[(2, 3), (2, 1)], [(2, 1), (2, 1)], [(2, 3), (2,)], [(6,), (2,), (2,)], [(1, 6), (1, 2), (1, 2)]],
    ids=str,
)
def test_calls_that_look_like_decoding_need_to_be_told_apart(shapes):
    model, inputs = Stack(), [torch.randn(*shape, H) for shape in shapes]
    with record_routes(model), pytest.raises(ValueError, match=r"decoding=True .* or decoding=False"):
        [model(x) for x in inputs]
    with record_routes(model, decoding=False) as recording:
        [model(x) for x in inputs]
    assert torch.equal(recording.routes, torch.cat([routes_of(model, x) for x in inputs]))


@pytest.mark.parametrize("shapes", [[(2, 3), (2, 3), (2, 2)], [(1, 3), (1, 1), (1, 1)], [(6,), (6,), (2,)]], ids=str)
def test_ordinary_batches_and_one_sequence_s_steps_need_not(shapes):
    model, inputs = Stack(), [torch.randn(*shape, H) for shape in shapes]
    with record_routes(model) as recording:
        [model(x) for x in inputs]
    assert torch.equal(recording.routes, torch.cat([routes_of(model, x) for x in inputs]))


def test_a_decoding_loop_may_reorder_and_repeat_its_sequences(x):
    model, tokens = Stack(), x
    with record_routes(model, decoding=True) as recording:
        with pytest.raises(ValueError, match="after the first step"):
            recording.reorder([0])
        model(tokens)
        for rows in ([1, 0], torch.tensor([1, 1, 0]), [2, 0, 1]):
            recording.reorder(rows)
            model(step := torch.randn(len(rows), 1, H))
            tokens = torch.cat((tokens[rows], step), dim=1)
        recording.reorder([1, 2, 0])
        for wrong, message in (([0, 1, 3], r"in \[0, 3\)"), ([0.0, 1, 2], "integers"), ([0], "began with 3")):
            with pytest.raises(ValueError, match=message):
                recording.reorder(wrong)
    assert torch.equal(recording.routes, routes_of(model, tokens[[1, 2, 0]]))
