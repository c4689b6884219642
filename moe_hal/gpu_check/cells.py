"""The calls that the benchmark checks and times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from moe_hal.backend.memory import allocating_with
from moe_hal.backend.selection import get_backend
from moe_hal.bench.checking import check_alike
from moe_hal.bench.contenders import Contender, activation_choices, ours
from moe_hal.bench.graphs import varied_batches
from moe_hal.bench.inputs import Experts, random_experts, random_normal
from moe_hal.bench.peers import peer_contenders
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage, usual_storage
from moe_hal.gpu_check.settings import Settings
from moe_hal.layers.moe import MoE

DTYPE = torch.bfloat16
# A race spoils few tiles. In the default layer's largest call, these tokens have about three rows in each.
_CHECKED_TOKENS = 256

# Jobs come format by format, and many workers share the card's memory.
_experts = lru_cache(maxsize=1)(random_experts)


@dataclass(frozen=True)
class Cell:
    """A call of the experts in bf16.

    Attributes:
        routed: It is a whole `MoE` layer, with its router.
        peer: Another library that makes the call in our place.
    """

    tokens: int
    format: str = "dense"
    quantize_activations: bool = False
    backward: bool = False
    routed: bool = False
    peer: str = ""

    def __str__(self) -> str:
        weights = self.format + "-a8" * self.quantize_activations
        words = [f"T={self.tokens}", weights, "backward" * self.backward, "MoE" * self.routed, self.peer]
        return " ".join(filter(None, words))

    @property
    def is_tuned(self) -> bool:
        """Whether its alternative tilings are timed. A whole layer's would repeat those of its experts."""
        return not (self.routed or self.peer)


def cells(settings: Settings) -> list[Cell]:
    dense = [Cell(tokens) for tokens in settings.tokens]
    dense += [Cell(min(settings.tokens), routed=True), Cell(max(settings.tokens), backward=True)]
    peers = [replace(cell, peer=peer) for peer in settings.peers for cell in dense if not cell.routed]
    readable = get_backend(settings.device).kernels.formats
    quantized = [
        Cell(tokens, format, rounded)
        for format in (readable if settings.formats is None else settings.formats)
        if format != "dense" and format in readable and usual_storage(format).fits(settings.layer)
        for rounded in activation_choices(format, settings.device, True)
        for tokens in settings.tokens
    ]
    return dense + quantized + peers


def smoke_cells(settings: Settings) -> list[Cell]:
    """Decoding through a whole layer, and prefill; and the same two for some quantised weights."""
    fewest, most = min(settings.tokens), max(settings.tokens)
    quantized = [cell for cell in cells(settings) if cell.format != "dense"]
    decoding = [cell for cell in quantized if cell.tokens == fewest][-1:]
    prefill = [cell for cell in quantized if cell.tokens == most and cell.quantize_activations][:1]
    return [Cell(fewest, routed=True), Cell(most), *decoding, *prefill]


class Trial:
    """A cell with its weights and batches on the device."""

    def __init__(self, settings: Settings, cell: Cell) -> None:
        layer, storage = settings.layer, usual_storage(cell.format)
        self.device = get_backend(settings.device).device
        torch.manual_seed(0)
        experts = _experts(layer, storage, DTYPE, self.device)
        self.batches = varied_batches(layer, cell.tokens, DTYPE, self.device)
        self.upstream = torch.randn_like(self.batches[0].x) if cell.backward else None
        if cell.routed:
            router = random_normal((layer.experts, layer.hidden), DTYPE, self.device, layer.hidden**-0.5)
            self.contender, self._reference = (
                _whole(layer, router, experts, on) for on in (settings.device, "reference")
            )
            return
        experts = experts.trainable() if cell.backward else experts
        self._reference = ours(layer, storage, experts, "reference")
        self.contender = ours(layer, storage, experts, settings.device, cell.quantize_activations)
        if cell.peer:
            self.contender, *_ = peer_contenders([cell.peer], layer, storage, experts, DTYPE, cell.backward)

    def check(self) -> None:
        with allocating_with(_dirty):
            check_alike([self.contender], self._reference, self.batches[0], self.upstream, _CHECKED_TOKENS)

    def run(self) -> object:
        return self.contender.run(self.contender.prepare(self.batches[0]), self.upstream)


def _dirty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """NaN in any float type. Torch would hand back the last job's results, and a tiling that skips work would pass."""
    memory = torch.empty(shape, dtype=dtype, device=device)
    memory.view(-1).view(torch.uint8).fill_(255)
    return memory


def layer_holding(layer: Layer, router: Tensor, experts: Experts, device: str) -> MoE:
    """Its weights stay where they are."""
    sizes = layer.hidden, layer.width, layer.experts, layer.top_k
    with torch.device("meta"):
        module = MoE(
            *sizes, activation=layer.activation, renormalize=True, expert_bias=layer.gpt_oss, device=device, dtype=DTYPE
        )
    floats = {f"experts.{name}": part for name, part in experts._asdict().items() if isinstance(part, Tensor)}
    module.eval().load_state_dict({"router.weight": router, **floats}, assign=True, strict=False)
    if not isinstance(experts.w13, Tensor):
        module.experts.set_weights(experts.w13, experts.w2)
    return module


def _whole(layer: Layer, router: Tensor, experts: Experts, device: str) -> Contender:
    module = layer_holding(layer, router, experts, device)
    return Contender("MoE", Storage(), experts, lambda batch: module(batch.x))
