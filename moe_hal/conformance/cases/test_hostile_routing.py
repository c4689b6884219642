"""Ranking, `route` and `aux_loss` across the range of each type."""

import pytest
import torch
from torch import Tensor

from moe_hal import Groups, aux_loss, route
from moe_hal.conformance.kit import bounds, compare, estimates, hostile, kernel_calls
from moe_hal.conformance.kit.estimates import Estimate, exact
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, dtype_name, normal
from moe_hal.conformance.kit.subject import Subject
from moe_hal.options import SCORES
from moe_hal.reference import formulas

FP32 = torch.float32
LEAST_NORMAL = torch.finfo(FP32).tiny
EXPERTS = 12


def hostile_logits(dtype: torch.dtype) -> Tensor:
    """Rows of one size, ordinary rows with one outlier or far from 0, and rows of extreme values alone."""
    ladder = hostile.ladder(dtype)
    outliers = normal(4, EXPERTS).double()
    outliers[:, 5] = torch.cat((ladder[[-4, -1]], -ladder[[-4, -1]]))
    shifted = normal(8, EXPERTS) + torch.tensor([-1000, -150, -100, -85, -46, 0, 20, 90])[:, None]
    level = torch.tensor([1, -1, 0])[:, None] * ladder[-1].expand(EXPERTS)
    sized = hostile.within(ladder[[0, 4, 6, 7, 9], None].expand(-1, EXPERTS), dtype)
    lowest = -ladder[-1] * hostile.dealt(torch.linspace(0.5, 1, EXPERTS), 2, EXPERTS).double()
    return torch.cat([rows.to(dtype) for rows in (sized, outliers, shifted, level, lowest)])


def check_route(subject: Subject, logits: Tensor, score: str, **options: object) -> None:
    """A score may underflow, and then so does all that is made from it."""
    arguments = {"logits": logits, "score": score, **options}
    weights, ids = subject.run(route, **arguments)
    compare.check_ids(subject, ids, arguments, underflow=LEAST_NORMAL)
    expected = subject.oracle(route, **arguments | {"ids": ids}).weights
    underflows = formulas.pick(formulas.scores(logits.double(), score), ids) < LEAST_NORMAL
    error = torch.where(underflows, 1, bounds.ROW_BOUNDS[FP32]) * expected.abs()
    Estimate(expected, error).check(weights, "result.weights")


def test_hostile_select_topk(subject: Subject) -> None:
    """Every value has its nearest neighbour beside it, and all are ranked."""
    values = torch.cat((hostile.ladder(FP32), -hostile.ladder(FP32))).float()
    values = torch.cat((values, values.nextafter(torch.zeros(1)), torch.tensor([torch.inf, -torch.inf])))
    rows = torch.stack([hostile.dealt(values, len(values)) for _ in range(3)])
    compare.exactly(subject, kernel_calls.select_topk, values=rows, top_k=len(values))


@pytest.mark.every_dtype
@pytest.mark.parametrize("score", SCORES)
def test_hostile_logits(subject: Subject, score: str, dtype: torch.dtype) -> None:
    check_route(subject, hostile_logits(dtype), score, top_k=EXPERTS, renormalize=False, scale=-2.5)
    check_route(subject, hostile_logits(dtype), score, top_k=3)


@pytest.mark.parametrize("score", SCORES)
def test_hostile_routing_bias(subject: Subject, score: str, dtype: torch.dtype) -> None:
    """The smallest biases decide only among scores of 0."""
    sizes = torch.cat((hostile.ladder(FP32), hostile.largest(FP32) * torch.linspace(0.5, 0.9, 4).double()))
    bias = torch.cat((sizes, -sizes, torch.zeros(2))).float()
    logits = normal(3, len(bias), dtype=dtype)
    logits[0], logits[0, 0] = -hostile.largest(dtype), 0
    check_route(subject, logits, score, top_k=len(bias), bias=hostile.dealt(bias, len(bias)))


