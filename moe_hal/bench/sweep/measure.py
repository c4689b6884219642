"""Checks and times the sweep's cells."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from statistics import median

from torch import Tensor

from moe_hal.backend.selection import get_backend
from moe_hal.bench.checking import Probe
from moe_hal.bench.contenders import Contender, ours
from moe_hal.bench.inputs import DTYPE_NAMES, Batch, Experts, random_experts, random_normal, route_randomly
from moe_hal.bench.limits import Limits, cache_evictor
from moe_hal.bench.presets import Layer
from moe_hal.bench.sweep.plan import Call, Family, SweepSettings, Variant, most_chosen, plan_sweep, timed_part
from moe_hal.bench.timing import Progress, Spread, interleave, spread, time_call

_REHEARSAL_WIDTH = 256  # The narrowest that every group size takes.


@dataclass(frozen=True)
class SweepResult:
    """One cell. The times are those of `timed_tokens` tokens among `timed_experts` experts.

    Attributes:
        weights: The format, with the shape of its scales and its layout.
        memory_seconds: The bytes of weights that a call must move, over the machine's read bandwidth.
        arithmetic_seconds: Its operations over the backend's peak, if the backend can tell.
        over_limit: The median time over the larger of those two.
        over_usual: The median time over that of the format's usual cell, which took turns with it. None for that one.
    """

    preset: str
    format: str
    weights: str
    dtype: str
    tokens: int
    backward: bool
    quantize_activations: bool
    timed_tokens: int
    timed_experts: int
    seconds: Spread
    memory_seconds: float
    arithmetic_seconds: float | None
    over_limit: float
    over_usual: float | None


def bench_sweep(settings: SweepSettings, progress: Progress = lambda _: None) -> Iterator[list[SweepResult]]:
    """Gives the cells that took turns with each other, as soon as they are measured.

    Raises:
        ValueError: The settings do not suit a layer, or a result is wrong.
    """
    families = plan_sweep(settings)
    done, total = 0, sum(len(family.variants) * len(family.calls) for family in families)
    backend = get_backend(settings.device)
    evict = cache_evictor(backend.device)
    for preset, on_one_layer in groupby(families, lambda family: family.preset):
        progress(f"{preset}: measuring the machine's limits")
        limits = Limits(backend)
        for family in on_one_layer:
            timer = _FamilyTimer(settings, family, limits, evict)
            for call in family.calls:
                stage = f"{preset}, {family.variants[0].storage.format}, {_describe(call)}"
                progress(f"{done} of {total} cells done; {stage}")
                try:
                    yield timer.measure(call)
                except ValueError as error:
                    raise ValueError(f"{stage}: {error}") from error
                done += len(family.variants)
            del timer  # Frees its weights before the next ones are filled.


def _describe(call: Call) -> str:
    options = ["backward"] * call.backward + ["quantised activations"] * call.quantize_activations
    return ", ".join([f"T={call.tokens}", *options])


class _FamilyTimer:
    """Holds one family's weights, and the reference's results for them."""

    def __init__(self, settings: SweepSettings, family: Family, limits: Limits, evict: Callable[[], object]) -> None:
        self._settings, self._family, self._limits, self._evict = settings, family, limits, evict
        self._device = get_backend(settings.device).device
        reached = max(most_chosen(*timed_part(family.layer, call.tokens)) for call in family.calls)
        layer = replace(family.layer, experts=reached)
        self._experts = {variant: random_experts(layer, *variant, self._device) for variant in family.variants}
        self._probes: dict[tuple[Variant, bool], Probe] = {}

    def measure(self, call: Call) -> list[SweepResult]:
        settings, variants = self._settings, self._family.variants
        layer, tokens = timed_part(self._family.layer, call.tokens)
        count = most_chosen(layer, tokens)
        inputs = {variant: self._inputs(variant, tokens, call.backward) for variant in variants}
        contenders = {variant: self._contender(variant, call, count) for variant in variants}
        for variant, contender in contenders.items():  # This is the warm-up too.
            self._probe(variant, call.backward).check(contender, self._routed(inputs[variant][0], layer))
        rehearsals = {variant: self._rehearsal(variant, call) for variant in variants}

        seconds: dict[Variant, list[float]] = {variant: [] for variant in variants}
        moved: dict[Variant, list[float]] = {variant: [] for variant in variants}
        for _, variant in interleave(variants, settings.rounds, settings.seconds):
            contender, (x, upstream) = contenders[variant], inputs[variant]
            batch = contender.prepare(self._routed(x, layer))
            self._evict()
            rehearsals[variant]()
            seconds[variant].append(time_call(partial(contender.run, batch, upstream), self._device))
            moved[variant].append(contender.weight_bytes(batch, call.backward))
        return [self._result(each, call, contenders[each], seconds, median(moved[each])) for each in variants]

    def _result(
        self, variant: Variant, call: Call, contender: Contender, seconds: dict[Variant, list[float]], moved: float
    ) -> SweepResult:
        layer, tokens = timed_part(self._family.layer, call.tokens)
        usual, typical = self._family.variants[0], median(seconds[variant])
        peak = self._limits.peak(contender, variant.dtype, call.backward)
        memory = moved / self._limits.read_bandwidth
        arithmetic = None if peak is None else contender.passes(call.backward) * layer.flops(tokens) / peak
        return SweepResult(
            preset=self._family.preset,
            format=variant.storage.format,
            weights=str(variant.storage),
            dtype=DTYPE_NAMES[variant.dtype],
            **call._asdict(),
            timed_tokens=tokens,
            timed_experts=layer.experts,
            seconds=spread(seconds[variant]),
            memory_seconds=memory,
            arithmetic_seconds=arithmetic,
            over_limit=typical / max(memory, arithmetic or 0),
            over_usual=None if variant == usual else typical / median(seconds[usual]),
        )

    def _inputs(self, variant: Variant, tokens: int, backward: bool) -> tuple[Tensor, Tensor | None]:
        draw = partial(random_normal, (tokens, self._family.layer.hidden), variant.dtype, self._device)
        return draw(), draw() if backward else None

    def _routed(self, x: Tensor, layer: Layer) -> Batch:
        """Numbers the chosen experts from 0, so that the others need no weights."""
        batch = route_randomly(x, layer, self._settings.skewed)
        return batch._replace(ids=batch.ids.unique(return_inverse=True)[1])

    def _first_experts(self, variant: Variant, count: int, backward: bool) -> Experts:
        experts = self._experts[variant].first(count)
        return experts.trainable() if backward else experts

    def _contender(self, variant: Variant, call: Call, count: int) -> Contender:
        experts = self._first_experts(variant, count, call.backward)
        return ours(self._family.layer, variant.storage, experts, self._settings.device, call.quantize_activations)

    def _rehearsal(self, variant: Variant, call: Call) -> Callable[[], object]:
        """One token through one tiny expert, which brings the code back into the cache, but not the weights."""
        layer = replace(self._family.layer, hidden=_REHEARSAL_WIDTH, width=_REHEARSAL_WIDTH, experts=1, top_k=1)
        experts = random_experts(layer, *variant, self._device)
        contender = ours(layer, variant.storage, experts, self._settings.device, call.quantize_activations)
        x = random_normal((1, layer.hidden), variant.dtype, self._device)
        return partial(contender.run, contender.prepare(route_randomly(x, layer)), x if call.backward else None)

    def _probe(self, variant: Variant, backward: bool) -> Probe:
        if (variant, backward) not in self._probes:
            layer = self._family.layer
            experts = self._first_experts(variant, layer.top_k, backward)
            x, upstream = self._inputs(variant, 1, backward)
            self._probes[variant, backward] = Probe(layer, variant.storage, experts, x, upstream)
        return self._probes[variant, backward]
