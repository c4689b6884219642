"""PEFT's adapters on transformers' experts, beside PEFT's own result over `eager`."""

import copy
import io
import json
import shutil
import warnings

import pytest
import torch
from adapters import MATRICES, adapted, gradients, lora_config, no_new_tensor_of, randomized
from peft import LoraConfig, PeftModel, get_peft_model
from quantized_checkpoints import sizes
from safetensors.torch import load_file, save_file
from tiny_models import NUM_EXPERTS, enable_checkpointing, tiny_model, tiny_tokenizer, token_ids
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import moe_hal
from moe_hal.integrations.transformers import expert_bytes, quantize_experts, register

FAMILIES = ["qwen3_moe", "mixtral", "gpt_oss", "granite"]
IDS = token_ids()
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
WEIGHTS = (NUM_EXPERTS, 192, 32), (NUM_EXPERTS, 96, 32)
each_form = pytest.mark.parametrize("format", [None, "int4"])


def ours(format=None, family="qwen3_moe", **options):
    register()
    model = tiny_model(family, "moe_hal", **sizes(family), **options)
    return quantize_experts(model, format, progress=False) if format else model


def eager(format=None, family="qwen3_moe"):
    """With the values that the quantised model has."""
    model = ours(format, family)
    if format:
        model.dequantize()
    model.set_experts_implementation("eager")
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def step(model):
    model.zero_grad()
    output = model(input_ids=IDS, labels=IDS)
    output.loss.backward()
    return output.logits, gradients(model)


def assert_trains_alike(model, reference):
    with no_new_tensor_of(*WEIGHTS):
        found = step(model)
    assert found[1]
    assert all(grad.any() for grad in found[1].values())
    assert_close(found, step(reference), **CLOSE)


@each_form
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_pefts_own(family, format):
    assert_trains_alike(adapted(ours(format, family)), adapted(eager(format, family)))


def test_peft_itself_merges_on_every_forward():
    with pytest.raises(AssertionError, match="made a whole weight"), no_new_tensor_of(*WEIGHTS):
        logits(adapted(eager()))


@pytest.mark.parametrize(("family", "format"), [("granite", "fp8"), ("gpt_oss", "mxfp4")])
def test_experts_may_be_quantized_under_an_adapter(family, format):
    model = adapted(ours(family=family))
    assert quantize_experts(model, format, progress=False) is model
    assert list(expert_bytes(model)) == [format]
    assert_trains_alike(model, adapted(eager(format, family)))
    model.dequantize()
    assert_trains_alike(model, adapted(ours(format, family)))


def test_experts_with_no_gate_and_a_norm_of_their_own():
    targets = ["experts.up_proj", "experts.down_proj"]
    assert_trains_alike(adapted(ours("int4", "ergo"), targets), adapted(eager("int4", "ergo"), targets))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"targets": ["1.mlp.experts.down_proj"], "target_modules": ["q_proj"]}),
        ("qwen3_moe", {"use_rslora": True, "rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 1}}),
        ("mixtral", {"targets": [], "target_modules": ["w1", "w2", "w3"]}),
        ("qwen3_moe", {"targets": [], "target_modules": "all-linear"}),
        ("deepseek_v3", {"targets": [], "target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("granite", {"target_modules": ["q_proj", "down_proj"], "layer_replication": [[0, 2], [1, 2]]}),
        ("gpt_oss", {"targets": [*MATRICES, "experts.gate_up_proj_bias", "router.weight"]}),
    ],
)
def test_configs_mean_what_they_do_on_floats(family, options):
    assert_trains_alike(adapted(ours("int4", family), **options), adapted(eager("int4", family), **options))


@each_form
def test_disabling_switching_combining_deleting_and_unloading(format):
    def history(model):
        model = adapted(model)
        model.add_adapter("second", lora_config(r=2, lora_alpha=7))
        model.add_adapter("attention", lora_config([], target_modules=["q_proj"]))
        model.add_weighted_adapter(["attention"], [0.5], "weighted")
        randomized(model)
        for active in (["second"], ["attention"], ["default", "weighted"], ["default", "second"]):
            model.base_model.set_adapter(active)
            yield step(model)
        with model.disable_adapter():
            yield logits(model)
        model.delete_adapter("default")
        yield logits(model)
        yield logits(model.unload())

    found = list(history(ours(format)))
    assert_close(found, list(history(eager(format))), **CLOSE)
    assert torch.equal(found[-1], logits(ours(format)))


def test_keys_are_nested_as_on_a_new_float_model():
    def shapes(model):
        model = adapted(model, [*MATRICES, "experts.gate_up_proj_bias", "experts.down_proj_bias"])
        return {name: parameter.shape for name, parameter in model.named_parameters() if ".lora_" in name}

    assert shapes(ours("int4", "gpt_oss")) == shapes(eager("int4", "gpt_oss")) == shapes(eager(None, "gpt_oss"))


def test_a_batch_of_mixed_adapters_is_refused():
    with pytest.raises(ValueError, match="mixed adapter batches"):
        adapted(ours("int4")).eval()(input_ids=IDS, adapter_names=["default", "__base__"])


def by_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


LOADS = {
    "peft": PeftModel.from_pretrained,
    "meta": lambda model, folder: PeftModel.from_pretrained(model, folder, low_cpu_mem_usage=True),
    "transformers": by_transformers,
}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_files_are_pefts_own_in_both_directions(family, tmp_path):
    reference = adapted(eager("int4", family))
    reference.save_pretrained(tmp_path / "theirs")
    for load in LOADS.values():
        model = load(ours("int4", family), tmp_path / "theirs")
        with no_new_tensor_of(*WEIGHTS):
            found = logits(model)
        assert_close(found, logits(reference), **CLOSE)
    added = ours("int4", family)
    added.add_adapter(lora_config())
    for name, model in {"added": randomized(added), "wrapped": adapted(ours("int4", family))}.items():
        model.save_pretrained(tmp_path / name)
        files = [load_file(tmp_path / each / "adapter_model.safetensors") for each in (name, "theirs")]
        assert_close(*files, rtol=0, atol=0)
        assert_close(logits(PeftModel.from_pretrained(eager("int4", family), tmp_path / name)), logits(model), **CLOSE)


def test_an_adapter_finds_its_quantized_base_model(tmp_path):
    ours("int4").save_pretrained(tmp_path / "base")
    model = adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))


