"""Random weights and batches. Every value stays near unit size through a layer, far from overflow and subnormals."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import ALL, Storage
from moe_hal.weights.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

# A prime, so that the repeats never line up with rows or experts.
_PERIOD = 1_000_003
# The root mean square of a uniformly drawn code.
_INT4_RMS = 4.6
_FP4_RMS = 2.9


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

    def first(self, count: int) -> "Experts":
        """The first experts, sharing their memory."""

        def cut(weight: Any) -> Any:
            if isinstance(weight, QuantizedWeight):
                return dataclasses.replace(weight, **{name: cut(held) for name, held in weight.tensors().items()})
            return None if weight is None else weight[:count]

        return Experts._make(map(cut, self))

    def trainable(self) -> "Experts":
        """The same memory, with a gradient wanted for dense matrices."""
        w13, w2 = (weight.detach().requires_grad_() if isinstance(weight, Tensor) else weight for weight in self[:2])
        return self._replace(w13=w13, w2=w2)


class Batch(NamedTuple):
    """Tokens and their routing, in the types that transformers' routers give."""

    x: Tensor
    weights: Tensor
    ids: Tensor

    def as_routed(self) -> "Batch":
        """In the types that `moe_hal.route` and vLLM's router give."""
        return Batch(self.x, self.weights.float(), self.ids.int())


def random_experts(layer: Layer, storage: Storage, dtype: torch.dtype, device: torch.device) -> Experts:
    storage.check(layer)

    def matrices(rows: int, columns: int) -> Tensor | QuantizedWeight:
        shape, size = (layer.experts, rows, columns), columns**-0.5
        if storage.format != "dense":
            return _random_codes(storage, shape, size, device)
        return _laid_out(random_normal(shape, dtype, device, size), storage.transposed or layer.gpt_oss)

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


def _random_codes(storage: Storage, shape: tuple[int, int, int], size: float, device: torch.device) -> QuantizedWeight:
    experts, rows, columns = shape
    block = (
        rows if storage.block[0] == ALL else storage.block[0],
        columns if storage.block[1] == ALL else storage.block[1],
    )
    grid = (experts, math.ceil(rows / block[0]), math.ceil(columns / block[1]))

    def scales(mean: float, dtype: torch.dtype) -> Tensor:
        values = _tiled(grid, device, lambda count: (mean * (0.5 + torch.rand(count))).to(dtype))
        return _laid_out(values, storage.transposed)

    def integers(sizes: tuple[int, ...], low: int, high: int) -> Tensor:
        values = _tiled(sizes, device, lambda count: torch.randint(low, high, (count,), dtype=torch.uint8))
        return _laid_out(values, storage.transposed)

    if storage.format == "fp8":
        # Codes as a quantiser leaves them: a block's largest is near the type's limit, 448.
        codes = _laid_out(random_normal(shape, torch.float8_e4m3fn, device, 64), storage.transposed)
        needs_block = storage.transposed or storage.block[1] != ALL  # As the loaders give it.
        return Fp8Weight(codes, scales(size / 64, torch.float32), block if needs_block else None)
    if storage.format == "int8":
        # As a quantiser leaves them: a row's largest code is four deviations out.
        values = _tiled(shape, device, lambda count: (32 * torch.randn(count)).clamp(-127, 127).round().to(torch.int8))
        return Int8Weight(_laid_out(values, storage.transposed), scales(size / 32, torch.bfloat16))
    packed = integers((experts, rows, columns // 2), 0, 256)
    if storage.format == "int4":
        zeros = integers(grid, 6, 10) if storage.zero_points else None
        return Int4Weight(packed, scales(size / _INT4_RMS, torch.bfloat16), zeros)
    if storage.format == "nvfp4":
        factor = torch.full((experts,), size / _FP4_RMS / 128, device=device)
        return Nvfp4Weight(packed, scales(128, torch.float8_e4m3fn), factor)
    exponent = 127 + round(math.log2(size / _FP4_RMS))
    return Mxfp4Weight(packed, integers(grid, exponent - 1, exponent + 1))


def _laid_out(random: Tensor, transposed: bool) -> Tensor:
    """Random values need not be moved to be transposed."""
    experts, rows, columns = random.shape
    return random.view(experts, columns, rows).mT if transposed else random


def _tiled(shape: tuple[int, ...], device: torch.device, draw: Callable[[int], Tensor]) -> Tensor:
    """Repeats one short random run, since drawing every element of a layer takes many seconds."""
    count = math.prod(shape)
    run = draw(min(count, _PERIOD)).to(device)
    values = torch.empty(count, dtype=run.dtype, device=device)
    for part in values.split(_PERIOD):
        part.copy_(run[: len(part)])
    return values.view(shape)
