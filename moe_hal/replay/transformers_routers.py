"""Recording and replay for transformers' models.

Their routers differ in how they score and normalise, but nearly all choose with one `topk` over [T, E]. Answering that
call with the recorded ids leaves the rest to the model's own code, so weights and gradients are exactly the model's.
A router that looks its experts up by token id has that lookup answered instead. Every call checks that those ids are
the ones that come out, and a router that works another way is refused.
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
# Of routers that also choose among experts with no weights, which pass their input on or add nothing.
_CHOICE_COUNT_NAMES = ("num_router_classes", "n_routed_experts")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk")
# Where the wrappers of torch and PEFT keep what they wrap.
_WRAPPED_NAMES = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "base_layer", "original_module")
# These return what they make of their choice: a score for every expert, a sorted order, or ids without the skip.
_INDIRECT_ROUTERS = ("Llama4Router", "JetMoeTopKGating", "ZayaRouter")
# DBRX's router only scores, and this method of its block chooses.
_CHOOSING_METHOD = "route_tokens_to_experts"


def is_moe_block(module: nn.Module) -> bool:
    """JetMoE's have no `experts`, and its attention has a whole block by that name."""
    children = dict(module.named_children())
    if "experts" in children:
        return not any(is_moe_block(each) for each in children["experts"].modules())
    return "router" in children and "input_linear" in children


def find_router(block: nn.Module, model: Any) -> tuple[str, list[RoutingSite]]:
    """The name of a block's router, and a site for it or for each of PEFT's copies of it."""
    config, children = model.config.get_text_config(), dict(block.named_children())
    name = next((name for name in _ROUTER_NAMES if name in children), "")
    routers = list(_unwrapped(children[name])) if name else []
    if type(block).__name__ == "DbrxFFN" and hasattr(block, _CHOOSING_METHOD):
        ffn = config.ffn_config
        return name, [_RouterSite(block, ffn.moe_num_experts, ffn.moe_top_k, model, _CHOOSING_METHOD)]
    router = routers[0] if routers else None
    num_experts = _first_int(router, _CHOICE_COUNT_NAMES) or _first_int(config, _EXPERT_COUNT_NAMES)
    top_k = _first_int(router, ("top_k",)) or _first_int(config, _TOP_K_NAMES)
    only_scores = isinstance(router, nn.Linear) and not _is_indirect(router)
    if router is None or num_experts is None or top_k is None or only_scores:
        raise refusal(model, f"{type(block).__name__} has no top-k router of a kind we know")
    return name, [_RouterSite(each, num_experts, top_k, model) for each in routers]


def _is_indirect(router: nn.Module) -> bool:
    return any(kind.__name__ in _INDIRECT_ROUTERS for kind in type(router).__mro__)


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
    method: str = "forward"

    def recording(self, record: Record) -> AbstractContextManager[object]:
        forward = self._forward()
        return patched(self.module, **{self.method: replace(forward, records=(*forward.records, record))})

    def replaying(self, replay: Replay) -> AbstractContextManager[object]:
        return patched(self.module, **{self.method: replace(self._forward(), replay=replay)})

    def prepared(self, ids: Tensor) -> Tensor:
        if ((ids < 0).any(-1) != (ids < 0).all(-1)).any():
            raise ValueError(f"{type(self.model).__name__} cannot skip a slot, so a token's ids must be all -1 or none")
        return ids

    def _forward(self) -> "_RouterForward":
        """Nested blocks amend the patch that is there, so that a recomputation runs the same ops as its forward."""
        forward = getattr(self.module, self.method)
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
        returned = isinstance(outputs, tuple) and any(out is choice.ids for out in outputs)
        if choice.ids is None or not (returned or _is_indirect(site.module)):
            reason = f"{type(site.module).__name__} does not return its top {site.top_k} of {site.num_experts} scores"
            raise refusal(site.model, reason)
        for record in self.records:
            record(choice.ids.flatten(0, -2))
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
        if func is Tensor.__getitem__ and self._is_table(args[0]) and result.shape[1:] == (self.site.top_k,):
            self.ids = self._replaced(result.long())
            return self.ids
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, ids = args[0], result.indices
        if scores.shape[-1] != self.site.num_experts or ids.shape[-1] != self.site.top_k:
            return result  # A choice of groups.
        if scores.ndim > 2 and not _is_indirect(self.site.module):
            return result  # A choice within each group.
        self.ids = self._replaced(ids)
        if self.replayed is None:
            return result
        values = scores.gather(-1, self.ids)
        if scores is self.masked and self.unmasked is not None:
            # A replayed expert may lie outside today's best groups, and must not get the mask's value for a score.
            afresh = self.replayed.to(ids).view(ids.shape) < 0
            values = torch.where(afresh, values, self.unmasked.gather(-1, self.ids))
        return type(result)((values, self.ids))

    def _is_table(self, tensor: Tensor) -> bool:
        """Whether it lists the experts of each token id."""
        return not tensor.is_floating_point() and any(tensor is each for each in self.site.module.buffers())

    def _replaced(self, ids: Tensor) -> Tensor:
        if self.replayed is None:
            return ids
        replayed = self.replayed.to(ids).view(ids.shape)
        return torch.where(replayed < 0, ids, replayed)


def _holds_top_k(module: nn.Module) -> bool:
    return any("top_k" in vars(each) for each in module.modules())


def _first_int(source: object, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(source, name, None), int)), None)


def refusal(model: object, reason: str) -> ValueError:
    return ValueError(f"cannot record or replay the routes of {type(model).__name__}: {reason}")
