"""Chooses the sweep's cells. The full product would take hours, so each differs from a usual cell in one way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from moe_hal.backend.selection import get_backend
from moe_hal.bench.contenders import activation_choices
from moe_hal.bench.presets import DEFAULT_PRESET, PRESETS, Layer, parse_layer
from moe_hal.bench.storage import ALL, Storage, usual_storage
from moe_hal.weights.formats import FORMATS

_FORWARD_TOKENS = (1, 8, 64, 512, 4096)
_BACKWARD_TOKENS = (1, 64, 4096)
_OTHER_LAYERS_TOKENS = (1, 64, 512)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_GROUP_SIZES = (32, 128, ALL)
_FP8_BLOCKS = ((ALL, ALL), (1, ALL), (ALL, 1), (96, 96))
# A transposed checkpoint's scale for each stored row belongs to one of our columns.
_TRANSPOSED_FP8_BLOCKS = ((128, 128), (ALL, ALL), (ALL, 1))

# A larger call is timed on a part of the layer.
_MOST_FLOPS = 10**10
_MOST_WEIGHTS = 2**28


@dataclass(frozen=True)
class SweepSettings:
    """What to sweep. An axis that is left empty has its default values, and the first of each is the usual one.

    Attributes:
        backward: Time only forward plus backward.
        quantize_activations: Time quantised weights with that option too.
        rounds: The fewest timed calls of each cell.
        seconds: More rounds are run until this much time has gone on the cells that take turns.
    """

    preset: str | None = None
    tokens: Sequence[int] = ()
    formats: Sequence[str] = ()
    group_sizes: Sequence[int] = ()
    dtypes: Sequence[torch.dtype] = ()
    backward: bool = False
    quantize_activations: bool = False
    skewed: bool = False
    device: str | None = None
    rounds: int = 3
    seconds: float = 0.2


class Variant(NamedTuple):
    storage: Storage
    dtype: torch.dtype


class Call(NamedTuple):
    tokens: int
    backward: bool
    quantize_activations: bool


@dataclass(frozen=True)
class Family:
    """One format on one layer. In each kind of call the variants take turns, and the first is the usual one."""

    preset: str
    layer: Layer
    variants: list[Variant]
    calls: list[Call]


def plan_sweep(settings: SweepSettings) -> list[Family]:
    """Every variant on one layer, and then, unless that layer was asked for, the usual ones on the other presets.

    Raises:
        ValueError: A format is unknown, or does not suit a layer.
    """
    first = settings.preset or DEFAULT_PRESET
    others = [] if settings.preset else [preset for preset in PRESETS if preset != first]
    return [
        _family(settings, preset, format, in_full=preset == first)
        for preset in (first, *others)
        for format in settings.formats or FORMATS
    ]


def timed_part(layer: Layer, tokens: int) -> tuple[Layer, int]:
    """Halves the experts and the tokens, which keeps each expert's rows, until a call is quick or K would not fit."""

    def is_quick() -> bool:
        weights = most_chosen(layer, tokens) * 3 * layer.hidden * layer.width
        return layer.flops(tokens) <= _MOST_FLOPS and weights <= _MOST_WEIGHTS

    while not is_quick() and tokens > 1 and layer.experts % 2 == 0 and layer.experts >= 2 * layer.top_k:
        layer, tokens = replace(layer, experts=layer.experts // 2), round(tokens / 2)
    return layer, tokens


def most_chosen(layer: Layer, tokens: int) -> int:
    """How many experts a call can reach."""
    return min(layer.experts, tokens * layer.top_k)


def _family(settings: SweepSettings, preset: str, format: str, in_full: bool) -> Family:
    layer = parse_layer(preset)
    served = get_backend(settings.device).kernels.dtypes
    dtype, *other_dtypes = settings.dtypes or [dtype for dtype in _DTYPES if dtype in served]
    group_sizes = settings.group_sizes or _GROUP_SIZES
    usual = usual_storage(format, group_sizes[0])
    if in_full:
        usual.check(layer)
    elif not usual.fits(layer):
        usual = usual_storage(format)
    variants = [Variant(usual, dtype)]
    if in_full:
        variants += [Variant(other, dtype) for other in _unusual(usual, group_sizes, layer) if other.fits(layer)]
        variants += [Variant(usual, other) for other in other_dtypes]
    elif layer.gpt_oss and format == "fp8":
        variants.append(Variant(replace(usual, transposed=True), dtype))  # As its checkpoints load.
    return Family(preset, layer, variants, list(_calls(settings, format, in_full)))


def _unusual(usual: Storage, group_sizes: Sequence[int], layer: Layer) -> list[Storage]:
    transposed = replace(usual, transposed=True)
    if usual.format == "fp8":
        blocks = [replace(usual, block=block) for block in _FP8_BLOCKS]
        return blocks + [replace(transposed, block=block) for block in _TRANSPOSED_FP8_BLOCKS]
    if usual.format == "int4":
        groups = [usual_storage("int4", size) for size in group_sizes]
        return [*groups[1:], *(replace(storage, zero_points=True) for storage in groups), transposed]
    if usual.format == "int8":
        return [*(replace(usual, block=(1, size)) for size in group_sizes if size != ALL), transposed]
    # FP4 is always stored by output row, and gpt-oss's dense weights are transposed already.
    return [transposed] if usual.format == "dense" and not layer.gpt_oss else []


def _calls(settings: SweepSettings, format: str, in_full: bool) -> Iterator[Call]:
    defaults = {False: _FORWARD_TOKENS, True: _BACKWARD_TOKENS}
    for backward in (True,) if settings.backward else (False, True) if in_full else (False,):
        for tokens in settings.tokens or (defaults[backward] if in_full else _OTHER_LAYERS_TOKENS):
            for choice in activation_choices(format, settings.device, settings.quantize_activations):
                yield Call(tokens, backward, choice)
