"""Combinations of shapes and options that nobody thought to list, drawn by Hypothesis from a fixed seed."""

from collections.abc import Callable
from typing import Any, TypeVar

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from moe_hal import Groups, align, combine, fused_experts, grouped_gemm, permute
from moe_hal.conformance.kit import compare, inputs, kernel_calls
from moe_hal.conformance.kit.inputs import LAYOUTS, Arguments, normal
from moe_hal.conformance.kit.quantized import FORMATS
from moe_hal.conformance.kit.shapes import ACTIVATIONS, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_tensors
from moe_hal.options import SCORES

_Value = TypeVar("_Value")

# Hypothesis mixes in the literals of whatever local modules are loaded, so the same seed would give other examples in
# another process. We draw from a range where no literal lies.
_FAR = 3**30


class Draws:
    """One example's choices. A failure lists each by name."""

    def __init__(self, data: st.DataObject) -> None:
        self._data = data
        torch.manual_seed(self.integer("seed", 0, 999))

    def integer(self, name: str, low: int, high: int) -> int:
        return self._data.draw(st.integers(_FAR + low, _FAR + high).map(lambda value: value - _FAR), label=name)

    def one_of(self, name: str, *values: _Value) -> _Value:
        return self._data.draw(st.sampled_from(values), label=name)

    def flag(self, name: str) -> bool:
        return self.one_of(name, False, True)

    def restride(self, arguments: Arguments) -> Arguments:
        def change(name: str, tensor: torch.Tensor) -> torch.Tensor:
            layout = self.one_of(f"layout of {name}", "", *LAYOUTS)
            return LAYOUTS[layout](tensor) if layout and tensor.numel() else tensor

        changed: Arguments = map_tensors(change, arguments)
        return changed


def routing(subject: Subject, draw: Draws, dtype: torch.dtype) -> None:
    count, size = draw.integer("groups", 1, 8), draw.integer("group size", 1, 40)
    keep, tokens, experts = draw.integer("keep", 1, count), draw.integer("T", 0, 20), count * size
    arguments = {
        "logits": normal(tokens, experts, dtype=dtype, scale=3),
        "top_k": draw.integer("K", 1, min(keep * size, 12)),
        "score": draw.one_of("score", *SCORES),
        "renormalize": draw.flag("renormalize"),
        "bias": normal(experts, scale=0.2) if draw.flag("bias") else None,
        "groups": Groups(count, keep, draw.integer("best", 1, min(size, 3))) if draw.flag("grouped") else None,
        "mask": torch.rand(tokens) < 0.7 if draw.flag("mask") else None,
    }
    compare.routing(subject, **draw.restride(arguments))


def layout(subject: Subject, draw: Draws, dtype: torch.dtype) -> None:
    tokens, experts, top_k = draw.integer("T", 1, 40), draw.integer("E", 1, 127), draw.integer("K", 1, 6)
    hidden, id_dtype = draw.integer("H", 1, 150), draw.one_of("ids", torch.int32, torch.int64, torch.int8)
    routes = {
        "ids": torch.randint(-1, experts, (tokens, top_k), dtype=id_dtype),
        "num_experts": experts,
        "expert_map": inputs.scattered_map(experts, draw.integer("local", 0, experts)) if draw.flag("map") else None,
    }
    compare.exactly(subject, align, **routes, block_size=draw.integer("block", 1, 70))
    compare.exactly(subject, permute, **draw.restride({"x": normal(tokens, hidden, dtype=dtype)}), **routes)
    compare.as_sums(subject, combine, **draw.restride(inputs.combine_arguments(tokens, top_k, hidden, dtype)))


def gemms(subject: Subject, draw: Draws, dtype: torch.dtype) -> None:
    sizes = [draw.integer("run", 0, 40) for _ in range(draw.integer("E", 1, 4))]
    out, width, tail = draw.integer("out", 1, 140), draw.integer("in", 1, 140), draw.integer("tail", 0, 3)
    arguments = draw.restride(inputs.gemm_arguments(sizes, out, width, dtype, tail))
    grad = draw.restride({"grad": inputs.run_rows(sizes, out, dtype, tail)})["grad"]
    compare.as_sums(subject, grouped_gemm, **arguments, bias=normal(len(sizes), out) if draw.flag("bias") else None)
    if sum(sizes) + tail:  # Kernels never see an empty input, or strided indices.
        arguments["offsets"] = inputs.offsets_of(sizes)
        compare.as_sums(subject, kernel_calls.untransposed_gemm, **arguments | {"rows": grad})
        del arguments["weight"]
        compare.as_sums(subject, kernel_calls.grouped_weight_grad, grad=grad, **arguments)


def experts(subject: Subject, draw: Draws, dtype: torch.dtype) -> None:
    count, format = draw.integer("E", 1, 5), draw.one_of("format", "dense", *FORMATS)
    # Below 16, a row's terms cancel too often for a bound on its relative error.
    widths = [draw.integer(name, 16, 100) if format == "dense" else draw.one_of(name, 32, 64, 96) for name in "HI"]
    options: dict[str, Any] = {
        "activation": ACTIVATIONS[draw.one_of("activation", *ACTIVATIONS)],
        "biases": draw.flag("biases"),
        "dropped": draw.one_of("dropped", 0, 0.3),
        "local": draw.integer("local", 1, count) if draw.flag("map") else None,
    }
    tokens, top_k = draw.integer("T", 0, 40), draw.integer("K", 1, count)
    arguments = inputs.experts_arguments(tokens, count, top_k, widths[0], widths[1], dtype, **options)
    if format != "dense":
        arguments |= {name: FORMATS[format](*arguments[name].shape) for name in ("w13", "w2")}
    compare.by_rows(subject, fused_experts, **draw.restride(arguments))


@pytest.mark.parametrize("examples", [4, standard(40)])
@pytest.mark.parametrize("check", [routing, layout, gemms, experts], ids=lambda check: check.__name__)
def test_generated(
    subject: Subject, check: Callable[[Subject, Draws, torch.dtype], None], examples: int, dtype: torch.dtype
) -> None:
    # Shrinking a failure takes hundreds of calls, which an emulator cannot afford, nor a card that compiles for each.
    shrinks = subject.device.type == "cpu" and not subject.backend.emulated
    phases = [Phase.generate, Phase.shrink] if shrinks else [Phase.generate]
    quiet = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck), report_multiple_bugs=False)

    @seed(torch.initial_seed())
    @settings(quiet, max_examples=examples, phases=phases)
    @given(st.data())
    def example(data: st.DataObject) -> None:
        check(subject, Draws(data), dtype)

    example()
