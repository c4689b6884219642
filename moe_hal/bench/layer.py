"""Times one layer of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from moe_hal.backend.selection import get_backend
from moe_hal.bench.checking import check_contenders
from moe_hal.bench.contenders import OURS, Contender, label, ours
from moe_hal.bench.inputs import check_format, random_experts, random_normal, route_randomly
from moe_hal.bench.limits import Baselines, arithmetic_peak, baselines, read_bandwidth
from moe_hal.bench.memory import saved_for_backward
from moe_hal.bench.peers import peer_contenders
from moe_hal.bench.presets import Layer
from moe_hal.bench.timing import Progress, Spread, interleave, settle, spread, time_call


@dataclass(frozen=True)
class LayerSettings:
    """What to time.

    Attributes:
        formats: Weight formats to time beside dense weights.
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
    group_size: int = 32
    rounds: int = 5
    seconds: float = 2.0
    peers: Sequence[str] = ()
    skewed: bool = False


@dataclass(frozen=True)
class LayerResult:
    """One contender at one token count.

    Attributes:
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
    seconds: Spread
    speedups: dict[str, float]
    bytes_per_second: float
    flops_per_second: float
    read_bandwidth: float
    peak_flops_per_second: float | None
    saved_bytes: int | None
    baselines: Baselines | None

    @property
    def label(self) -> str:
        return label(self.contender, self.format)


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
    layer, formats = settings.layer, dict.fromkeys(("dense", *settings.formats))
    for format in formats:
        check_format(layer, format, settings.group_size)
    experts = {format: random_experts(layer, format, settings.group_size, settings.dtype, device) for format in formats}
    # Quantised weights get no gradient, so beside them dense ones get none either.
    if settings.backward and len(formats) == 1:
        for weight in experts["dense"][:2]:
            assert isinstance(weight, Tensor)
            weight.requires_grad_()
    contenders = []
    for format, weights in experts.items():
        contenders.append(ours(layer, format, weights, settings.device))
        contenders += peer_contenders(settings.peers, layer, format, weights, settings.dtype, settings.backward)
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
    for number, contender in interleave(contenders, settings.rounds, settings.seconds):
        progress(f"T={tokens}: round {number}, {contender}")
        # Even within a round: a contender must not find its experts in the cache, left there by the one before.
        rehearsal, batch = (contender.prepare(route_randomly(x, layer, settings.skewed)) for _ in range(2))
        settle(partial(contender.run, rehearsal, upstream), device, min(seconds[contender], default=0))
        seconds[contender].append(time_call(partial(contender.run, batch, upstream), device))
        moved[contender].append(_weight_bytes(contender, len(batch.ids.unique()) / layer.experts, settings.backward))

    progress(f"T={tokens}: measuring the machine's limits")
    bandwidth, peak = read_bandwidth(device), arithmetic_peak(get_backend(settings.device), settings.dtype)
    plain = None if device.type == "cpu" else baselines(layer, tokens, settings.dtype, device)
    for contender in contenders:
        typical = median(seconds[contender])
        rivals = [other for other in contenders if _is_compared_with(contender, other)]
        passes = 1 + settings.backward + _trains(contender)
        yield LayerResult(
            tokens=tokens,
            contender=contender.name,
            format=contender.format,
            seconds=spread(seconds[contender]),
            speedups={str(rival): median(seconds[rival]) / typical for rival in rivals},
            bytes_per_second=median(moved[contender]) / typical,
            flops_per_second=passes * layer.flops(tokens) / typical,
            read_bandwidth=bandwidth,
            peak_flops_per_second=peak,
            saved_bytes=saved_for_backward(contender, route_randomly(x, layer)) if settings.backward else None,
            baselines=plain,
        )


def _is_compared_with(contender: Contender, other: Contender) -> bool:
    """Each of our formats meets the peers that read it, and our own dense weights."""
    if contender.name != OURS or other is contender:
        return False
    return other.format == ("dense" if other.name == OURS else contender.format)


def _trains(contender: Contender) -> bool:
    return any(tensor.requires_grad for tensor in contender.experts.tensors())


def _weight_bytes(contender: Contender, share_of_experts: float, backward: bool) -> float:
    """The chosen experts are read once each way, and every expert's gradient is written."""
    return contender.experts.nbytes * (share_of_experts * (1 + backward) + _trains(contender))
