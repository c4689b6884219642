"""A transformers model trains with its experts sharded as it does in one process, with its own code for the experts."""

import copy
import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
import wrappings
from parallel_checks import needs_a_mesh_for_each_parameter, pickled, refused, unpickled, whole, whole_state
from peft import LoraConfig, get_peft_model
from rank_pools import on_ranks, run_on, world_mesh
from tiny_models import NUM_EXPERTS, enable_checkpointing, tiny_model, token_ids
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close
from wrappings import WRAPPINGS, grid, shard_blocks

from moe_hal import record_routes, replay_routes
from moe_hal.integrations.transformers import quantize_experts
from moe_hal.parallel import AllReduce, AllToAll, clip_grad_norm_, parameter_groups, shard_experts, sum_gradients

pytestmark = needs_a_mesh_for_each_parameter


def qwen(**options):
    """Its balancing loss weighs enough to show in every gradient."""
    return tiny_model("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5, **options).train()


def mine(batch):
    return batch.chunk(distributed.get_world_size())[distributed.get_rank()]


def loss_of(model, ids, **options):
    return model(input_ids=ids, labels=ids, use_cache=False, **options).loss


def mean_over_ranks(value):
    distributed.all_reduce(value := value.detach().clone())
    return value / distributed.get_world_size()


def assert_same_gradients(plain, model):
    expected, found = ({n: whole(p.grad) for n, p in m.named_parameters() if p.requires_grad} for m in (plain, model))
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


def train(model, optimizer, steps, *, sharded):
    """Each step's loss and gradient norm."""
    found = []
    for step in steps:
        ids = token_ids(4, seed=step)
        (loss := loss_of(model, mine(ids) if sharded else ids)).backward()
        norm = clip_grad_norm_(model, 1.0) if sharded else nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found.append(torch.stack((mean_over_ranks(loss) if sharded else loss.detach(), norm)))
    return found


def train_across_a_checkpoint(folder):
    plain, saves = qwen(), distributed.get_world_size() == 4
    expected = train(plain, torch.optim.AdamW(plain.parameters()), range(7), sharded=False)
    if saves:
        model = wrappings.placed(model := qwen(), model.model.layers)
    else:
        model = shard_experts(qwen(seed=1), world_mesh(), AllToAll())
        shard_blocks(model, model.model.layers, world_mesh())
    optimizer = torch.optim.AdamW(parameter_groups(model))
    if saves:
        assert_close(train(model, optimizer, range(5), sharded=True), expected[:5], rtol=1e-4, atol=0)
    state = dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    if not saves:
        set_state_dict(model, optimizer, **state)
        assert_close(train(model, optimizer, range(5, 7), sharded=True), expected[5:], rtol=1e-4, atol=0)


def test_qwen_trains_under_fsdp_as_in_one_process_and_resumes_on_fewer_ranks(tmp_path):
    for ranks in (4, 2):
        run_on(ranks, train_across_a_checkpoint, tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "ergo"])
@on_ranks(2)
def test_other_layouts_of_experts(family):
    plain, ids = tiny_model(family), token_ids(4)
    model = shard_experts(copy.deepcopy(plain), world_mesh(), AllToAll())
    loss_of(plain, ids).backward()
    loss_of(shard_blocks(model, model.model.layers, world_mesh()), mine(ids)).backward()
    assert_same_gradients(plain, model)


@pytest.mark.parametrize("wrapping", ["nested", "ddp"])
@on_ranks(4)
def test_replayed_routes_train_with_checkpointing(wrapping):
    plain, ids, rollout = qwen(), token_ids(4), qwen(seed=1)
    model = copy.deepcopy(plain)
    enable_checkpointing(model)
    call = WRAPPINGS[wrapping](model, model.model.layers)
    for trained, called, batch in ((plain, plain, ids), (model, call, mine(ids))):
        with torch.no_grad(), record_routes(rollout) as recording:
            rollout(batch)
        with replay_routes(trained, recording.routes), record_routes(trained) as replayed:
            loss_of(called, batch).backward()
        assert_close(replayed.routes, recording.routes)
    assert_same_gradients(plain, model)


