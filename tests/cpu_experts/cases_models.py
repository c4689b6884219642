"""transformers' models, with experts on the CPU and the rest on the second device."""

import copy

import pytest
import torch
from accelerate import dispatch_model
from adapters import adapted, no_new_tensor_of
from beside import assert_same_gradients, card_backend, devices, file_behind, kernels_of, no_experts_cross  # noqa: F401
from peft import PeftModel
from quantized_checkpoints import sizes, write_checkpoint
from safetensors import safe_open
from second_device import CARD
from tiny_models import enable_checkpointing, save_tiny_model, tiny_model, token_ids
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from moe_hal.cli import app
from moe_hal.cli import evaluate as evaluate_command
from moe_hal.integrations.transformers import (
    MoeHalConfig,
    keep_experts_on_cpu,
    load_quantized,
    quantize_experts,
    register,
    replace_linears,
)
from moe_hal.integrations.transformers.experts import experts_modules

IDS = token_ids()
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    register()
    # safetensors knows only real devices. accelerate moves what it is given.
    monkeypatch.setattr(
        "accelerate.utils.offload.safe_open", lambda file, framework, device: safe_open(file, framework)
    )


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """gpt-oss has biases, and transposes its floats."""
    root = tmp_path_factory.mktemp("models")
    save_tiny_model(root / "qwen", **sizes("qwen3_moe"))
    model = save_tiny_model(root / "floats", "gpt_oss", **sizes("gpt_oss"))
    quantize_experts(model, "int4", progress=False).save_pretrained(root / "int4")
    model = tiny_model("qwen3_moe", tie_word_embeddings=True, **sizes("qwen3_moe"))
    replace_linears(quantize_experts(model, "int4", progress=False), "int8", tied=True).save_pretrained(root / "dense")
    return root


def twin_of(family="qwen3_moe"):
    return tiny_model(family, "moe_hal", **sizes(family))


def from_pretrained(folder, **options):
    """transformers' own search for kernels knows only real devices."""
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)


def load(folder, **options):
    return from_pretrained(folder, experts_implementation="moe_hal", **options)


def places(model):
    return [devices(experts) for experts in experts_modules(model)]


def assert_same_logits(model, twin, on_cpu=2):
    with no_experts_cross(), kernels_of("cpu") as kernels, torch.no_grad():
        logits = model(IDS.to(CARD)).logits
    assert (logits.device, kernels.count("fused_experts") + kernels.count("fused_lora_experts")) == (CARD, on_cpu)
    torch.testing.assert_close(logits.cpu(), twin(IDS).logits, **CLOSE)


def assert_trains_alike(model, twin):
    with no_experts_cross():
        model.train()(IDS.to(CARD), labels=IDS.to(CARD), use_cache=False).loss.backward()
    twin.train()(IDS, labels=IDS, use_cache=False).loss.backward()
    assert_same_gradients(model, twin, **CLOSE)


def test_generating_moves_only_activations_and_the_weights_stay_mapped(folders):
    with no_experts_cross():
        model = keep_experts_on_cpu(AutoModelForCausalLM.from_pretrained(folders / "floats"), CARD)
    assert model.device == CARD
    with no_experts_cross() as log, torch.no_grad():
        model(IDS.to(CARD))
    layer = [("cpu", (18, 32)), ("cpu", (18, 2)), ("cpu", (18, 2)), ("card", (18, 32))]
    assert [each[:2] for each in log if each.shape] == [("card", (2, 9)), *layer, *layer]
    options = {"max_new_tokens": 3, "do_sample": False}
    assert (
        model.generate(IDS.to(CARD), **options).tolist() == load(folders / "floats").generate(IDS, **options).tolist()
    )
    assert file_behind(experts_modules(model)[0].down_proj) == folders / "floats/model.safetensors"


def test_quantised_experts_run_straight_from_their_file(folders):
    with no_experts_cross():
        model = keep_experts_on_cpu(load_quantized(folders / "int4"), CARD)
    assert_same_logits(model, load(folders / "int4"))
    weights = [weight for each in experts_modules(model.to(CARD)) for weight in (each.gate_up_proj, each.down_proj)]
    files = {file_behind(tensor) for weight in weights for tensor in (weight.codes, weight.scale)}
    assert files == {folders / "int4/model.safetensors"}


def test_a_count_is_of_the_first_layers_dense_ones_too():
    twin = twin_of("deepseek_v3")
    model = keep_experts_on_cpu(copy.deepcopy(twin), CARD, 2)
    assert places(model) == [{"cpu"}, {"card"}]
    assert devices(model.model.layers[1].mlp.shared_experts) == {"card"}
    assert_same_logits(model, twin, on_cpu=1)


