"""What users stored with the first release opens, and gives the outputs that it gave then."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.trainer_utils import load_sharded_checkpoint

from moe_hal import MoE, replay_routes
from moe_hal.integrations.transformers import expert_bytes, load_quantized, quantize_experts
from moe_hal.integrations.transformers.quantizer import ExpertsQuantizer

FOLDER = Path(__file__).parent / "fixtures" / "version1"
EXPECTED = load_file(FOLDER / "expected.safetensors")
FORMS = ("float", "fp8", "block-fp8", "int4", "int4-zeros", "mxfp4")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(form):
    return load_file(FOLDER / f"layer-{form}.safetensors")


def layer_of(state=None):
    layer = MoE(32, 32, 3, 2, expert_bias=True, router_bias=True).eval()
    if state is not None:
        layer.load_state_dict(state)
    return layer


def assert_gives(name, output):
    torch.testing.assert_close(output, EXPECTED[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("before", FORMS)
def test_state_dicts(form, before):
    layer = layer_of(state_of(before))
    layer.load_state_dict(state_of(form))
    assert_gives(f"layer-{form}", layer(EXPECTED["x"]))


def test_a_pickled_state_dict():
    assert_gives("layer-int4-zeros", layer_of(torch.load(FOLDER / "layer-int4-zeros.pt"))(EXPECTED["x"]))


@pytest.mark.parametrize("form", ["block-fp8", "int4", "int4-zeros", "mxfp4"])
def test_distributed_checkpoints(form):
    layer = layer_of(state_of(form))
    for tensor in layer.state_dict().values():
        tensor.zero_()
    state = layer.state_dict()
    dcp.load(state, checkpoint_id=FOLDER / f"dcp-{form}")
    layer.load_state_dict(state)
    assert_gives(f"layer-{form}", layer(EXPECTED["x"]))


@pytest.mark.parametrize("load", [load_quantized, AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize(("name", "format"), [("model-int4-zeros", "int4"), ("model-mxfp4", "mxfp4")])
def test_saved_models(name, format, load):
    model = load(FOLDER / name)
    assert list(expert_bytes(model)) == [format]
    assert_gives(name, model(EXPECTED["tokens"]).logits)


def test_pickled_results():
    recording, routes, tuples, fields = torch.load(FOLDER / "results.pickle", weights_only=False)
    torch.testing.assert_close((recording.routes, [each._asdict() for each in tuples]), (routes, fields))


def test_shards_load_one_by_one():
    model = load_quantized(FOLDER / "model-mxfp4")
    for tensor in model.state_dict().values():
        tensor.zero_()
    load_sharded_checkpoint(model, FOLDER / "model-mxfp4", strict=False)
    assert_gives("model-mxfp4", model(EXPECTED["tokens"]).logits)


PICKLED_NAMES = {
    "operators.routing": ["Routing"],
    "operators.layout": ["Alignment", "Permuted"],
    "layers.moe": ["MoE"],
    "layers.router": ["Router"],
    "layers.experts": ["Experts"],
    "layers.losses": ["MoEOutput"],
    "options": ["Activation", "Groups"],
    "weights.formats": ["Fp8Weight", "Int4Weight", "Mxfp4Weight"],
    "weights.stored": ["StoredWeight"],
    "integrations.ipex": ["GatedMLPMOE"],
    "integrations.transformers.quantizer": ["ExpertsQuantizationConfig", "ExpertsQuantizer"],
}


def test_the_names_in_pickles_are_found_by_a_program_that_has_imported_nothing():
    pickles = [f"cmoe_hal.{module}\n{name}\n.".encode() for module, names in PICKLED_NAMES.items() for name in names]
    program = f"import pickle; print(*(pickle.loads(each).__name__ for each in {pickles}))"
    found = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert found.split() == [name for names in PICKLED_NAMES.values() for name in names]


def test_a_pickled_layer_keeps_its_type_and_what_was_frozen():
    layer = layer_of(state_of("int4"))
    layer.experts.b13 = layer.experts.b2 = None  # They would give the type.
    vars(layer.experts).update(_float_type=torch.bfloat16, _trainable={"w13": False, "w2": True})
    experts = pickle.loads(pickle.dumps(layer)).experts.dequantize()
    assert (experts.w13.dtype, experts.w13.requires_grad, experts.w2.requires_grad) == (torch.bfloat16, False, True)


def test_a_pickled_model_is_saved_and_changed_like_any_other(tmp_path):
    model = load_quantized(FOLDER / "model-int4-zeros")
    model.hf_quantizer = ExpertsQuantizer(model.config.quantization_config)
    model = pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.experts.down_proj"].shape == (0,)
    assert_gives("model-int4-zeros", load_quantized(tmp_path)(EXPECTED["tokens"]).logits)
    assert list(expert_bytes(quantize_experts(model.dequantize(), "fp8", progress=False))) == ["fp8"]


def test_recorded_routes():
    layer, model = layer_of(state_of("float")), load_quantized(FOLDER / "model-int4-zeros")
    with replay_routes(layer, torch.load(FOLDER / "routes-layer.pt")):
        assert_gives("routes-layer", layer(EXPECTED["x"]))
    with replay_routes(model, torch.load(FOLDER / "routes-model.pt")):
        assert_gives("routes-model", model(EXPECTED["tokens"]).logits)


@pytest.mark.parametrize("name", [f"program-{name}" for name in (*FORMS, "training", "operators")])
def test_exported_programs_and_their_gradients(name):
    def listed(kind):
        return [EXPECTED[key].clone() for key in sorted(EXPECTED) if key.startswith(f"{name}.{kind}.")]

    first, *others = listed("input")
    outputs = torch.export.load(FOLDER / f"{name}.pt2").module()(first.requires_grad_(), *others)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    torch.testing.assert_close(outputs, listed("output"), atol=1e-4, rtol=1e-4)
    sum(output.square().sum() for output in outputs if output.requires_grad).backward()
    assert_gives(f"{name}.gradient", first.grad)
