"""`MoE` with its parts inside PEFT's and torch's wrappers, and with its buffers cast behind its back."""

import copy
from contextlib import nullcontext

import pytest
import torch
from part_wrappers import WRAPPERS, saving, with_lora_on
from peft import get_peft_model
from rank_pools import on_ranks, world_mesh
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_hal import MoE, rebalance, record_routes, replay_routes
from moe_hal.integrations.ipex import GatedMLPMOE
from moe_hal.parallel import AllReduce, AllToAll, shard_experts

H, E, K, RATE = 8, 4, 2, 1e-3
BIAS = torch.tensor([1.0, 1.001, 1.002, 1.003])  # All 1 in bf16.
BF16 = torch.bfloat16


def make_layer(**options):
    layer = MoE(H, 6, E, K, bias_update_rate=RATE, **options)
    layer.router.bias.copy_(BIAS)
    return layer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.moe = nn.Linear(H, H), make_layer(num_shared_experts=1)

    def forward(self, x):
        return tuple(self.moe(self.q_proj(x), return_losses=True))


def training_step(model, x, routes=None):
    x = x.detach().requires_grad_()
    with nullcontext() if routes is None else replay_routes(model, routes):
        y, *losses, counts = model(x)
    y += x
    (y.square().sum() + sum(losses)).backward()
    return y, losses, counts, x.grad


def check_same_as_plain(model, plain, layer):
    x, routes = torch.randn(2, 5, H), torch.rand(2, 5, 1, E).topk(K).indices
    for replayed in (routes, None):
        assert_close(training_step(model, x, replayed), training_step(plain, x, replayed))
    assert_close(layer.load, plain.moe.load)
    with torch.no_grad(), record_routes(model) as found, record_routes(plain) as expected:
        model(x), plain(x)
    assert torch.equal(found.routes, expected.routes)


def check_rebalance(model, plain, layer):
    assert_close(sum(rebalance(model).values()), rebalance(plain)["moe"])
    assert not layer.load.any()
    assert any(torch.equal(buffer, plain.moe.router.bias) for buffer in model.buffers())


@pytest.mark.parametrize("part", ["router", "experts", "shared", "moe"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_part_changes_nothing(wrapper, part):
    torch.compiler.reset()
    plain = Block()
    model = WRAPPERS[wrapper](copy.deepcopy(plain), part)
    layer = getattr(model.moe, "inner", model.moe)
    check_same_as_plain(model, plain, layer)
    check_rebalance(model, plain, layer)


@pytest.mark.parametrize("parameters", [["router.weight"], ["experts.w13", "experts.w2"]], ids=str)
def test_lora_on_the_parameters(parameters):
    plain = Block()
    model = with_lora_on(copy.deepcopy(plain), *parameters)
    check_same_as_plain(model, plain, model.moe)
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "lora_B" in name)
    check_rebalance(model, plain, model.moe)


def test_a_router_that_layers_share_moves_one_step():
    model = nn.Sequential(make_layer(), make_layer())
    model[1].router = model[0].router
    model(torch.randn(16, H) + 1).sum().backward()
    load = rebalance(model)["0"]
    assert_close(model[0].router.bias, BIAS.add((load.sum() - E * load).sign(), alpha=RATE), rtol=0, atol=0)


@pytest.mark.parametrize("part", ["router", "moe"])
def test_adapters_may_be_switched_inside_a_block(part):
    model, x, routes = get_peft_model(Block(), saving(part)), torch.randn(5, H), torch.tensor([3, 0]).expand(5, 1, K)
    with replay_routes(model, routes), record_routes(model) as recording:
        model(x)[0].sum().backward()
        with model.disable_adapter():
            model(x)
            assert not model.moe.load.any()
    assert recording.layers == ["base_model.model.moe"]
    assert torch.equal(recording.routes, routes.repeat(2, 1, 1))
    assert model.moe.load.tolist() == [5, 0, 0, 5]


@pytest.mark.parametrize("wrapper", ["modules_to_save", "opaque"])
def test_a_layer_with_a_wrapped_router_is_one_graph(wrapper):
    torch.compiler.reset()
    plain = Block()
    model = WRAPPERS[wrapper](copy.deepcopy(plain), "router")
    model.moe.compile(fullgraph=True, backend="aot_eager")
    check_same_as_plain(model, plain, model.moe)


@on_ranks(2)
@pytest.mark.parametrize("part", ["router", "experts", ""])
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_around_a_part(version, part):
    plain = Block()
    model = copy.deepcopy(plain)
    layer, name = model.moe, f"moe.{part}".rstrip(".")
    if version == 1:
        model.set_submodule(name, fsdp1(model.get_submodule(name)))
    else:
        fully_shard(model.get_submodule(name), mesh=world_mesh(), reshard_after_forward=True)
    check_same_as_plain(model, plain, layer)
    (load,) = rebalance(model, group=distributed.group.WORLD).values()
    assert torch.equal(load, 2 * plain.moe.load)


def fsdp1(module, **options):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


@on_ranks(2)
@pytest.mark.parametrize("shape", [(H,), (5, H), (2, 5, H)], ids=str)
def test_fsdp_keeps_its_hook_when_the_output_is_changed_in_place(shape):
    plain, x = make_layer(), torch.randn(shape)
    layer = fully_shard(copy.deepcopy(plain), mesh=world_mesh(), reshard_after_forward=True)
    for each in (layer, plain):
        y = each(x)
        y += x
        y.square().sum().backward()
    assert_close([p.grad.full_tensor() for p in layer.parameters()], [p.grad for p in plain.parameters()])


def check_no_views(layer):
    for shape in [(H,), (5, H), (2, 5, H), (0, H)]:
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                x = torch.randn(shape)
                assert not any(output._is_view() for output in (layer(x), *layer(x, return_losses=True)))


@pytest.mark.parametrize("shared", [0, 1])
def test_no_output_is_a_view(shared):
    check_no_views(make_layer(num_shared_experts=shared))


@on_ranks(2)
def test_no_output_of_a_sharded_layer_is_a_view():
    for plan in (AllToAll(), AllReduce()):
        check_no_views(shard_experts(make_layer(), world_mesh(), plan))


@pytest.mark.parametrize("apart", [False, True])
def test_the_ipex_layers_output_is_no_view(apart):
    w13, w2 = torch.randn(E, 12, H, requires_grad=True), torch.randn(E, H, 6)
    layer = GatedMLPMOE(w13[:, :6], w2, w13[:, 6:]) if apart else GatedMLPMOE(w13, w2)
    assert not layer(torch.randn(5, H), False, K, torch.randn(5, E), True)._is_view()


def test_selective_checkpointing_notices_that_its_kept_output_was_changed():
    layer, x = make_layer(), torch.randn(2, 5, H, requires_grad=True)
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.moe_hal.fused_experts.default])  # noqa: E731
    y = checkpoint(lambda x: layer(x).add_(x).square(), x, use_reentrant=False, context_fn=contexts)
    with pytest.raises(RuntimeError, match="has been mutated"):
        y.sum().backward()


