"""The dense layers that `replace_linears` makes, apart from any model."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import moe_hal
from moe_hal.layers import linear
from moe_hal.layers.linear import DenseMatrix, Linear, adopt
from moe_hal.layers.weight_slots import replace_weights
from moe_hal.weights.stored_matrix import StoredMatrix


def quantized(format="int8"):
    layer = nn.Linear(64, 24)
    replace_weights({(DenseMatrix(layer),): moe_hal.quantize(layer.weight[None], format)})
    return layer, layer.weight.dequantize(torch.float32)[0]


def ops_of(layer, x):
    with torch.profiler.profile() as profile:
        layer(x)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("faster", [False, True])
def test_floats_go_to_whoever_is_faster(faster, monkeypatch):
    monkeypatch.setattr(linear, "torch_is_faster", lambda *_: faster)
    layer, x = nn.Linear(64, 24), torch.randn(2, 3, 64)
    expected = layer(x)
    adopt(layer)
    assert_close(layer(x), expected)
    assert ("moe_hal::linear" in ops_of(layer, x)) != faster


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 9)]
)
def test_a_computed_weight_is_used(wrap):
    layer, x = nn.Linear(64, 24), torch.randn(3, 64)
    adopt(layer)
    assert_close(wrap(layer)(x), x @ layer.weight.T + layer.bias)


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "mxfp4", "nvfp4"])
def test_codes_give_their_values_and_gradients(format):
    (layer, values), x = quantized(format), torch.randn(2, 3, 64, requires_grad=True)
    found, expected, grad = layer(x), x @ values.T + layer.bias, torch.randn(2, 3, 24)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, (x, layer.bias), grad) for y in (found, expected)))


def test_codes_survive_casts_copies_and_autocast():
    (layer, values), x = quantized(), torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))
    layer.bfloat16()
    assert (layer.weight.dtype, layer.weight.shape) == (torch.bfloat16, (24, 64))
    assert torch.equal(layer.weight.dequantize(torch.float32)[0], values)
    assert layer.to("meta")(x.bfloat16().to("meta")).shape == (3, 24)


def test_a_load_gives_the_stored_form_in_both_directions():
    (layer, _), floats, x = quantized(), nn.Linear(64, 24), torch.randn(3, 64)
    other = Linear(64, 24)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))
    other.load_state_dict(floats.state_dict())
    assert_close(other(x), floats(x))
    assert list(other.state_dict()) == ["weight", "bias"]


def test_codes_refuse_to_pass_for_a_tensor():
    layer, values = quantized()
    with pytest.raises(AttributeError, match="quantised, so it is no tensor"):
        layer.weight.data = values
    with pytest.raises(AttributeError, match="dequantize"):
        layer.weight.float_power(2)


def stored_forms():
    values = torch.randn(1, 20, 64)
    yield from (moe_hal.quantize(values, format) for format in ("fp8", "int8", "int4", "mxfp4", "nvfp4"))
    yield moe_hal.quantize(values, "int4", zero_points=True)
    codes, fp4 = values.to(torch.float8_e4m3fn), moe_hal.quantize(values, "nvfp4")
    yield moe_hal.Fp8Weight(codes, torch.rand(1))
    yield moe_hal.Fp8Weight(codes, torch.rand(1, 3, 2), (8, 48))
    yield moe_hal.Fp8Weight(codes, torch.rand(1, 4, 2), (8, 48), parts=2)
    yield moe_hal.Nvfp4Weight(fp4.packed, fp4.scale, torch.rand(1, 2))


def test_every_mxfp4_scale_decodes_as_torchs_type_which_inductor_lacks():
    scale = torch.arange(256).to(torch.uint8)[:, None]
    found = moe_hal.Mxfp4Weight.decode(scale, scale, torch.float32)[1]
    assert_close(found, scale.view(torch.float8_e8m0fnu).float(), rtol=0, atol=0, equal_nan=True)


def test_rows_are_those_of_the_whole_matrix():
    ids = torch.randperm(20).view(4, 5)
    for weight in stored_forms():
        assert torch.equal(StoredMatrix(weight).rows(ids), weight.dequantize()[0][ids])
        assert StoredMatrix(weight).rows(ids[:0]).shape == (0, 5, 64)
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            StoredMatrix(weight).rows(torch.tensor([20]))
