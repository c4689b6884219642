"""Checks every contender's results, so that no wrong kernel is ever timed."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_hal.bench.contenders import Contender, ours
from moe_hal.bench.inputs import Batch, Experts, route_randomly
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage

# Bounds on one row's relative error. They leave room for peers that round after every step.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# Of some thousand rows, int8 activations move the worst output by 3% and the worst gradient by 5%. With FP8 weights
# they are rounded to e4m3, which moves those by 11% and 23%.
_INT8_TOLERANCE = 0.08
_E4M3_TOLERANCE = 0.3
_SAMPLED_TOKENS = 3


def check_contenders(contenders: list[Contender], layer: Layer, batch: Batch, upstream: Tensor | None) -> None:
    """Compares a few tokens with the reference, which is too slow for more, and all else with the other contenders.

    Raises:
        ValueError: A result is wrong.
    """
    for weights in dict.fromkeys(id(contender.experts) for contender in contenders):
        alike = [contender for contender in contenders if id(contender.experts) == weights]
        # A sample cannot give the gradients of the experts' weights.
        frozen = Experts._make(part.detach() if isinstance(part, Tensor) else part for part in alike[0].experts)
        check_alike(alike, ours(layer, alike[0].storage, frozen, "reference"), batch, upstream)


def check_alike(
    contenders: list[Contender],
    reference: Contender,
    batch: Batch,
    upstream: Tensor | None,
    tokens: int = _SAMPLED_TOKENS,
) -> None:
    """`check_contenders` for those that compute the same as `reference`, which takes a sample of so many `tokens`."""
    (first, *others), sample = contenders, _sample(batch, tokens)
    if upstream is not None and reference.trains:
        # With no gradient from the other rows, that of the weights is the sample's.
        upstream = torch.zeros_like(upstream).index_put_((sample,), upstream[sample])
    results = first.run(first.prepare(batch), upstream)
    some = Batch._make(tensor[sample] for tensor in batch), None if upstream is None else upstream[sample]
    expected = {name: rows for name, rows in reference.run(*some).items() if name not in reference.factors}
    found = {name: results[name] if name in Experts._fields else results[name][sample] for name in expected}
    _compare(first, found, "the reference", expected)
    _check_finite(first, results)
    for other in others:
        _compare(other, other.run(other.prepare(batch), upstream), str(first), results)


class Probe:
    """One token for the first K experts, with the reference's results, which then check batches of any size."""

    def __init__(self, layer: Layer, storage: Storage, experts: Experts, x: Tensor, upstream: Tensor | None) -> None:
        self._token = route_randomly(x, replace(layer, experts=layer.top_k))
        self._upstream = upstream
        self._expected = ours(layer, storage, experts, "reference").run(self._token, upstream)

    def check(self, contender: Contender, batch: Batch) -> None:
        """Puts the token in a few rows of the batch. The contender's first K experts must be the probe's.

        Raises:
            ValueError: A result is wrong.
        """
        sample = _sample(batch)
        batch = Batch._make(rows.index_put((sample,), row) for rows, row in zip(batch, self._token, strict=True))
        # With no gradient from the other rows, that of the weights is a multiple of the token's.
        upstream = None if self._upstream is None else torch.zeros_like(batch.x).index_put_((sample,), self._upstream)
        results = contender.run(contender.prepare(batch), upstream)
        found, expected = {}, {}
        for name, values in self._expected.items():
            if name in Experts._fields:
                found[name], expected[name] = results[name][: len(values)] / len(sample), values
            else:
                found[name], expected[name] = results[name][sample], values.expand(len(sample), -1)
        _compare(contender, found, "the reference", expected)
        _check_finite(contender, results)


def _sample(batch: Batch, tokens: int = _SAMPLED_TOKENS) -> Tensor:
    rows: Tensor = torch.linspace(0, len(batch.x) - 1, tokens, device=batch.x.device).long().unique()
    return rows


def _check_finite(contender: Contender, results: dict[str, Tensor]) -> None:
    if not results["output"].isfinite().all():
        raise ValueError(f"{contender} gives an output that is not finite, so it was not timed")


def _compare(contender: Contender, found: dict[str, Tensor], other: str, expected: dict[str, Tensor]) -> None:
    for name, values in expected.items():
        # A routing weight's gradient is an output row's dot product with a random one. It can be near 0 by chance,
        # while its rounding error still goes by the size of that row.
        least = expected["output"].float().norm(dim=1).mean().item() if name == "weights" else 0
        error = _worst_row_error(found[name], values, least)
        tolerance = _tolerance(contender, expected["output"].dtype)
        if not error <= tolerance:
            what = "output" if name == "output" else f"gradient of {name}"
            raise ValueError(
                f"{contender} and {other} differ in the {what}, by {error:.2g} of a row's size "
                f"where {tolerance} is allowed, so it was not timed"
            )


def _tolerance(contender: Contender, dtype: torch.dtype) -> float:
    if not contender.quantizes_activations:
        return _TOLERANCES[dtype]
    return _E4M3_TOLERANCE if contender.storage.format == "fp8" else _INT8_TOLERANCE


def _worst_row_error(found: Tensor, expected: Tensor, least: float) -> float:
    """Judges each row by its own size. A row that cancelled is judged by the average row's, or by `least`."""
    # In pieces, so that a weight's gradient is never widened whole.
    step = max(1, 2**24 // expected[0].numel())
    pairs = list(zip(found.split(step), expected.split(step), strict=True))
    errors = torch.cat([(a.float() - b.float()).flatten(1).norm(dim=1) for a, b in pairs])
    sizes = torch.cat([b.float().flatten(1).norm(dim=1) for _, b in pairs])
    return (errors / sizes.clamp(min=max(sizes.mean().item(), least))).max().item()
