"""A layer's router."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers.placement import place
from moe_hal.operators.checks import check_count
from moe_hal.operators.experts import grouped_gemm
from moe_hal.operators.routing import Routing, check_routing, route
from moe_hal.options import Groups
from moe_hal.reference.formulas import sum_dtype


class Router(nn.Module):
    """A linear map to fp32 logits, then `route`.

    Attributes:
        weight: [E, H].
        bias: fp32 [E], or None. It steers the choice only, and stays fp32 when the layer is cast.
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: Groups | None = None,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size)
        check_count("num_experts", num_experts)
        check_routing(num_experts, top_k, score, groups)
        self.num_experts, self.top_k = num_experts, top_k
        self.score, self.renormalize, self.scale, self.groups = score, renormalize, scale, groups
        where, self.backend = place(device)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=where, dtype=dtype))
        self.register_buffer("bias", torch.empty(num_experts, device=where, dtype=torch.float32) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            self.bias.zero_()

    def logits(self, x: Tensor) -> Tensor:
        # One group of the backend's GEMM, because the bits of torch's `linear` change with the batch.
        offsets = torch.full((1,), x.shape[0], dtype=torch.int32, device=x.device)
        return grouped_gemm(x, self.weight[None], offsets, out_dtype=sum_dtype(x.dtype), device=self.backend)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Routing:
        return route(
            self.logits(x),
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=self.bias,
            scale=self.scale,
            groups=self.groups,
            mask=mask,
            device=self.backend,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        bias = self.bias
        super()._apply(fn, recurse)
        if bias is not None and self.bias is not None and self.bias.dtype != bias.dtype:
            # In bf16, 7.0 and 7.01 are one number, so a cast would change the choice of experts.
            self.bias = bias.to(self.bias.device)
        return self

    def extra_repr(self) -> str:
        return f"top {self.top_k} of {self.num_experts}, score={self.score!r}"