def check_bias_moves(model, layer, dtype=torch.float32, **options):
    expected = BIAS.clone()
    for _ in range(3):
        model(torch.randn(16, H, dtype=dtype) + 1).sum().backward()
        (load,) = rebalance(model, **options).values()
        expected.add_((load.sum() - E * load).sign(), alpha=RATE)
        assert_close(layer.router.bias, expected, rtol=0, atol=0)
    assert not torch.equal(expected, BIAS)
    assert_close(model.state_dict()["router.bias"], expected, rtol=0, atol=0)


@on_ranks(2)
@pytest.mark.parametrize("first", ["forward", "state_dict", "load_state_dict"])
def test_the_bias_stays_fp32_under_fsdp1(first):
    layer = make_layer()
    state = copy.deepcopy(layer.state_dict())
    if first == "load_state_dict":
        layer.router.bias.zero_()
    model = fsdp1(layer, mixed_precision=MixedPrecision(param_dtype=BF16, buffer_dtype=BF16))
    if first == "state_dict":
        assert_close(model.state_dict()["router.bias"], BIAS, rtol=0, atol=0)
    if first == "load_state_dict":
        model.load_state_dict(state)
    check_bias_moves(model, layer, group=distributed.group.WORLD)


@on_ranks(2)
def test_the_bias_stays_fp32_under_fsdp2():
    layer = fully_shard(make_layer(), mesh=world_mesh(), mp_policy=MixedPrecisionPolicy(param_dtype=BF16))
    check_bias_moves(layer, layer, group=distributed.group.WORLD)


def cast_in_place(layer):
    for buffer in layer.buffers():
        buffer.data = buffer.to(BF16)


def cast_by_assignment(layer):
    for module in layer.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.half())


@pytest.mark.parametrize("cast", [cast_in_place, cast_by_assignment])
@pytest.mark.parametrize("then", ["train", "compile", "copy", "infer"])
def test_a_cast_of_the_buffers_is_undone(cast, then):
    layer = MoE(H, 6, E, K, bias_update_rate=RATE)
    layer.router.bias.data = BIAS.clone()
    cast(layer)
    if then == "compile":
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="eager")
    layer = copy.deepcopy(layer) if then == "copy" else layer
    if then in ("compile", "infer"):
        with torch.inference_mode():
            assert layer(torch.zeros(1, H), return_losses=True).tokens_per_expert.tolist() == [0, 0, 1, 1]
    check_bias_moves(layer, layer)


@pytest.mark.parametrize("cast", ["in place", "by assignment"])
@pytest.mark.parametrize("then", ["run", "compile", "copy", "save", "move"])
@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4"])
def test_a_cast_of_the_scales_is_undone(cast, then, format):
    layer, x = MoE(32, 32, E, K), torch.randn(3, 32)
    layer.experts.w2.data *= 1e-4  # Scales that fp16 cannot hold.
    layer.experts.quantize(format)
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    for name, buffer in list(layer.named_buffers()):
        if buffer.is_floating_point() and cast == "in place":
            buffer.data = buffer.half()
        elif buffer.is_floating_point():
            owner, _, part = name.rpartition(".")
            setattr(layer.get_submodule(owner), part, buffer.half())
    if then == "compile":
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="eager")
    if then == "save":
        assert_close(layer.state_dict(), state, rtol=0, atol=0)
    layer = copy.deepcopy(layer) if then == "copy" else layer.share_memory() if then == "move" else layer
    assert torch.equal(layer(x), expected)


@on_ranks(2)
def test_scales_keep_their_type_under_fsdp1():
    layer, x = MoE(32, 32, E, K), torch.randn(3, 32)
    layer.experts.quantize("fp8")
    expected = layer(x)
    assert torch.equal(fsdp1(layer, mixed_precision=MixedPrecision(buffer_dtype=BF16))(x), expected)


def test_a_value_written_after_a_cast_is_kept():
    layer = make_layer()
    (buffer,) = layer.buffers()
    buffer.data = buffer.to(BF16)
    buffer[1] = 5
    assert_close(layer.router.bias, torch.tensor([1.0, 5, 1.002, 1.003]), rtol=0, atol=0)