@on_ranks(4)
def test_without_a_wrapper_the_ranks_losses_add_up_padding_and_all():
    plain, ids = qwen(num_experts=7), token_ids(4)
    mask = (torch.arange(9) < torch.tensor([9, 2, 5, 7])[:, None]).long()
    model = copy.deepcopy(plain)
    shard_experts(model.model, grid(), AllToAll())  # The loss is computed outside the body.
    for _ in range(2):
        loss_of(plain, ids, attention_mask=mask).backward()
        loss_of(model.to("cpu"), mine(ids), attention_mask=mine(mask), num_items_in_batch=4 * 8).backward()
        sum_gradients(model)
        assert_same_gradients(plain, model)


@on_ranks(2)
def test_adapters_beside_the_experts_and_a_compiled_model():
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    plain, ids = get_peft_model(qwen(num_hidden_layers=1), config), token_ids(4)
    loss_of(plain, ids).backward()  # First, since transformers cannot compile the call that installs its hooks.
    model = shard_experts(copy.deepcopy(plain), world_mesh(), AllToAll())
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    call = nn.parallel.DistributedDataParallel(model)
    loss_of(call, mine(ids)).backward()
    assert_same_gradients(plain, model)


@on_ranks(2)
def test_experts_that_fsdp_ignores_follow_its_mixed_precision():
    model, ids = shard_experts(qwen(), world_mesh(), AllToAll()), mine(token_ids(4))
    cast = copy.deepcopy(model)
    for parameter in cast.parameters():
        parameter.data = parameter.data.bfloat16() if type(parameter) is nn.Parameter else parameter.data
    for layer in cast.model.layers:
        layer.mlp.experts.bfloat16()
    shard_blocks(model, model.model.layers, world_mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    logits = model(ids).logits
    assert_close(logits, cast(ids).logits, rtol=0, atol=0)
    logits.sum().backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.dtype == torch.float32


@on_ranks(2)
def test_it_loads_whole_weights_and_is_copied_and_saved_whole(tmp_path):
    plain, ids = qwen(), token_ids(2)
    with torch.device("meta"):
        model = qwen()
    shard_experts(model, world_mesh(), AllToAll()).to_empty(device="cpu").load_state_dict(plain.state_dict())
    model.model.rotary_emb = plain.model.rotary_emb
    assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) == NUM_EXPERTS // 2
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    for each in (copy.deepcopy(model), unpickled(pickled(model), weights_only=False)):
        assert_close(2 * mean_over_ranks(each(mine(ids)).aux_loss), plain(ids).aux_loss)
        assert_close(whole_state(each), dict(plain.state_dict()))
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    model.save_pretrained(tmp_path, state_dict=state)
    distributed.barrier()
    for ungathered in (None, model.state_dict()):
        with pytest.raises(ValueError, match="only a share of the experts"):
            model.save_pretrained(tmp_path, state_dict=ungathered)
    assert_close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())


@on_ranks(2)
def test_a_model_from_meta_draws_one_process_s_weights():
    with torch.device("meta"):
        plain, model = qwen(), shard_experts(qwen(), world_mesh(), AllToAll())
    for each in (plain, model):
        torch.manual_seed(1)
        each.to_empty(device="cpu").init_weights()
    assert_close(whole_state(model), dict(plain.state_dict()))


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused():
    lora = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    quantized = qwen(moe_intermediate_size=32)
    quantize_experts(quantized, "int4")
    for model, plan, message in [
        (qwen(), AllReduce(), "load_sharded"),
        (quantized, AllToAll(), "is quantised"),
        (get_peft_model(qwen(), LoraConfig(**lora)), AllToAll(), "PEFT adapts the experts"),
        (qwen(seed=distributed.get_rank()), AllToAll(), "disagree on the values"),
        (qwen(num_experts=1, num_experts_per_tok=1), AllToAll(), "without any"),
        (qwen(mlp_only_layers=[0, 1]), AllToAll(), "has no experts"),
        (sharded := shard_experts(qwen(), world_mesh(), AllToAll()), AllToAll(), "sharded already"),
    ]:
        with refused(model, ValueError, message):
            shard_experts(model, world_mesh(), plan)
    with pytest.raises(ValueError, match="PEFT cannot adapt"):
        get_peft_model(sharded, LoraConfig(**lora))