@pytest.mark.parametrize(("backend", "on_cpu"), [("card", 1), ("reference", 0)])
def test_a_named_backend_serves_the_cpu_only_if_it_can(backend, on_cpu):
    twin = twin_of()
    model, expected = keep_experts_on_cpu(copy.deepcopy(twin), CARD, 1), twin(IDS).logits
    register(backend)
    with kernels_of("cpu") as kernels, kernels_of(backend) as named:
        torch.testing.assert_close(model(IDS.to(CARD)).logits.cpu(), expected, **CLOSE)
    assert named and len(kernels) == on_cpu


@pytest.mark.parametrize("family", ["gpt_oss", "ergo"])
def test_training_with_checkpointing(family):
    twin = twin_of(family)
    enable_checkpointing(model := keep_experts_on_cpu(copy.deepcopy(twin), CARD))
    assert_trains_alike(model, twin)


@pytest.mark.parametrize("family", ["llama4", "dbrx", "jetmoe"])
def test_families_with_blocks_of_their_own(family):
    twin = tiny_model(family, "moe_hal")
    paths = [path for path, module in twin.named_modules() if module in experts_modules(twin)]
    kept = keep_experts_on_cpu(tiny_model(family), CARD)
    mapped = dispatch_model(copy.deepcopy(twin), {"": "card:0"} | dict.fromkeys(paths, "cpu"))
    for model in (kept, mapped):
        assert places(model) == [{"cpu"}] * len(paths)
        with no_experts_cross(), torch.no_grad():
            torch.testing.assert_close(model(IDS.to(CARD)).logits.cpu(), twin(IDS).logits, **CLOSE)


@pytest.mark.parametrize("adapt_first", [False, True])
def test_adapters_stay_beside_quantised_experts(adapt_first):
    twin = adapted(quantize_experts(twin_of(), "int4", progress=False))
    with no_experts_cross():
        model = keep_experts_on_cpu(adapted(twin_of()), CARD) if adapt_first else keep_experts_on_cpu(twin_of(), CARD)
        quantize_experts(model, "int4", progress=False)
        model = (model if adapt_first else adapted(model)).to(CARD)
    assert {parameter.device.type for parameter in model.parameters() if parameter.requires_grad} == {"cpu"}
    with no_new_tensor_of((8, 192, 32), (8, 32, 96)):
        assert_trains_alike(model, twin)
    assert_same_logits(model.merge_and_unload().to(CARD), twin.merge_and_unload())


def test_loading_an_adapter(tmp_path):
    (twin := adapted(twin_of())).save_pretrained(tmp_path)
    first, second = (keep_experts_on_cpu(twin_of(), CARD) for _ in range(2))
    second.load_adapter(tmp_path)
    for model in (PeftModel.from_pretrained(first, tmp_path, torch_device="cpu"), second):
        assert devices(model.to(CARD).get_decoder().layers[0].mlp.experts) == {"cpu"}
        assert_same_logits(model, twin)


def test_compiling_with_a_named_backend():
    twin = twin_of()
    block, x = keep_experts_on_cpu(copy.deepcopy(twin), CARD).model.layers[0].mlp, torch.randn(1, 3, 32)
    expected = twin.model.layers[0].mlp(x)
    register("card")
    with no_experts_cross(), torch.no_grad():
        torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x.to(CARD)).cpu(), expected)


@pytest.mark.parametrize("name", ["floats", "int4"])
def test_casting_and_saving(name, folders, tmp_path):
    with no_experts_cross():
        keep_experts_on_cpu(load(folders / name), CARD).to(CARD, torch.bfloat16).save_pretrained(tmp_path)
    torch.testing.assert_close(
        load(tmp_path).state_dict(), load(folders / name).bfloat16().state_dict(), atol=0, rtol=0
    )


def by_layer(place):
    return dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "card:0"
    ) | {"model.layers.1": place}


