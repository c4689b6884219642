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
    with pytest.raises(ValueError, match=f"but for N=2 it gave {found} and"):
        MoE(32, 32, 4, 2, activation=activation)


@pytest.mark.parametrize("module", [nn.PReLU(), nn.PReLU(16), nn.RMSNorm(16), nn.BatchNorm1d(16)])
def test_each_stack_gets_its_own_copy_of_a_module_with_state(module):
    layer = MoE(32, 16, 4, 2, activation=module, num_shared_experts=1, dtype=torch.bfloat16)
    own, shared = (part.custom_gate.function for part in (layer.experts, layer.shared))
    assert own is not shared and module.weight.dtype == torch.float32
    assert_close(own.state_dict(), module.state_dict(), check_dtype=False)
    assert layer(torch.randn(5, 32).bfloat16()).isfinite().all() and "silu" not in repr(layer)


def test_padding_does_not_reach_its_gradient():
    class Normalised(nn.PReLU):
        def forward(self, gate):
            return self.weight * gate / gate.norm(dim=1, keepdim=True)

    layer, x = MoE(32, 16, 4, 2, activation=Normalised()), torch.randn(4, 32)
    weight, mask = layer.experts.custom_gate.function.weight, torch.tensor([True, True, True, False])
    assert_close(*[torch.autograd.grad(y.sum(), weight) for y in (layer(x, mask), layer(x[:3]))])
