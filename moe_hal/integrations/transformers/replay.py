"""Recording and replay for transformers' models.

Their routers differ in how they score and normalise, but nearly all choose with one `topk` over [T, E]. Answering that
call with the recorded ids leaves the rest to the model's own code, so weights and gradients are exactly the model's.
Every call checks that those ids are the ones that come out, and a router that works another way is refused.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache, GenerationMixin, PreTrainedModel

from moe_hal.layers.moe import MoE
from moe_hal.layers.router import check_replayed_tokens
from moe_hal.replay.backward import in_backward
from moe_hal.replay.batch import Batch
from moe_hal.replay.sites import Site, replaced

_ROUTER_NAMES = ("gate", "router")
_EXPERT_COUNT_NAMES = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk")
_OTHER_SEQUENCES = "this way of generating runs it on other sequences too"

Seek = Callable[[Batch | None, int, int], Batch]


def find_sites(model: nn.Module) -> list[Site]:
    """The router beside each `experts` module of the transformers models in `model`."""
    sites: list[Site] = []
    for name, block in model.named_modules():
        if isinstance(block, MoE) or not isinstance(getattr(block, "experts", None), nn.Module):
            continue
        if (owner := _innermost_model(model, [name])) is None:
            continue
        children = dict(block.named_children())
        if "experts" not in children:  # A wrapper that hands out its child's attributes.
            continue
        config = owner.config.get_text_config()
        child = next((child for child in _ROUTER_NAMES if child in children), "")
        router = children.get(child)
        num_experts = _first_int(config, _EXPERT_COUNT_NAMES)
        top_k = _first_int(router, ("top_k",)) or _first_int(config, _TOP_K_NAMES)
        if router is None or isinstance(router, nn.Linear) or num_experts is None or top_k is None:
            raise _refusal(type(owner).__name__, f"{type(block).__name__} has no top-k router of a kind we know")
        sites.append(_RouterSite(f"{name}.{child}".lstrip("."), num_experts, top_k, router, type(owner).__name__))
    return sites


@dataclass(frozen=True)
class _RouterSite(Site):
    model_name: str

    @contextmanager
    def watching(self, report: Callable[[Tensor], None]) -> Iterator[None]:
        patch = self._patch()
        with replaced(self.router, "forward", replace(patch, reports=(*patch.reports, report))):
            yield

    def prepared(self, ids: Tensor) -> Tensor:
        if ((ids < 0).any(1) != (ids < 0).all(1)).any():
            raise ValueError(f"{self.model_name} cannot skip a slot, so a token's ids must be all -1 or none")
        return ids

    @contextmanager
    def replaying(self, ids: Tensor | None) -> Iterator[None]:
        with replaced(self.router, "forward", replace(self._patch(), replayed=ids)):
            yield

    def _patch(self) -> "_Patch":
        """Nested blocks amend the patch that is there, so that a recomputation runs the same ops as its forward."""
        forward = self.router.forward
        return forward if isinstance(forward, _Patch) else _Patch(self, forward)


@dataclass(frozen=True)
class _Patch:
    """Stands in for a router's `forward`."""

    site: _RouterSite
    forward: Callable[..., Any]
    replayed: Tensor | None = None
    reports: tuple[Callable[[Tensor], None], ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        site = self.site
        # Torch picks the forward before it runs the hooks, and a hook may have changed the routes since.
        latest = site.router.forward if isinstance(site.router.forward, _Patch) else self
        with _Choice(site, latest.replayed) as choice:
            outputs = self.forward(*args, **kwargs)
        if choice.ids is None or not isinstance(outputs, tuple) or not any(out is choice.ids for out in outputs):
            reason = f"{type(site.router).__name__} does not return its top {site.top_k} of {site.num_experts} scores"
            raise _refusal(site.model_name, reason)
        for report in self.reports:
            report(choice.ids)
        return outputs


class _Choice(TorchFunctionMode):
    """Notes a router's choice of experts, and puts `replayed` in its place."""

    def __init__(self, site: Site, replayed: Tensor | None) -> None:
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
            check_replayed_tokens(self.replayed, len(ids))
            replayed = self.replayed.to(ids)
            afresh = replayed < 0
            ids = torch.where(afresh, ids, replayed)
            values = scores.gather(1, ids)
            if scores is self.masked and self.unmasked is not None:
                # A replayed expert may lie outside today's best groups, and must not get the mask's value for a score.
                values = torch.where(afresh, values, self.unmasked.gather(1, ids))
            result = type(result)((values, ids))
        self.ids = ids
        return result


@contextmanager
def following_positions(model: nn.Module, layers: list[str], seek: Seek) -> Iterator[bool]:
    """Calls `seek` before each forward, with the batch and the position that it continues.

    It yields whether it can: the routers in `layers` must all lie in one transformers model.
    """
    body = _innermost_model(model, layers)
    with ExitStack() as stack:
        if body is not None:
            positions = _Positions(seek)
            stack.enter_context(body.register_forward_pre_hook(positions.before_forward, with_kwargs=True))
            stack.enter_context(body.register_forward_hook(positions.after_forward))
            for module in model.modules():
                if isinstance(module, GenerationMixin) and isinstance(module, PreTrainedModel):
                    stack.enter_context(replaced(module, "generate", positions.following(module)))
        yield body is not None


class _Positions:
    """Tells from a forward's cache which batch it continues, and where."""

    def __init__(self, seek: Seek) -> None:
        self.seek = seek
        self.by_cache: weakref.WeakKeyDictionary[Cache, Batch] = weakref.WeakKeyDictionary()
        self.batch: Batch | None = None
        self.generating = False
        self.caches_of_generate: set[Cache | None] = set()

    def before_forward(self, body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_backward():
            return
        inputs = _first_tensor(*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        if inputs is None:
            raise _refusal(type(body).__name__, "this forward has neither input_ids nor inputs_embeds")
        cache = _find_cache(*args, *kwargs.values())
        start = 0 if cache is None else int(cache.get_seq_length())
        continued = self.by_cache.get(cache) if cache is not None and start else None
        if self.generating and self.batch is not None:
            if cache is None and inputs.shape[1] <= max(self.batch.ends()):  # Without a cache, each step is longer.
                raise _refusal(type(body).__name__, _OTHER_SEQUENCES)
            continued = self.batch
        self.batch = self.seek(continued, len(inputs), start)

    def after_forward(self, body: nn.Module, args: object, outputs: Any) -> None:
        cache = _find_cache(*(outputs.values() if isinstance(outputs, dict) else outputs))
        if cache is not None and self.batch is not None:
            self.by_cache[cache] = self.batch
        if self.generating:
            self.caches_of_generate.add(cache)
            if len(self.caches_of_generate) > 1:
                raise _refusal(type(body).__name__, _OTHER_SEQUENCES)

    def following(self, model: Any) -> Callable[..., Any]:
        """The model's `generate`, made to fit the batch to the sequences that it returns."""
        generate = model.generate

        @wraps(generate)
        def followed(*args: Any, **kwargs: Any) -> Any:
            configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config)
            beams = kwargs.get("num_beams") or next(filter(None, (getattr(c, "num_beams", 0) for c in configs)), 1)
            if beams > 1:
                raise _refusal(type(model).__name__, "beam search reorders its sequences; pass num_beams=1")
            self.generating, self.batch = True, None
            try:
                result = generate(*args, **kwargs)
            finally:
                self.generating = False
                self.caches_of_generate.clear()
            if self.batch is not None:
                length = getattr(result, "sequences", result).shape[1]
                if _first_tensor(*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")) is None:
                    # A prompt that is given as embeddings alone is not returned.
                    embeds = kwargs.get("inputs_embeds")
                    length += 0 if embeds is None else embeds.shape[1]
                self.batch.final_length = length
            return result

        return followed


def _innermost_model(root: nn.Module, names: list[str]) -> PreTrainedModel | None:
    """The smallest transformers model that holds all the modules with these names."""
    path = names[0].split(".")
    for depth in reversed(range(len(path))):
        prefix = ".".join(path[:depth])
        module = root.get_submodule(prefix)
        if isinstance(module, PreTrainedModel) and all(name.split(".")[:depth] == path[:depth] for name in names):
            return module
    return None


def _first_int(source: object, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(source, name, None), int)), None)


def _first_tensor(*values: object) -> Tensor | None:
    return next((value for value in values if isinstance(value, Tensor)), None)


def _find_cache(*values: object) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)


def _refusal(model_name: str, reason: str) -> ValueError:
    return ValueError(f"cannot record or replay the routes of {model_name}: {reason}")
