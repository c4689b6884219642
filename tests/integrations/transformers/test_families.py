"""Llama 4, DBRX and JetMoE, which do not go through transformers' experts interface, beside their own code."""

import ast
import copy
import importlib
import inspect
import pickle
import re
import types
from contextlib import nullcontext

import pytest
import torch
from adapters import adapted, gradients, no_new_tensor_of
from op_calls import Calls
from quantized_checkpoints import LAYOUTS, edit_config, read_shards
from rank_pools import run_on, world_mesh
from safetensors.torch import save_file
from tiny_models import ADOPTED_FAMILIES, NUM_EXPERTS, save_tiny_model, tiny_config, tiny_model, token_ids
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Llama4Config, Llama4ForConditionalGeneration, LlavaConfig
from transformers import LlavaForConditionalGeneration as Llava
from transformers.integrations.moe import ExpertsInterface
from typer.testing import CliRunner

from moe_hal import record_routes, replay_routes
from moe_hal.cli import app
from moe_hal.integrations.transformers import expert_bytes, load_quantized, quantize_experts, register, replace_linears
from moe_hal.integrations.transformers.experts import experts_modules
from moe_hal.integrations.transformers.families import dbrx, jetmoe, llama4
from moe_hal.integrations.transformers.families.adoption import adopt
from moe_hal.integrations.transformers.sharding import load_sharded
from moe_hal.parallel import AllReduce, AllToAll, shard_experts

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
IDS = token_ids()
# The products of a model of two layers, as calls of `fused_experts` and of `grouped_gemm`.
PRODUCTS = {"llama4": (2, 0), "dbrx": (0, 6), "jetmoe": (2, 4)}
TARGETS = {
    "llama4": ["experts.gate_up_proj", "experts.down_proj"],
    "dbrx": ["mlp.w1", "mlp.v1", "mlp.w2"],
    "jetmoe": ["input_linear.weight", "output_linear.weight"],
}
VISION = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
each_family = pytest.mark.parametrize("family", ADOPTED_FAMILIES)


@pytest.fixture(autouse=True)
def registered_and_seeded():
    torch.manual_seed(0)
    register()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def products(model):
    with Calls() as calls:
        logits(model)
    return calls.names.count("fused_experts"), calls.names.count("grouped_gemm")


def step(model, run=None, **options):
    model.zero_grad()
    output = (model if run is None else run)(input_ids=IDS, labels=IDS, use_cache=False, **options)
    output.loss.backward()
    found = {name: value for name, value in output.items() if name in ("logits", "loss", "aux_loss", "router_logits")}
    return found | {name: value.grad for name, value in model.named_parameters() if value.grad is not None}


def quantized(family):
    return quantize_experts(tiny_model(family), "int4", group_size=32, progress=False)


def as_floats(model):
    twin = copy.deepcopy(model)
    twin.dequantize()
    twin.set_experts_implementation("eager")
    return twin


def llama4_with_vision(**options):
    sizes = {"image_size": 8, "patch_size": 2, "vision_output_dim": 16, "projector_input_dim": 16}
    vision = VISION | sizes | {"projector_output_dim": 16}
    config = Llama4Config(text_config=tiny_config("llama4").to_dict(), vision_config=vision, image_token_index=255)
    return Llama4ForConditionalGeneration._from_config(config, **options).eval()


@each_family
def test_logits_losses_and_gradients_are_the_familys_own(family):
    ours, theirs = tiny_model(family, "moe_hal"), tiny_model(family)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (products(ours), products(theirs)) == (PRODUCTS[family], (0, 0))
    expected = step(theirs, output_router_logits=True)
    assert family == "llama4" or {"aux_loss", "router_logits"} <= expected.keys()
    assert_close(step(ours, output_router_logits=True), expected, **CLOSE)
    found, expected = (model.generate(IDS, max_new_tokens=3, do_sample=False) for model in (ours, theirs))
    assert torch.equal(found, expected)


