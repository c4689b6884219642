"""One rank's share of a layer's experts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_hal.layers.drawing import draw_own_part
from moe_hal.layers.expert_weights import BIASES, WEIGHTS, ExpertWeights
from moe_hal.layers.experts import Experts
from moe_hal.layers.steps import reconnect_notes
from moe_hal.layers.weight_slots import AnyWeight, WeightSlot
from moe_hal.ops import checks
from moe_hal.parallel import cuts
from moe_hal.parallel.collectives import Ranks, sum_parts, used_in_parts
from moe_hal.parallel.convention import applied
from moe_hal.parallel.cuts import Cut
from moe_hal.parallel.dispatch import Dispatch, dispatch_and_combine, fixed_traffic
from moe_hal.parallel.loading import check_load
from moe_hal.parallel.plans import AllReduce, AllToAll, Plan
from moe_hal.parallel.resharding import as_dtensor, from_saved, to_saved
from moe_hal.parallel.saved_copies import check_no_lost_writes, forget_writes, note_copy
from moe_hal.parallel.shares import Share
from moe_hal.parallel.tokens import TokenCheck
from moe_hal.parallel.wrappers import WrapperGuard, check_not_exporting
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.lora import Lora
from moe_hal.weights.stored import StoredWeight
from moe_hal.weights.stored_form import entries_of, read_stored


class ShardedExperts(ExpertWeights, Share, WrapperGuard):
    """Takes the place of `Experts`, with the same call and the same `state_dict`.

    Float weights are DTensors, so optimisers' states are sharded and saved rightly too. A DTensor cannot hold a slice
    of both gate and up, so when the width is cut, `w13` is a parameter of shape [E, 2, I, H]. The biases are small, and
    then stay whole on every rank.
    """

    expert_map: Tensor | None
    number_tensor: Tensor

    def __init__(
        self,
        whole: Experts,
        mesh: DeviceMesh,
        plan: Plan,
        top_k: int,
        number: int,
        capacity_factor: float | None = None,
    ) -> None:
        """`number` is its place among the model's experts."""
        super().__init__(whole.hidden_size, whole.intermediate_size, whole.num_experts, whole.activation)
        self.backend, self.quantize_activations = whole.backend, whole.quantize_activations
        self.mesh, self.ranks, self.plan = mesh, Ranks.of(mesh), plan
        self.splits_width = isinstance(plan, AllReduce) and plan.split == "width"
        self.number, self.check_tokens, self.replicas_compared = number, TokenCheck(self.ranks, number), False
        self.register_buffer("expert_map", None, persistent=False)
        self.register_buffer("number_tensor", None, persistent=False)  # So that layers can share a compiled graph.
        self.w13, self.w2 = whole.w13, whole.w2
        self.custom_gate = getattr(whole, "custom_gate", None)
        self.set_weights(whole.local("w13"), whole.local("w2"))
        for name in BIASES:
            bias = whole.local(name)
            if bias is not None and not self.splits_width:
                bias = nn.Parameter(self._as_held(name, self.cut.b13.part(bias, self.ranks.rank)), bias.requires_grad)
            self.register_parameter(name, bias)

        self.dispatch = None
        if isinstance(plan, AllToAll):
            per_rank, tokens = self.cut.b13.sizes[0], plan.static_tokens
            fixed = (
                fixed_traffic(tokens, top_k, capacity_factor, self.num_experts, per_rank, self.ranks)
                if tokens
                else None
            )
            self.dispatch = Dispatch(self.ranks, per_rank, fixed, checks.device_name(self.backend))
        self.register_state_dict_post_hook(_save_by_experts)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_follow_weights)  # type: ignore[no-untyped-call]
        self.train(whole.training)

    def forward(
        self, x: Tensor, weights: Tensor, ids: Tensor, *, lora13: Lora | None = None, lora2: Lora | None = None
    ) -> Tensor:
        """The adapters are those of the whole layer, and the same on every rank."""
        check_not_exporting()
        checks.check_floats("x", x, "[T, H]", (None, self.hidden_size))
        ids = checks.as_ids("ids", ids, "[T, K]", (x.shape[0], None), x).value()
        weights = checks.as_wide_floats("weights", weights, "[T, K]", ids.shape, x).value()
        x = checks.autocast("x", x)  # Before it travels.
        run_own = partial(self._run_own, self._own_lora("w13", lora13), self._own_lora("w2", lora2))
        if self.dispatch is not None:
            assert self.expert_map is not None
            return dispatch_and_combine(self.dispatch, run_own, self.expert_map, self.number_tensor, x, weights, ids)
        group, ids = self.ranks.group, self.check_tokens(x, weights, ids)
        return sum_parts(run_own(used_in_parts(x, group), used_in_parts(weights, group), ids), group)

    def _run_own(self, lora13: Lora | None, lora2: Lora | None, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        b13, b2 = self._own_biases()
        return self._run(x, self._used("w13"), self._used("w2"), weights, ids, b13, b2, lora13, lora2, self.expert_map)

    def _own_lora(self, name: str, lora: Lora | None) -> Lora | None:
        if lora is None:
            return None
        (a, b, scale), (experts, rows, columns) = lora, self._whole_shape(name)
        checks.check_shape(f"the adapter's a for {name}", a.shape, "[E, r, in]", (experts, a.shape[1], columns))
        checks.check_shape(f"the adapter's b for {name}", b.shape, "[E, out, r]", (experts, rows, a.shape[1]))
        if self.dispatch is None:  # Otherwise `sum_gradients` adds the ranks' parts, as for any whole parameter.
            a, b = used_in_parts(a, self.ranks.group), used_in_parts(b, self.ranks.group)
        cut, rank = self.cut.b13, self.ranks.rank
        if not self.splits_width:
            first = sum(cut.sizes[:rank])
            return Lora(a.narrow(0, first, cut.sizes[rank]), b.narrow(0, first, cut.sizes[rank]), scale)
        if name == "w13":
            return Lora(a, cut.part(b, rank), scale)
        widths = tuple(size * cut.runs // self.activation.projections for size in cut.sizes)
        return Lora(Cut(2, widths).part(a, rank), b, scale)

    def local(self, name: str) -> Any:
        held = super().local(name)
        if not isinstance(held, DTensor):
            return held
        part = held.to_local()
        return part.view(self.num_experts, -1, self.hidden_size) if self.splits_width and name == "w13" else part

    def _used(self, name: str) -> Any:
        return applied(self.convention, self.local(name))

    def _own_biases(self) -> tuple[Tensor | None, Tensor | None]:
        if not self.splits_width:
            return self._used("b13"), self._used("b2")
        b13, b2 = self.local("b13"), self.local("b2")
        if b13 is not None:
            b13 = self.cut.b13.part(used_in_parts(b13, self.ranks.group), self.ranks.rank)
        if b2 is not None:
            b2 = used_in_parts(b2, self.ranks.group)
            # One rank adds `b2`. The others add zeros rather than nothing, to take part in summing its gradient.
            b2 = b2 * 0 if self.ranks.rank else b2
        return b13, b2

    def _draw(self, name: str, bound: float) -> None:
        if not self.splits_width:
            draw_own_part(getattr(self, name), bound)
            return
        part, cut = self.local(name), getattr(self.cut, name).data
        expert = part.new_empty(1, *self._whole_shape(name)[1:])
        for index in range(self.num_experts):  # The same draws, but no DTensor describes this cut.
            part[index] = cut.part(expert.uniform_(-bound, bound), self.ranks.rank)[0]

    def _check_form_may_change(self, action: str) -> None:
        if self.splits_width:
            raise ValueError(f"the scales decide where the width is cut, so call {action} before shard_experts")

    def _own_parts(self, forms: dict[WeightSlot, AnyWeight]) -> dict[WeightSlot, AnyWeight]:
        parts = self._cut_into_parts({slot.name: form for slot, form in forms.items()})[1]
        return {slot: parts[slot.name] for slot in forms}

    def _cut_for(self, weights: dict[str, AnyWeight]) -> tuple[cuts.LayerCut, AnyWeight]:
        """The cut, and `w13` in the form that it applies to."""
        if len(weights) < len(WEIGHTS):
            raise ValueError("w13 and w2 are cut together, so a quantised layer needs both to load")
        if not self.splits_width:
            return cuts.cut_experts(cuts.chunk_sizes(self.num_experts, self.ranks.size)), weights["w13"]
        w13 = cuts.sliceable(weights["w13"], self.activation)
        return cuts.cut_width(w13, weights["w2"], self.activation, self.ranks.size), w13

    def _cut_into_parts(self, weights: dict[str, AnyWeight]) -> tuple[cuts.LayerCut, dict[str, AnyWeight]]:
        cut, w13 = self._cut_for(weights)
        return cut, {"w13": cut.w13.part(w13, self.ranks.rank), "w2": cut.w2.part(weights["w2"], self.ranks.rank)}

    def _choose_parts(self, weights: dict[str, AnyWeight]) -> dict[str, AnyWeight]:
        self.cut, parts = self._cut_into_parts(weights)
        return parts

    def _hold(self, weights: dict[str, AnyWeight]) -> None:
        def placed(weight: AnyWeight) -> AnyWeight:
            stays = isinstance(weight, Tensor) or weight.device.type == "meta"  # A DTensor moves by itself.
            return weight if stays else weight.to(self.mesh.device_type)

        super()._hold({name: placed(weight) for name, weight in weights.items()})
        self._map_experts()

    def _as_held(self, name: str, tensor: Tensor) -> DTensor:
        if not self.splits_width:
            return as_dtensor(tensor.detach(), self.mesh, 0, self.num_experts)
        if name == "w13":
            runs = self.cut.w13.data.runs
            tensor = tensor.view(self.num_experts, runs, -1, self.activation.projections // runs * self.hidden_size)
        return as_dtensor(tensor, self.mesh, 2, self.intermediate_size)

    def _map_experts(self) -> None:
        if not self.splits_width:
            self.expert_map = cuts.expert_map(self.cut.b13.sizes, self.ranks.rank, self.w13.device)
            self.number_tensor = torch.tensor(self.number, device=self.w13.device)

    @torch.inference_mode(False)  # There, torch cannot detach a DTensor.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ShardedExperts":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for parameter in self.parameters():
            reconnect_notes(parameter)
        self._map_experts()  # `to_empty` has wiped it, and `type` cast it.
        return self

    def _sharded_tensors(self) -> Iterator[tuple[str, Tensor, Cut]]:
        """The key, this rank's part and the cut of every tensor that is not whole on all ranks, nor FSDP's."""
        for name in WEIGHTS:
            held, cut = getattr(self, name), getattr(self.cut, name)
            if not isinstance(held, StoredWeight):
                if not self.resharded:
                    yield name, self.local(name).detach(), cut.data
                continue
            for field, part in held.named_buffers():
                if field != "layout" and cut.of(field) is not None:
                    yield f"{name}.{field}", part, cut.of(field)
        for name in BIASES:
            if getattr(self, name) is not None and not (self.splits_width or self.resharded):
                yield name, self.local(name).detach(), self.cut.b13

    @torch.inference_mode(False)  # As for `_apply`.
    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._save_to_state_dict(*arguments, **options)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        check_load(self, state_dict, prefix)
        if self.splits_width and type(state_dict.get(f"{prefix}w13.codes")) is Tensor:
            whole = cuts.sliceable(read_stored(entries_of(state_dict, f"{prefix}w13"), f"{prefix}w13"), self.activation)
            assert isinstance(whole, QuantizedWeight)
            state_dict.update(StoredWeight(whole).state_dict(prefix=f"{prefix}w13."))
        self._take_forms(state_dict, prefix)
        for name, part, cut in self._sharded_tensors():
            key = prefix + name
            if key in state_dict:
                checks.check_shape(key, state_dict[key].shape, "of the whole layer's", cut.resized(part.shape, None))
                with torch.inference_mode(False):  # As for `_apply`.
                    mine = from_saved(state_dict[key].detach(), cut, self.mesh)
                state_dict[key] = mine if "." in name else self._as_held(name, mine)
                forget_writes(self.check_tokens.state)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.plan} on {self.ranks.size} ranks"


@torch.inference_mode(False)  # An inference tensor does not count its writes.
def _save_by_experts(experts: ShardedExperts, state_dict: dict[str, Any], prefix: str, _: object) -> None:
    check_no_lost_writes(experts.check_tokens.state)
    for name, part, cut in experts._sharded_tensors():
        state_dict[prefix + name] = to_saved(part.contiguous(), cut, experts.mesh)
        if experts.splits_width:
            note_copy(experts.check_tokens.state, prefix + name, state_dict[prefix + name])


def _follow_weights(experts: ShardedExperts, _: object) -> None:
    if experts.expert_map is not None and experts.expert_map.device != experts.w13.device:
        experts._map_experts()  # With assign=True, the checkpoint's tensors have brought their own device.
