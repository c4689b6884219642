"""The parts of the suite's kit that no wrong backend on the CPU reaches."""

import pytest
import torch

from moe_hal import Groups, combine, get_backend, route
from moe_hal.conformance.kit import bounds, compare, isolation
from moe_hal.conformance.kit.calls import KernelCall
from moe_hal.conformance.kit.fences import Fences
from moe_hal.conformance.kit.inputs import LAYOUTS, ints
from moe_hal.conformance.kit.subject import Subject

# Stands for an accelerator, where a bad index ends in one of these ways.
ASSERTING_PLUGIN = """
import os, sys
from moe_hal.backend import BackendSpec, Kernels, hookimpl

def combine_rows(rows, slots, weights, out):
    if slots.item() == 1:
        raise RuntimeError("device-side assert triggered")
    if slots.item() == 2:
        print("Assertion `slot < rows` failed.", file=sys.stderr, flush=True)
        os._exit(134)
    if slots.item() == 3:
        raise RuntimeError("an illegal memory access\\nRebuild to enable device-side assertions.")

@hookimpl
def moe_hal_backend():
    kernels = Kernels(combine_rows=combine_rows)
    return BackendSpec(name="card", contract_version=1, device_type="cpu", load=lambda: kernels)
"""


@pytest.mark.parametrize(("slot", "complaint"), [(1, None), (2, None), (3, "illegal memory"), (4, "passed quietly")])
def test_only_an_assertion_counts_in_an_isolated_case(slot, complaint, write_plugin, tmp_path, monkeypatch):
    write_plugin("card", ASSERTING_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    calls = []
    call = ("card", combine, {"rows": torch.ones(1, 2), "slots": ints([[slot]])}, calls.append)
    if complaint is not None:
        with pytest.raises(AssertionError, match=complaint):
            isolation.expect_assertion(*call)
    else:
        isolation.expect_assertion(*call)
        assert calls == ([KernelCall("combine_rows", "dense", "float32")] if slot == 1 else [])


def judge(logits, ids, **options):
    """Judges a backend that chose `ids`, and gave the right weights for them."""
    arguments = {"logits": torch.tensor([logits]), "top_k": len(ids), **options}
    weights = route(**arguments, ids=ints([ids]), device="reference").weights
    subject = Subject("reference", get_backend("reference"), lambda call: None)
    compare.check_routing(subject, weights, ints([ids]), arguments)


@pytest.mark.parametrize(
    ("logits", "ids", "options"),
    [
        ([1, 1 + 1e-6, 0], [0], {}),
        ([1, 1 + 1e-6, 0], [0, 1], {}),
        ([30.0, 40.0, 0], [0], {"score": "sigmoid"}),
        ([1, 1, 1 + 1e-6], [0, 1, 2], {}),
        ([1, 0, 1 + 1e-6, 0], [0, 1], {"groups": Groups(2, 1)}),
    ],
)
def test_a_near_tie_may_go_either_way(logits, ids, options):
    judge(logits, ids, **options)


@pytest.mark.parametrize(
    ("logits", "ids", "options"),
    [
        ([1, 1.001, 0], [0], {}),
        ([1.0, 1.0, 0], [1], {}),
        ([1.0, 1.0, 0], [1, 0], {}),
        ([1, 1 + 1e-6, 0], [1, 1], {}),
        ([1, 0, 1.001, 0], [0, 1], {"groups": Groups(2, 1)}),
    ],
)
def test_a_clear_gap_a_true_tie_or_a_repeat_may_not(logits, ids, options):
    with pytest.raises(AssertionError, match=r"result\.ids differs"):
        judge(logits, ids, **options)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.float32, 2e-5)])
def test_one_small_bad_row_is_not_hidden_by_large_good_ones(dtype, bound):
    expected = torch.tensor([[1e6], [1e-3], [0]], dtype=torch.float64)
    bounds.assert_rows(expected * (1 + 0.9 * bound), expected, dtype)
    with pytest.raises(AssertionError, match="in row 1"):
        bounds.assert_rows(expected * torch.tensor([[1], [1 + 1.1 * bound], [1]]), expected, dtype)
    with pytest.raises(AssertionError, match="in row 2"):
        bounds.assert_rows(expected + 1e-30, expected, dtype)


@pytest.mark.parametrize(("got", "expected"), [(torch.nan, 1), (1, torch.nan), (1, torch.inf), (-torch.inf, torch.inf)])
def test_no_bound_lets_nan_or_infinity_through(got, expected):
    got, expected = torch.tensor([[got]]).float(), torch.tensor([[expected]]).double()
    for check in (
        bounds.assert_equal,
        bounds.assert_near,
        lambda *pair: bounds.assert_sums(*pair, expected.abs()),
        lambda *pair: bounds.assert_rows(*pair, torch.bfloat16),
    ):
        with pytest.raises(AssertionError, match="worst element"):
            check(got, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fenced_input_keeps_its_values_strides_and_misalignment(layout):
    values = torch.randn(2, 3, 5)
    strided = LAYOUTS[layout](values)
    placed = Fences().place("x", strided, torch.device("cpu"))
    assert torch.equal(placed, values)
    assert not placed.is_contiguous()
    assert (placed.stride(), placed.data_ptr() % 64) == (strided.stride(), strided.data_ptr() % 64)
