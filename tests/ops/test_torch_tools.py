"""What watches, counts or transforms torch's ops works on ours, or is refused in plain words."""

import pickle
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import moe_hal

OPS = ["moe_hal::router_logits", "moe_hal::route", "moe_hal::fused_experts"]


@pytest.fixture
def layer():
    """It has run, so that each op has a plan to go straight to."""
    layer = moe_hal.MoE(64, 32, 8, 2)
    with torch.no_grad():
        layer(torch.randn(16, 64))
    return layer


@pytest.fixture
def x():
    return torch.randn(16, 64)


def ours(names):
    return [name for name in names if name.startswith("moe_hal::")]


@pytest.mark.parametrize("profile", [torch.profiler.profile, torch.autograd.profiler.profile])
def test_a_profiler_sees_each_op(layer, x, profile):
    with torch.no_grad(), profile() as profiler:
        layer(x)
    events = profiler.events() if profile is torch.profiler.profile else profiler.function_events
    assert list(dict.fromkeys(ours(event.name for event in events))) == OPS


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_each_op(layer, x, base):
    seen = []

    def note(self, op, types, arguments=(), options=None):
        seen.append(getattr(op, "_name", ""))
        return op(*arguments, **options or {})

    hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with torch.no_grad(), type("Mode", (base,), {hook: note})():
        layer(x)
    assert ours(seen) == OPS


def test_subclasses_see_the_op(x):
    seen = []

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, op, types, arguments=(), options=None):
            seen.append(getattr(op, "_name", ""))
            return super().__torch_function__(op, types, arguments, options)

    for _ in range(2):
        plain = moe_hal.route(x, 2).weights
        noted = moe_hal.route(x.as_subclass(Noting), 2).weights
        pair = moe_hal.route(TwoTensor(x, -x), 2).weights
        assert type(noted) is Noting and torch.equal(noted, plain)
        assert_close((pair.a, pair.b), (plain, moe_hal.route(-x, 2).weights))
    assert ours(seen) == ["moe_hal::route"] * 2


def test_a_lazily_negated_input(x):
    moe_hal.route(x, 2)
    assert_close(moe_hal.route(torch._neg_view(x), 2), moe_hal.route(-x, 2))


@pytest.mark.parametrize(("policy", "runs"), [(CheckpointPolicy.MUST_SAVE, 1), (CheckpointPolicy.PREFER_RECOMPUTE, 2)])
def test_selective_checkpointing_decides_whether_the_experts_run_again(layer, x, policy, runs):
    def choose(context, op, *arguments, **options):
        return policy if op is torch.ops.moe_hal.fused_experts.default else CheckpointPolicy.PREFER_RECOMPUTE

    expected, calls = torch.autograd.grad(layer(x).square().sum(), list(layer.parameters())), []
    with moe_hal.get_backend("cpu").dispatcher.observed_by(lambda name, *_: calls.append(name)):
        contexts = partial(create_selective_checkpoint_contexts, choose)
        loss = checkpoint(lambda x: layer(x).square().sum(), x, use_reentrant=False, context_fn=contexts)
        assert_close(torch.autograd.grad(loss, list(layer.parameters())), expected)
    assert calls.count("fused_experts") == runs


@pytest.mark.parametrize("format", [None, "int4"])
def test_flops(layer, x, format):
    router, experts = 2 * 16 * 64 * 8, 2 * 16 * 2 * 3 * 64 * 32
    if format:
        layer.experts.quantize(format)
    with FlopCounterMode(display=False) as forward:
        y = layer(x.requires_grad_())
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    assert forward.get_total_flops() == router + experts == 409_600
    assert backward.get_total_flops() == 2 * router + (1 if format else 2) * experts


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_shared_experts": 1, "groups": moe_hal.Groups(4, 2)}])
def test_export_with_an_unbounded_dimension(x, strict, options):
    layer = moe_hal.MoE(64, 32, 8, 2, **options).eval()
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: Dim("T")}], strict=strict).module()
    for tokens in (1, 5, 300):
        x = torch.randn(tokens, 64)
        assert torch.equal(program(x), layer(x))


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_leaves_nothing_in_the_layer(x, strict):
    layer = moe_hal.MoE(64, 32, 8, 2, router_bias=True)
    layer.experts.quantize("fp8")
    expected = layer(x)
    torch.export.export(layer, (x,), strict=strict)
    layer.experts.w2.scale.data = layer.experts.w2.scale.half()
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)


def test_aot_inductor(layer, x, tmp_path):
    program = torch.export.export(layer.eval(), (x,), dynamic_shapes=[{0: Dim("T")}])
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "layer.pt2"))
    compiled = torch._inductor.aoti_load_package(path)
    with torch.no_grad():
        assert_close([compiled(x), compiled(x[:3])], [layer(x), layer(x[:3])])


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor([x[:3], x[3:]]),
        lambda x: torch.nested.nested_tensor([x[:3], x[3:]], layout=torch.jagged),
    ],
)
def test_sparse_and_nested_inputs_are_refused(layer, x, make):
    moe_hal.route(x, 2)
    slots = torch.zeros(16, 64, dtype=torch.int32)
    moe_hal.combine(x.clone(), slots, x)
    for call in (layer, partial(moe_hal.route, top_k=2), moe_hal.z_loss, partial(moe_hal.combine, x, slots)):
        with pytest.raises(TypeError, match="must be a dense tensor"):
            call(make(x))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_torch_func_gradients_are_refused(layer, x, transform):
    with pytest.raises(NotImplementedError, match=r"no gradient under torch\.func"):
        transform(lambda x: layer(x).sum())(x)


def test_torch_func_beside_a_frozen_layer(layer, x):
    layer.requires_grad_(False)
    assert_close(torch.func.grad(lambda head: (layer(x) @ head).sum())(torch.ones(64)), layer(x).sum(0))


def test_a_program_that_returns_a_named_tuple_can_be_saved(layer, x, tmp_path):
    torch.export.save(torch.export.export(layer, (x,), {"return_losses": True}), tmp_path / "layer.pt2")
    found = torch.export.load(tmp_path / "layer.pt2").module()(x, return_losses=True)
    assert torch.equal(found.aux_loss, layer(x, return_losses=True).aux_loss)


@pytest.mark.filterwarnings("ignore")
def test_vmap(layer, x):
    with torch.no_grad():
        assert torch.equal(torch.vmap(layer)(torch.stack((x, -x))), torch.stack((layer(x), layer(-x))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [False, True])
def test_jit_tracing_is_refused(layer, x, training):
    for call in (layer, lambda x: moe_hal.route(x, 2).weights):
        with torch.set_grad_enabled(training), pytest.raises(NotImplementedError, match=r"use torch\.export"):
            call(x)
            torch.jit.trace(call, x)
