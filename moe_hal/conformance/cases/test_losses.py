"""`aux_loss`, `router_probs` and `z_loss`."""

import math
from typing import Any

import pytest
import torch
from torch import Tensor

from moe_hal import aux_loss, count_tokens, route, router_probs, z_loss
from moe_hal.conformance.kit import compare
from moe_hal.conformance.kit.bounds import assert_equal, assert_near
from moe_hal.conformance.kit.inputs import LAYOUTS, dtype_name, ints, normal
from moe_hal.conformance.kit.shapes import standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.options import SCORES

COUNT_DTYPES = (torch.int16, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32)


def loss_arguments(tokens: int, experts: int, dtype: torch.dtype) -> dict[str, Any]:
    probs = normal(tokens, experts).softmax(1).to(dtype)
    return {"probs": probs, "tokens_per_expert": torch.randint(0, 30_000, (experts,)), "top_k": 1, "coeff": 0.01}


def balancing_loss(
    logits: Tensor, top_k: int, device: str, score: str = "softmax", mask: Tensor | None = None
) -> Tensor:
    ids = route(logits, top_k, score=score, mask=mask, device=device).ids
    probs = router_probs(logits, score=score, mask=mask, device=device)
    counts, total = count_tokens(ids, logits.shape[1], device=device), None if mask is None else mask.sum()
    return aux_loss(probs, counts, top_k=top_k, total_tokens=total, device=device)


@pytest.mark.parametrize(
    ("tokens", "experts"), [(1, 1), (7, 130), (300, 5), (2, 1025), standard(40, 4096), standard(8200, 128)]
)
def test_aux_loss_shapes(subject: Subject, tokens: int, experts: int, dtype: torch.dtype) -> None:
    compare.as_sums(subject, aux_loss, **loss_arguments(tokens, experts, dtype))


@pytest.mark.parametrize("count_dtype", COUNT_DTYPES, ids=dtype_name)
def test_aux_loss_count_types(subject: Subject, count_dtype: torch.dtype, dtype: torch.dtype) -> None:
    arguments = loss_arguments(9, 37, dtype)
    arguments["tokens_per_expert"] = arguments["tokens_per_expert"].to(count_dtype)
    compare.as_sums(subject, aux_loss, **arguments)


def test_aux_loss_counts_past_32_bits(subject: Subject) -> None:
    counts = torch.tensor([2**33, 2**32])
    loss = subject.run(aux_loss, probs=torch.tensor([[0.25, 0.75]]), tokens_per_expert=counts, top_k=1)
    assert_near(loss, 2.5 * 2**32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_aux_loss_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    arguments = loss_arguments(9, 37, dtype)
    strided = {name: LAYOUTS[layout](arguments[name]) for name in ("probs", "tokens_per_expert")}
    compare.as_sums(subject, aux_loss, **arguments | strided)


@pytest.mark.parametrize(("score", "expected"), [("softmax", 1.5), ("sigmoid", 1.2)])
def test_loss_definition(subject: Subject, score: str, expected: float) -> None:
    logits = torch.tensor([[0, math.log(3)], [9, 0]])
    loss = subject.run(balancing_loss, logits=logits[:1], top_k=1, score=score)
    assert (loss.dtype, loss.shape) == (torch.float32, ())
    assert_near(loss, expected)
    padded = subject.run(balancing_loss, logits=logits, top_k=1, score=score, mask=torch.tensor([True, False]))
    assert_near(padded, expected)
    assert_near(subject.run(balancing_loss, logits=torch.zeros(4, 8), top_k=2, score=score), 1.0)


@pytest.mark.parametrize("total", [8, torch.tensor([8])], ids=["int", "tensor"])
def test_aux_loss_with_counts_from_other_ranks(subject: Subject, total: int | Tensor) -> None:
    arguments = {"probs": torch.full((2, 4), 0.25), "tokens_per_expert": ints([4, 4, 4, 4]), "top_k": 2}
    assert_near(subject.run(aux_loss, **arguments, coeff=3.0, total_tokens=total), 0.75)


def test_aux_loss_leaves_padding_out_of_its_total(subject: Subject) -> None:
    probs = torch.tensor([[0.5, 0.5], [0, 0], [0.5, 0.5]])
    assert_near(subject.run(aux_loss, probs=probs, tokens_per_expert=ints([1, 1]), top_k=1), 1.0)


def test_aux_loss_sums_over_sequences(subject: Subject) -> None:
    """The first sequence is balanced and gives 1. The second sends all to one expert and gives 2."""
    probs = torch.tensor([[0.5, 0.5, 1, 0]] * 2)
    assert_near(subject.run(aux_loss, probs=probs, tokens_per_expert=ints([1, 1, 2, 0]), top_k=1, num_experts=2), 3.0)


def test_aux_loss_gradient(subject: Subject, dtype: torch.dtype) -> None:
    operator = compare.gradients(aux_loss, "probs")
    compare.as_sums(subject, operator, **loss_arguments(9, 37, dtype), upstream=torch.tensor(0.5))


@pytest.mark.parametrize("score", SCORES)
def test_router_probs(subject: Subject, score: str, dtype: torch.dtype) -> None:
    logits, mask = normal(4, 9, dtype=dtype), torch.tensor([True, False, True, True])
    logits[1], logits[2] = torch.nan, -200
    probs = subject.run(router_probs, logits=logits, score=score, mask=mask)
    assert_near(probs, subject.oracle(router_probs, logits=logits, score=score, mask=mask))
    assert_near(probs.sum(1), [1, 0, 1, 1], name="the rows' sums")


def test_z_loss(subject: Subject) -> None:
    logits, mask = torch.tensor([[0, math.log(3)], [torch.nan, 0], [0, 0]]), torch.tensor([True, False, True])
    assert_near(subject.run(z_loss, logits=logits, mask=mask), (math.log(4) ** 2 + math.log(2) ** 2) / 2)
    assert_equal(subject.run(z_loss, logits=logits, mask=torch.zeros_like(mask)), 0)
