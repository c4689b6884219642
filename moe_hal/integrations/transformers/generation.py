"""Generates from one prompt, timing the prefill and the decoding apart."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from moe_hal.integrations.transformers.compiled_decoding import compile_decoding


@dataclass(frozen=True)
class Generation:
    """New tokens and their times. The prefill gives the first token, and decoding gives the rest."""

    prompt_length: int
    tokens: list[int]
    prefill_seconds: float
    decode_seconds: float

    @property
    def prefill_rate(self) -> float:
        return self.prompt_length / self.prefill_seconds

    @property
    def decode_rate(self) -> float | None:
        return (len(self.tokens) - 1) / self.decode_seconds if len(self.tokens) > 1 else None


def timed_generate(
    model: Any, prompt: list[int], *, streamer: BaseStreamer | None = None, **options: Any
) -> Generation:
    """Calls `model.generate` with `options`. It is greedy unless they say otherwise."""
    ids = torch.tensor([prompt], device=model.device)
    stopwatch = _Stopwatch(streamer)
    options = {"do_sample": False, "num_beams": 1, **options}
    with torch.inference_mode():
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=stopwatch, **options)
    started, first = stopwatch.times[:2]
    return Generation(len(prompt), stopwatch.tokens[len(prompt) :], first - started, stopwatch.times[-1] - first)


def compiled_options(model: Any, max_length: int, *, progress: bool = True) -> dict[str, Any]:
    """`compile_decoding` for `timed_generate`. Earlier models' programs are dropped, since Dynamo keeps only a few."""
    torch.compiler.reset()
    with torch.inference_mode():
        return compile_decoding(model, max_length=max_length, progress=progress)


class _Stopwatch(BaseStreamer):
    """`generate` puts the prompt and then each new token, on the host, so the device has finished by then."""

    def __init__(self, streamer: BaseStreamer | None) -> None:
        self.streamer = streamer
        self.times: list[float] = []
        self.tokens: list[int] = []

    def put(self, value: Tensor) -> None:
        self.tokens += value.flatten().tolist()
        self.times.append(time.perf_counter())
        if self.streamer is not None:
            self.streamer.put(value)

    def end(self) -> None:
        if self.streamer is not None:
            self.streamer.end()
