"""Random weights and batches. Every value stays near unit size through a layer, far from overflow and subnormals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.bench.presets import Layer
from moe_hal.weights.formats import FORMATS, MXFP4_GROUP_SIZE, Fp8Weight, Int4Weight, Mxfp4Weight, QuantizedWeight

# A prime, so that the repeats never line up with rows or experts.
_PERIOD = 1_000_003
_FP8_BLOCK = 128
# The root mean square of a uniformly drawn code.
_INT4_RMS = 4.6
_MXFP4_RMS = 2.9


class Experts(NamedTuple):
    """A layer's weights, named as `fused_experts` takes them."""

    w13: Tensor | QuantizedWeight
    w2: Tensor | QuantizedWeight
    b13: Tensor | None
    b2: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.w13.nbytes + self.w2.nbytes

    def tensors(self) -> list[Tensor]:
        groups = ([part] if isinstance(part, Tensor) else part.tensors().values() for part in self if part is not None)
        return [tensor for group in groups for tensor in group]


class Batch(NamedTuple):
    """Tokens and their routing, in the types that transformers' routers give."""

    x: Tensor
    weights: Tensor
    ids: Tensor

    def as_routed(self) -> "Batch":
        """In the types that `moe_hal.route` and vLLM's router give."""
        return Batch(self.x, self.weights.float(), self.ids.int())


def check_format(layer: Layer, format: str, group_size: int) -> None:
    if format not in FORMATS:
        raise ValueError(f"a format must be one of {', '.join(FORMATS)}, but is {format!r}")
    group = {"int4": group_size, "mxfp4": MXFP4_GROUP_SIZE}.get(format, 1)
    if layer.hidden % group or layer.width % group:
        raise ValueError(f"{format} needs its group size, {group}, to divide both H and I, but the layer has {layer}")


def random_experts(layer: Layer, format: str, group_size: int, dtype: torch.dtype, device: torch.device) -> Experts:
    check_format(layer, format, group_size)

    def matrices(rows: int, columns: int) -> Tensor | QuantizedWeight:
        size = columns**-0.5
        if format != "dense":
            return _random_codes(format, (layer.experts, rows, columns), size, group_size, device)
        if layer.gpt_oss:
            return random_normal((layer.experts, columns, rows), dtype, device, size).mT
        return random_normal((layer.experts, rows, columns), dtype, device, size)

    def biases(rows: int) -> Tensor | None:
        return random_normal((layer.experts, rows), dtype, device, 0.1) if layer.gpt_oss else None

    w13, w2 = matrices(2 * layer.width, layer.hidden), matrices(layer.hidden, layer.width)
    return Experts(w13, w2, biases(2 * layer.width), biases(layer.hidden))


def random_logits(tokens: int, layer: Layer, device: torch.device, skewed: bool = False) -> Tensor:
    """Logits that favour no expert, or if `skewed`, that follow Zipf's law over a fresh ranking of the experts."""
    logits = torch.randn(tokens, layer.experts, device=device)
    return logits - (1 + torch.randperm(layer.experts, device=device)).log() if skewed else logits


def route_randomly(x: Tensor, layer: Layer, skewed: bool = False) -> Batch:
    logits, ids = random_logits(len(x), layer, x.device, skewed).topk(layer.top_k)
    return Batch(x, logits.softmax(1).to(x.dtype), ids)


def random_normal(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, size: float = 1.0) -> Tensor:
    return _tiled(shape, device, lambda count: (size * torch.randn(count)).to(dtype))


def _random_codes(
    format: str, shape: tuple[int, int, int], size: float, group_size: int, device: torch.device
) -> QuantizedWeight:
    experts, rows, columns = shape

    def scales(grid: tuple[int, ...], mean: float, dtype: torch.dtype) -> Tensor:
        return _tiled(grid, device, lambda count: (mean * (0.5 + torch.rand(count))).to(dtype))

    def integers(grid: tuple[int, ...], low: int, high: int) -> Tensor:
        return _tiled(grid, device, lambda count: torch.randint(low, high, (count,), dtype=torch.uint8))

    if format == "fp8":
        # Codes as a quantiser leaves them: a block's largest is near the type's limit, 448.
        codes = random_normal(shape, torch.float8_e4m3fn, device, 64)
        grid = (experts, math.ceil(rows / _FP8_BLOCK), math.ceil(columns / _FP8_BLOCK))
        return Fp8Weight(codes, scales(grid, size / 64, torch.float32), (_FP8_BLOCK, _FP8_BLOCK))
    packed = integers((experts, rows, columns // 2), 0, 256)
    if format == "int4":
        return Int4Weight(packed, scales((experts, rows, columns // group_size), size / _INT4_RMS, torch.bfloat16))
    exponent = 127 + round(math.log2(size / _MXFP4_RMS))
    return Mxfp4Weight(packed, integers((experts, rows, columns // MXFP4_GROUP_SIZE), exponent - 1, exponent + 1))


def _tiled(shape: tuple[int, ...], device: torch.device, draw: Callable[[int], Tensor]) -> Tensor:
    """Repeats one short random run, since drawing every element of a layer takes many seconds."""
    count = math.prod(shape)
    run = draw(min(count, _PERIOD)).to(device)
    values = torch.empty(count, dtype=run.dtype, device=device)
    for part in values.split(_PERIOD):
        part.copy_(run[: len(part)])
    return values.view(shape)
