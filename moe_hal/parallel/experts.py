"""One rank's share of a layer's experts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_hal.layers.experts import Experts
from moe_hal.layers.holder import WeightHolder
from moe_hal.operators.checks import check_shape, device_name
from moe_hal.operators.experts import fused_experts
from moe_hal.parallel import cuts
from moe_hal.parallel.collectives import Ranks, sum_parts, used_in_parts
from moe_hal.parallel.cuts import AnyWeight, Cut
from moe_hal.parallel.dispatch import Dispatch, balanced_traffic, dispatch_and_combine
from moe_hal.parallel.plans import AllReduce, AllToAll, Plan
from moe_hal.parallel.resharding import as_dtensor, from_saved, to_saved
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.quantize import quantize
from moe_hal.weights.stored import StoredWeight, read_stored, replace_weight, unwrap

_WEIGHTS = ("w13", "w2")


class ShardedExperts(WeightHolder):
    """Takes the place of `Experts`, with the same call and the same `state_dict`.

    Float weights are DTensors, so optimisers' states are sharded and saved rightly too. A DTensor cannot hold a slice
    of both gate and up, so when the width is cut, `w13` is a parameter of shape [E, 2, I, H]. The biases are small, and
    then stay whole on every rank.
    """

    w13: nn.Parameter | StoredWeight
    w2: nn.Parameter | StoredWeight
    b13: nn.Parameter | None
    b2: nn.Parameter | None
    expert_map: Tensor | None

    def __init__(self, whole: Experts, mesh: DeviceMesh, plan: Plan, top_k: int) -> None:
        super().__init__(like=whole)
        self.hidden_size, self.intermediate_size = whole.hidden_size, whole.intermediate_size
        self.num_experts, self.activation, self.backend = whole.num_experts, whole.activation, whole.backend
        self.mesh, self.ranks, self.plan = mesh, Ranks.of(mesh), plan
        self.splits_width = isinstance(plan, AllReduce) and plan.split == "width"
        self.w13, self.w2 = whole.w13, whole.w2
        self._hold_parts_of(unwrap(whole.w13), unwrap(whole.w2))
        for name, bias in (("b13", whole.b13), ("b2", whole.b2)):
            if bias is not None and not self.splits_width:
                bias = nn.Parameter(self._as_held(name, self.cut.b13.part(bias, self.ranks.rank)), bias.requires_grad)
            self.register_parameter(name, bias)
        self.register_buffer("expert_map", None, persistent=False)
        self._map_experts()

        self.dispatch = None
        if isinstance(plan, AllToAll):
            per_rank, tokens = self.cut.b13.sizes[0], plan.static_tokens
            fixed = balanced_traffic(tokens, top_k, self.num_experts, per_rank, self.ranks) if tokens else None
            self.dispatch = Dispatch(self.ranks, per_rank, fixed, device_name(self.backend))
        self.register_state_dict_post_hook(_save_by_experts)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_follow_weights)  # type: ignore[no-untyped-call]
        self.train(whole.training)

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if self.dispatch is not None:
            assert self.expert_map is not None
            return dispatch_and_combine(self.dispatch, self._run_own, self.expert_map, x, weights, ids)
        group = self.ranks.group
        return sum_parts(self._run_own(used_in_parts(x, group), used_in_parts(weights, group), ids), group)

    def _run_own(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        b13, b2 = self._own_biases()
        return fused_experts(
            x,
            self.local("w13"),
            self.local("w2"),
            weights,
            ids,
            activation=self.activation,
            b13=b13,
            b2=b2,
            expert_map=self.expert_map,
            device=self.backend,
        )

    def local(self, name: str) -> Any:
        """This rank's part of a weight, as `fused_experts` takes it. It shares the layer's memory."""
        held = getattr(self, name)
        if isinstance(held, StoredWeight):
            return held.unwrap()
        part = held.to_local()
        return part.view(self.num_experts, -1, self.hidden_size) if self.splits_width and name == "w13" else part

    def _own_biases(self) -> tuple[Tensor | None, Tensor | None]:
        if self.b13 is None or self.b2 is None:
            return None, None
        if not self.splits_width:
            return self.local("b13"), self.local("b2")
        b13, b2 = used_in_parts(self.b13, self.ranks.group), used_in_parts(self.b2, self.ranks.group)
        # One rank adds `b2`. The others add zeros rather than nothing, to take part in summing its gradient.
        return self.cut.b13.part(b13, self.ranks.rank), b2 if self.ranks.rank == 0 else b2 * 0

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts the weights as `Experts` does.

        Every rank draws every expert, one at a time, and keeps its own part. So ranks that were seeded alike get
        different experts, stay in step for the layers that follow, and get the same model however many they are.
        """
        for name in _WEIGHTS:
            part, cut = self.local(name), getattr(self.cut, name).data
            if isinstance(part, QuantizedWeight):
                raise RuntimeError("quantised experts are frozen and cannot be reset; call dequantize() first")
            expert = part.new_empty(1, *cut.resized(part.shape, None)[1:])
            bound = expert.shape[2] ** -0.5
            first = 0 if self.splits_width else sum(cut.sizes[: self.ranks.rank])
            for index in range(-first, self.num_experts - first):
                expert.uniform_(-bound, bound)
                if 0 <= index < len(part):
                    part[index : index + 1] = cut.part(expert, self.ranks.rank) if self.splits_width else expert
        for bias in (self.b13, self.b2):
            if bias is not None:
                bias.zero_()

    def set_weights(self, w13: AnyWeight, w2: AnyWeight) -> "ShardedExperts":
        """Copies this rank's part of these whole weights. The rest of a memory-mapped checkpoint is never read."""
        whole = Experts(
            self.hidden_size, self.intermediate_size, self.num_experts, activation=self.activation, device="meta"
        ).set_weights(w13, w2)
        self._hold_parts_of(unwrap(whole.w13), unwrap(whole.w2))
        self._map_experts()
        return self

    def quantize(self, format: str, *, group_size: int | None = None, zero_points: bool = False) -> "ShardedExperts":
        """Quantises this rank's experts, as `Experts.quantize` would."""
        self._require_whole_experts("quantize")
        parts = [self.local(name) for name in _WEIGHTS]
        if any(isinstance(part, QuantizedWeight) for part in parts):
            raise ValueError("these experts are quantised already; to round them again, call dequantize() first")
        rounded = [quantize(part, format, group_size=group_size, zero_points=zero_points) for part in parts]
        for name, part in zip(_WEIGHTS, rounded, strict=True):
            self._hold(name, part)
        return self

    def dequantize(self, dtype: torch.dtype | None = None) -> "ShardedExperts":
        self._require_whole_experts("dequantize")
        for name in _WEIGHTS:
            if isinstance(part := self.local(name), QuantizedWeight):
                self._hold(name, part.dequantize(dtype or self._dtype()))
        return self

    def _require_whole_experts(self, action: str) -> None:
        if self.splits_width:
            raise ValueError(f"the scales decide where the width is cut, so call {action} before shard_experts")

    def _hold_parts_of(self, w13: AnyWeight, w2: AnyWeight) -> None:
        if self.splits_width:
            w13 = cuts.sliceable(w13, self.activation)
            self.cut = cuts.cut_width(w13, w2, self.activation, self.ranks.size)
        else:
            self.cut = cuts.cut_experts(cuts.chunk_sizes(self.num_experts, self.ranks.size))
        self._hold("w13", self.cut.w13.part(w13, self.ranks.rank))
        self._hold("w2", self.cut.w2.part(w2, self.ranks.rank))

    def _hold(self, name: str, part: AnyWeight) -> None:
        self._remember(name)
        if isinstance(part, QuantizedWeight):
            placed = part if part.device.type == "meta" else part.to(self.mesh.device_type)
            replace_weight(self, name, StoredWeight(placed))
        else:
            replace_weight(self, name, nn.Parameter(self._as_held(name, part), self._trainable[name]))

    def _as_held(self, name: str, part: Tensor) -> DTensor:
        if not self.splits_width:
            return as_dtensor(part.detach(), self.mesh, 0, self.num_experts)
        if name == "w13":
            runs = self.cut.w13.data.runs
            part = part.view(self.num_experts, runs, -1, self.activation.projections // runs * self.hidden_size)
        return as_dtensor(part, self.mesh, 2, self.intermediate_size)

    def _map_experts(self) -> None:
        if not self.splits_width:
            self.expert_map = cuts.expert_map(self.cut.b13.sizes, self.ranks.rank, self.w13.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ShardedExperts":
        super()._apply(fn, recurse)
        self._map_experts()  # `to_empty` has wiped it, and `type` cast it.
        return self

    def _sharded_tensors(self) -> Iterator[tuple[str, Tensor, Cut]]:
        """The key, this rank's part and the cut of every tensor that is not whole on all ranks."""
        for name in _WEIGHTS:
            held, cut = getattr(self, name), getattr(self.cut, name)
            if not isinstance(held, StoredWeight):
                yield name, self.local(name).detach(), cut.data
                continue
            for field, part in held.named_buffers():
                if field != "layout" and cut.of(field) is not None:
                    yield f"{name}.{field}", part, cut.of(field)
        if self.b13 is not None and not self.splits_width:
            yield from ((name, self.local(name).detach(), self.cut.b13) for name in ("b13", "b2"))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        self._take_form_of(state_dict, prefix)
        for name, part, cut in self._sharded_tensors():
            key = prefix + name
            if key in state_dict:
                check_shape(key, state_dict[key].shape, "of the whole layer's", cut.resized(part.shape, None))
                mine = from_saved(state_dict[key].detach(), cut, self.mesh)
                state_dict[key] = mine if "." in name else self._as_held(name, mine)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def _take_form_of(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Gives the weights the form that they have in `state_dict`, for torch to copy into, as `Experts` does."""
        if self.splits_width and type(state_dict.get(f"{prefix}w13.codes")) is Tensor:
            whole = cuts.sliceable(read_stored(state_dict, f"{prefix}w13"), self.activation)
            assert isinstance(whole, QuantizedWeight)
            state_dict.update(StoredWeight(whole).state_dict(prefix=f"{prefix}w13."))
        forms = {
            key: tensor if key.endswith(".layout") else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for key, tensor in state_dict.items()
            if key.startswith(prefix)
        }
        stored = [name for name in _WEIGHTS if any(key.startswith(f"{prefix}{name}.") for key in forms)]
        given = [name for name in _WEIGHTS if name in stored or prefix + name in forms]
        if not given or not (stored or any(isinstance(getattr(self, name), StoredWeight) for name in given)):
            return
        if len(given) < len(_WEIGHTS):
            raise ValueError(f"{prefix}w13 and {prefix}w2 are cut together, so a quantised layer needs both to load")
        w13, w2 = (read_stored(forms, prefix + name) if name in stored else forms[prefix + name] for name in _WEIGHTS)
        self._make_room(w13, w2)

    def _make_room(self, w13: AnyWeight, w2: AnyWeight) -> None:
        """Keeps the tensors that already have the form of these meta weights, since graphs may hold their addresses."""
        before, device = {name: getattr(self, name) for name in _WEIGHTS}, self.w13.device
        self.set_weights(w13, w2)
        for name, old in before.items():
            new = getattr(self, name)
            if isinstance(new, StoredWeight):
                fits = isinstance(old, StoredWeight) and old.has_form_of(new)
                replace_weight(self, name, old if fits else new.to_empty(device=device))
            else:
                fits = not isinstance(old, StoredWeight)
                replace_weight(self, name, old if fits else nn.Parameter(torch.empty_like(new, device=device)))
        self._map_experts()

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts} x ({self.hidden_size} -> {self.intermediate_size})"
        return f"{sizes}, {self.activation}, {self.plan} on {self.ranks.size} ranks"


def _save_by_experts(experts: ShardedExperts, state_dict: dict[str, Any], prefix: str, _: object) -> None:
    for name, part, cut in experts._sharded_tensors():
        state_dict[prefix + name] = to_saved(part.contiguous(), cut, experts.mesh)


def _follow_weights(experts: ShardedExperts, _: object) -> None:
    if experts.expert_map is not None and experts.expert_map.device != experts.w13.device:
        experts._map_experts()  # With assign=True, the checkpoint's tensors have brought their own device.
