"""The Mixture-of-Experts layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.backend.selection import Device
from moe_hal.layers.expert_weights import ExpertWeights
from moe_hal.layers.experts import Experts
from moe_hal.layers.losses import AUX_COUNTS, SEQUENCE_WEIGHTS, MoEOutput, counted_routes, scaled, with_losses
from moe_hal.layers.router import Router, router_in
from moe_hal.layers.shortcuts import alias, is_unseen, member
from moe_hal.layers.weight_loading import assigned_type, saved_path
from moe_hal.ops import checks
from moe_hal.ops.counting import count_in_backward
from moe_hal.ops.drop_routes import DROP_ROUTES, check_capacity, only_dropped, only_kept, unmarked
from moe_hal.options import Activation, Groups
from moe_hal.storage import check_storage


class MoE(nn.Module):
    """A router, its experts, and optional shared experts that every token passes through.

    Args:
        activation: An `Activation`, its kind, or a callable, which runs unfused. One that keeps its input's shape gives
            f(gate) · up; one that halves the width is given [gate, up] and does it all.
        score, renormalize, scale, groups: As for `route`. `scale` does not apply to the shared experts. `renormalize`
            is true if left out, but must be given with `top_k=1`, where it leaves the router no gradient.
        router_bias: Give the router an fp32 bias that steers its choice.
        bias_update_rate: How far each `rebalance` moves that bias against the load. It implies `router_bias`.
        balanced: For benchmarks only: deal the routes out evenly, whatever the router says.
        capacity_factor: Each expert takes at most ceil(T · K / E · capacity_factor) routes from a call, and the rest
            are dropped. The other weights of a token that loses a route stay as they were.
        drop_policy: Which routes an expert keeps: `"probs"`, those with the highest weights, or `"position"`, those
            that are earliest in their sequences.
        aux_counts: What the balancing losses count: `"routes"`, the router's choices, or `"top_scores"`, each token's
            K highest scores, whatever the bias, the groups or a replay chose.
        sequence_weights: How `sequence_aux_loss` weights its sequences: `"equal"`, or `"length_squared"`, by
            (real length / mean real length)².
        expert_bias: Give the experts' GEMMs biases.
        num_shared_experts: How many shared experts there are. They run as one wide expert.
        shared_intermediate_size: The width of each; `intermediate_size` if left out.
        quantize_activations: As for `fused_experts`, once the experts are quantised. The router is never rounded.
        device: The backend. The parameters are created on its torch device, except under
            `with torch.device("meta")`.

    Attributes:
        token_groups: The names of the process groups whose ranks divide the batch, once `shard_experts` has said.
        loss_scale: What the DDP or FSDP around sharded experts divides gradients by. The losses are multiplied by it.
        replay: Gives the ids for an input, in place of the router's choice. `replay_routes` sets it.
        record: Takes each call's ids, as [..., K], with dropped routes marked. `record_routes` sets it.
    """

    # Attributes and not hooks, because compiled code notices a changed attribute.
    replay: Callable[[Tensor], Tensor | None] | None = None
    record: Callable[[Tensor], None] | None = None
    loss_scale: float | None = None

    # Pickles from before these options lack them.
    capacity_factor: float | None = None
    drop_policy, aux_counts, sequence_weights = "probs", "routes", "equal"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation | Callable[[Tensor], Tensor] = "silu",
        score: str = "softmax",
        renormalize: bool | None = None,
        scale: float = 1.0,
        groups: Groups | None = None,
        router_bias: bool = False,
        bias_update_rate: float = 0.0,
        balanced: bool = False,
        capacity_factor: float | None = None,
        drop_policy: str = "probs",
        aux_counts: str = "routes",
        sequence_weights: str = "equal",
        expert_bias: bool = False,
        num_shared_experts: int = 0,
        shared_intermediate_size: int | None = None,
        quantize_activations: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_shared_experts = checks.check_count("num_shared_experts", num_shared_experts, minimum=0)
        if shared_intermediate_size is not None:
            checks.check_count("shared_intermediate_size", shared_intermediate_size)
            if not num_shared_experts:
                raise ValueError("shared_intermediate_size is set, but there are none; pass num_shared_experts=1 too")
        checks.check_flag("quantize_activations", quantize_activations)  # Before the weights take time and memory.
        check_capacity(capacity_factor, drop_policy)
        self.capacity_factor = None if capacity_factor is None else float(capacity_factor)
        self.drop_policy = drop_policy
        self.aux_counts = checks.check_choice("aux_counts", aux_counts, AUX_COUNTS)
        self.sequence_weights = checks.check_choice("sequence_weights", sequence_weights, SEQUENCE_WEIGHTS)
        self.hidden_size = checks.check_count("hidden_size", hidden_size)
        self.token_groups: tuple[str, ...] | None = None
        self.router = Router(
            hidden_size,
            num_experts,
            top_k,
            score=score,
            renormalize=renormalize,
            scale=scale,
            groups=groups,
            bias=router_bias,
            bias_update_rate=bias_update_rate,
            balanced=balanced,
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
        self.quantize_activations = quantize_activations

    @property
    def quantize_activations(self) -> bool:
        """Whether any of the experts may round their inputs to 8 bits. Setting it sets the routed and the shared."""
        return any(part.quantize_activations for part in self.modules() if isinstance(part, ExpertWeights))

    @quantize_activations.setter
    def quantize_activations(self, allowed: bool) -> None:
        checks.check_flag("quantize_activations", allowed)
        for part in self.modules():
            if isinstance(part, ExpertWeights):
                part.quantize_activations = allowed

    @property
    def load(self) -> Tensor:
        """int64 [E]: how many tokens have trained each expert since the last `rebalance`.

        Tokens are counted in training mode, as backward passes through the layer.
        """
        return router_in(self.router).load

    @property
    def dropped(self) -> Tensor:
        """int64 [E]: how many routes each expert has had no room for. They are counted and cleared as `load` is."""
        return router_in(self.router).dropped

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, ids: Tensor | None = None, return_losses: bool = False
    ) -> Tensor | MoEOutput:
        """Maps `x` [..., S, H] to the same shape.

        Args:
            mask: [..., S], false for padding, which gives zeros and is left out of losses and loads.
            ids: [..., S, K] recorded choices to replay, as for `route`. With a capacity, -2 - e is a dropped route to
                expert e, and no other replayed route is dropped.
            return_losses: Return a `MoEOutput`, which adds the balancing losses for the caller to weight.
        """
        if not isinstance(x, Tensor) or x.is_nested or x.layout is not torch.strided:
            checks.check_tensor("x", x, f"[..., {self.hidden_size}]", None)
        if not (shape := x.shape) or (hidden := shape[-1]) != self.hidden_size:
            raise ValueError(f"x must be a tensor of shape [..., {self.hidden_size}], but is {list(shape)}")
        if ids is not None or self.replay is not None:
            ids = self._ids_to_replay(x, ids)
        router, experts = member(self, "router"), member(self, "experts")
        # When it decodes, views and module calls would be a sixth of a small layer's time.
        if unseen := (
            type(router) is Router
            and type(experts) is Experts
            and self.shared is None
            and is_unseen(x, router, experts)
        ):
            router, experts = router.forward, experts.forward
            tokens = x if len(shape) == 2 else alias(x, (x.numel() // hidden, hidden), (hidden, 1))
        else:
            tokens = x if len(shape) == 2 else _reshaped("x", x, -1, self.hidden_size)
        if mask is not None:
            checks.check_tensor("mask", mask, "x.shape[:-1]", x.shape[:-1], x)
            mask = checks.as_mask(_reshaped("mask", mask, -1), tokens.shape[0], x).value()
            if torch.is_grad_enabled():
                check_storage("x", x)
                # Attention can leave NaN in padding, and 0 · NaN would reach the router's weight gradient.
                tokens = torch.where(mask[:, None], tokens, 0)

        if self.capacity_factor is None:
            logits, weights, chosen = router(tokens, mask, ids)
            marked = served = chosen
        else:
            logits, weights, chosen = router(tokens, mask, None if ids is None else unmarked(ids))
            marked = self._mark_drops(shape, weights, chosen, ids)
            served = only_kept(marked)
        if self.record is not None:
            self.record(marked.view(*x.shape[:-1], marked.shape[1]))
        if not unseen and self.training and weights.requires_grad:
            weights = self._counted(weights, served, marked)
        y: Tensor = experts(tokens, weights, served)
        if unseen and not return_losses:
            return y if len(shape) == 2 else alias(y, tuple(shape), x.stride())
        if self.training and y.requires_grad and not weights.requires_grad:  # Only the experts are being trained.
            y = self._counted(y, served, marked)
        if self.shared is not None:
            # Expert 0 for every real token, and -1 for padding.
            y = y + self.shared(tokens, torch.ones_like(weights[:, :1]), chosen.amax(1, keepdim=True).clamp(max=0))
        y = _shaped_like(y, x)
        if return_losses:
            router = router_in(self.router)
            counted = counted_routes(self.aux_counts, router, logits, chosen, mask)
            out = with_losses(y, router, logits, counted, served, mask, self.sequence_weights, self.token_groups or ())
            return out if self.loss_scale is None else scaled(out, self.loss_scale)
        return y

    def _ids_to_replay(self, x: Tensor, ids: Tensor | None) -> Tensor | None:
        if ids is not None:
            checks.check_tensor("ids", ids, "[*x.shape[:-1], K]", (*x.shape[:-1], router_in(self.router).top_k), x)
        if self.replay is not None and (replayed := self.replay(x)) is not None:
            if ids is not None:
                raise ValueError("ids= and replay_routes both set the experts; use only one")
            ids = replayed
        return None if ids is None else _reshaped("ids", ids, -1, ids.shape[-1])

    def _mark_drops(self, shape: torch.Size, weights: Tensor, chosen: Tensor, replay: Tensor | None) -> Tensor:
        check_capacity(self.capacity_factor, self.drop_policy)
        router = router_in(self.router)
        batch = math.prod(shape[:-2]), shape[-2] if len(shape) > 1 else 1, router.top_k
        routes = (
            weights.detach().reshape(batch),
            chosen.reshape(batch),
            None if replay is None else replay.reshape(batch),
        )
        limit = router.num_experts, self.capacity_factor, self.drop_policy
        marked: Tensor = DROP_ROUTES(*routes, *limit, checks.device_name(router.backend))
        return marked.view(chosen.shape)

    def _counted(self, carrier: Tensor, served: Tensor, marked: Tensor) -> Tensor:
        carrier = count_in_backward(carrier, served, self.load)
        return carrier if marked is served else count_in_backward(carrier, only_dropped(marked), self.dropped)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)
        # Torch loads the parts in turn, so the router would have changed by the time that the experts refused.
        experts = {path: module for path, module in self.named_modules() if isinstance(module, ExpertWeights)}
        for path, module in experts.items():
            module.check_loadable(state_dict, f"{prefix}{saved_path(path)}.")
        for module in experts.values():
            module.assigned_type = assigned_type(self.router, state_dict, f"{prefix}router.", metadata)


def _reshaped(name: str, tensor: Tensor, *shape: int) -> Tensor:
    if not tensor.is_contiguous():
        check_storage(name, tensor)  # Torch may be about to copy it.
    return tensor.reshape(*shape)


def _shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """Neither a copy nor a view. Changing a view in place drops its hooks, and FSDP gathers weights in one of them."""
    shaped: Tensor
    if torch.compiler.is_compiling():
        shaped = torch.ops.aten._unsafe_view.default(y, x.shape)
    elif y.requires_grad:
        shaped = _Reshape.apply(y, x.shape)  # type: ignore[no-untyped-call]
    else:
        shaped = y if x.ndim == 2 else y.view_as(x).detach()
    return shaped


class _Reshape(torch.autograd.Function):
    """Unlike `_unsafe_view`, it shares the version counter, so selective checkpointing notices a change in place."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = y.shape
        return y.view(shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.reshape(ctx.shape), None
