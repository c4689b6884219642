"""A callable as `MoE`'s activation."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from moe_hal import MoE


def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return functional.silu(gate) * up


def twins(activation, **options):
    fused, custom = (MoE(32, 32, 4, 2, activation=each, **options) for each in ("silu", activation))
    for parameter in fused.parameters():
        nn.init.normal_(parameter, std=0.2)
    custom.load_state_dict(fused.state_dict())
    return fused, custom


def results(layer, x, *arguments):
    y = layer(x, *arguments)
    return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("activation", [functional.silu, nn.SiLU(inplace=True), swiglu])
@pytest.mark.parametrize("format", [None, "int4"])
def test_it_equals_the_fused_activation(activation, format):
    layers = twins(activation, expert_bias=True, num_shared_experts=2)
    for layer in layers if format else ():
        layer.experts.quantize(format)
    x, mask = torch.randn(2, 5, 32, requires_grad=True), torch.rand(2, 5) > 0.3
    assert_close(*[results(layer, x, mask) for layer in layers], rtol=1e-4, atol=1e-4)


def test_it_compiles_whole_and_follows_autocast():
    fused, custom = twins(nn.SiLU())
    x = torch.randn(5, 32, requires_grad=True)
    compiled = torch.compile(custom, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, x), results(fused, x), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu"):
        assert_close(custom(x), fused(x), rtol=0.05, atol=0.05)


def test_its_parameters_are_trained_copied_and_cast():
    layer = copy.deepcopy(MoE(32, 32, 4, 2, activation=nn.PReLU())).bfloat16()
    layer(torch.randn(5, 32).bfloat16()).sum().backward()
    assert layer.get_parameter("experts.custom_gate.function.weight").grad.item() != 0


def test_a_layer_on_meta():
    with torch.device("meta"):
        assert not MoE(32, 32, 4, 2, activation=nn.GLU()).experts.custom_gate.elementwise


@pytest.mark.parametrize(("activation", "found"), [(torch.sum, r"\[\]"), (nn.SiLU, "SiLU")])
def test_a_callable_of_another_shape_is_refused(activation, found):
    with pytest.raises(ValueError, match=f"halve its width, but for N=2 it gave {found}"):
        MoE(32, 32, 4, 2, activation=activation)
