"""Runs torchtitan's routed experts on moe_hal's kernels: `--override moe_hal.integrations.torchtitan.experts`.

The parameters, their names, the router and the token dispatchers stay torchtitan's, so its sharding and its checkpoints
are untouched. So does its choice of bf16 for the experts' arithmetic, whatever the parameters' type.
"""

from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

import torch_remat as remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from moe_hal.backend.selection import Device
from moe_hal.ops.fused_experts import fused_experts
from moe_hal.ops.grouped_gemm import grouped_gemm
from moe_hal.options import Activation

# By name, since importing either one imports much of the trainer.
_WITH_BIAS = "torchtitan.models.gpt_oss.moe.GptOssGroupedLinear"
_WITH_LORA = "torchtitan.models.common.lora._LoRAGroupedLinearMixin"


class MoeHalGroupedLinear(GroupedLinear):
    """A `GroupedLinear` whose product is `grouped_gemm`."""

    backend: Device = None

    def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        return grouped_gemm(input_RI, weight_EOI.bfloat16(), offsets_E, device=self.backend)


class MoeHalExperts(RoutedExperts):
    """One `fused_experts` call where that can do it all, and otherwise torchtitan's steps around our GEMMs."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        device: str | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.backend = config.device
        plain = all(type(each) is GroupedLinear or _name(type(each)) == _WITH_BIAS for each in (self.w13, self.w2))
        self.fused_activation = _as_ours(self.activation_fn) if plain and self.output_postprocess is None else None
        for module in (*self.w13.modules(), *self.w2.modules()):  # A LoRA's factors are among them.
            if isinstance(module, GroupedLinear):
                kind: Any = type(module)
                module.__class__, module.backend = _on_our_gemm(kind), self.backend

    @wraps(RoutedExperts.forward)  # Its sharding rules go by the names of the arguments.
    def forward(self, x: Tensor, scores: Tensor, ids: Tensor, *rest: Any, **options: Any) -> Any:
        if self.fused_activation is None or not _stays_here(self.token_dispatcher):
            return super().forward(x, scores, ids, *rest, **options)
        # The two products are one region. Its default policy recomputes only the first, as our backward can.
        first, second = (each.remat_should_recompute("grouped_mm") for each in (self.w13, self.w2))
        run = partial(self._fused, recompute=first and not second)
        region = remat.region(run, self.remat_region_name("fused_experts"), recompute=first and second)
        biases = (getattr(each, "bias", None) for each in (self.w13, self.w2))
        y = region(x, scores, ids, self.w13.weight, self.w2.weight, *biases)
        remat.recompute_needs_tensor(y)  # Callers may read it outside a region, as they may torchtitan's own.
        return y

    def _fused(
        self,
        x: Tensor,
        scores: Tensor,
        ids: Tensor,
        w13: Tensor,
        w2: Tensor,
        b13: Tensor | None,
        b2: Tensor | None,
        *,
        recompute: bool,
    ) -> Tensor:
        assert self.fused_activation is not None
        return fused_experts(
            x.bfloat16(),
            w13.flatten(1, 2).bfloat16(),
            w2.bfloat16(),
            scores,
            ids,
            activation=self.fused_activation,
            b13=None if b13 is None else b13.flatten(1),
            b2=b2,
            recompute=recompute,
            device=self.backend,
        ).type_as(x)


# Not `exact`: its LoRA transform gives every config a subclass.
@override(target=RoutedExperts.Config, description="Run the routed experts on moe_hal's kernels.")
def experts(config: RoutedExperts.Config, device: str | None = None) -> MoeHalExperts.Config:
    """The override. `device` names a backend; left out, it follows the tensors."""
    if (other := _other_implementation(config)) is not None:
        raise ValueError(
            f"{other.__name__} computes the experts in its own way, which moe_hal cannot take over; leave out either "
            "the transform that brings it or this override"
        )
    ours: MoeHalExperts.Config = derive(config, MoeHalExperts.Config, device=device)
    return ours


def _other_implementation(config: Any) -> Any:
    if config._owner not in (RoutedExperts, MoeHalExperts):
        return config._owner
    kinds = (*config.w13._owner.__mro__, *config.w2._owner.__mro__)
    products = (kind for kind in kinds if "_grouped_mm" in vars(kind))
    return next((kind for kind in products if kind is not GroupedLinear and _name(kind) != _WITH_LORA), None)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _as_ours(activation: Any) -> Activation | None:
    """By the exact type, since a subclass may compute anything."""
    if type(activation) is ClampedSwiGLU:
        return Activation("gpt_oss", clamp=activation.limit, alpha=activation.alpha)
    return Activation("silu") if type(activation) is SwiGLU else None


def _stays_here(dispatcher: Any) -> bool:
    kind = type(dispatcher)
    return kind is LocalTokenDispatcher or (kind is AllToAllTokenDispatcher and dispatcher.ep_mesh is None)


@cache
def _on_our_gemm(kind: type) -> type:
    """A subclass keeps all that it adds, and finds our product where it would have found torch's."""
    return (
        MoeHalGroupedLinear
        if kind is GroupedLinear
        else type(f"MoeHal{kind.__name__}", (kind, MoeHalGroupedLinear), {})
    )