def by_experts(place):
    return {"": "card:0", "model.layers.0.mlp.experts": place, "model.layers.1.mlp.experts": place}


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("device_map", [by_layer, by_experts])
@pytest.mark.parametrize(("name", "loader"), [("floats", load), ("int4", from_pretrained), ("int4", load_quantized)])
def test_device_maps(name, loader, device_map, place, folders, tmp_path):
    with no_experts_cross(count=8 if device_map is by_experts else -1):
        model = loader(folders / name, device_map=device_map(place), offload_folder=tmp_path)
    assert places(model) == [{"card" if device_map is by_layer else "cpu"}, {"cpu"}]
    assert_same_logits(model, load(folders / name), on_cpu=1 if device_map is by_layer else 2)
    weight = experts_modules(model)[1].down_proj
    for tensor in (weight,) if name == "floats" else (weight.codes, weight.scale):
        assert file_behind(tensor) == folders / name / "model.safetensors"


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("loader", [from_pretrained, load_quantized])
def test_quantised_dense_layers_under_a_device_map(loader, place, folders, tmp_path):
    twin = load(folders / "dense")
    model = loader(folders / "dense", device_map=by_layer(place) | {"lm_head": place}, offload_folder=tmp_path)
    assert devices(model.model.layers[0]) == {"card"}
    for layer in (model.model.layers[1].self_attn.q_proj, model.lm_head):
        assert file_behind(layer.weight.codes) == folders / "dense/model.safetensors"
    expected = twin(IDS).logits
    register("card")
    with no_experts_cross(count=1), torch.no_grad():
        torch.testing.assert_close(model(IDS.to(CARD)).logits.cpu(), expected, **CLOSE)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(load(tmp_path / "saved").state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_adapters_train_on_offloaded_dense_layers(folders):
    places = {"": "card:0", "model.layers.1.self_attn.q_proj": "cpu"}
    models = from_pretrained(folders / "dense", device_map=places), load(folders / "dense")
    assert_trains_alike(*(adapted(model, target_modules=["q_proj"]) for model in models))


def test_floats_with_a_tensor_for_each_expert_go_to_the_disk_and_can_be_saved(folders, tmp_path):
    model = load(folders / "qwen", device_map=by_layer("disk"), offload_folder=tmp_path / "disk")
    assert file_behind(experts_modules(model)[1].down_proj).parent == tmp_path / "disk"
    assert_same_logits(model, twin := load(folders / "qwen"), on_cpu=1)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(load(tmp_path / "saved").state_dict(), twin.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="accelerate has placed"):
        keep_experts_on_cpu(model, CARD)


def test_peft_dispatches_again_and_leaves_the_experts_where_they_are(folders, tmp_path):
    (twin := adapted(load(folders / "int4"))).save_pretrained(tmp_path)
    places = {"": "card:0", "base_model.model.model.layers.1.self_attn": "cpu"}
    with no_experts_cross():
        model = from_pretrained(folders / "int4", device_map=by_experts("cpu"))
        model = PeftModel.from_pretrained(model, tmp_path, torch_device="cpu", device_map=places)
    assert_same_logits(model, twin)


def test_accelerates_own_dispatch(tmp_path):
    model = dispatch_model(copy.deepcopy(twin := twin_of()), by_layer("disk"), offload_dir=tmp_path)
    assert file_behind(experts_modules(model)[1].down_proj).parent == tmp_path
    assert_same_logits(model, twin, on_cpu=1)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_another_librarys_checkpoint_under_a_device_map(place, tmp_path):
    folder, _ = write_checkpoint(tmp_path, "qwen3_moe", "block-fp8")
    with no_experts_cross():
        model = load_quantized(folder, dtype="float32", device_map=by_experts(place), offload_folder=tmp_path / "disk")
    assert (file_behind(experts_modules(model)[0].down_proj.codes) is not None) == (place == "disk")
    assert_same_logits(model, load_quantized(folder, dtype="float32"))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_quantizing_while_loading_under_a_device_map(place, folders, tmp_path):
    options = {"quantization_config": MoeHalConfig("int4", dense="int8")}
    model = from_pretrained(folders / "qwen", device_map=by_layer(place), offload_folder=tmp_path, **options)
    assert places(model) == [{"card"}, {"cpu"}]
    assert (file_behind(model.model.layers[1].self_attn.q_proj.weight.codes) is not None) == (place == "disk")
    assert_same_logits(model, from_pretrained(folders / "qwen", **options), on_cpu=1)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def test_generate(folders):
    command = "generate", "--model", folders / "qwen", "--prompt", "Hello", "--max-new-tokens", 3, "--quantize", "int4"
    with no_experts_cross():
        beside = run(*command, "--device", "card", "--cpu-experts", "all")
    assert beside.exit_code == 0, beside.stderr
    beside = beside.stdout
    assert beside.partition("prefill:")[0] == run(*command).stdout.partition("prefill:")[0]
    assert "on the CPU: the experts of 2 of 2 layers, with cpu" in beside
    assert "name that with --device" in run(*command, "--cpu-experts", 1).stderr
    assert "takes 'all' or a number" in run(*command, "--device", "card", "--cpu-experts", -1).stderr


def test_evaluate(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate_command, "_NEW_TOKENS", 2)
    (tmp_path / "text").write_text("The light of the sun")
    command = "evaluate", "--model", folders / "qwen", "--text", tmp_path / "text", "--format", "original"
    beside, alone = (run(*command, *more).stdout for more in (["--device", "card", "--cpu-experts", 1], []))
    assert "on the CPU: the experts of 1 of 2 layers" in beside
    assert float(beside.split()[-4]) == pytest.approx(float(alone.split()[-4]), rel=1e-4)
