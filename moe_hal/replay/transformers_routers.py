"""Recording and replay for transformers' models.

Their routers differ in how they score and normalise, but nearly all choose with one `topk` over [T, E]. Answering that
call with the recorded ids leaves the rest to the model's own code, so weights and gradients are exactly the model's.
Every call checks that those ids are the ones that come out, and a router that works another way is refused.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_hal.replay.patching import is_making_a_program, patched
from moe_hal.replay.shapes import first_tensor
from moe_hal.replay.sites import Record, Replay, RoutingSite

_ROUTER_NAMES = ("gate", "router")
_EXPERT_COUNT_NAMES = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk")
# Where the wrappers of torch and PEFT keep what they wrap.
_WRAPPED_NAMES = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "base_layer", "original_module")


def find_router(block: nn.Module, model: Any) -> tuple[str, list[RoutingSite]]:
    """The name of the router beside a block's `experts`, and a site for it or for each of PEFT's copies of it."""
    config, children = model.config.get_text_config(), dict(block.named_children())
    name = next((name for name in _ROUTER_NAMES if name in children), "")
    routers = list(_unwrapped(children[name])) if name else []
    num_experts = _first_int(config, _EXPERT_COUNT_NAMES)
    top_k = _first_int(routers[0], ("top_k",)) or _first_int(config, _TOP_K_NAMES) if routers else None
    if num_experts is None or top_k is None or isinstance(routers[0], nn.Linear):
        raise refusal(model, f"{type(block).__name__} has no top-k router of a kind we know")
    return name, [_RouterSite(router, num_experts, top_k, model) for router in routers]


def _unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    """The routers themselves, because a wrapper may call them again in backward."""
    inner: list[nn.Module] = []
    for name, child in module.named_children():
        if name == "modules_to_save":
            inner += child.children()
        elif name in _WRAPPED_NAMES or (_holds_top_k(child) and "top_k" not in vars(module)):
            inner.append(child)
    if not inner:
        yield module
    for child in inner:
        yield from _unwrapped(child)


@dataclass(frozen=True)
class _RouterSite(RoutingSite):
    model: nn.Module

    def recording(self, record: Record) -> AbstractContextManager[object]:
        forward = self._forward()
        return patched(self.module, forward=replace(forward, records=(*forward.records, record)))

    def replaying(self, replay: Replay) -> AbstractContextManager[object]:
        return patched(self.module, forward=replace(self._forward(), replay=replay))

    def prepared(self, ids: Tensor) -> Tensor:
        if ((ids < 0).any(-1) != (ids < 0).all(-1)).any():
            raise ValueError(f"{type(self.model).__name__} cannot skip a slot, so a token's ids must be all -1 or none")
        return ids

    def _forward(self) -> "_RouterForward":
        """Nested blocks amend the patch that is there, so that a recomputation runs the same ops as its forward."""
        forward = self.module.forward
        return forward if isinstance(forward, _RouterForward) else _RouterForward(self, forward)


@dataclass(frozen=True)
class _RouterForward:
    """Stands in for a router's `forward`."""

    site: _RouterSite
    original: Callable[..., Any]
    replay: Replay | None = None
    records: tuple[Record, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_making_a_program():
            return self.original(*args, **kwargs)
        site, x = self.site, first_tensor(*args, *kwargs.values())
        replayed = None if self.replay is None or x is None else self.replay(x)
        with _TopKInterceptor(site, replayed) as choice:
            outputs = self.original(*args, **kwargs)
        if choice.ids is None or not isinstance(outputs, tuple) or not any(out is choice.ids for out in outputs):
            reason = f"{type(site.module).__name__} does not return its top {site.top_k} of {site.num_experts} scores"
            raise refusal(site.model, reason)
        for record in self.records:
            record(choice.ids)
        return outputs


class _TopKInterceptor(TorchFunctionMode):
    """Notes a router's choice of experts, and puts `replayed` in its place."""

    def __init__(self, site: RoutingSite, replayed: Tensor | None) -> None:
        super().__init__()
        self.site, self.replayed = site, replayed
        self.ids: Tensor | None = None
        self.masked: Tensor | None = None
        self.unmasked: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.masked_fill:
            self.masked, self.unmasked = result, args[0]
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, ids = args[0], result.indices
        if scores.shape[1:] != (self.site.num_experts,) or ids.shape[1] != self.site.top_k:
            return result  # A choice of groups.
        if self.replayed is not None:
            replayed = self.replayed.to(ids).view(ids.shape)
            afresh = replayed < 0
            ids = torch.where(afresh, ids, replayed)
            values = scores.gather(1, ids)
            if scores is self.masked and self.unmasked is not None:
                # A replayed expert may lie outside today's best groups, and must not get the mask's value for a score.
                values = torch.where(afresh, values, self.unmasked.gather(1, ids))
            result = type(result)((values, ids))
        self.ids = ids
        return result


def _holds_top_k(module: nn.Module) -> bool:
    return any("top_k" in vars(each) for each in module.modules())


def _first_int(source: object, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(source, name, None), int)), None)


def refusal(model: object, reason: str) -> ValueError:
    return ValueError(f"cannot record or replay the routes of {type(model).__name__}: {reason}")
