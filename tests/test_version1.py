"""What users stored with the first release opens, and gives the outputs that it gave then."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from moe_hal import MoE, replay_routes
from moe_hal.integrations.transformers import expert_bytes, load_quantized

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