def test_an_adapter_with_a_pair_of_factors_for_each_expert_loads(tmp_path):
    LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    tensors = {
        f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.lora_{factor}.weight": (
            0.1 * torch.randn(shape)
        )
        for layer in range(2)
        for expert in range(NUM_EXPERTS)
        for name, (rows, columns) in {"w1": (96, 32), "w2": (32, 96), "w3": (96, 32)}.items()
        for factor, shape in {"A": (2, columns), "B": (rows, 2)}.items()
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    expected = logits(PeftModel.from_pretrained(eager("int4", "mixtral"), tmp_path))
    assert not torch.allclose(expected, logits(eager("int4", "mixtral")), atol=0.01)
    for load in LOADS.values():
        assert_close(logits(load(ours("int4", "mixtral"), tmp_path)), expected, **CLOSE)


@each_form
def test_an_adapter_that_does_not_fit_is_named(format, tmp_path):
    def with_config(name, **changes):
        file = shutil.copytree(tmp_path / "good", tmp_path / name) / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return file.parent

    adapted(eager()).save_pretrained(tmp_path / "good")
    ours(format).save_pretrained(tmp_path / "base")
    rank = with_config("rank", r=4, base_model_name_or_path=str(tmp_path / "base"))
    for load in [
        *LOADS.values(),
        lambda model, folder: model.load_adapter(str(folder), ignore_mismatched_sizes=True),
        lambda _, folder: AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moe_hal"),
    ]:
        with pytest.raises(ValueError, match=r"adapter 'default' has .*experts.*lora_A.* shape \[24, 32\].*\[32, 32\]"):
            load(ours(format), rank)
    with pytest.raises(ValueError, match=r"experts.*lora_A.* shape \[24, 32\].*\[24, 64\]"):
        PeftModel.from_pretrained(ours(format, hidden_size=64), tmp_path / "good")
    fewer = with_config("fewer", target_parameters=[f"0.mlp.{name}" for name in MATRICES])
    for load in LOADS.values():
        for model, folder in [(ours(format, num_hidden_layers=1), tmp_path / "good"), (ours(format), fewer)]:
            with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.*lora_A.* has no place"):
                load(model, folder)


def test_a_wrong_shape_outside_the_experts_may_be_waived(tmp_path):
    adapted(eager(), [], target_modules=["q_proj"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"adapter 'wide' has .*q_proj.lora_A.* shape \[3, 32\].*\[3, 64\]"):
        ours(hidden_size=64).load_adapter(str(tmp_path), "wide")
    assert ours(hidden_size=64).load_adapter(str(tmp_path), ignore_mismatched_sizes=True).mismatched_keys
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):  # As without moe_hal.
        by_transformers(tiny_model("qwen3_moe", hidden_size=64), tmp_path)


