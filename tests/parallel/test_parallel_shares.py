"""One rank's share never passes for another's, or for the whole."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from parallel_checks import (
    PLANS,
    files_of_all_ranks,
    make_layer,
    pickled,
    refused,
    sharded_copy,
    unpickled,
    whole_state,
)
from rank_pools import on_ranks, run_on, world_mesh
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from moe_hal.parallel import sum_gradients

each_plan = pytest.mark.parametrize("plan", PLANS)
each_format = pytest.mark.parametrize("format", [None, "int4"])


def make_model(format=None):
    model = nn.Sequential(nn.Linear(32, 32), make_layer(hidden=32, width=64, expert_bias=True, router_bias=True))
    if format:
        model[1].experts.quantize(format)
    return model


@each_plan
@each_format
@on_ranks(2)
def test_a_rank_loads_its_own_share_and_all_refuse_when_one_has_another_s(plan, format):
    plain, x = make_model(format), torch.randn(5, 32)
    source, target = sharded_copy(plain, plan), sharded_copy(make_model(), plan)
    for part in ("", "1", "1.experts"):
        files = files_of_all_ranks(source.get_submodule(part).state_dict())
        for options in ({}, {"assign": True}, {"strict": False}):
            with refused(target, ValueError, "on rank 1, .* is the share of another rank"):
                target.get_submodule(part).load_state_dict(unpickled(files[0]), **options)
    target.load_state_dict(unpickled(pickled(source.state_dict())))
    assert_close(target(x), plain(x))


@each_plan
@on_ranks(4)
def test_a_share_fits_the_same_place_in_any_copy_of_the_experts_and_no_other_mesh(plan):
    plain, x = make_model(), torch.randn(5, 32)
    files = files_of_all_ranks(sharded_copy(plain, plan, world_mesh(copies=2)).state_dict())
    target = sharded_copy(make_model(), plan, world_mesh(copies=2))
    target.load_state_dict(unpickled(files[distributed.get_rank() % 2]))
    assert_close(target(x), plain(x))
    target = sharded_copy(make_model(), plan)
    with refused(target, ValueError, r"for a mesh of shape \[2, 2\], but this one's is \[4\]"):
        target.load_state_dict(unpickled(files[distributed.get_rank()]))


def save_shares(folder):
    model = sharded_copy(make_model(), "experts")
    torch.save(model.state_dict(), folder / f"state{distributed.get_rank()}")
    torch.save(model, folder / f"model{distributed.get_rank()}")


def load_shares(folder):
    target, rank = sharded_copy(make_model(), "experts"), distributed.get_rank() % 2
    with refused(target, ValueError, r"for a mesh of shape \[2\]"):
        target.load_state_dict(torch.load(folder / f"state{rank}"))
    with pytest.raises(ValueError, match=f"only the experts of rank {rank} of 2"):
        torch.load(folder / f"model{rank}", weights_only=False)


def test_shares_of_2_ranks_are_refused_on_4_and_on_1(tmp_path):
    run_on(2, save_shares, tmp_path)
    run_on(4, load_shares, tmp_path)
    with pytest.raises(ValueError, match="only the experts of rank 0 of 2"):
        torch.load(tmp_path / "model0", weights_only=False)


@each_plan
@on_ranks(2)
def test_ranks_that_load_different_checkpoints_all_refuse(plan):
    target, rank = sharded_copy(make_model(), plan), distributed.get_rank()
    plains = [make_model(), make_model()]
    shares = [sharded_copy(plain, plan).state_dict() for plain in plains]
    short = {key: value for key, value in shares[0].items() if not key.endswith("w2")}
    whole = [plain.state_dict() for plain in plains]
    other_experts = whole[0] | {"1.experts.w2": whole[1]["1.experts.w2"]}
    for states in (shares, whole, (shares[0], short), (shares[0], whole[0]), (whole[0], other_experts)):
        with refused(target, ValueError, "load the same checkpoint on every rank"):
            target.load_state_dict(states[rank])


@each_plan
@each_format
@on_ranks(2)
def test_a_pickled_module_opens_only_in_its_own_place_and_copies_keep_their_guards(plan, format):
    plain, x, rank = make_model(format), torch.randn(5, 32), distributed.get_rank()
    sharded = sharded_copy(plain, plan)
    modules, states = files_of_all_ranks(sharded), files_of_all_ranks(sharded.state_dict())
    with pytest.raises(ValueError, match=f"only the experts of rank {1 - rank} of 2"):
        unpickled(modules[1 - rank], weights_only=False)
    for twin in (unpickled(modules[rank], weights_only=False), copy.deepcopy(sharded)):
        assert_close(twin(x), plain(x))
        with refused(twin, ValueError, "another rank"):
            twin.load_state_dict(unpickled(states[1 - rank]))


def stepped(plan):
    model = make_model() if plan is None else sharded_copy(make_model(), plan)
    optimizer = torch.optim.AdamW([*model[1].experts.parameters()], foreach=False)
    model(torch.randn(5, 32)).sum().backward()
    if plan is not None:
        sum_gradients(model)
    optimizer.step()
    return model, optimizer


@each_plan
@on_ranks(2)
def test_an_optimiser_refuses_to_step_with_state_that_is_not_its_rank_s(plan):
    (model, optimizer), rank = stepped(plan), distributed.get_rank()
    files = files_of_all_ranks(optimizer.state_dict())
    others = [pickled(stepped(other)[1].state_dict()) for other in (None, "experts" if plan == "width" else "width")]
    for file, message in [(files[1 - rank], "another rank"), *((other, "another plan") for other in others)]:
        optimizer.load_state_dict(unpickled(file))
        with refused(model, ValueError, f"exp_avg for the experts' w13 .*{message}"):
            optimizer.step()
    optimizer.load_state_dict(unpickled(files[rank]))
    optimizer.step()
    assert optimizer.state[model[1].experts.w2]["step"] == 2


@each_plan
@pytest.mark.parametrize(("format", "broadcast"), [(None, False), ("int4", False), ("int4", True)])
@on_ranks(2)
def test_torch_s_whole_state_dicts_go_out_and_come_back(plan, format, broadcast):
    plain, target = make_model(format), sharded_copy(make_model(format), plan)
    state = get_model_state_dict(sharded_copy(plain, plan), options=StateDictOptions(full_state_dict=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_model_state_dict(target, {} if broadcast and distributed.get_rank() else state, options=options)
    assert_close(whole_state(target), dict(plain.state_dict()), rtol=0, atol=0)


@each_format
@pytest.mark.parametrize("writer", ["dcp", "copy_"])
@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_a_write_into_the_state_dict_of_a_split_width_is_not_lost(format, writer, compiled, tmp_path):
    plain, x = make_model(format), torch.randn(5, 32)
    source, target = sharded_copy(plain, "width").state_dict(), sharded_copy(make_model(format), "width")
    torch.compiler.reset()
    call = torch.compile(target, backend="aot_eager", fullgraph=True) if compiled else target
    state = target.state_dict()
    call(x)
    if writer == "dcp":
        dcp.save(source, checkpoint_id=tmp_path)
        dcp.load(state, checkpoint_id=tmp_path)
    else:
        for key, tensor in state.items():
            tensor.copy_(source[key])
    for use in (lambda: call(x), target.state_dict):
        with pytest.raises(RuntimeError, match="pass that state_dict to load_state_dict"):
            use()
    target.load_state_dict(state)
    assert_close(call(x), plain(x))


@on_ranks(2)
def test_the_copies_in_a_state_dict_are_freed_with_it():
    model = sharded_copy(make_model(), "width")
    assert StorageWeakRef(model.state_dict()["1.experts.w2"].to_local().untyped_storage()).expired()


@each_format
@pytest.mark.parametrize("assign", [False, True])
@on_ranks(2)
def test_an_unsharded_layer_refuses_a_share(format, assign):
    state, target = sharded_copy(make_model(format)[1], "experts").state_dict(), make_model()[1]
    with refused(target, ValueError, "one rank's share, but these experts are not sharded"):
        target.load_state_dict(state, assign=assign)


@on_ranks(2)
def test_a_layer_under_fsdp2_refuses_another_rank_s_share():
    plain, x, rank = make_model()[1], torch.randn(5, 32), distributed.get_rank()
    source, target = (fully_shard(layer, mesh=world_mesh()) for layer in (copy.deepcopy(plain), make_model()[1]))
    files = files_of_all_ranks(source.state_dict())
    with refused(target, ValueError, "is the share of another rank"):
        target.load_state_dict(unpickled(files[1 - rank]))
    target(x)  # It leaves the weights gathered.
    target.load_state_dict(unpickled(files[rank]))
    assert_close(target(x), plain(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each_format
@on_ranks(2)
def test_a_checkpoint_that_one_rank_saved_alone_does_not_pass_for_the_whole(format, tmp_path):
    state = sharded_copy(make_model(format), "experts").state_dict()
    if distributed.get_rank() == 0:
        dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    distributed.barrier()
    for target in (make_model(format), sharded_copy(make_model(format), "experts")):
        with refused(target, dcp.CheckpointException, "only some ranks' shares of 1.experts"):
            dcp.load(target.state_dict(), checkpoint_id=tmp_path)
