"""Turns the MoE layers of a model into their parallel form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_hal.layers.expert_weights import WEIGHTS
from moe_hal.layers.experts import Experts
from moe_hal.layers.host import is_on_host
from moe_hal.layers.moe import MoE
from moe_hal.layers.replaced import retire_module
from moe_hal.layers.router import Router, router_in
from moe_hal.parallel import cuts
from moe_hal.parallel.agreement import Facts, check_agreement, check_mesh, describe_tensors, describe_values
from moe_hal.parallel.experts import ShardedExperts
from moe_hal.parallel.obstacles import check_untied, has_parameter_hooks, old_gradient
from moe_hal.parallel.plans import AllReduce, AllToAll, Plan
from moe_hal.parallel.shares import experts_in
from moe_hal.parallel.watching import watch
from moe_hal.parallel.wrappers import check_none_inside, check_unwrapped

_Model = TypeVar("_Model", bound=nn.Module)
_ROUTER_OPTIONS = ("top_k", "score", "renormalize", "scale", "groups", "balanced", "bias_update_rate")
_LAYER_OPTIONS = ("capacity_factor", "drop_policy", "aux_counts", "sequence_weights", "quantize_activations")
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_Sharder = Callable[[nn.Module, DeviceMesh, Plan], None]
_SHARDERS: dict[Callable[[nn.Module], bool], _Sharder] = {}


def register_sharder(recognizes: Callable[[nn.Module], bool], shard: _Sharder) -> None:
    """For an integration. `shard` is given any model that has no `MoE`, but a module that it `recognizes`."""
    _SHARDERS[recognizes] = shard


def shard_experts(model: _Model, mesh: DeviceMesh, plan: Plan) -> _Model:
    """Leaves each rank only its share of the routed experts of every `MoE` in `model`, in place. It returns the model.

    Every rank of the mesh must call it. A model on the meta device stays there, so that `to_empty` then allocates only
    the share. An optimiser that was made earlier refuses to step. Apply `fully_shard` or DDP afterwards.

    Args:
        model: With no `MoE` in it, the experts of the transformers model that it is or holds are sharded.
        mesh: Its last dimension divides the experts. Any before it hold copies of them, and have their own tokens.
        plan: `AllToAll` or `AllReduce`.

    Raises:
        ValueError: The ranks disagree on the model or the plan, the plan does not fit a layer, or the model has
            gradients, DDP or FSDP already, or experts that are wrapped or hooked. Nothing has changed.
    """
    check_mesh(mesh)
    if not isinstance(plan, (AllToAll, AllReduce)):
        raise TypeError(f"plan must be AllToAll() or AllReduce(), but is {plan!r}")
    layers = {name or "the layer": module for name, module in model.named_modules() if isinstance(module, MoE)}
    if experts_in(model):
        raise ValueError("these experts are sharded already; to change the plan, load their checkpoint in a new model")
    for recognizes, shard in _SHARDERS.items():
        if not layers and any(map(recognizes, model.modules())):
            shard(model, mesh, plan)
            return model
    check_unwrapped(model, list(layers.values()))
    facts = {"the plan": repr(plan), "the number of MoE layers": str(len(layers))}
    refusal = old_gradient(model) or _lost_attachment(layers)
    for name, layer in () if refusal else layers.items():
        facts |= _describe(name, layer)
    check_agreement(facts | describe_values(dict(model.named_parameters())), mesh, refusal=refusal)
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no moe_hal.MoE layer, and no model from transformers")
    # By id, so that each layer's whole experts are freed before the next are cut.
    users_of_experts: dict[int, list[MoE]] = {}
    for layer in layers.values():
        users_of_experts.setdefault(id(_experts_of(layer)), []).append(layer)
    for users in users_of_experts.values():
        _check_fits(plan, users, mesh.size(-1))
    check_untied(model, users_of_experts.keys())

    groups = tuple(str(group.group_name) for group in mesh.get_all_groups())
    for number, users in enumerate(users_of_experts.values()):
        top_k, capacity_factor = router_in(users[0].router).top_k, users[0].capacity_factor
        experts = ShardedExperts(_experts_of(users[0]), mesh, plan, top_k, number, capacity_factor)
        retire_module(_experts_of(users[0]), experts)
        for layer in users:
            layer.set_submodule(_path_of_experts(layer), experts)
            layer.token_groups = groups if isinstance(plan, AllToAll) else groups[:-1]
            layer.register_forward_pre_hook(check_none_inside)
            watch(layer)
            if isinstance(plan, AllToAll) and plan.static_tokens and capacity_factor is None:
                for router in filter(lambda module: isinstance(module, Router), layer.router.modules()):
                    router.register_forward_pre_hook(_StaticRoutesCheck(plan.static_tokens))
    watch(model)
    return model


def _path_of_experts(layer: MoE) -> str:
    """It leads through PEFT's wrappers for the two weights, which pass their adapters to whatever they hold."""
    path = "experts"
    while vars(layer.get_submodule(path)).get("parameter_name") in WEIGHTS:
        path += ".base_layer"
    return path


