"""Each worker's share of the experts, without an engine."""

from pathlib import Path

import pytest
import torch
import vllm_checkpoints as checkpoints
from quantized_checkpoints import read_shards
from transformers import AutoConfig, AutoModelForCausalLM

from moe_hal import Activation, fused_experts
from moe_hal.integrations.transformers import load_quantized, quantize_experts
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.integrations.transformers.weights import read_weights
from moe_hal.integrations.vllm.quantized.checkpoint import Checkpoint
from moe_hal.integrations.vllm.quantized.expert_shares import ExpertsLayer, read_share
from moe_hal.integrations.vllm.quantized.expert_tensors import ExpertTensors, find_experts, match_layers

FIXTURES = Path(__file__).parents[3] / "fixtures"
OWNER = "model.layers.0.mlp.experts"
EXPERTS, HIDDEN, WIDTH = 3, 32, 352
SILU, GPT_OSS = Activation(), Activation("gpt_oss", 7.0, interleaved=True)
# The experts that each of two workers holds, and how many share each expert's width.
SPLITS = {"tensor": ([[0, 1, 2], [0, 1, 2]], 2), "expert": ([[2, 0], [1]], 1)}


def by_expert(layout, width=WIDTH):
    """The tensors, their config, and the values of `w13` and `w2`."""
    torch.manual_seed(0)
    store, settings = checkpoints.LAYOUTS[layout] if isinstance(layout, str) else layout
    tensors, values = {}, []
    for name, shape in {"gate_proj": (width, HIDDEN), "up_proj": (width, HIDDEN), "down_proj": (HIDDEN, width)}.items():
        stored = [store(f"{OWNER}.{expert}.{name}.weight", torch.randn(shape) / 8) for expert in range(EXPERTS)]
        tensors |= {key: tensor.contiguous() for parts, _ in stored for key, tensor in parts.items()}
        values.append(torch.stack([each for _, each in stored]))
    return tensors, settings, (torch.cat(values[:2], 1), values[2])


def share_of(tensors, settings, **changes):
    checkpoint = Checkpoint(tensors, settings, torch.float32)
    layer = {"experts": EXPERTS, "hidden": HIDDEN, "width": WIDTH, "activation": SILU, "has_bias": False}
    found = match_layers([OWNER], find_experts(checkpoint))[OWNER]
    return read_share(checkpoint, found, ExpertsLayer(**layer | {"held": range(EXPERTS)} | changes))


def outputs(w13, w2, b13=None, b2=None, held=range(EXPERTS), activation=SILU):
    x = torch.randn(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(0))
    places = torch.tensor([held.index(each) if each in held else -1 for each in range(EXPERTS)], dtype=torch.int32)
    routes = torch.ones(EXPERTS, 1), torch.arange(EXPERTS)[:, None]
    return fused_experts(x, w13, w2, *routes, b13=b13, b2=b2, activation=activation, expert_map=places)


def summed_over_workers(split, tensors, settings, activation=SILU, **changes):
    (holdings, ranks), total = SPLITS[split], 0
    files = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    for worker, held in enumerate(holdings):
        place = {"held": held, "rank": worker % ranks, "ranks": ranks}
        share = share_of(tensors, settings, activation=activation, **place, **changes)
        for weight in share[:2]:
            own = [weight] if isinstance(weight, torch.Tensor) else weight.tensors().values()
            assert not files & {tensor.untyped_storage().data_ptr() for tensor in own}
        total += outputs(*share, held=held, activation=activation)
    return total


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("layout", [name for name in checkpoints.LAYOUTS if name != "mxfp4"])
def test_the_workers_shares_add_up_in_every_layout(layout, split):
    tensors, settings, values = by_expert(layout)
    assert not isinstance(share_of(tensors, settings).w2, torch.Tensor)
    assert_close(summed_over_workers(split, tensors, settings), outputs(*values))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("width", [64, 96])
