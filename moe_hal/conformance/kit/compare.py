"""Runs one call on the backend and on the oracle, and holds the two to the bound for that kind of result."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moe_hal
from moe_hal.conformance.kit import bounds
from moe_hal.conformance.kit.inputs import Arguments
from moe_hal.conformance.kit.subject import Operator, Subject
from moe_hal.conformance.kit.trees import map_floats, named_tensors
from moe_hal.reference import formulas

# Biased scores this close, relative to the size of their terms, may come out in either order in fp32.
NEAR_TIE = 1e-5


def exactly(subject: Subject, operator: Operator, **arguments: Any) -> None:
    """For indices, and for floats that are only moved."""
    bounds.assert_all_equal(subject.run(operator, **arguments), subject.oracle(operator, **arguments))


def as_sums(subject: Subject, operator: Operator, **arguments: Any) -> None:
    """For results that are each one sum of products of the inputs."""
    got = named_tensors(subject.run(operator, **arguments), "result")
    expected = named_tensors(subject.oracle(operator, **arguments), "result")
    magnitudes = named_tensors(subject.oracle(operator, **map_floats(Tensor.abs, arguments)), "result")
    for name in got:
        bounds.assert_sums(got[name], expected[name], magnitudes[name], name)


def by_rows(subject: Subject, operator: Operator, **arguments: Any) -> None:
    """For chains of GEMMs and for quantised weights. The first argument's type sets the bound."""
    dtype = next(iter(named_tensors(arguments).values())).dtype
    got = named_tensors(subject.run(operator, **arguments), "result")
    expected = named_tensors(subject.oracle(operator, **arguments), "result")
    for name, tensor in got.items():
        if tensor.ndim > 1 and not name.endswith(("weights", "logits", "router")):
            bounds.assert_rows(tensor, expected[name], dtype, name)
        else:
            # A routing gradient has so few terms to a row that they can cancel, so all its rows count as one.
            bounds.assert_rows(tensor.reshape(1, -1), expected[name].reshape(1, -1), dtype, name)


def routing(subject: Subject, **arguments: Any) -> None:
    """For `route`."""
    weights, ids = subject.run(moe_hal.route, **arguments)
    check_routing(subject, weights, ids, arguments)


def check_routing(subject: Subject, weights: Tensor, ids: Tensor, arguments: Arguments) -> None:
    """The ids are the oracle's, but for near-ties. The weights are the oracle's for the ids that were chosen."""
    check_ids(subject, ids, arguments)
    replay = arguments | {"ids": ids, "balanced": False}
    bounds.assert_near(weights, subject.oracle(moe_hal.route, **replay).weights, name="result.weights")


def check_ids(subject: Subject, ids: Tensor, arguments: Arguments, underflow: float = 0.0) -> None:
    """A score below `underflow` may count as 0."""
    expected = subject.oracle(moe_hal.route, **arguments).ids
    logits, bias = arguments["logits"].double(), arguments.get("bias")
    scores = formulas.scores(logits, arguments.get("score", "softmax"))
    choice, size = (scores, scores) if bias is None else (scores + bias, scores + bias.abs())
    size = size + torch.where(scores < underflow, scores / NEAR_TIE, 0)

    valid = (ids >= 0) & (ids < logits.shape[1]) & (expected >= 0)
    repeated = (ids[:, :, None] == ids[:, None, :]).sum(2) > 1
    chosen = torch.where(valid, ids, 0)
    gap = (formulas.pick(choice, chosen) - formulas.pick(choice, expected)).abs()
    near = gap <= NEAR_TIE * (formulas.pick(size, chosen) + formulas.pick(size, expected))
    # Equal inputs give equal scores in any arithmetic. That is a true tie, which the lower id must win.
    tied = (gap == 0) & (formulas.pick(logits, chosen) == formulas.pick(logits, expected))
    beaten = tied & (ids > expected) & ~_chosen_earlier(expected, ids)
    excused = (near & ~beaten) | _groups_nearly_tie(choice, size, arguments.get("groups"))
    if (replayed := arguments.get("ids")) is not None:
        excused &= (replayed < 0).all(1, keepdim=True)
    bounds.assert_equal(ids, torch.where(valid & ~repeated & excused, ids, expected), "result.ids")


def gradients(operator: Operator, *wanted: str) -> Operator:
    """An operator that gives the gradients of `operator`'s first result, for the argument `upstream`."""
    return partial(_gradients, operator, wanted)


def _gradients(operator: Operator, wanted: Sequence[str], upstream: Tensor, **arguments: Any) -> dict[str, Tensor]:
    leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
    result = operator(**arguments | leaves)
    found = torch.autograd.grad(result[0] if isinstance(result, tuple) else result, list(leaves.values()), upstream)
    return {f"grad_{name}": grad for name, grad in zip(wanted, found, strict=True)}


def _chosen_earlier(wanted: Tensor, ids: Tensor) -> Tensor:
    """Whether wanted[t, k] is among ids[t, :k]."""
    return (wanted[:, :, None] == ids[:, None, :]).tril(-1).any(2)


def _groups_nearly_tie(choice: Tensor, size: Tensor, groups: moe_hal.Groups | None) -> Tensor:
    """[T, 1]: whether the last group that is kept and the first that is not could change places."""
    if groups is None or groups.keep == groups.count:
        return torch.zeros(len(choice), 1, dtype=torch.bool)
    ranked = choice.unflatten(1, (groups.count, -1)).topk(groups.best).values.sum(2).sort(descending=True).values
    gap: Tensor = ranked[:, groups.keep - 1] - ranked[:, groups.keep]
    return (gap <= 2 * NEAR_TIE * groups.best * size.amax(1))[:, None]
