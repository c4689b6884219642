"""Times a run of calls, eagerly or as a replayed graph. When a GPU decodes, one eager call would time Python."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_hal.bench.contenders import Contender
from moe_hal.bench.inputs import Batch, random_normal, route_randomly
from moe_hal.bench.presets import Layer
from moe_hal.bench.timing import Spread, interleave, spread, time_call

# Enough calls, or tokens, that starting a run and waiting for its end cost about 1% of it.
_MOST_CALLS, _MOST_TOKENS = 32, 8192


def can_capture(device: torch.device) -> bool:
    return _graph_type(device) is not None


def varied_batches(
    layer: Layer, tokens: int, dtype: torch.dtype, device: torch.device, skewed: bool = False
) -> list[Batch]:
    """Each has its own routes, so that a call does not find its experts in the cache. The host needs only one."""
    count = 1 if device.type == "cpu" else min(max(_MOST_TOKENS // tokens, 1), _MOST_CALLS)
    rows = random_normal((count, tokens, layer.hidden), dtype, device)
    return [route_randomly(x, layer, skewed) for x in rows]


def time_eagerly(
    contender: Contender, batches: Sequence[Batch], upstream: Tensor | None, rounds: int, seconds: float = 0
) -> Spread:
    """The seconds of one call, when the host queues them as fast as it can."""
    run = _run_of(contender, batches, upstream)
    run()
    return _time_each(run, batches, rounds, seconds)


def time_replays(contender: Contender, batches: Sequence[Batch], rounds: int, seconds: float = 0) -> Spread:
    """The seconds of one forward call, in a graph that holds a call for each batch.

    Raises:
        ValueError: The graph does not give what eager calls do.
    """
    device, run = batches[0].x.device, _run_of(contender, batches, None)
    expected = run()  # Whatever compiles on first use does so here.
    module, graph = getattr(torch, device.type), _graph_type(device)()
    with module.device(device):
        with module.graph(graph, stream=module.Stream()):
            output = run()
        with torch.inference_mode():
            output.fill_(torch.nan)  # A kernel that was not captured has run already, and must not pass.
        graph.replay()
        if not torch.equal(output, expected):
            raise ValueError(f"{contender} gives another result when it is replayed, so it was not timed")
        return _time_each(graph.replay, batches, rounds, seconds)


def _graph_type(device: torch.device) -> Any:
    return getattr(getattr(torch, device.type, None), f"{device.type.upper()}Graph", None)


def _run_of(contender: Contender, batches: Sequence[Batch], upstream: Tensor | None) -> Callable[[], Tensor]:
    prepared = list(map(contender.prepare, batches))

    def run() -> Tensor:
        for batch in prepared:
            output = contender.run(batch, upstream)["output"]
        return output

    return run


def _time_each(run: Callable[[], object], batches: Sequence[Batch], rounds: int, seconds: float) -> Spread:
    return spread([time_call(run, batches[0].x.device) / len(batches) for _ in interleave([run], rounds, seconds)])
