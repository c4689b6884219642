"""Moving and combining rows across the range of each type."""

import pytest
import torch

from moe_hal import combine, permute
from moe_hal.conformance.kit import bounds, compare, estimates, hostile, inputs, kernel_calls
from moe_hal.conformance.kit.estimates import exact
from moe_hal.conformance.kit.shapes import standard
from moe_hal.conformance.kit.subject import Subject

FP32 = torch.float32
HIDDEN = 43


@pytest.mark.parametrize("tokens", [1, 9])
def test_hostile_rows_are_moved_bit_for_bit(subject: Subject, tokens: int, dtype: torch.dtype) -> None:
    values = torch.cat((hostile.ladder(dtype), torch.tensor([0, torch.inf])))
    x = hostile.dealt(torch.cat((values, -values)), tokens, HIDDEN).to(dtype)
    ids = inputs.routed_ids(tokens, 4, 2)
    order = ids.flatten().argsort(stable=True).int()
    gathered = subject.run(kernel_calls.gather_rows, x=x, routes=order, top_k=2)
    for moved in (gathered, subject.run(permute, x=x, ids=ids, num_experts=4)[0]):
        bounds.assert_same_bits(moved, x[order // 2], "a row and its copy")


@pytest.mark.parametrize("top_k", [1, 10, standard(40)])
def test_hostile_combine(subject: Subject, top_k: int, dtype: torch.dtype) -> None:
    """Each token's rows are the partners of its weights."""
    sizes = torch.cat((hostile.ladder(FP32), hostile.ladder(dtype), hostile.ones(4)))
    weights = hostile.within(hostile.dealt(sizes, 48 // top_k + 1, top_k), FP32)
    rows = hostile.within(hostile.partners(weights[:, None], hostile.sum_sizes(dtype, top_k), HIDDEN).mT, dtype)
    slots = torch.arange(weights.numel(), dtype=torch.int32).view(-1, top_k)
    result = subject.run(combine, rows=rows.flatten(0, 1), slots=slots, weights=weights)
    estimates.sum_of_products(exact(weights[:, None]), exact(rows)).check(result)


def test_hostile_combine_without_weights(subject: Subject, dtype: torch.dtype) -> None:
    rows = hostile.within(hostile.dealt(hostile.ladder(dtype), HIDDEN).expand(4, 2, HIDDEN), dtype)
    result = subject.run(combine, rows=rows.flatten(0, 1), slots=torch.arange(8, dtype=torch.int32).view(4, 2))
    estimates.sum_of_products(exact(torch.ones(4, 1, 2)), exact(rows)).check(result)


def test_hostile_zero_weight_hides_no_nan(subject: Subject, dtype: torch.dtype) -> None:
    """Only -1 drops a route. A weight of 0 multiplies like any other."""
    rows, weights = torch.tensor([[torch.nan, torch.inf, 1]], dtype=dtype), torch.zeros(1, 1)
    compare.exactly(subject, combine, rows=rows, slots=inputs.ints([[0]]), weights=weights)


def test_hostile_combine_gradient(subject: Subject, dtype: torch.dtype) -> None:
    """A token's upstream gradient is the partner of its weight, and its row is the partner of that."""
    weights = hostile.within(hostile.dealt(hostile.ladder(FP32), 20, 1), FP32)
    upstream = hostile.within(hostile.partners(weights[:, None], hostile.ladder(dtype)[2:-1], HIDDEN).mT, dtype)
    rows = hostile.within(hostile.partners(upstream, hostile.ladder(FP32)[4:7], 1), dtype)
    arguments = {"rows": rows[:, 0], "slots": torch.arange(20, dtype=torch.int32)[:, None], "weights": weights}
    grads = subject.run(compare.gradients(combine, "rows", "weights"), **arguments, upstream=upstream[:, 0])
    estimates.sum_of_products(exact(weights[:, None]), exact(upstream)).check(grads["grad_rows"], "grad_rows")
    estimates.sum_of_products(exact(upstream), exact(rows.mT)).check(grads["grad_weights"], "grad_weights")
