"""The Mixture-of-Experts layer."""

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers.experts import Experts
from moe_hal.layers.router import Router
from moe_hal.operators import checks
from moe_hal.options import Activation, Groups


class MoE(nn.Module):
    """A router, its experts, and optional shared experts that every token passes through.

    Args:
        activation: An `Activation`, or its kind.
        score, renormalize, scale, groups: As for `route`. `scale` does not apply to the shared experts.
        router_bias: Give the router an fp32 bias that steers its choice.
        expert_bias: Give the experts' GEMMs biases.
        num_shared_experts: How many shared experts there are. They run as one wide expert.
        shared_intermediate_size: The width of each; `intermediate_size` if left out.
        device: The backend. The parameters are created on its torch device.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation = "silu",
        score: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: Groups | None = None,
        router_bias: bool = False,
        expert_bias: bool = False,
        num_shared_experts: int = 0,
        shared_intermediate_size: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_count("num_shared_experts", num_shared_experts, minimum=0)
        if shared_intermediate_size is not None:
            checks.check_count("shared_intermediate_size", shared_intermediate_size)
            if not num_shared_experts:
                raise ValueError("shared_intermediate_size is set, but there are none; pass num_shared_experts=1 too")
        self.hidden_size = hidden_size
        self.router = Router(
            hidden_size,
            num_experts,
            top_k,
            score=score,
            renormalize=renormalize,
            scale=scale,
            groups=groups,
            bias=router_bias,
            device=device,
            dtype=dtype,
        )

        def experts(width: int, count: int) -> Experts:
            return Experts(
                hidden_size, width, count, activation=activation, bias=expert_bias, device=device, dtype=dtype
            )

        self.experts = experts(intermediate_size, num_experts)
        shared_width = num_shared_experts * (shared_intermediate_size or intermediate_size)
        self.shared = experts(shared_width, 1) if num_shared_experts else None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Maps `x` [..., H] to the same shape. Where `mask` [...] is false, the token is padding and gives zeros."""
        if not isinstance(x, Tensor) or x.ndim == 0 or x.shape[-1] != self.hidden_size:
            found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"x must be a tensor of shape [..., {self.hidden_size}], but is {found}")
        tokens = x.reshape(-1, self.hidden_size)
        if mask is not None:
            checks.check_tensor("mask", mask, "x.shape[:-1]", x.shape[:-1], x)
            mask = mask.reshape(-1)

        weights, ids = self.router(tokens, mask)
        y: Tensor = self.experts(tokens, weights, ids)
        if self.shared is not None:
            # Expert 0 for every real token, and -1 for padding.
            y = y + self.shared(tokens, torch.ones_like(weights[:, :1]), ids.amax(1, keepdim=True).clamp(max=0))
        return y.view(x.shape)
