"""Times one layer of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from moe_hal.backend.selection import get_backend
from moe_hal.bench.checking import check_contenders
from moe_hal.bench.contenders import OURS, Contender, activation_choices, label, ours
from moe_hal.bench.graphs import can_capture, time_replays, varied_batches
from moe_hal.bench.inputs import DTYPE_NAMES, Batch, random_experts, random_normal, route_randomly
from moe_hal.bench.limits import Baselines, Limits, baselines
from moe_hal.bench.memory import saved_for_backward
from moe_hal.bench.peers import onnxruntime, peer_contenders
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage, usual_storage
from moe_hal.bench.timing import Progress, Spread, interleave, settle, spread, time_call


@dataclass(frozen=True)
class LayerSettings:
    """What to time.

    Attributes:
        formats: Weight formats to time beside dense weights.
        group_sizes: int4 is timed in groups of each.
        quantize_activations: Time quantised weights with that option too.
        peers: The other libraries to time, by name.
        skewed: Route unevenly.
        rounds: The fewest timed calls of each contender at each token count.
        seconds: More rounds are run until this much time has gone on a token count.
    """

    layer: Layer
    tokens: Sequence[int]
    dtype: torch.dtype = torch.bfloat16
    device: str | None = None
    backward: bool = False
    formats: Sequence[str] = ()
    group_sizes: Sequence[int] = (32,)
    quantize_activations: bool = False
    rounds: int = 5
    seconds: float = 2.0
    peers: Sequence[str] = ()
    skewed: bool = False

    @property
    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(usual_storage(format, size) for format in self.formats for size in self.group_sizes))


@dataclass(frozen=True)
class LayerResult:
    """One contender at one token count.

    Attributes:
        weights: The format, with the shape of its scales.
        activations: The type of the input, and whether it is rounded.
        is_yardstick: Every one of our rows is compared with it.
        replayed_seconds: Of one of our forward calls in a graph, where the device has those. It leaves the host out.
        speedups: For our rows, how many times as fast this is as each contender that it is compared with.
        bytes_per_second: Counts only the weights that a call must read and the weight gradients that it must write.
        read_bandwidth: The machine's, in bytes per second, measured just after these calls.
        peak_flops_per_second: The backend's arithmetic limit, measured then too, if it can tell.
        saved_bytes: What the forward call keeps for backward, the weights excluded.
        baselines: On an accelerator, a plain copy and a dense matmul, also measured just after these calls.
    """

    tokens: int
    contender: str
    format: str
    weights: str
    activations: str
    is_yardstick: bool
    seconds: Spread
    replayed_seconds: Spread | None
    speedups: dict[str, float]
    bytes_per_second: float
    flops_per_second: float
    read_bandwidth: float
    peak_flops_per_second: float | None
    saved_bytes: int | None
    baselines: Baselines | None

    @property
    def label(self) -> str:
        return label(self.contender, self.weights)


def bench_layer(settings: LayerSettings, progress: Progress = lambda _: None) -> list[LayerResult]:
    """A result for each token count and contender.

    Raises:
        ValueError: The settings do not suit the layer, or a contender gives a wrong result.
    """
    device = get_backend(settings.device).device
    progress("filling the weights")
    contenders = _contenders(settings, device)
    return [row for tokens in settings.tokens for row in _bench_tokens(settings, contenders, tokens, device, progress)]


def _contenders(settings: LayerSettings, device: torch.device) -> list[Contender]:
    layer, storages = settings.layer, dict.fromkeys((Storage(), *settings.storages))
    for storage in storages:
        storage.check(layer)
    contenders = []
    for storage in storages:
        experts = random_experts(layer, storage, settings.dtype, device)
        # Quantised weights get no gradient, so beside them dense ones get none either.
        if settings.backward and len(storages) == 1:
            experts = experts.trainable()
        for choice in activation_choices(storage.format, settings.device, settings.quantize_activations):
            contenders.append(ours(layer, storage, experts, settings.device, choice))
        contenders += peer_contenders(settings.peers, layer, storage, experts, settings.dtype, settings.backward)
    if "onnxruntime" in settings.peers and "int4" in settings.formats and not settings.backward:
        contenders += onnxruntime.fastest(layer, device)
    return contenders


def _bench_tokens(
    settings: LayerSettings, contenders: list[Contender], tokens: int, device: torch.device, progress: Progress
) -> Iterator[LayerResult]:
    layer = settings.layer
    x = random_normal((tokens, layer.hidden), settings.dtype, device)
    upstream = random_normal((tokens, layer.hidden), settings.dtype, device) if settings.backward else None
    progress(f"T={tokens}: checking results")
    check_contenders(contenders, layer, route_randomly(x, layer, settings.skewed), upstream)  # This is the warm-up too.

    seconds: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    moved: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for contender, batch, taken in timed_turns(settings, contenders, x, upstream, progress):
        seconds[contender].append(taken)
        moved[contender].append(contender.weight_bytes(batch, settings.backward))

    progress(f"T={tokens}: measuring the machine's limits")
    limits = Limits(get_backend(settings.device))
    plain = None if device.type == "cpu" else baselines(layer, tokens, settings.dtype, device)
    for contender in contenders:
        typical = median(seconds[contender])
        rivals = [other for other in contenders if _is_compared_with(contender, other)]
        yield LayerResult(
            tokens=tokens,
            contender=contender.name,
            format=contender.storage.format,
            weights=str(contender.storage),
            activations=_activations(contender, route_randomly(x[:1], layer)),
            is_yardstick=contender.is_yardstick,
            seconds=spread(seconds[contender]),
            replayed_seconds=_replayed(settings, contender, tokens, device),
            speedups={str(rival): median(seconds[rival]) / typical for rival in rivals},
            bytes_per_second=median(moved[contender]) / typical,
            flops_per_second=contender.passes(settings.backward) * layer.flops(tokens) / typical,
            read_bandwidth=limits.read_bandwidth,
            peak_flops_per_second=limits.peak(contender, settings.dtype, settings.backward),
            saved_bytes=saved_for_backward(contender, route_randomly(x, layer)) if settings.backward else None,
            baselines=plain,
        )


def _replayed(settings: LayerSettings, contender: Contender, tokens: int, device: torch.device) -> Spread | None:
    stood_in = get_backend(settings.device).dispatcher.stand_ins or settings.device == "reference"  # The host waits.
    if settings.backward or stood_in or not (contender.is_ours and can_capture(device)):
        return None
    batches = varied_batches(settings.layer, tokens, settings.dtype, device, settings.skewed)
    return time_replays(contender, batches, settings.rounds)


def timed_turns(
    settings: LayerSettings, contenders: list[Contender], x: Tensor, upstream: Tensor | None, progress: Progress
) -> Iterator[tuple[Contender, Batch, float]]:
    """Lets the contenders take turns, and gives each turn's contender, batch and seconds."""
    least: dict[Contender, float] = {}
    for number, contender in interleave(contenders, settings.rounds, settings.seconds):
        progress(f"T={len(x)}: round {number}, {contender}")
        # Even within a round: a contender must not find its experts in the cache, left there by the one before.
        rehearsal, batch = (contender.prepare(route_randomly(x, settings.layer, settings.skewed)) for _ in range(2))
        settle(partial(contender.run, rehearsal, upstream), x.device, least.get(contender, 0))
        taken = time_call(partial(contender.run, batch, upstream), x.device)
        least[contender] = min(least.get(contender, taken), taken)
        yield contender, batch, taken


def _is_compared_with(contender: Contender, other: Contender) -> bool:
    """Each of ours meets the yardstick, the peers that read its weights, and our own dense weights.

    With quantised activations, the last of these is our default on the same weights.
    """
    if not contender.is_ours or other is contender:
        return False
    if other.name == OURS:
        return other.storage == (contender.storage if contender.quantizes_activations else Storage())
    return other.is_yardstick or (not other.is_ours and other.storage == contender.storage)


def _activations(contender: Contender, batch: Batch) -> str:
    given = DTYPE_NAMES[contender.prepare(batch).x.dtype]
    return f"{given}, rounded to 8 bits" if contender.quantizes_activations else given
