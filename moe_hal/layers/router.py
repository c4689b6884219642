"""A layer's router."""

import math
from collections.abc import Callable
from typing import Any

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
        replay: [T, K] ids to use in place of the router's own choice, or None. `replay_routes` sets it.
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
        bias_update_rate: float = 0.0,
        balanced: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_size, num_experts = check_count("hidden_size", hidden_size), check_count("num_experts", num_experts)
        top_k = check_routing(num_experts, top_k, score, groups)
        if not 0 <= bias_update_rate < math.inf:
            raise ValueError(f"bias_update_rate must be a positive number, or 0 for none, but is {bias_update_rate}")
        self.bias_update_rate, self.balanced = bias_update_rate, balanced
        self.replay: Tensor | None = None
        self.num_experts, self.top_k = num_experts, top_k
        self.score, self.renormalize, self.scale, self.groups = score, renormalize, scale, groups
        where, self.backend = place(device)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=where, dtype=dtype))
        biased = bias or bias_update_rate > 0
        self.register_buffer("bias", torch.empty(num_experts, device=where, dtype=torch.float32) if biased else None)
        # Not a buffer: `.type()` would cast it, and DDP would overwrite it with rank 0's between micro-batches.
        self._load = torch.empty(num_experts, device=where, dtype=torch.int64)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            self.bias.zero_()
        self._load.zero_()

    def logits(self, x: Tensor) -> Tensor:
        # One group of the backend's GEMM, because the bits of torch's `linear` change with the batch.
        offsets = torch.full((1,), x.shape[0], dtype=torch.int32, device=x.device)
        return grouped_gemm(x, self.weight[None], offsets, out_dtype=sum_dtype(x.dtype), device=self.backend)

    def forward(self, x: Tensor, mask: Tensor | None = None, ids: Tensor | None = None) -> tuple[Tensor, Routing]:
        """The logits of `x` [T, H], and its routing."""
        if self.replay is not None:
            if ids is not None:
                raise ValueError("ids= and replay_routes both set the experts; use only one")
            ids = self.replay
            check_replayed_tokens(ids, x.shape[0])
        logits = self.logits(x)
        return logits, route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=self.bias,
            scale=self.scale,
            groups=self.groups,
            ids=ids,
            mask=mask,
            balanced=self.balanced,
            device=self.backend,
        )

    @property
    def load(self) -> Tensor:
        """int64 [E]: how many tokens have trained each expert since the last `rebalance`."""
        self._follow_weight()  # FSDP and others move parameters without telling the module.
        return self._load

    def update_bias(self, load: Tensor) -> None:
        """bias += rate · sign(mean load - load)."""
        if self.bias is not None and self.bias_update_rate:
            # In integers, since even fp32 cannot tell large counts apart.
            self.bias.add_((load.sum() - self.num_experts * load).sign(), alpha=self.bias_update_rate)

    def _follow_weight(self) -> None:
        device = self.weight.device
        if self._load.device != device:
            self._load = torch.zeros_like(self._load, device=device) if self._load.is_meta else self._load.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        bias = self.bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if bias is not None and self.bias is not None:
            if bias.is_meta:
                # This is `to_empty`, and the initialisers that follow it often visit parameters only.
                self.bias = torch.zeros_like(self.bias, dtype=torch.float32)
            elif self.bias.dtype != torch.float32:
                # In bf16, 7.0 and 7.01 are one number, so a cast would change the choice of experts.
                self.bias = bias.to(self.bias.device, torch.float32)
        self._follow_weight()
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        # With assign=True, the checkpoint's tensors have brought their own type and device.
        if self.bias is not None:
            self.bias = self.bias.float()
        self._follow_weight()

    def extra_repr(self) -> str:
        return f"top {self.top_k} of {self.num_experts}, score={self.score!r}"


def check_replayed_tokens(ids: Tensor, tokens: int) -> None:
    if ids.shape[0] != tokens:
        raise ValueError(
            f"the replayed routes cover {ids.shape[0]} tokens, but this forward has {tokens}; give one row for each "
            "token, padding included, or pass mask= to say which tokens have a row"
        )