@pytest.mark.parametrize("size", [1e-40, 1e-20, 1e20, 1.5e38], ids=["subnormal", "tiny", "huge", "largest"])
def test_hostile_groups(subject: Subject, size: float) -> None:
    """The bias alone decides, with mixed signs and then all below 0."""
    logits, bias = torch.full((1, 32), -hostile.largest(FP32)), hostile.dealt(torch.linspace(-1, 1, 32), 32) * size
    for signed in (bias, -bias.abs()):
        check_route(subject, logits, "sigmoid", top_k=6, bias=signed, groups=Groups(8, 2))


@pytest.mark.parametrize("renormalize", [True, False], ids=["renormalized", "raw"])
def test_hostile_routing_scale(subject: Subject, renormalize: bool, dtype: torch.dtype) -> None:
    logits = normal(2, EXPERTS, dtype=dtype)
    for scale in (0.0, -1.0, 1e-35, 3e38, -3e38):
        check_route(subject, logits, "softmax", top_k=3, renormalize=renormalize, scale=scale)


@pytest.mark.parametrize("scale", [0.0, -2.5])
def test_hostile_routing_scale_gradient(subject: Subject, scale: float, dtype: torch.dtype) -> None:
    arguments = {
        "logits": normal(5, EXPERTS, dtype=dtype),
        "top_k": 3,
        "scale": scale,
        "ids": torch.arange(15).view(5, 3) % EXPERTS,
    }
    compare.by_rows(
        subject, compare.gradients(route, "logits"), **arguments, upstream=hostile.within(hostile.ones(5, 3), FP32)
    )


def check_aux_loss(subject: Subject, probs: Tensor, counts: Tensor, coeff: float) -> None:
    """With these options the loss is coeff · Σ probs · counts."""
    options = {"top_k": len(counts), "total_tokens": 1, "coeff": coeff}
    loss = subject.run(aux_loss, probs=probs, tokens_per_expert=counts, **options)
    total = estimates.sum_of_products(exact(probs.flatten()), exact(counts.repeat(len(probs))))
    Estimate(total.value * coeff, total.error * abs(coeff)).check(loss)


@pytest.mark.every_dtype
@pytest.mark.parametrize("count_dtype", [*FLOAT_DTYPES, torch.int16, torch.int32, torch.int64], ids=dtype_name)
def test_hostile_aux_loss(subject: Subject, count_dtype: torch.dtype, dtype: torch.dtype) -> None:
    """Each column has one value, so that no column's own sum overflows."""
    if count_dtype.is_floating_point:
        counts = hostile.within(hostile.dealt(hostile.ladder(count_dtype), 80), count_dtype)
    else:
        limits = torch.iinfo(count_dtype)
        counts = hostile.dealt(torch.tensor([limits.min, -3, 0, 1, limits.max // 3, limits.max]), 80).to(count_dtype)
    owners = torch.arange(80) % 3 == torch.arange(3)[:, None]
    for total, coeff in ((2.0**-15, -0.01), (2.0**8, 3.0), (1e36, 2e-38), (1e-30, -3e38), (2.0**-9, 3e38)):
        sizes = hostile.partner(counts[None], hostile.ones(1) * total)
        check_aux_loss(subject, hostile.within(torch.where(owners, sizes, 0), dtype), counts, coeff)


def test_hostile_aux_loss_coefficients(subject: Subject, dtype: torch.dtype) -> None:
    for coeff in (0.0, -1.0):
        arguments = {"probs": normal(3, 5, dtype=dtype), "tokens_per_expert": normal(5)}
        check_aux_loss(subject, arguments["probs"], arguments["tokens_per_expert"], coeff)
        operator, upstream = compare.gradients(aux_loss, "probs"), torch.tensor(-3.0)
        compare.by_rows(subject, operator, **arguments, top_k=2, coeff=coeff, upstream=upstream)
