"""Undoing a cast of a buffer."""

import pytest
import torch

from moe_hal.weights.casts import undo_cast

UNCAST = torch.tensor([7.01, 1.001])


def test_a_change_since_the_cast_keeps_that_element_or_all_of_them():
    cast = UNCAST.bfloat16()
    assert undo_cast(cast, UNCAST, by_element=False) is UNCAST
    cast[1] = 3
    assert undo_cast(cast, UNCAST, by_element=False) is cast
    assert torch.equal(undo_cast(cast, UNCAST, by_element=True), torch.tensor([7.01, 3]))


@pytest.mark.parametrize("uncast", [None, UNCAST.to("meta"), UNCAST[:1]], ids=["none", "meta", "another_shape"])
def test_with_nothing_to_go_by_the_cast_stands(uncast):
    cast = UNCAST.bfloat16()
    assert undo_cast(cast, uncast, by_element=False) is cast
