"""Under FSDP2 and DDP, a program writes the loss that it would write anyway, and gets one process's gradients."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
import wrappings
from parallel_checks import PLANS, H, S, alone, make_layer, needs_a_mesh_for_each_parameter, refused, whole, whole_state
from rank_pools import named_mesh, on_ranks, run_on, world_mesh
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleavedZeroBubble
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from wrappings import WRAPPINGS, divide_by, grid, shard_blocks, world

from moe_hal import rebalance
from moe_hal.layers.weight_loading import saved_path
from moe_hal.parallel import AllToAll, clip_grad_norm_, parameter_groups, shard_experts, sum_gradients

pytestmark = needs_a_mesh_for_each_parameter
SEQUENCES = 8


class Block(nn.Module):
    def __init__(self, experts, **options):
        super().__init__()
        self.dense = nn.Linear(H, H)
        self.moe = make_layer(experts, expert_bias=True, num_shared_experts=1, bias_update_rate=0.01, **options)

    def forward(self, x, mask):
        out = self.moe(self.dense(x), mask, return_losses=True)
        return x + out.output, 3 * out.aux_loss + 2 * out.sequence_aux_loss + out.z_loss


class Model(nn.Module):
    def __init__(self, experts=8, **options):
        super().__init__()
        self.first, self.blocks = nn.Linear(H, H), nn.ModuleList(Block(experts, **options) for _ in range(2))

    def forward(self, x, mask):
        """The mean loss of these tokens, and the balancing losses."""
        x, balance = self.first(x), 0
        for block in self.blocks:
            x, loss = block(x, mask)
            balance = balance + loss
        return x.float().square().mean(), balance


def wrapped_pair(wrapping, plain=None, **options):
    plain = plain or Model()
    model = copy.deepcopy(plain)
    return plain, model, WRAPPINGS[wrapping](model, model.blocks, **options)


def backward_on_both(plain, call, *, parts=None, part=None, divisor=None, dtype=torch.float32):
    """With a `divisor` other than the number of `parts`, a program scales its own loss to suit."""
    parts, part = parts or distributed.get_world_size(), distributed.get_rank() if part is None else part
    x, mask = torch.randn(SEQUENCES, S, H), torch.rand(SEQUENCES, S) < 0.8
    sum(plain(x.to(dtype), mask)).backward()
    loss, balance = call(x.chunk(parts)[part], mask.chunk(parts)[part])
    (loss * (divisor or parts) / parts + balance).backward()


def assert_same_gradients(plain, model, **tolerances):
    expected = {name: p.grad.float() for name, p in plain.named_parameters() if p.requires_grad}
    found = {saved_path(name): whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}
    assert_close({name: grad.view_as(expected[name]) for name, grad in found.items()}, expected, **tolerances)


def step_both(plain, model, optimizers, call=None):
    assert_close(clip_grad_norm_(call or model, 0.5), nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    assert_close(list(rebalance(call or model).values()), list(rebalance(plain, group=alone()).values()))


def optimizers_for(*models):
    return [torch.optim.SGD(parameter_groups(model), 0.1, momentum=0.9, foreach=True) for model in models]


@pytest.mark.parametrize("wrapping", ["unmentioned", "without_copies", "named_dimensions", "hybrid", "replicated"])
@on_ranks(4)
def test_gradients_and_their_norm_equal_one_process(wrapping):
    plain, model, call = wrapped_pair(wrapping)
    backward_on_both(plain, call)
    assert_close(clip_grad_norm_(model, 0.5), nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
    assert_same_gradients(plain, model)


@pytest.mark.parametrize("wrapping", ["ignored", "nested", "placed", "ddp"])
@on_ranks(4)
def test_steps_with_micro_batches_clipping_and_balancing_equal_one_process(wrapping):
    plain, model, call = wrapped_pair(wrapping)
    optimizers = optimizers_for(plain, model)
    backward_on_both(plain, call)
    assert_same_gradients(plain, model)
    step_both(plain, model, optimizers, call)
    for syncs in (False, True, True):  # Micro-batches that the wrapper does not reduce, and that it does.
        if wrapping != "ddp":
            model.set_requires_gradient_sync(syncs)
        with call.no_sync() if wrapping == "ddp" and not syncs else nullcontext():
            backward_on_both(plain, call)
    assert_same_gradients(plain, model)
    step_both(plain, model, optimizers)
    assert_close(whole_state(model), dict(plain.state_dict()))


@pytest.mark.parametrize("wrapping", ["ignored", "placed"])
@on_ranks(4)
def test_fsdp_s_divide_factor_is_followed_whenever_it_is_set(wrapping):
    plain, model, call = wrapped_pair(wrapping)
    backward_on_both(plain, call)
    for factor in (1.0, 3.0):  # torchtitan's is 1.
        divide_by(factor, *model.modules())
        backward_on_both(plain, call, divisor=factor)
        assert_same_gradients(plain, model)


@on_ranks(4)
def test_a_correction_that_a_program_has_made_for_its_experts_is_not_made_twice():
    plain, model, call = wrapped_pair("nested")
    divide_by(4.0, *(block.moe.experts for block in model.blocks))
    backward_on_both(plain, call)
    assert_same_gradients(plain, model)


@pytest.mark.parametrize("wrapping", ["ignored", "placed"])
@on_ranks(4)
def test_mixed_precision_computes_in_bf16_and_keeps_fp32_gradients(wrapping):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    plain, model, call = wrapped_pair(wrapping, mp_policy=policy)
    backward_on_both(plain.bfloat16(), call, dtype=torch.bfloat16)
    for name, expected in plain.named_parameters():
        found = whole(model.get_parameter(name).grad)
        assert found.dtype == torch.float32
        assert (found - expected.grad).norm() < 2**-6 * expected.grad.norm(), name


@pytest.mark.parametrize("wrapping", ["nested", "ddp"])
@on_ranks(4)
def test_activation_checkpointing(wrapping):
    plain = Model()
    model = copy.deepcopy(plain)
    for index, form in enumerate(CheckpointImpl):
        model.blocks[index] = checkpoint_wrapper(model.blocks[index], form)
    call = WRAPPINGS[wrapping](model, model.blocks)
    backward_on_both(plain, call)
    assert_same_gradients(plain, model)
    step_both(plain, model, optimizers_for(plain, model))
    model.load_state_dict(model.state_dict())
    assert_close(whole_state(model), dict(plain.state_dict()))


@pytest.mark.parametrize(
    ("wrapper", "schedule", "copies"),
    [("ddp", Schedule1F1B, 1), ("fsdp", ScheduleInterleavedZeroBubble, 1), ("fsdp", ScheduleInterleavedZeroBubble, 2)],
)
@on_ranks(4)
def test_pipeline_stages(wrapper, schedule, copies):
    mesh, count = named_mesh(pp=2, dp=copies, ep=2 // copies), 2 if schedule is Schedule1F1B else 4
    tokens, first = mesh["dp", "ep"]._flatten(), mesh["pp"].get_local_rank()
    plain, x = (
        nn.Sequential(*(nn.Sequential(nn.Linear(H, H), make_layer()) for _ in range(count))),
        torch.randn(2, 4, H),
    )
    parts, stages = copy.deepcopy(plain[first::2]), []
    for index, part in zip(range(first, count, 2), parts, strict=True):
        shard_experts(part, mesh["dp", "ep"], AllToAll())
        if wrapper == "ddp":
            call = DistributedDataParallel(part, process_group=tokens.get_group())
        else:
            call = fully_shard(part, mesh=tokens)
        shapes = [(torch.empty(2, H, requires_grad=needs),) for needs in (index > 0, True)]
        stages.append(PipelineStage(call, index, count, x.device, *shapes, group=mesh.get_group("pp")))
    target = torch.randn(2, 4, H)
    functional.mse_loss(plain(x), target).backward()
    pipeline, place = schedule(stages if count > 2 else stages[0], 2, functional.mse_loss), tokens.get_local_rank()
    pipeline.step(x[place]) if first == 0 else pipeline.step(target=target[place])
    assert_same_gradients(plain[first::2], parts)
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    assert_close(clip_grad_norm_(parts, 1.0, stages=mesh.get_group("pp")), norm)


@pytest.mark.parametrize(("wrapping", "experts"), [("nested", 5), ("placed", 2)])
@on_ranks(4)
def test_experts_that_the_ranks_do_not_divide(wrapping, experts, tmp_path):
    plain, model, call = wrapped_pair(wrapping, Model(experts))
    backward_on_both(plain, call)
    step_both(plain, model, optimizers_for(plain, model))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := Model(experts).state_dict(), checkpoint_id=tmp_path)
    assert_close(state, plain.state_dict())


@pytest.mark.parametrize("plan", ["experts", "width"])
@on_ranks(4)
def test_expert_ranks_that_have_the_same_tokens(plan):
    for wrap in (
        lambda model: shard_blocks(model, model.blocks, grid()["dp"]),
        lambda model: shard_blocks(model, model.blocks),
        DistributedDataParallel,
    ):
        plain = Model()
        model = shard_experts(copy.deepcopy(plain), grid()["ep"], PLANS[plan])
        call = wrap(model)
        backward_on_both(plain, call, parts=2, part=grid()["dp"].get_local_rank())
        assert_close(clip_grad_norm_(model, 0.5), nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
        assert_same_gradients(plain, model)
        assert_close(list(rebalance(call).values()), list(rebalance(plain, group=alone()).values()))
        assert_close(whole_state(model), dict(plain.state_dict()))


@pytest.mark.parametrize("wrapping", ["unmentioned", "ddp"])
@on_ranks(4)
def test_adapters_on_quantised_experts(wrapping):
    from peft import LoraConfig, get_peft_model  # It takes each rank seconds to import.

    layer = nn.Sequential(make_layer(hidden=32, width=64))
    layer[0].experts.quantize("int4")
    config = LoraConfig(target_modules=[], target_parameters=["experts.w13", "experts.w2"], init_lora_weights=False)
    plain, x = get_peft_model(layer, config), torch.randn(4, 5, 32)
    model = copy.deepcopy(plain)
    plain(x).square().mean().backward()
    call = WRAPPINGS[wrapping](model, [])
    call(x[distributed.get_rank()]).square().mean().backward()
    assert_same_gradients(plain, model)


@on_ranks(2)
def test_ddp_does_not_broadcast_shares_that_are_added_or_renamed_after_it():
    plain, x = nn.Sequential(make_layer(hidden=32, width=64, router_bias=True)), torch.randn(5, 32)
    plain[0].experts.requires_grad_(False)
    model = shard_experts(copy.deepcopy(plain), world_mesh(), AllToAll())
    call = DistributedDataParallel(checkpoint_wrapper(model))
    for each in (plain, model):
        each[0].experts.quantize("int8")
    model[0] = checkpoint_wrapper(model[0])
    assert_close(call(x), plain(x))


@on_ranks(4)
def test_quantised_experts_under_fsdp_load_a_checkpoint_of_their_form():
    layers = [make_layer(hidden=32, width=64, expert_bias=True) for _ in range(3)]
    for layer, format in zip(layers, ("int8", "int8", "nvfp4"), strict=True):
        layer.experts.quantize(format)
    (plain, model, other), x = layers, torch.randn(5, 32)
    wrappings.placed(model, [])
    set_model_state_dict(model, dict(plain.state_dict()), options=StateDictOptions(full_state_dict=True))
    model.load_state_dict(state := model.state_dict())
    with refused(model, ValueError, "managed by FSDP"):
        model.load_state_dict(state | {k: v for k, v in other.state_dict().items() if k.startswith("experts.w")})
    assert_close(model(x), plain(x))


@on_ranks(4)
def test_a_model_that_is_wrapped_on_meta_draws_or_loads_one_process_s_experts():
    plain = Model(5)
    with torch.device("meta"):
        model = Model(5)
    wrappings.placed(model, model.blocks).to_empty(device="cpu")
    for each in (plain, model):
        torch.manual_seed(1)
        for part in each.blocks[0].moe.children():
            part.reset_parameters()
    assert_close(whole_state(model.blocks[0].moe), dict(plain.blocks[0].moe.state_dict()))
    set_model_state_dict(model, dict(plain.state_dict()), options=StateDictOptions(full_state_dict=True))
    assert_close(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), dict(plain.state_dict()))
    backward_on_both(plain, model)
    assert_same_gradients(plain, model)


def train_across_a_checkpoint(wrapping, folder):
    """With 4 ranks it takes the first step and saves. With 2, it loads and takes the second."""
    plain, model, saves = Model(), Model(), distributed.get_world_size() == 4
    if saves:
        model.load_state_dict(plain.state_dict())
        call = WRAPPINGS[wrapping](model, model.blocks)
    else:
        shard_experts(model, world_mesh(), AllToAll())
        call = DistributedDataParallel(model) if wrapping == "placed" else shard_blocks(model, [], world_mesh())
    optimizers = optimizers_for(plain, model)
    backward_on_both(plain, call)
    if saves:
        step_both(plain, model, optimizers)
    else:
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            rebalance(each, group=alone())
    state = dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(call, optimizers[1]), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    set_state_dict(call, optimizers[1], **state)
    backward_on_both(plain, call)
    step_both(plain, model, optimizers)
    assert_close(whole_state(model), dict(plain.state_dict()))


@pytest.mark.parametrize("wrapping", ["ignored", "placed"])
def test_a_run_resumes_on_another_mesh_under_another_wrapper(wrapping, tmp_path):
    for ranks in (4, 2):
        run_on(ranks, train_across_a_checkpoint, wrapping, tmp_path)


def run(model):
    sum(model(torch.randn(2, S, H), None)).backward()


def first_experts(model):
    return model.blocks[0].moe.experts


def ignoring_the_router(model):
    return fully_shard(model, mesh=world(), ignored_params=set(model.blocks[0].moe.parameters()))


def ddp_ignoring_the_router(model):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["blocks.0.moe.router.weight"])
    return DistributedDataParallel(model)


def with_unlike_factors(model):
    divide_by(1.0, shard_blocks(model, model.blocks))
    return model


def with_unlike_copies(model):
    first_experts(model).local("w2").data.add_(grid()["dp"].get_local_rank())
    return DistributedDataParallel(model)


def ddp_with_only_experts_to_train(model):
    first_experts(model.requires_grad_(False)).requires_grad_()
    return DistributedDataParallel(model)


def ddp_around_fsdp(model):
    fully_shard(first_experts(model), mesh=grid()["dp"])
    return DistributedDataParallel(model)


def fsdp_inside_ddp(model):
    wrapper = DistributedDataParallel(model)
    fully_shard(model.blocks[0], mesh=world())
    return wrapper


@on_ranks(4)
def test_what_cannot_work_is_refused_as_it_is_wrapped():
    dp, ep = grid()["dp"], grid()["ep"]
    for mesh, wrap, message in [
        (ep, lambda m: fully_shard(m, mesh=dp), "also has rank"),
        (ep, lambda m: DistributedDataParallel(m, process_group=dp.get_group()), "also has rank"),
        (grid(), lambda m: fully_shard(m, mesh=ep), "also has rank"),
        (ep, lambda m: DistributedDataParallel(m, device_mesh=ep), "give DDP process_group="),
        (ep, lambda m: DistributedDataParallel(m, mixed_precision=object()), "use torch.autocast"),
        (ep, lambda m: DistributedDataParallel(first_experts(m)), "but not their router"),
        (ep, lambda m: fully_shard(first_experts(m), mesh=world()), "over ranks that shard_experts was not given"),
        (grid(), lambda m: fully_shard(first_experts(m), mesh=dp), "over ranks that shard_experts was not given"),
        (ep, lambda m: fully_shard(e := first_experts(m), mesh=dp, ignored_params={e.w2}), "or ignore them all"),
        (ep, ddp_ignoring_the_router, r"DDP ignores blocks\.0\.moe\.router\.weight"),
        (ep, ddp_with_only_experts_to_train, "use fully_shard, or no wrapper"),
        (ep, with_unlike_copies, r"disagree on the values of experts\.w2"),
        (ep, ddp_around_fsdp, "use either fully_shard or one DDP"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrap(shard_experts(Model(), mesh, AllToAll()))


@on_ranks(4)
def test_what_only_the_whole_wrapping_shows_is_refused_before_the_first_forward():
    def dividing_twice(model):
        mesh = named_mesh(dp=1, ep=4)
        model = shard_experts(Model(), mesh["ep"], AllToAll())
        divide_by(4.0, fully_shard(first_experts(model), mesh=mesh["dp"]))
        return fully_shard(model, mesh=world())

    def with_unreduced_copies(model):
        mesh = named_mesh(copies=2, dp=1, ep=2)
        model = shard_experts(Model(), mesh["ep"], AllToAll())
        fully_shard(first_experts(model), mesh=mesh["dp"])
        return fully_shard(model, mesh=world())

    for wrap, message in [
        (ignoring_the_router, r"FSDP ignores blocks\.0\.moe\.router\.weight"),
        (with_unlike_factors, "differ in their ranks or their gradient divide factors"),
        (fsdp_inside_ddp, "under another wrapper too"),
        (dividing_twice, "divides by its factor of 4.0 twice"),
        (with_unreduced_copies, "the experts' meshes are not made of just those"),
    ]:
        call = wrap(shard_experts(Model(), grid()["ep"], AllToAll()))
        with pytest.raises(ValueError, match=message):
            run(call)


@on_ranks(4)
def test_a_model_that_trains_outside_its_wrapper_takes_no_step():
    _, model, call = wrapped_pair("ddp")
    copied, partly_wrapped = copy.deepcopy(model), shard_experts(Model(), grid(), AllToAll())
    for block in partly_wrapped.blocks:
        fully_shard(block, mesh=world())
    del call
    gc.collect()
    for each in (model, copied, partly_wrapped):
        optimizer = torch.optim.SGD(parameter_groups(each), 0.1)
        run(each)
        with pytest.raises(ValueError, match="leave sum_gradients out"):
            sum_gradients(each)
        with refused(each, RuntimeError, "no DDP or FSDP holds it"):
            optimizer.step()
        with refused(each, RuntimeError, "no DDP or FSDP holds it"):
            clip_grad_norm_(each, 1.0)
