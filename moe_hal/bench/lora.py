"""Times a layer with adapters beside the frozen layer, and beside PEFT's own way over the same kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import get_backend
from moe_hal.bench.checking import check_alike, check_contenders
from moe_hal.bench.contenders import Contender, ours
from moe_hal.bench.inputs import Batch, random_experts, random_normal, route_randomly
from moe_hal.bench.layer import LayerSettings, timed_turns
from moe_hal.bench.memory import saved_for_backward
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage
from moe_hal.bench.timing import Progress, Spread, spread
from moe_hal.integrations.peft.factors import as_lora
from moe_hal.ops.fused_experts import fused_experts

FROZEN, LORA, PEFT = "frozen", "LoRA", "PEFT"
# Token counts, each with whether backward is timed too.
USUAL_CASES = (1, False), (512, True)

_SCALE = 2.0
_WEIGHTS = "w13", "w2"


@dataclass(frozen=True)
class LoraResult:
    """One contender in one case.

    Attributes:
        over_frozen: Its median time over that of the frozen layer on the same weights.
        saved_bytes: What the forward call keeps for backward, the weights and the factors excluded.
        of_peft_bytes: That, over what PEFT's path keeps on dense weights.
    """

    tokens: int
    backward: bool
    rank: int
    contender: str
    weights: str
    seconds: Spread
    over_frozen: float
    saved_bytes: int | None
    of_peft_bytes: float | None


def bench_lora(
    settings: LayerSettings, rank: int, cases: Sequence[tuple[int, bool]], progress: Progress = lambda _: None
) -> list[LoraResult]:
    """A result for each case and contender.

    Raises:
        ValueError: The settings do not suit the layer, or a contender gives a wrong result.
    """
    layer, device = settings.layer, get_backend(settings.device).device
    progress("filling the weights")
    factors, contenders = _random_factors(layer, rank, device), []
    for storage in dict.fromkeys((Storage(), *settings.storages)):
        experts = random_experts(layer, storage, settings.dtype, device)
        frozen = replace(ours(layer, storage, experts, settings.device), name=FROZEN)
        contenders += [frozen, _adapted(layer, frozen, factors, settings.device)]
        if storage.format == "dense" and find_spec("peft"):
            contenders.append(_through_peft(layer, frozen, factors, rank, settings.device))
    return [row for case in cases for row in _bench_case(settings, contenders, rank, *case, progress)]


def _bench_case(
    settings: LayerSettings, contenders: list[Contender], rank: int, tokens: int, backward: bool, progress: Progress
) -> Iterator[LoraResult]:
    layer, device = settings.layer, get_backend(settings.device).device
    x = random_normal((tokens, layer.hidden), settings.dtype, device)
    upstream = random_normal((tokens, layer.hidden), settings.dtype, device) if backward else None
    batch, frozen = route_randomly(x, layer, settings.skewed), {c.storage: c for c in contenders if c.name == FROZEN}
    progress(f"T={tokens}: checking results")
    check_contenders(list(frozen.values()), layer, batch, upstream)
    for storage, plain in frozen.items():
        adapted = [each for each in contenders if each.storage == storage and each is not plain]
        check_alike(adapted, _adapted(layer, plain, adapted[0].factors, "reference"), batch, upstream)

    seconds: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for contender, _, taken in timed_turns(settings, contenders, x, upstream, progress):
        seconds[contender].append(taken)
    saved = {contender: saved_for_backward(contender, batch) for contender in contenders if backward}
    peft_bytes = next((count for contender, count in saved.items() if contender.name == PEFT), None)
    for contender in contenders:
        yield LoraResult(
            tokens=tokens,
            backward=backward,
            rank=rank,
            contender=contender.name,
            weights=str(contender.storage),
            seconds=spread(seconds[contender]),
            over_frozen=median(seconds[contender]) / median(seconds[frozen[contender.storage]]),
            saved_bytes=saved.get(contender),
            of_peft_bytes=saved[contender] / peft_bytes if peft_bytes else None,
        )


def _random_factors(layer: Layer, rank: int, device: torch.device) -> dict[str, Tensor]:
    """PEFT's A [E·r, in] and B [out, r·E] for each weight, in fp32. An update is about a quarter of its weight."""
    factors: dict[str, Tensor] = {}
    for name, rows, columns in (("w13", 2 * layer.width, layer.hidden), ("w2", layer.hidden, layer.width)):
        a = random_normal((layer.experts * rank, columns), torch.float32, device, columns**-0.5)
        b = random_normal((rows, rank * layer.experts), torch.float32, device, rank**-0.5 / 8)
        factors |= {f"{name}.A": nn.Parameter(a), f"{name}.B": nn.Parameter(b)}
    return factors


def _adapted(layer: Layer, frozen: Contender, factors: dict[str, Tensor], device: str | None) -> Contender:
    w13, w2, b13, b2 = frozen.experts
    activation = layer.activation
    lora13, lora2 = (as_lora(factors[f"{name}.A"], factors[f"{name}.B"], _SCALE, layer.experts) for name in _WEIGHTS)

    def forward(batch: Batch) -> Tensor:
        x, weights, ids = batch
        return fused_experts(
            x, w13, w2, weights, ids, activation=activation, b13=b13, b2=b2, lora13=lora13, lora2=lora2, device=device
        )

    return replace(frozen, name=LORA, forward=forward, factors=factors)


class _PlainExperts(nn.Module):
    """A module that PEFT knows nothing of. So it merges each adapter into a copy of the weight, on every call."""

    def __init__(self, layer: Layer, experts: Any, device: str | None) -> None:
        super().__init__()
        self.is_transposed = layer.gpt_oss
        self.w13, self.w2 = (nn.Parameter(self._turned(weight), requires_grad=False) for weight in experts[:2])
        self._run = partial(fused_experts, activation=layer.activation, b13=experts.b13, b2=experts.b2, device=device)

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return self._run(x, self._turned(self.w13), self._turned(self.w2), weights, ids)

    def _turned(self, weight: Tensor) -> Tensor:
        return weight.mT if self.is_transposed else weight


def _through_peft(
    layer: Layer, frozen: Contender, factors: dict[str, Tensor], rank: int, device: str | None
) -> Contender:
    from peft import LoraConfig, inject_adapter_in_model

    targets = [f"experts.{name}" for name in _WEIGHTS]
    config = LoraConfig(r=rank, lora_alpha=int(_SCALE * rank), target_modules=[], target_parameters=targets)
    model = nn.ModuleDict({"experts": _PlainExperts(layer, frozen.experts, device)})
    inject_adapter_in_model(config, model)
    outer: Any = model["experts"]
    for wrapper in (outer, outer.base_layer):
        wrapper.lora_A["default"].weight = factors[f"{wrapper.parameter_name}.A"]
        wrapper.lora_B["default"].weight = factors[f"{wrapper.parameter_name}.B"]
    return replace(frozen, name=PEFT, forward=lambda batch: outer(*batch), factors=factors)