@pytest.mark.parametrize("part", ["experts", "mlp"])
def test_experts_that_train_in_full_cannot_be_quantized(part, tmp_path):
    options = {"targets": [], "target_modules": ["q_proj"], "modules_to_save": [part]}
    with pytest.raises(ValueError, match=f"modules_to_save would train .*{part} in full"):
        adapted(ours("int4"), **options)
    model = adapted(ours(), **options)
    with pytest.raises(ValueError, match="modules_to_save trains"):
        quantize_experts(model, "int4", progress=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(by_transformers(ours(), tmp_path)), logits(model))
    with pytest.raises(ValueError, match=r"has the whole weight .*experts"):
        by_transformers(ours("int4"), tmp_path)
    with pytest.raises(ValueError, match=r"has the whole weight .*experts"):
        PeftModel.from_pretrained(ours("int4"), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_merging_into_floats_is_pefts_own(family):
    model, reference = adapted(ours(family=family)), adapted(eager(family=family))
    expected = logits(model)
    model.merge_adapter()
    assert_close(logits(model), expected, **CLOSE)
    model.unmerge_adapter()
    assert_close(logits(model), expected, **CLOSE)
    assert_close(model.merge_and_unload().state_dict(), reference.merge_and_unload().state_dict())


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "int4"), ("gpt_oss", "nvfp4"), ("granite", "fp8")])
def test_merging_into_codes_rounds_again_and_says_so(family, format, tmp_path):
    expected = quantize_experts(adapted(eager(format, family)).merge_and_unload(), format, progress=False)
    with pytest.warns(UserWarning, match=f"experts in {format} rounds them again"):
        adapted(ours(format, family)).merge_and_unload().save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(expected), rtol=0, atol=0.01)


@pytest.mark.filterwarnings("ignore:merging an adapter", "ignore:Already following")
def test_unmerging_is_exact_or_refused():
    model = adapted(ours("int4"))
    model.add_adapter("second", lora_config())
    expected = logits(randomized(model))
    model.merge_adapter()
    model.merge_adapter(["second"])
    assert not torch.equal(logits(model), expected)
    model = copy.deepcopy(model)
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)

    other = adapted(ours("int4", seed=1)).state_dict()
    for format, change in [
        ("int4", lambda model: model.dequantize()),
        ("int4", lambda model: model.load_state_dict(other)),
        (None, lambda model: quantize_experts(model, "int4", progress=False)),
        (None, lambda model: quantize_experts(model, "int4", progress=False).dequantize()),
    ]:
        model = adapted(ours(format))
        model.merge_adapter()
        change(model)
        with pytest.raises(ValueError, match="unmerging would not give back"):
            model.unmerge_adapter()


@each_form
def test_copies_pickles_and_state_dicts_are_whole(format):
    model, file, loaded = adapted(ours(format)), io.BytesIO(), get_peft_model(ours(seed=1), lora_config())
    torch.save(model, file)
    file.seek(0)
    loaded.load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False), loaded):
        assert_trains_alike(other, model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_replayed_routes(reentrant):
    model, reference = adapted(ours("int4")).train(), adapted(eager("int4")).train()
    with moe_hal.record_routes(other := adapted(ours("int4", seed=1))) as recording:
        logits(other)
    enable_checkpointing(model, {"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with moe_hal.replay_routes(model, recording.routes), moe_hal.replay_routes(reference, recording.routes):
        assert_trains_alike(model, reference)


@pytest.mark.parametrize("trainer", ["transformers", "trl"])
def test_trainers_learn_what_they_do_with_peft_alone(trainer, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_dict({"input_ids": IDS.tolist(), "labels": IDS.tolist()})
    settings = {"max_steps": 3, "learning_rate": 0.1, "optim": "sgd", "use_cpu": True, "bf16": False, "report_to": []}

    def trained(model, folder, **options):
        torch.manual_seed(0)
        if trainer == "trl":
            arguments = SFTConfig(str(folder), **settings, save_steps=2)
            run = SFTTrainer(
                model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora_config()
            )
        else:
            arguments = TrainingArguments(str(folder), **settings, save_steps=2)
            run = Trainer(get_peft_model(model, lora_config()), arguments, train_dataset=data)
        run.train(**options)
        run.save_model()
        return load_file(folder / "adapter_model.safetensors")

    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token = "a"
    expected, model = trained(eager("int4"), tmp_path / "theirs"), ours("int4")
    assert all(tensor.any() for tensor in expected.values())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(no parameter was matched|adapter keys)")
        assert_close(trained(model, tmp_path / "ours"), expected)
        resumed = trained(
            ours("int4"), tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2")
        )
    assert_close(resumed, expected)


def test_a_whole_model_compiles():
    model = adapted(ours("int4", "granite", num_hidden_layers=1))
    found = torch.compile(model, backend="eager", fullgraph=True)(input_ids=IDS, use_cache=False).logits
    assert_close(found, logits(model))
