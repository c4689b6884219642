"""A layer's expert weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers.custom_gate import CustomGate
from moe_hal.layers.expert_weights import ExpertWeights
from moe_hal.layers.placement import place
from moe_hal.layers.shares import check_shares
from moe_hal.layers.shortcuts import member
from moe_hal.layers.weight_slots import AnyWeight, WeightSlot
from moe_hal.ops.checks import check_count
from moe_hal.options import Activation, as_activation
from moe_hal.weights.lora import Lora


class Experts(ExpertWeights):
    """E feed-forward networks, all held in this process."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        *,
        activation: str | Activation | Callable[[Tensor], Tensor] = "silu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            check_count("hidden_size", hidden_size),
            check_count("intermediate_size", intermediate_size),
            check_count("num_experts", num_experts),
            Activation() if callable(activation) else as_activation(activation),  # A callable has the default's layout.
        )
        where, self.backend = place(device)

        def parameter(name: str) -> nn.Parameter:
            return nn.Parameter(torch.empty(self._whole_shape(name), device=where, dtype=dtype))

        self.w13, self.w2 = parameter("w13"), parameter("w2")
        self.b13, self.b2 = (parameter("b13"), parameter("b2")) if bias else (None, None)
        if callable(activation):
            self.custom_gate = CustomGate(activation, self.intermediate_size, self.w2)
        self.reset_parameters()

    def forward(
        self, x: Tensor, weights: Tensor, ids: Tensor, *, lora13: Lora | None = None, lora2: Lora | None = None
    ) -> Tensor:
        return self._run(x, member(self, "w13"), member(self, "w2"), weights, ids, self.b13, self.b2, lora13, lora2)

    def check_loadable(self, state_dict: Mapping[str, Any], prefix: str) -> dict[WeightSlot, AnyWeight]:
        check_shares(self, state_dict, prefix)
        return super().check_loadable(state_dict, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        self._take_forms(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