@each_family
def test_autocast(family):
    model = tiny_model(family, "moe_hal", num_hidden_layers=1)
    with record_routes(model) as recording:  # A rounding could change a choice.
        expected = logits(model)
    with torch.autocast("cpu"), replay_routes(model, recording.routes):
        assert (logits(model) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_computes_only_the_chosen_experts(top_k):
    def measured(implementation):
        model = tiny_model("llama4", implementation, num_experts_per_tok=top_k)
        block, x = model.model.layers[0].feed_forward, torch.linspace(-3, 3, 160).view(1, 5, 32).sin()
        block.router.weight.data[:, :16] -= 40 * x[0, 0, :16]  # Every score of the first token underflows.
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            y = block(x)
        return y, sum(counter.get_flop_counts()["Llama4TextMoe.experts"].values())

    (found, ours), (expected, theirs) = measured("moe_hal"), measured("eager")
    assert_close(found, expected, **CLOSE)
    assert ours * NUM_EXPERTS == theirs * top_k


@each_family
def test_a_loaded_model_switches_to_moe_hal_and_back(family, tmp_path):
    expected = logits(save_tiny_model(tmp_path, family))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_hal")
    assert products(model) == PRODUCTS[family]
    for implementation in ("eager", "moe_hal", {"": "eager"}, {"": "moe_hal"}):
        model.set_experts_implementation(implementation)
        assert products(model) == (PRODUCTS[family] if "moe_hal" in str(implementation) else (0, 0))
        assert_close(logits(model), expected, **CLOSE)


@each_family
def test_a_pickle_brings_moe_hal_only_if_the_model_is_set_to_it(family, monkeypatch):
    assert b"moe_hal" not in pickle.dumps(tiny_model(family))
    pickled = pickle.dumps(tiny_model(family, "moe_hal"))
    monkeypatch.delitem(ExpertsInterface._global_mapping, "moe_hal")
    assert products(pickle.loads(pickled)) == PRODUCTS[family]


def test_llama4_inside_its_vision_model(tmp_path):
    model = llama4_with_vision(experts_implementation="moe_hal")
    image = {"input_ids": torch.tensor([[1, 255, 255, 255, 255, 2]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert products(model) == (2, 0)
    found = model(**image).logits
    for implementation, count in (("eager", 0), ({"text_config": "moe_hal"}, 2), ({"vision_config": "eager"}, 2)):
        model.set_experts_implementation(implementation)
        assert products(model) == (count, 0)
        assert_close(model(**image).logits, found, **CLOSE)
    quantize_experts(model, "int8", progress=False).save_pretrained(tmp_path)
    assert torch.equal(logits(Llama4ForConditionalGeneration.from_pretrained(tmp_path)), logits(model))
    assert torch.equal(logits(load_quantized(tmp_path)), logits(model))


@pytest.mark.parametrize("family", ["dbrx", "jetmoe"])
def test_inside_another_familys_vision_model(family):
    vision = VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    model = Llava(LlavaConfig(text_config=tiny_config(family), vision_config=vision)).eval()
    expected = logits(model)
    model.set_experts_implementation("moe_hal")
    assert products(model) == PRODUCTS[family]
    assert_close(logits(model), expected, **CLOSE)


@each_family
def test_a_model_that_was_built_and_hooked_before_moe_hal_was_imported(family):
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = tiny_model(family)
    expected, holders = logits(model), experts_modules(model)
    for module in model.modules():
        forward = type(module).forward
        if getattr(forward, "__globals__", {}).get("__name__", "").startswith("moe_hal."):
            add_hook_to_module(module, ModelHook())._old_forward = forward.__wrapped__.__get__(module)
    for module in holders:
        del module.config
    model.set_experts_implementation("moe_hal")
    assert products(model) == ((0, 8) if family == "jetmoe" else PRODUCTS[family])
    assert_close(logits(model), expected, **CLOSE)


def test_a_block_that_does_not_pass_the_routes_is_refused():
    model = tiny_model("llama4", "moe_hal")
    block = model.model.layers[0].feed_forward
    block.forward = type(block).forward.__wrapped__.__get__(block)
    with pytest.raises(ValueError, match="Llama4TextExperts is set to 'moe_hal', but the code around it"):
        logits(model)


@each_family
def test_quantising_saving_and_loading(family, tmp_path):
    floats, model = tiny_model(family), quantized(family)
    assert expert_bytes(model)["int4"] < expert_bytes(floats)["float32"] / 5
    twin = as_floats(model)
    assert_close(twin.state_dict(), floats.state_dict(), rtol=0, atol=0.11)  # Half a step of the widest group.
    found, expected = step(model), step(twin)
    assert_close(found, {name: expected[name] for name in found}, **CLOSE)

    model.set_experts_implementation("eager")
    model.save_pretrained(tmp_path)
    floats.load_state_dict(model.state_dict())
    for loaded in (AutoModelForCausalLM.from_pretrained(tmp_path), load_quantized(tmp_path), floats):
        assert expert_bytes(loaded) == expert_bytes(model)
        assert torch.equal(logits(loaded), logits(model))
    floats.load_state_dict(twin.state_dict())
    assert_close(logits(floats), logits(twin), **CLOSE)


@pytest.mark.parametrize("layout", ["channel-fp8", "packed-int4", "transposed-channel-fp8"])
def test_llama4s_quantised_checkpoints(layout, tmp_path):
    """Meta's FP8 release and llm-compressor's have a `Linear` for each projection of each expert."""
    twin, (store, settings), tensors = llama4_with_vision(), LAYOUTS[layout], {}
    twin.config.save_pretrained(tmp_path)
    for key, weight in twin.state_dict().items():
        stem, _, name = key.rpartition(".")
        if not stem.endswith(".experts"):
            tensors[key] = weight
        elif layout.startswith("transposed"):
            parts, values = store(key, weight)
            tensors |= parts
            weight.copy_(values)
        else:
            names = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            for expert in range(NUM_EXPERTS):
                for projection, matrix in zip(names, weight[expert].T.chunk(len(names)), strict=True):
                    parts, values = store(f"{stem}.{expert}.{projection}.weight", matrix)
                    tensors |= parts
                    matrix.copy_(values)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=settings)
    model = load_quantized(tmp_path, dtype=torch.float32)
    assert set(expert_bytes(model)) == {"int4" if layout == "packed-int4" else "fp8"}
    assert_close(logits(model), logits(twin), rtol=1e-2 if layout == "packed-int4" else 1e-4, atol=1e-3)


@pytest.mark.parametrize("width", [32, 96])
def test_fbgemms_llama4_has_a_scale_for_each_output_along_either_axis(width, tmp_path):
    twin = save_tiny_model(tmp_path, "llama4", intermediate_size=width)
    tensors = {key: tensor.clone() for key, tensor in twin.state_dict().items()}
    for key in [key for key in tensors if ".experts." in key]:
        parts, twin.get_parameter(key).data = LAYOUTS["transposed-channel-fp8"][0](key, tensors[key])
        scale = parts[f"{key}_scale"]
        tensors |= parts | {f"{key}_scale": scale.mT if key.endswith("down_proj") else scale}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "fbgemm_fp8"})
    assert_close(logits(load_quantized(tmp_path, dtype=torch.float32)), logits(twin), **CLOSE)


@pytest.mark.parametrize("family", ["dbrx", "jetmoe"])
def test_dbrx_and_jetmoe_from_quantised_checkpoints(family, tmp_path):
    """Most quantisers round only `Linear` layers, which these experts are not."""
    twin, (store, settings) = save_tiny_model(tmp_path, family), LAYOUTS["channel-fp8"]
    tensors = read_shards(tmp_path)
    edit_config(tmp_path, quantization_config=settings)

    def load_with_codes(ending):
        for key in [key for key in tensors if key.endswith(ending)]:
            parts, values = store(key, tensors[key])
            tensors.update(parts)
            twin.get_parameter(key).data = values
        save_file(tensors, tmp_path / "model.safetensors")
        return load_quantized(tmp_path, dtype=torch.float32)

    model = load_with_codes("_proj.weight")
    assert products(model) == PRODUCTS[family]
    assert_close(logits(model), logits(twin), **CLOSE)
    if family == "dbrx":
        with pytest.raises(ValueError, match="w1: quantised experts that lie end to end"):
            load_with_codes("mlp.w1")
    else:
        store = LAYOUTS["block-fp8"][0]
        edit_config(tmp_path, quantization_config=LAYOUTS["block-fp8"][1])
        tensors = {key: tensor.clone() for key, tensor in twin.state_dict().items()}
        model = load_with_codes("_linear.weight")
        assert set(expert_bytes(model)) == {"fp8"}
        assert_close(logits(model), logits(twin), **CLOSE)


@each_family
def test_with_dense_layers_on_our_gemm_the_routers_stay_exact(family, tmp_path):
    model = quantized(family)
    routers = {key: value.clone() for key, value in model.state_dict().items() if ".router." in key}
    replace_linears(model, "int8", progress=False).save_pretrained(tmp_path)
    assert_close({key: model.state_dict()[key] for key in routers}, routers, rtol=0, atol=0)
    assert_close(logits(model), logits(as_floats(model)), **CLOSE)
    assert torch.equal(logits(load_quantized(tmp_path)), logits(model))


@each_family
def test_the_command_line(family, tmp_path):
    save_tiny_model(tmp_path, family)
    options = ["--max-new-tokens", "2", "--quantize", "int8"]
    with Calls() as calls:
        result = CliRunner().invoke(app, ["generate", "--model", str(tmp_path), "--prompt", "Hello", *options])
    assert result.exit_code == 0, result.output
    assert {"fused_experts", "grouped_gemm"} & set(calls.names)


@each_family
def test_a_model_compiles_to_one_graph(family):
    torch.compiler.reset()
    model = tiny_model(family, "moe_hal", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(step(model, compiled), step(model), **CLOSE)


@each_family
@pytest.mark.parametrize("rounded", [False, True])
def test_adapters_run_in_our_kernels_and_are_laid_out_as_without_moe_hal(family, rounded):
    model = quantized(family) if rounded else tiny_model(family, "moe_hal")
    theirs = as_floats(model) if rounded else tiny_model(family)
    for module in experts_modules(theirs):
        for name in ("is_transposed", "hides_transposition"):  # As PEFT finds transformers' own.
            vars(module).pop(name, None)
    model, theirs = adapted(model, TARGETS[family]), adapted(theirs, TARGETS[family])
    with no_new_tensor_of((NUM_EXPERTS, 192, 32), (NUM_EXPERTS, 96, 32), (NUM_EXPERTS * 96, 32)):
        found = step(model)["logits"]
    assert all(grad.any() for grad in gradients(model).values())
    if family != "dbrx":  # Its own code reads the weights past PEFT's wrappers, and fails.
        step(theirs)
        assert_close(gradients(model), gradients(theirs), **CLOSE)
    theirs = theirs.merge_and_unload()
    assert_close(found, logits(theirs), **CLOSE)
    with pytest.warns(UserWarning, match="rounds them again") if rounded else nullcontext():
        merged = as_floats(model.merge_and_unload()) if rounded else model.merge_and_unload()
    assert_close(merged.state_dict(), theirs.state_dict(), rtol=0, atol=0.11 if rounded else 1e-6)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        (llama4, "routed_in = routed_in * router_scores", "routed_in = 1.5 * routed_in * router_scores"),
        (dbrx, "gate_proj * up_proj", "gate_proj * (up_proj + 1)"),
        (jetmoe, "torch.softmax(top_k_logits, dim=1)", "torch.sigmoid(top_k_logits)"),
    ],
)
def test_a_release_whose_block_computes_something_else_is_refused(family, old, new):
    short = family.__name__.rpartition(".")[2]
    installed = importlib.import_module(f"transformers.models.{short}.modeling_{short}")
    tree = ast.parse(inspect.getsource(installed).replace(old, new))
    blocks = re.compile(r"Expert|Moe$|Mo[EA]$|FFN|Gating")
    tree.body = [node for node in tree.body if isinstance(node, ast.ClassDef) and blocks.search(node.name)]
    later = types.ModuleType("later")
    vars(later).update(vars(installed))
    exec(compile(tree, "later", "exec"), vars(later))
    family.extend(later)

    block, config, run = family._sample(later)
    config._experts_implementation = "moe_hal"
    adopt(block, config)
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match="computes something else in this release"):
        run(torch.ones(1, 1, 8))
    assert torch.equal(torch.get_rng_state(), state)


def shard_each_family(root):
    register()
    expected = step(tiny_model("llama4"))
    for split in ("experts", "width"):
        assert_close(logits(load_sharded(root / "llama4", world_mesh(), AllReduce(split))), expected["logits"], **CLOSE)
    found = step(shard_experts(tiny_model("llama4"), world_mesh(), AllToAll()))
    for name in ("logits", "model.embed_tokens.weight"):
        assert_close(found[name], expected[name], **CLOSE)
    for family in ("dbrx", "jetmoe"):
        with pytest.raises(ValueError, match="cannot be sharded"):
            load_sharded(root / family, world_mesh(), AllReduce("experts"))
        with pytest.raises(ValueError, match="cannot be sharded"):
            shard_experts(tiny_model(family), world_mesh(), AllToAll())


def test_llama4_is_sharded_and_the_others_refuse(tmp_path):
    for family in ADOPTED_FAMILIES:
        save_tiny_model(tmp_path / family, family)
    run_on(2, shard_each_family, tmp_path)
