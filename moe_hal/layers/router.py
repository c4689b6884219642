"""A layer's router."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers.drawing import draw
from moe_hal.layers.placement import place
from moe_hal.layers.shortcuts import member
from moe_hal.ops.checks import check_count, check_factor
from moe_hal.ops.route import BIAS_NEEDS_SCORES, RENORMALIZE_MUST_BE_GIVEN, check_routing, route
from moe_hal.ops.router_logits import router_logits
from moe_hal.options import Groups
from moe_hal.tracing import is_traced
from moe_hal.weights.casts import undo_cast


class Router(nn.Module):
    """A linear map to fp32 logits, then `route`.

    Attributes:
        weight: [E, H].
    """

    # The bias as last seen in fp32, and a second tensor on its memory, which outlives a cast of the first.
    _uncast_bias: tuple[Tensor, Tensor] | None = None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool | None = None,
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
        if renormalize is None and top_k == 1:
            raise ValueError(RENORMALIZE_MUST_BE_GIVEN)
        if not 0 <= bias_update_rate < math.inf:
            raise ValueError(f"bias_update_rate must be a positive number, or 0 for none, but is {bias_update_rate}")
        biased = bias or bias_update_rate > 0
        if biased and groups is not None and groups.by == "logits":
            raise ValueError(BIAS_NEEDS_SCORES)
        self.bias_update_rate, self.balanced = bias_update_rate, balanced
        self.num_experts, self.top_k = num_experts, top_k
        self.score, self.scale, self.groups = score, check_factor("scale", scale), groups
        self.renormalize = True if renormalize is None else renormalize
        where, self.backend = place(device)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=where, dtype=dtype))
        self._buffers["bias"] = torch.empty(num_experts, device=where, dtype=torch.float32) if biased else None
        # Not a buffer: `.type()` would cast it, and DDP would overwrite it with rank 0's between micro-batches.
        self._load = torch.empty(num_experts, device=where, dtype=torch.int64)
        self._dropped = torch.empty_like(self._load)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles from before there was a capacity lack the count.
        super().__setstate__({"_dropped": torch.zeros_like(state["_load"])} | state)  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        draw(self.weight, self.weight.shape[1] ** -0.5)
        if self.bias is not None:
            self.bias.zero_()
        self._load.zero_()
        self._dropped.zero_()

    def logits(self, x: Tensor) -> Tensor:
        return router_logits(x, member(self, "weight"), device=self.backend)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, weights and ids for `x` [T, H]. Reentrant checkpointing would cut a nested result's gradient."""
        logits = self.logits(x)
        weights, ids = route(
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
        return logits, weights, ids

    @property
    def unwrapped(self) -> "Router":
        """Itself. Read through a wrapper that forwards attributes, it is the router that the wrapper would call."""
        return self

    @property
    def bias(self) -> Tensor | None:
        """fp32 [E], or None. It steers the choice only.

        Any cast is undone: in bf16, 7.0 and 7.01 are one number, and a step of `rebalance` would round to nothing.
        """
        bias = self._buffers["bias"]
        return bias if bias is None or bias.dtype is torch.float32 else self._undo_cast(bias)

    @property
    def load(self) -> Tensor:
        """int64 [E]: how many tokens have trained each expert since the last `rebalance`."""
        self._follow_weight()  # FSDP and others move parameters without telling the module.
        return self._load

    @property
    def dropped(self) -> Tensor:
        """int64 [E]: how many routes each expert has had no room for, over the same calls as `load`."""
        self._follow_weight()
        return self._dropped

    def update_bias(self, load: Tensor) -> None:
        """bias += rate · sign(mean load - load)."""
        if self.bias is not None and self.bias_update_rate:
            # In integers, since even fp32 cannot tell large counts apart.
            self.bias.add_((load.sum() - self.num_experts * load).sign(), alpha=self.bias_update_rate)

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        # FSDP, DDP and others cast buffers without telling their module, but come through here to find them.
        self._remember_bias()
        yield from super().named_modules(*arguments, **options)

    def _remember_bias(self) -> None:
        if not torch.compiler.is_compiling() and type(bias := self.bias) is Tensor and not is_traced():
            self._uncast_bias = bias, bias.detach()

    def _undo_cast(self, cast: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._widened(cast)
        with torch.inference_mode(False):
            bias = self._widened(cast)
        if self._uncast_bias is not None and self._uncast_bias[0] is cast:
            cast.data, bias = bias, cast  # It was cast in place, so references to it are mended too.
        self._buffers["bias"] = bias
        self._remember_bias()
        return bias

    def _widened(self, cast: Tensor) -> Tensor:
        """`cast` in fp32, with the bits that it lost wherever it has not been changed since."""
        return undo_cast(cast, self._uncast_bias[1] if self._uncast_bias else None, by_element=True).float()

    def _follow_weight(self) -> None:
        device = self.weight.device
        if self._load.device != device:
            self._load, self._dropped = _moved(self._load, device), _moved(self._dropped, device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        before = self.bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and (after := self._buffers["bias"]) is not None:
            if before.is_meta:
                # This is `to_empty`, and the initialisers that follow it often visit parameters only.
                self._buffers["bias"] = torch.zeros_like(after, dtype=torch.float32)
            elif after.dtype != torch.float32:
                self._buffers["bias"] = before.to(after.device)
        self._remember_bias()
        self._follow_weight()
        return self

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._remember_bias()  # Reading it undoes a cast.
        super()._save_to_state_dict(*arguments, **options)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._remember_bias()
        self._uncast_bias = None  # A stored bias replaces every bit, whatever its type.
        super()._load_from_state_dict(*arguments, **options)
        # With assign=True, the checkpoint's tensors have brought their own type and device.
        self._remember_bias()
        self._follow_weight()

    def extra_repr(self) -> str:
        return f"top {self.top_k} of {self.num_experts}, score={self.score!r}"


def _moved(counts: Tensor, device: torch.device) -> Tensor:
    return torch.zeros_like(counts, device=device) if counts.is_meta else counts.to(device)


def router_in(module: nn.Module) -> Router:
    """The router that runs when `module` is called, whatever wraps it. PEFT may hold one for each adapter."""
    if isinstance(router := getattr(module, "unwrapped", None), Router):
        return router
    for child in module.children():
        if any(isinstance(each, Router) for each in child.modules()):
            return router_in(child)
    raise TypeError(f"an MoE's router may be wrapped but not replaced, and {type(module).__name__} does not hold it")