@pytest.mark.parametrize("store", ["mxfp4", "transposed-channel-fp8", "floats"])
def test_fused_experts_that_are_transposed_interleaved_and_biased(store, width, split):
    write, settings = checkpoints.LAYOUTS.get(store, (checkpoints.floats, {"quant_method": "fp8"}))
    torch.manual_seed(0)
    parts13, w13 = write(f"{OWNER}.gate_up_proj", torch.randn(EXPERTS, HIDDEN, 2 * width) / 8)
    parts2, w2 = write(f"{OWNER}.down_proj", torch.randn(EXPERTS, width, HIDDEN) / 8)
    b13, b2 = torch.randn(EXPERTS, 2 * width), torch.randn(EXPERTS, HIDDEN)
    tensors = {**parts13, **parts2, f"{OWNER}.gate_up_proj_bias": b13, f"{OWNER}.down_proj_bias": b2}
    found = summed_over_workers(split, tensors, settings, GPT_OSS, width=width, has_bias=True)
    assert_close(found, outputs(w13.mT, w2.mT, b13, b2, activation=GPT_OSS))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [HIDDEN // 2, HIDDEN])
def test_a_square_matrix_is_turned_as_the_other_one_is(width, transposed):
    values = torch.randn(EXPERTS, 2 * width, HIDDEN), torch.randn(EXPERTS, HIDDEN, width)
    stored = [each.mT if transposed else each for each in values]
    tensors = {f"{OWNER}.gate_up_proj": stored[0], f"{OWNER}.down_proj": stored[1]}
    assert_close(share_of(tensors, {"quant_method": "moe_hal"}, width=width)[:2], values)


@pytest.mark.parametrize("folder", ["version1/model-int4-zeros", "version1/model-mxfp4", "version2/model-int4-zeros"])
def test_folders_of_every_stored_version(folder):
    """Their heads are too narrow for vLLM's attention."""
    expected = read_weights(load_quantized(FIXTURES / folder).get_submodule(OWNER))
    layer = {"activation": GPT_OSS, "has_bias": True} if "mxfp4" in folder else {}
    found = summed_over_workers(
        "expert", read_shards(FIXTURES / folder), {"quant_method": "moe_hal"}, width=32, **layer
    )
    assert_close(found, outputs(*expected, activation=layer.get("activation", SILU)))


@pytest.mark.parametrize("split", SPLITS)
def test_a_folder_of_ours_with_gate_and_up_apart(tmp_path, split):
    """DBRX's."""
    sizes = {"d_model": HIDDEN, "n_heads": 1, "n_layers": 1, "vocab_size": 16}
    experts = {"ffn_hidden_size": 64, "moe_num_experts": EXPERTS, "moe_top_k": 1}
    attention = {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8}
    config = AutoConfig.for_model("dbrx", **sizes, ffn_config=experts, attn_config=attention, initializer_range=0.2)
    model = quantize_experts(AutoModelForCausalLM.from_config(config), "nvfp4", progress=False)
    model.save_pretrained(tmp_path)
    gate, up, down = (matrix.held.dequantize(torch.float32) for matrix in expert_matrices(model).values())
    found = summed_over_workers(split, read_shards(tmp_path), {"quant_method": "moe_hal"}, width=64)
    assert_close(found, outputs(torch.cat([gate, up], 1), down))


@pytest.mark.parametrize(("width", "ranks"), [(32, 2), (64, 4)])
def test_a_cut_through_a_group_is_refused(width, ranks):
    tensors, settings, _ = by_expert("compressed-mxfp4", width)
    with pytest.raises(ValueError, match=f"width of {OWNER} between {ranks} workers; pass --enable-expert-parallel"):
        share_of(tensors, settings, width=width, ranks=ranks)


def test_act_order_that_the_config_does_not_declare_is_kept_exactly_in_floats(caplog):
    tensors, settings, values = by_expert((checkpoints.shuffled_gptq, checkpoints.LAYOUTS["gptq"][1]))
    assert_close(share_of(tensors, settings).w2, values[1])
    assert "in floats, since" in caplog.text


@pytest.mark.parametrize(
    ("edit", "changes", "reason"),
    [
        (lambda key: ".1.up_proj" not in key, {}, "lacks that tensor of expert 1"),
        (lambda key: "up_proj" not in key, {}, "need gate, up and down projections, but have down_proj, gate_proj"),
        (lambda key: "1.up_proj.weight_scale" not in key, {}, "codes, but has no scales"),
        (lambda key: not key.endswith("1.up_proj.weight"), {}, "lacks that tensor of expert 1"),
        (lambda key: False, {}, f"the checkpoint lacks {OWNER}"),
        (bool, {"experts": 2, "held": [0, 1]}, "leaves no place for"),
        (bool, {"width": 64}, "but the config needs"),
        (bool, {"has_bias": True}, "lacks the bias"),
        (bool, {"activation": GPT_OSS}, "gate and up rows alternate"),
    ],
)
def test_an_incomplete_checkpoint_is_refused(edit, changes, reason):
    tensors, settings, _ = by_expert("tensor-fp8", width=32)
    with pytest.raises(ValueError, match=reason):
        share_of({key: each for key, each in tensors.items() if edit(key)}, settings, **{"width": 32} | changes)


@pytest.mark.parametrize("lacking", ["layout", "codes", "scale", "zeros", ""])
def test_an_incomplete_folder_of_ours_is_refused(lacking):
    tensors = read_shards(FIXTURES / "version2/model-int4-zeros")
    tensors = {key: each for key, each in tensors.items() if not key.startswith(f"{OWNER}.down_proj.{lacking}")}
    with pytest.raises(ValueError, match=f"down_proj.{lacking or 'layout'} is missing"):
        share_of(tensors, {"quant_method": "moe_hal"}, width=32)


def test_a_bias_that_the_model_lacks_must_be_zero():
    tensors, settings, _ = by_expert("gptq", width=32)
    bias = tensors[f"{OWNER}.1.down_proj.bias"] = torch.zeros(HIDDEN)
    assert share_of(tensors, settings, width=32).b2 is None
    bias[3] = 1
    with pytest.raises(ValueError, match="no such bias"):
        share_of(tensors, settings, width=32)


def test_layers_are_matched_by_number_and_then_by_name():
    owners = ["mtp.layers.0.mlp.experts", *(f"model.language_model.layers.{index}.mlp.experts" for index in (0, 1))]
    found = [ExpertTensors(owner) for owner in owners]
    layers = [f"language_model.model.layers.{index}.block_sparse_moe.experts" for index in (1, 0)]
    assert [each.owner for each in match_layers([*layers, owners[0]], found).values()] == owners[::-1]
    with pytest.raises(ValueError, match="cannot tell"):
        match_layers(["model.layers.1.text_experts", "model.layers.1.vision_experts"], found)
    with pytest.raises(ValueError, match="cannot tell"):
        match_layers(["layers.0.experts"], [ExpertTensors(f"{tower}.layers.0.experts") for tower in "ab"])
