"""The ops that count each expert's tokens in backward."""

from pathlib import Path

import pytest
import torch

from moe_hal import MoE

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "version1" / "program-training.pt2"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot be told")
@pytest.mark.parametrize("name", ["count_in_backward", "count_now"])
def test_the_schemas_say_what_is_written(name):
    arguments = (torch.randn(3, 2), torch.tensor([[0, 1], [1, -1], [3, 1]]), torch.zeros(4, dtype=torch.int64))
    assert set(torch.library.opcheck(getattr(torch.ops.moe_hal, name).default, arguments).values()) == {"SUCCESS"}


def two_forwards_then_their_backwards(run):
    x = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for output in [run(x[0], torch.arange(5) < 5), run(x[1], torch.arange(5) < 3)]:
        output[0].sum().backward()
    return x.grad


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_layer_counts_forwards_that_all_precede_backward(backend):
    torch.compiler.reset()
    layer = MoE(32, 8, 3, 2)
    two_forwards_then_their_backwards(torch.compile(layer, backend=backend, fullgraph=True) if backend else layer)
    assert layer.load.sum() == 2 * (5 + 3)


def exported_now():
    return torch.export.export(MoE(32, 8, 3, 2), (torch.zeros(5, 32), torch.ones(5, dtype=torch.bool)))


@pytest.mark.parametrize("make", [exported_now, lambda: torch.export.load(FIRST_RELEASE)], ids=["now", "first release"])
def test_a_compiled_program_trains_on_forwards_that_all_precede_backward(make):
    torch.compiler.reset()
    module = make().module()
    found = two_forwards_then_their_backwards(torch.compile(module, backend="aot_eager"))
    assert all(parameter.grad.any() for parameter in module.parameters())
    torch.testing.assert_close(found, two_forwards_then_their_backwards(module))
