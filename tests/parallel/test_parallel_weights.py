"""What each rank holds: its memory, quantised weights and checkpoints."""

import dataclasses

import pytest
import torch
from parallel_checks import PLANS, H, make_layer, sharded_copy, whole_state
from rank_pools import on_ranks, run_on, world_mesh
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from moe_hal import Activation, Fp8Weight, MoE, quantize
from moe_hal.parallel import cuts, parameter_groups, shard_experts, sum_gradients

each_plan = pytest.mark.parametrize("plan", PLANS)
INTERLEAVED = Activation("gpt_oss", interleaved=True)


def fp8(weight, scale_shape, **options):
    """Very different scales, since near-equal ones would hide one that went to the wrong rank."""
    codes = (8 * weight.detach()).to(torch.float8_e4m3fn)
    return Fp8Weight(codes, 2.0 ** torch.randint(-6, 0, (len(codes), *scale_shape)), **options)


def fp8_blocks(weight, block, parts=1):
    _, rows, columns = weight.shape
    return fp8(weight, (parts * -(-rows // parts // block[0]), -(-columns // block[1])), block=block, parts=parts)


# Each makes a weight of a float one. The layer's width is 160, so 4 ranks get unequal numbers of blocks.
FORMS = {
    "fp8 by expert": lambda w: fp8(w, ()),
    "fp8 by halves": lambda w: fp8(w, (2,)),
    "fp8 by row": lambda w: quantize(w, "fp8"),
    "fp8 in blocks": lambda w: fp8_blocks(w, (32, 32)),
    "fp8 in short blocks": lambda w: fp8_blocks(w, (48, 48), parts=2),
    "fp8 in blocks across gate and up": lambda w: fp8_blocks(w, (48, 48)),
    "int4": lambda w: quantize(w, "int4", zero_points=True),
    "int4 by row": lambda w: quantize(w, "int4", group_size=-1),
    "mxfp4": lambda w: quantize(w, "mxfp4"),
    "int8": lambda w: quantize(w, "int8", group_size=32),
    "nvfp4": lambda w: quantize(w, "nvfp4"),
    "nvfp4 by halves": lambda w: dataclasses.replace(quantize(w, "nvfp4"), factor=(1 + torch.rand(len(w), 2)) / 2**14),
}
BACK_TO_FLOATS = {
    "dequantize": lambda layer, floats: layer.experts.dequantize(),
    "load": lambda layer, floats: layer.load_state_dict(floats.state_dict()),
    "set_weights": lambda layer, floats: layer.experts.set_weights(*floats.experts.parameters()),
}


def quantized_layer(form, **options):
    layer = make_layer(5, hidden=32, width=160, expert_bias=True, **options)
    layer.experts.set_weights(FORMS[form](layer.experts.w13), FORMS[form](layer.experts.w2))
    return layer


class LargestAllocation(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        tensor = getattr(result, "_local_tensor", result)
        if type(tensor) is torch.Tensor and not tensor.is_meta:
            self.largest = max(self.largest, tensor.untyped_storage().nbytes())
        return result


def held_bytes(layer):
    return sum(p.to_local().untyped_storage().nbytes() for p in layer.experts.parameters())


@each_plan
@on_ranks(2, 4)
def test_a_rank_allocates_only_its_share_and_starts_as_one_process_would(plan):
    ranks, plain = distributed.get_world_size(), MoE(H, 32, 16, 2)
    share = (plain.experts.w13.nbytes + plain.experts.w2.nbytes) // ranks
    assert held_bytes(sharded_copy(plain, plan)) == share

    with LargestAllocation() as seen:
        with torch.device("meta"):
            layer = MoE(H, 32, 16, 2, device="cpu")
        shard_experts(layer, world_mesh(), PLANS[plan]).to_empty(device="cpu")
        torch.manual_seed(0)
        layer.router.reset_parameters()
        layer.experts.reset_parameters()
    assert (seen.largest, held_bytes(layer)) == (plain.experts.w13.nbytes // ranks, share)
    assert_close(whole_state(layer), dict(plain.state_dict()), rtol=0, atol=0)
    x = torch.randn(9, H)
    assert_close(layer(x), plain(x))


@each_plan
@pytest.mark.parametrize("form", FORMS)
def test_quantised_experts_give_the_same_output_and_input_gradient(plan, form):
    # Four ranks are several times as slow. They add uneven blocks, and a rank with no expert.
    for size in (2, 4) if form in ("fp8 in short blocks", "int4", "nvfp4") else (2,):
        run_on(size, check_quantised_experts, plan, form)


def check_quantised_experts(plan, form):
    for activation in ("silu", INTERLEAVED, "relu2"):
        plain, x = quantized_layer(form, activation=activation), torch.randn(9, 32, requires_grad=True)
        fresh = sharded_copy(make_layer(5, hidden=32, width=160, expert_bias=True, activation=activation), plan)
        if (form, plan) == ("nvfp4 by halves", "width") and activation != "silu":
            with pytest.raises(ValueError, match="not gate and up"):
                fresh.load_state_dict(plain.state_dict())
            continue
        fresh.load_state_dict(plain.state_dict())
        expected = plain(x)
        for layer in (sharded_copy(plain, plan), fresh):
            found = layer(x)
            assert_close(found, expected)
            assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (found, expected)))


@on_ranks(4)
def test_whole_experts_can_be_quantised_where_they_lie():
    plain = make_layer(5, hidden=32, width=32)
    sharded = sharded_copy(plain, "experts")
    for change in (lambda experts: experts.quantize("int4"), lambda experts: experts.dequantize()):
        change(plain.experts)
        change(sharded.experts)
        assert_close(whole_state(sharded), dict(plain.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("plan", "way"), [(plan, way) for plan in PLANS for way in BACK_TO_FLOATS if (plan, way) != ("width", "dequantize")]
)
@on_ranks(2)
def test_floats_come_back_frozen_and_in_the_layer_s_type(plan, way):
    floats, plain = make_layer(hidden=32, width=64), make_layer(hidden=32, width=64).requires_grad_(False)
    plain.experts.quantize("int4")
    sharded = sharded_copy(plain, plan)
    for layer in (plain, sharded):
        BACK_TO_FLOATS[way](layer.bfloat16(), floats)
    assert [(p.dtype, p.requires_grad) for p in sharded.parameters()] == [(torch.bfloat16, False)] * 3
    assert_close(whole_state(sharded), dict(plain.state_dict()), rtol=0, atol=0)


@each_plan
@on_ranks(2)
def test_a_refused_load_leaves_the_experts_as_they_were(plan):
    plain, x = make_layer(5, hidden=32, width=160, expert_bias=True), torch.randn(5, 32)
    sharded = sharded_copy(plain, plan)
    with pytest.raises(ValueError, match="b2 must have shape"):
        sharded.experts.load_state_dict(quantized_layer("int4").experts.state_dict() | {"b2": torch.ones(5, 3)})
    assert_close(sharded(x), plain(x))


@each_plan
@on_ranks(2)
def test_saving_loading_and_moving_under_inference_mode_leave_ordinary_tensors(plan):
    dense = make_layer(5, hidden=32, width=160, expert_bias=True)
    sharded, x = sharded_copy(dense, plan), torch.randn(5, 32)
    for plain in (quantized_layer("int4"), dense):
        source = sharded_copy(plain, plan)
        with torch.inference_mode():
            sharded.load_state_dict(source.state_dict())
            sharded.to("cpu")
        found = sharded(x)
        found.sum().backward()
        assert_close(found, plain(x))


@each_plan
@on_ranks(2)
def test_a_server_may_do_everything_under_inference_mode(plan):
    with torch.inference_mode():
        plain, x = make_layer(expert_bias=True), torch.randn(5, H)
        sharded = sharded_copy(make_layer(expert_bias=True), plan).to("cpu")
        sharded.load_state_dict(sharded_copy(plain, plan).state_dict())
        assert_close(sharded(x), plain(x))


def test_the_width_is_cut_as_evenly_as_its_groups_allow():
    w13, w2 = (quantize(torch.empty(1, rows, 2880, device="meta"), "mxfp4") for rows in (5760, 2880))
    assert sorted(cuts.cut_width(w13, w2, INTERLEAVED, 4).w2.scale.sizes) == [22, 22, 23, 23]
    with pytest.raises(ValueError, match="in whole blocks of 32"):
        cuts.cut_width(w13, w2, INTERLEAVED, 91)


def seeded_layer(form, seed):
    torch.manual_seed(seed)
    options = {"bias_update_rate": 0.1, "num_shared_experts": 1}
    return make_layer(5, expert_bias=True, **options) if form == "dense" else quantized_layer(form, **options)


def save(folder, form, plan):
    checkpoint.save(sharded_copy(seeded_layer(form, 0), plan).state_dict(), checkpoint_id=folder)


def load(folder, form, plans):
    expected, x = seeded_layer(form, 0), torch.randn(7, H if form == "dense" else 32)
    for plan in plans:
        layer = seeded_layer(form, 1)
        if plan is not None:
            layer = shard_experts(layer.to("meta"), world_mesh(), PLANS[plan]).to_empty(device="cpu")
        state = layer.state_dict()
        checkpoint.load(state, checkpoint_id=folder)
        layer.load_state_dict(state)
        assert_close(whole_state(layer), dict(expected.state_dict()), rtol=0, atol=0)
        assert_close(layer(x), expected(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("plan", ["all_to_all", "width"])
@pytest.mark.parametrize("form", ["dense", "int4", "fp8 in short blocks"])
def test_a_checkpoint_of_2_ranks_loads_on_1_and_on_4_with_any_plan(tmp_path, form, plan):
    run_on(2, save, tmp_path, form, plan)
    load(tmp_path, form, [None])
    run_on(4, load, tmp_path, form, list(PLANS))


def train(folder, plan, resume):
    plain, batches = make_layer(5), torch.randn(2, 4, 3, H)
    sharded = sharded_copy(plain, plan)
    reference, optimizer = (torch.optim.SGD(parameter_groups(m), 0.1, momentum=0.9) for m in (plain, sharded))
    if resume:
        state = dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer), strict=True))
        checkpoint.load(state, checkpoint_id=folder)
        set_state_dict(sharded, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for x in batches[: 1 + resume]:
        reference.zero_grad()
        plain(x).sum().backward()
        reference.step()
    sharded(
        x.chunk(distributed.get_world_size())[distributed.get_rank()] if plan == "all_to_all" else x
    ).sum().backward()
    sum_gradients(sharded)
    optimizer.step()
    assert_close(whole_state(sharded), dict(plain.state_dict()))
    if not resume:
        state = dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer), strict=True))
        checkpoint.save(state, checkpoint_id=folder)


@pytest.mark.parametrize("plan", ["all_to_all", "width"])
def test_training_resumes_on_more_ranks_with_its_momentum(tmp_path, plan):
    run_on(2, train, tmp_path, plan, resume=False)
    run_on(4, train, tmp_path, plan, resume=True)


@each_plan
@on_ranks(2)
def test_a_whole_state_dict_loads_and_a_wrong_one_is_named(plan):
    plain, x = make_layer(expert_bias=True), torch.randn(5, H)
    for assign in (False, True):
        layer = sharded_copy(make_layer(expert_bias=True).to("meta" if assign else "cpu"), plan)
        layer.load_state_dict(plain.state_dict(), assign=assign)
        assert_close(layer(x), plain(x))
    with pytest.raises(ValueError, match="w13 must have shape"):
        layer.load_state_dict(make_layer(width=16, expert_bias=True).state_dict())
