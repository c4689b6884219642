"""A change to a layer's weights happens whole or not at all, whatever holds them and however they are loaded."""

import copy
import io
import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from part_wrappers import WRAPPERS
from rank_pools import on_ranks, world_mesh
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from weight_wrappers import PARAMETRIZATIONS, assert_holds, snapshot

from moe_hal import Fp8Weight, Int4Weight, MoE, quantize
from moe_hal.parallel import AllReduce, shard_experts

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

X = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version1"


def fp8_in_blocks(block):
    return lambda w: Fp8Weight((8 * w).to(torch.float8_e4m3fn), torch.rand(8, -(-w.shape[1] // block), 1), (block, 64))


def int4_with_fp32_scales(weight):
    rounded = quantize(weight, "int4")
    return Int4Weight(rounded.packed, rounded.scale.float() * 1.001)


# Within each of the two families the tensors have the same shapes, so only the layout tells the forms apart.
FORMS = {
    "int4": lambda w: quantize(w, "int4"),
    "int4 with zeros": lambda w: quantize(w, "int4", zero_points=True),
    "int4 with fp32 scales": int4_with_fp32_scales,
    "mxfp4": lambda w: quantize(w, "mxfp4"),
    "nvfp4": lambda w: quantize(w, "nvfp4"),
    "fp8 in 32s": fp8_in_blocks(32),
    "fp8 in 48s": fp8_in_blocks(48),
}
FOUR_BIT_PAIRS = list(itertools.permutations([form for form in FORMS if "fp8" not in form], 2))


def layer(form=None, seed=0, **options):
    torch.manual_seed(seed)
    result = MoE(64, 32, 8, 2, **options)
    if form is not None:
        result.experts.set_weights(*(FORMS[form](weight.detach()) for weight in result.experts.parameters()))
    return result


CHANGES = {
    "quantize": lambda module: module.experts.quantize("int4"),
    "set_weights": lambda module: module.experts.set_weights(*weights_of(layer("int4", 1))),
    "load": lambda module: module.load_state_dict(layer("int4", 1).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["w13", "w2"])
@pytest.mark.parametrize("wrapper", PARAMETRIZATIONS)
def test_a_parametrized_weight_keeps_both_as_they_are(wrapper, name, change):
    module = layer()
    PARAMETRIZATIONS[wrapper](module.experts, name)
    before, expected = snapshot(module), module(X)
    with pytest.raises(ValueError, match=f"{name} is parametrized"):
        CHANGES[change](module)
    assert_holds(module, before)
    assert torch.equal(module(X), expected)


@pytest.mark.parametrize("wrapper", PARAMETRIZATIONS)
def test_a_parametrized_weight_beside_a_quantised_one_loads_and_stays(wrapper):
    module = layer()
    module.experts.set_weights(quantize(module.experts.w13, "int4"), module.experts.w2)
    PARAMETRIZATIONS[wrapper](module.experts, "w2")
    expected = module(X)
    module.load_state_dict(snapshot(module))
    module.experts.dequantize()
    torch.testing.assert_close(module(X), expected)


@pytest.mark.parametrize("wrapper", ["checkpoint", "compile", "opaque"])
def test_wrapped_experts_refuse_a_load_before_the_router_changes(wrapper):
    module, other = (WRAPPERS[wrapper](layer(form, seed), "experts") for seed, form in enumerate(("mxfp4", "int4")))
    before = snapshot(module)
    with pytest.raises(ValueError, match=r"w2\.scale is missing"):
        module.load_state_dict({key: value for key, value in other.state_dict().items() if "w2.scale" not in key})
    assert_holds(module, before)
    module.load_state_dict(other.state_dict())
    assert_holds(module, other.state_dict())


@on_ranks(2)
def test_a_layer_under_fsdp_keeps_its_form():
    module = fully_shard(layer(), mesh=world_mesh())
    for change in CHANGES.values():
        with pytest.raises(ValueError, match="w13 is managed by FSDP"):
            change(module)
    torch.testing.assert_close(module(X), layer()(X))


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_shares_one_weight_is_left_alone(change):
    module, other = layer(), layer(seed=2)
    other.experts.w2 = module.experts.w2
    before = snapshot(other)
    CHANGES[change](module)
    assert_holds(other, before)


@pytest.mark.parametrize("scale", [torch.ones(8), torch.ones(1).expand(8)], ids=["shared", "expanded"])
def test_a_load_does_not_write_two_scales_to_one_place(scale):
    module, other = layer(), layer(seed=1)
    for each, scales in ((module, [scale, scale]), (other, torch.rand(2, 8))):
        codes = [weight.detach().to(torch.float8_e4m3fn) for weight in each.experts.parameters()]
        each.experts.set_weights(*map(Fp8Weight, codes, scales))
    module.load_state_dict(other.state_dict())
    assert torch.equal(module(X), other(X))


def weights_of(module):
    return [module.experts.local(name) for name in ("w13", "w2")]


def mapped_layer(form, file):
    save_file(layer(form).state_dict(), file)
    module = layer(form)
    module.load_state_dict(load_file(file), assign=True)
    return module


@pytest.mark.parametrize("way", ["load_state_dict", "dcp"])
@pytest.mark.parametrize("loaded", [0, 1], ids=["lender", "borrower"])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("form", [None, "int4 with zeros", "fp8 in 32s"])
def test_a_load_leaves_alone_the_layers_that_were_given_the_same_weights(form, mapped, loaded, way, tmp_path):
    modules = [mapped_layer(form, tmp_path / "file") if mapped else layer(form), layer(), layer()]
    for borrower in modules[1:]:
        borrower.experts.set_weights(*weights_of(modules[0]))
    module, state = modules.pop(loaded), layer(form, 1).state_dict()
    parameters = list(module.parameters())
    if way == "dcp":
        dcp.save(state, checkpoint_id=tmp_path / "dcp")
        dcp.load(module.state_dict(), checkpoint_id=tmp_path / "dcp")
    else:
        module.load_state_dict(state)
    assert_holds(module, state)
    assert list(map(id, module.parameters())) == list(map(id, parameters))
    for other in modules:
        assert_holds(other, layer(form).state_dict())


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("form", [None, "int4"])
def test_mapped_weights_stay_mapped_until_a_load(form, inference, tmp_path):
    def addresses(each):
        return [tensor.data_ptr() for key, tensor in each.experts.state_dict().items() if "layout" not in key]

    module = layer()
    with torch.inference_mode(inference):
        source = mapped_layer(form, tmp_path / "file")
        module.experts.set_weights(*weights_of(source))
        assert addresses(module) == addresses(source)
        module.load_state_dict(layer(form, 1).state_dict())
    assert_holds(module, layer(form, 1).state_dict())
    assert_holds(source, layer(form).state_dict())


def test_dequantize_changes_neither_if_the_second_fails(monkeypatch):
    module, results = layer("int4"), [torch.zeros(8, 64, 64)]
    before = snapshot(module)
    with pytest.raises(TypeError, match="dtype must be"):
        module.experts.dequantize(torch.int8)
    monkeypatch.setattr(Int4Weight, "dequantize", lambda *_: results.pop())
    with pytest.raises(IndexError):
        module.experts.dequantize()
    assert_holds(module, before)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("held", [None, "int4", "int4 with zeros"])
@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("experts.w13.zeros", lambda _: None, r"w13\.zeros is missing"),
        ("shared.w2.zeros", lambda _: None, r"shared\.w2\.zeros is missing"),
        ("experts.w2.codes", lambda codes: codes.to("meta"), "no values to load"),
        ("experts.w2.codes", freed, "freed or shrunk"),
        ("experts.w2.scale", torch.Tensor.to_sparse, "must be a dense tensor"),
        ("experts.w2.scale", lambda _: "text", "must be a tensor"),
        ("experts.w2", lambda _: torch.ones(8, 64, 32), "both floats"),
    ],
)
def test_a_damaged_weight_leaves_the_whole_layer_as_it_was(held, key, damage, message, strict):
    module, other = layer(held, num_shared_experts=1), layer("int4 with zeros", 1, num_shared_experts=1)
    other.shared.quantize("int4", zero_points=True)
    before, state = snapshot(module), snapshot(other)
    state[key] = damage(state.get(key))
    with pytest.raises((TypeError, ValueError), match=message):
        module.load_state_dict({key: value for key, value in state.items() if value is not None}, strict=strict)
    assert_holds(module, before)


def test_a_weight_that_is_loaded_by_itself_keeps_its_form():
    weight, before = layer("int4").experts.w2, layer("int4").experts.w2.state_dict()
    with pytest.raises(ValueError, match="stored in another form than int4"):
        weight.load_state_dict(layer("mxfp4", 1).experts.w2.state_dict())
    assert_holds(weight, before)
    weight.load_state_dict(layer("int4", 1).experts.w2.state_dict())
    assert_holds(weight, layer("int4", 1).experts.w2.state_dict())


def test_weights_that_were_quantised_under_inference_mode_load_outside_it():
    module = layer()
    with torch.inference_mode():
        module.experts.quantize("int4")
    module.load_state_dict(layer("int4", 1).state_dict())
    assert torch.equal(module(X), layer("int4", 1)(X))


TO_FLOATS = {
    "dequantize": lambda module: module.experts.dequantize(),
    "set_weights": lambda module: module.experts.set_weights(*weights_of(layer())),
    "load": lambda module: module.load_state_dict(layer().state_dict()),
}


@on_ranks(2)
def test_ddp_does_not_train_weights_that_were_replaced_under_it():
    cases = [*itertools.product(["int4"], TO_FLOATS.values()), *itertools.product([None], CHANGES.values())]
    for (form, change), wrap in itertools.product(
        [*cases, (None, TO_FLOATS["set_weights"])], [DistributedDataParallel, replicate]
    ):
        model = wrap(module := layer(form))
        model(X).sum().backward()
        change(module)
        with pytest.raises(RuntimeError, match="replaced after DDP wrapped them"):
            model(X)
        if form is None:  # DDP itself fails once the last of its buffers has gone.
            with torch.no_grad():
                assert torch.equal(model(X), module(X))


@on_ranks(2)
def test_every_format_goes_through_ddp_and_pickle():
    for format in ("fp8", "int8", "int4", "mxfp4", "nvfp4"):
        module, first = layer(None, torch.distributed.get_rank()), layer()
        for each in (module, first):
            each.experts.quantize(format)
        assert torch.equal(DistributedDataParallel(module)(X), first(X))
        copied, state, weight = pickle.loads(pickle.dumps((first, first.state_dict(), first.experts.w2.unwrap())))
        assert torch.equal(copied(X), first(X))
        assert_holds(first, state)
        assert torch.equal(weight.dequantize(), first.experts.w2.unwrap().dequantize())


@on_ranks(2)
def test_ddp_trains_what_it_wrapped_after_a_change():
    earlier = DistributedDataParallel(module := layer("mxfp4"))
    CHANGES["load"](module)  # No parameter changes.
    earlier(X).sum().backward()
    module.experts.dequantize()
    model = DistributedDataParallel(module)
    model(X * torch.distributed.get_rank()).sum().backward()
    expected = layer("int4", 1)
    expected.experts.dequantize()
    (expected(X).sum() / 2).backward()
    torch.testing.assert_close(module.experts.w13.grad, expected.experts.w13.grad)


@pytest.mark.parametrize("way", TO_FLOATS)
@pytest.mark.parametrize("trainable", [False, True])
def test_quantised_weights_follow_requires_grad(trainable, way):
    module = layer().requires_grad_(not trainable)
    module.experts.quantize("int4")
    nn.Sequential(module).requires_grad_(trainable)
    module.router.requires_grad_(not trainable)
    TO_FLOATS[way](module)
    assert [weight.requires_grad for weight in weights_of(module)] == [trainable] * 2


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("held", [None, "int4"])
def test_quantised_weights_take_the_type_that_a_load_gives_the_router(held, assign):
    module, other = layer(held, num_shared_experts=1), layer("int4", 1, num_shared_experts=1).bfloat16()
    other.shared.quantize("int4")
    module.load_state_dict(other.state_dict(), assign=assign)
    module.experts.dequantize()
    module.shared.dequantize()
    assert {parameter.dtype for parameter in module.parameters()} == {torch.bfloat16 if assign else torch.float32}


@pytest.mark.parametrize("way", TO_FLOATS)
def test_an_optimiser_that_holds_the_old_floats_refuses_to_step(way):
    module = layer()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    module.experts.quantize("int4")
    module(X).sum().backward()
    optimizer.step()  # The router still trains.
    TO_FLOATS[way](module)
    module(X).sum().backward()
    with pytest.raises(RuntimeError, match="made before the experts' w13 was replaced"):
        optimizer.step()


@pytest.mark.parametrize(("saved", "held"), FOUR_BIT_PAIRS)
def test_a_distributed_checkpoint_of_another_form_is_refused_before_it_is_read(saved, held, tmp_path):
    dcp.save({"model": layer(saved, 1).state_dict()}, checkpoint_id=tmp_path / "dcp")
    module = layer(held)
    with pytest.raises(dcp.CheckpointException, match=r"w13\.(scale|zeros|factor) is .* in the checkpoint"):
        dcp.load({"model": module.state_dict()}, checkpoint_id=tmp_path / "dcp")
    assert_holds(module, layer(held).state_dict())
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
    module.load_state_dict(torch.load(tmp_path / "whole.pt")["model"])
    assert torch.equal(module(X), layer(saved, 1)(X))


def test_a_distributed_checkpoint_of_version_1_cannot_lose_its_zero_points():
    module = MoE(32, 32, 3, 2, expert_bias=True, router_bias=True)
    module.load_state_dict(load_file(VERSION_1 / "layer-int4.safetensors"))
    with pytest.raises(dcp.CheckpointException, match=r"w13\.zeros is present in the checkpoint, but absent"):
        dcp.load(module.state_dict(), checkpoint_id=VERSION_1 / "dcp-int4-zeros")


@pytest.mark.parametrize(("saved", "held"), [("int4", None), (None, "int4")])
def test_a_partial_load_does_not_skip_experts_of_another_form(saved, held, tmp_path):
    dcp.save(layer(saved, 1).state_dict(), checkpoint_id=tmp_path / "all")
    dcp.save(layer(saved, 1).router.state_dict(prefix="router."), checkpoint_id=tmp_path / "router")
    module, planner = layer(held), dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(dcp.CheckpointException, match=r"w13 is (quantised|floats) in the checkpoint"):
        dcp.load(module.state_dict(), checkpoint_id=tmp_path / "all", planner=planner)
    assert_holds(module, layer(held).state_dict())
    dcp.load(module.state_dict(), checkpoint_id=tmp_path / "router", planner=planner)
    assert_holds(module.router, layer(saved, 1).router.state_dict())


@on_ranks(2)
def test_a_broadcast_loads_on_every_rank_or_on_none():
    pairs = [*itertools.permutations([None, "int4", "int4 with zeros"], 2), ("mxfp4", "int4"), (None, None)]
    for (saved, held), strict, wrap in itertools.product(pairs, [False, True], [None, DistributedDataParallel]):
        module, state = layer(held), layer(saved, 1).state_dict()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=strict)
        model, given = wrap(module) if wrap else module, {} if torch.distributed.get_rank() else dict(state)
        if saved in ("mxfp4", held):
            set_model_state_dict(model, given, options=options)
            assert_holds(module, state)
        elif not (strict and wrap):  # There, torch itself refuses, on the first rank alone.
            with pytest.raises(ValueError, match=r"w13.* in the checkpoint, but"):
                set_model_state_dict(model, given, options=options)
            assert_holds(module, layer(held).state_dict())


def test_the_check_does_not_depend_on_when_dcp_is_imported():
    program = f"""
import sys, moe_hal
layer = moe_hal.MoE(32, 32, 3, 2)
layer.experts.quantize("int4")
state = layer.state_dict()
assert "torch.distributed.checkpoint" not in sys.modules
import torch.distributed.checkpoint as dcp
dcp.load(state, checkpoint_id={str(VERSION_1 / "dcp-int4-zeros")!r})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "w13.zeros is present in the checkpoint, but absent" in result.stderr


def reopened(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("then", ["run", "load", "copy", "pickle", "cast", "compile"])
def test_a_distributed_checkpoint_brings_its_own_blocks(then, tmp_path):
    saved, module = layer("fp8 in 48s", 1), layer("fp8 in 32s")
    if then == "compile":
        torch.compiler.reset()
        module.compile(backend="eager", fullgraph=True)
        module(X)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := module.state_dict(), checkpoint_id=tmp_path)
    if then == "load":
        module.load_state_dict(state)
    module = {"copy": copy.deepcopy, "pickle": reopened, "cast": MoE.float}.get(then, lambda same: same)(module)
    assert torch.equal(module(X), saved(X))


def test_buffers_that_were_overwritten_with_another_form_do_not_run():
    module, other = layer("int4"), layer("mxfp4", 1)
    for key, tensor in module.state_dict().items():
        tensor.copy_(other.state_dict()[key])
    with pytest.raises(ValueError, match="int4 was overwritten with one of another form"):
        module(X)
    module.load_state_dict(other.state_dict())
    assert torch.equal(module(X), other(X))


@pytest.mark.parametrize("way", ["state_dict", "copy"])
def test_scales_that_were_cast_behind_the_layer_s_back_still_load(way):
    module, fresh = layer("fp8 in 32s"), layer()
    module.experts.w2.scale.data = module.experts.w2.scale.bfloat16()
    fresh.load_state_dict((module if way == "state_dict" else copy.deepcopy(module)).state_dict())
    assert torch.equal(fresh(X), module(X))


@on_ranks(2)
def test_a_form_that_cannot_be_cut_leaves_the_sharded_layer_as_it_was():
    module = shard_experts(layer(), world_mesh(), AllReduce("width"))
    with pytest.raises(ValueError, match="cannot be cut for 2 ranks"):
        module.load_state_dict(layer("fp8 in 32s", 1).state_dict())
    torch.testing.assert_close(module(X), layer()(X))


def test_functional_call_takes_the_form_that_it_is_given():
    module, other = layer("fp8 in 32s"), layer("fp8 in 48s", 1)
    assert torch.equal(torch.func.functional_call(module, other.state_dict(), X), other(X))
    assert torch.equal(module(X), layer("fp8 in 32s")(X))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("exported", "given"), [("int4", "mxfp4"), ("int4", "int4 with zeros"), ("fp8 in 32s", "fp8 in 48s")]
)
def test_an_exported_program_runs_only_weights_of_its_own_form(exported, given, strict):
    program = torch.export.export(layer(exported), (X,), strict=strict)
    fresh, module = layer(seed=3), program.module()
    fresh.load_state_dict(program.state_dict)
    assert torch.equal(fresh(X), module(X))
    module.load_state_dict(layer(exported, 1).state_dict())
    assert torch.equal(module(X), layer(exported, 1)(X))
    module.load_state_dict(layer(given, 1).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="was given others of another form"):
        module(X)
