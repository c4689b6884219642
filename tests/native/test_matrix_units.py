"""The check that guards a card's matrix units. The card is a mock, whose kernels are the reference's with a fault."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from moe_hal.backend import Kernels
from moe_hal.native import enable_where_right
from moe_hal.reference import kernels as reference

BF16, FP16 = torch.bfloat16, torch.float16
NAMES = ("grouped_gemm", "grouped_weight_grad")


class Card:
    def __init__(self, **faults):
        self.faults, self.on = faults, {BF16: False, FP16: False}

    def switch(self, dtype, on):
        self.on[dtype] = on
        return on

    def kernel(self, name):
        def run(first, *rest):
            right = getattr(reference, name)
            if name in self.faults and first.dtype == FP16 and self.on[FP16]:
                return self.faults[name](right, first, *rest)
            return right(first, *rest)

        return run

    def check(self):
        kernels = Kernels(**{name: self.kernel(name) for name in NAMES})
        return enable_where_right(kernels, torch.device("cpu"), self.switch)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_units_that_agree_stay_on_even_if_loaded_under_fake_tensors():
    card = Card()
    with FakeTensorMode():
        assert card.check() == [BF16, FP16]
    assert card.on == {BF16: True, FP16: True}


def off_by_one(kernel, *arguments):
    kernel(*arguments)
    arguments[-1].view(-1)[-1] += 1


def transposing_fragments(kernel, *arguments):
    kernel(*arguments)
    corner = arguments[-1][..., :16, :16]
    corner.copy_(corner.mT.clone())


def flushing_subnormals(kernel, rows, *rest):
    kernel(rows.masked_fill(rows.abs() < torch.finfo(rows.dtype).tiny, 0), *rest)


def throwing(*_):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fault", [off_by_one, transposing_fragments, flushing_subnormals, throwing])
def test_units_that_fail_are_turned_off_for_that_type_with_a_warning(fault, name):
    card = Card(**{name: fault})
    with pytest.warns(RuntimeWarning, match=r"GEMM for torch\.float16"):
        assert card.check() == [BF16]
    assert card.on == {BF16: True, FP16: False}
