"""Times calls on tensors so small that the cost is Python's, as it is when a GPU decodes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import moe_hal
from moe_hal.bench.contenders import activation_choices
from moe_hal.bench.layer import LayerSettings
from moe_hal.bench.operators import plain_route
from moe_hal.bench.timing import Progress, Spread, interleave, spread, time_call
from moe_hal.weights.formats import FORMATS

UNIT = "plain PyTorch's routing"

_HIDDEN, _WIDTH, _EXPERTS, _TOP_K = 32, 32, 8, 2  # The narrowest that every format takes.
_ROUTED_EXPERTS, _ROUTED_TOP_K = 128, 8
_CALLS_A_TURN = 50


@dataclass(frozen=True)
class OverheadResult:
    """One call's cost on one token: in seconds, and over that of `UNIT` in the same round."""

    call: str
    seconds: Spread
    units: Spread


@torch.no_grad()
def bench_overhead(settings: LayerSettings, progress: Progress = lambda _: None) -> list[OverheadResult]:
    place = moe_hal.get_backend(settings.device).device
    calls = _calls(settings, place)
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for number, name in interleave(list(calls), settings.rounds, settings.seconds):
        progress(f"round {number}")
        calls[name]()
        seconds[name].append(time_call(partial(_repeat, calls[name]), place) / _CALLS_A_TURN)
    return [
        OverheadResult(name, spread(times), spread([a / b for a, b in zip(times, seconds[UNIT], strict=True)]))
        for name, times in seconds.items()
    ]


def _calls(settings: LayerSettings, place: torch.device) -> dict[str, Callable[[], object]]:
    dtype, device = settings.dtype, settings.device
    logits = torch.randn(1, _ROUTED_EXPERTS, device=place)
    x = torch.randn(1, 1, _HIDDEN, dtype=dtype, device=place)
    weights, ids = moe_hal.route(logits[:, :_EXPERTS], _TOP_K, device=device)
    on: dict[str, Any] = {} if device is None else {"device": device}
    calls: dict[str, Callable[[], object]] = {
        UNIT: partial(plain_route, logits, _ROUTED_TOP_K),
        "route": partial(moe_hal.route, logits, _ROUTED_TOP_K, **on),
    }
    for format in FORMATS:
        for rounds in activation_choices(format, device, settings.quantize_activations):
            options: dict[str, Any] = {**on, "quantize_activations": True} if rounds else on
            layer = moe_hal.MoE(_HIDDEN, _WIDTH, _EXPERTS, _TOP_K, dtype=dtype, **options).to(place).eval()
            if format != "dense":
                layer.experts.quantize(format)
            w13, w2 = layer.experts.local("w13"), layer.experts.local("w2")
            kind = f"{format}, quantised activations" if rounds else format
            calls[f"fused_experts, {kind}"] = partial(moe_hal.fused_experts, x[0], w13, w2, weights, ids, **options)
            calls[f"MoE, {kind}"] = partial(layer, x)
    return calls


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(_CALLS_A_TURN):
        call()
