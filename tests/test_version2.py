"""What users stored in format version 2 opens. The files hold version 1's weights, so they give its outputs."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from moe_hal import MoE
from moe_hal.integrations.transformers import load_quantized

FOLDER = Path(__file__).parent / "fixtures" / "version2"
EXPECTED = load_file(FOLDER.with_name("version1") / "expected.safetensors")


def layer_in(form):
    layer, state = (
        MoE(32, 32, 3, 2, expert_bias=True, router_bias=True),
        load_file(FOLDER / f"layer-{form}.safetensors"),
    )
    assert state["experts.w2.layout"][0] == 2
    layer.load_state_dict(state)
    return layer.eval()


def assert_gives(name, output):
    torch.testing.assert_close(output, EXPECTED[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", ["fp8", "block-fp8", "int4", "int4-zeros", "mxfp4"])
def test_state_dicts(form):
    assert_gives(f"layer-{form}", layer_in(form)(EXPECTED["x"]))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint():
    layer = layer_in("int4-zeros").to("meta").to_empty(device="cpu")
    state = layer.state_dict()
    dcp.load(state, checkpoint_id=FOLDER / "dcp-int4-zeros")
    layer.load_state_dict(state)
    assert_gives("layer-int4-zeros", layer(EXPECTED["x"]))


def test_a_saved_model():
    assert_gives("model-int4-zeros", load_quantized(FOLDER / "model-int4-zeros")(EXPECTED["tokens"]).logits)


def test_an_exported_program():
    assert_gives("layer-int4-zeros", torch.export.load(FOLDER / "program-int4-zeros.pt2").module()(EXPECTED["x"]))
