"""A layer's expert weights."""

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers.placement import place
from moe_hal.operators.checks import check_count
from moe_hal.operators.experts import fused_experts
from moe_hal.options import Activation, as_activation


class Experts(nn.Module):
    """E feed-forward networks, held as the `w13`, `w2`, `b13` and `b2` of `fused_experts`."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        *,
        activation: str | Activation = "silu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("intermediate_size", intermediate_size)
        self.hidden_size, self.intermediate_size, self.num_experts = hidden_size, intermediate_size, num_experts
        self.activation = as_activation(activation)
        where, self.backend = place(device)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=where, dtype=dtype))

        projected = self.activation.projections * intermediate_size
        self.w13 = parameter(projected, hidden_size)
        self.w2 = parameter(hidden_size, intermediate_size)
        self.b13 = parameter(projected) if bias else None
        self.b2 = parameter(hidden_size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Starts each expert's weights as `nn.Linear` would, and its biases at zero."""
        for weight in (self.w13, self.w2):
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        for bias in (self.b13, self.b2):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return fused_experts(
            x,
            self.w13,
            self.w2,
            weights,
            ids,
            activation=self.activation,
            b13=self.b13,
            b2=self.b2,
            device=self.backend,
        )

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size}), {self.activation}"