def _experts_of(layer: MoE) -> Any:
    return layer.get_submodule(_path_of_experts(layer))


def _lost_attachment(layers: dict[str, MoE]) -> str | None:
    """A new module with new parameters takes the place of the experts, so nothing may hang on the old ones."""
    for name, layer in layers.items():
        experts = _experts_of(layer)
        if is_on_host(experts):
            return f"the experts of {name} are kept on the CPU, so they cannot be sharded"
        if type(experts) is not Experts or "forward" in vars(experts):
            return f"the experts of {name} are wrapped or parametrized, which sharding would undo; shard them first"
        if any(getattr(experts, kind) for kind in _MODULE_HOOKS) or has_parameter_hooks(experts):
            return f"the experts of {name} have hooks, which sharding would drop; shard them first"
    return None


def _check_fits(plan: Plan, users: list[MoE], ranks: int) -> None:
    """`users` are the layers that share one `Experts`; usually there is one."""
    if isinstance(plan, AllToAll) and plan.static_tokens:
        if not all(layer.capacity_factor or router_in(layer.router).balanced for layer in users):
            raise ValueError(
                "static_tokens needs a bound on the traffic; build the layers with a capacity_factor or balanced=True"
            )
        if len({(router_in(layer.router).top_k, layer.capacity_factor) for layer in users}) > 1:
            raise ValueError("static_tokens needs layers that share their experts to have one top_k and capacity")
    if (gate := getattr(_experts_of(users[0]), "custom_gate", None)) is not None:
        if gate.state_dict():
            raise ValueError(
                "an activation with parameters or buffers cannot be sharded; each rank would train its own"
            )
        if plan == AllReduce("width"):
            raise ValueError('a callable activation needs whole rows; use AllReduce("experts") or AllToAll()')
    if plan == AllReduce("width"):
        experts = _experts_of(users[0])
        w13 = cuts.sliceable(experts.local("w13"), experts.activation)
        cuts.cut_width(w13, experts.local("w2"), experts.activation, ranks)


def _describe(name: str, layer: MoE) -> Facts:
    return {
        **describe_tensors(layer, name),
        **{f"{name}'s {option}": repr(getattr(router_in(layer.router), option)) for option in _ROUTER_OPTIONS},
        f"{name}'s activation": repr(_experts_of(layer).activation),
        **{f"{name}'s {option}": repr(getattr(layer, option)) for option in _LAYER_OPTIONS},
        **describe_values(dict(layer.named_buffers(name))),
    }


@dataclass(frozen=True)
class _StaticRoutesCheck:
    """Refuses a call of the router whose routes would not be those for which the traffic was worked out."""

    tokens: int

    def __call__(self, router: Router, arguments: tuple[Tensor, ...]) -> None:
        x, *mask_and_ids = arguments
        if x.shape[0] != self.tokens:
            raise ValueError(f"static_tokens is {self.tokens}, but this call has {x.shape[0]} tokens")
        if any(given is not None for given in mask_and_ids) or not router.balanced:
            raise ValueError("static_tokens allows only balanced routing, with no mask and no replayed routes")
