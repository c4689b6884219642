"""What `shard_experts` does to a transformers model, for ranks that train it on different tokens.

The experts keep their modules and names, so the model's own code, its checkpoints and routing replay see no change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_hal.integrations.transformers.balancing_loss import share_balancing_loss
from moe_hal.integrations.transformers.experts import IMPLEMENTATION, ensure_registered, experts_modules
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.integrations.transformers.sharding import check_shardable, keep_norms_whole
from moe_hal.layers.host import is_on_host
from moe_hal.layers.replaced import retire
from moe_hal.layers.steps import reconnect_notes
from moe_hal.layers.weight_slots import check_replaceable
from moe_hal.ops import checks
from moe_hal.parallel import cuts
from moe_hal.parallel.agreement import check_agreement, describe_tensors, describe_values
from moe_hal.parallel.collectives import Ranks
from moe_hal.parallel.convention import Convention, applied
from moe_hal.parallel.dispatch import Dispatch, dispatch_and_combine
from moe_hal.parallel.obstacles import check_untied, has_parameter_hooks, old_gradient
from moe_hal.parallel.plans import AllToAll, Plan
from moe_hal.parallel.resharding import as_dtensor, from_saved
from moe_hal.parallel.shares import is_share
from moe_hal.parallel.watching import watch
from moe_hal.parallel.wrappers import WrapperGuard, check_none_inside, check_not_exporting, check_unwrapped


def shard_model(model: nn.Module, mesh: DeviceMesh, plan: Plan) -> None:
    if plan != AllToAll():
        raise ValueError(
            f"shard_experts trains a transformers model with AllToAll(), not {plan}; to serve one with AllReduce, use "
            "moe_hal.integrations.transformers.sharding.load_sharded"
        )
    check_shardable(model)
    modules = experts_modules(model)
    served = set(modules)
    layers = [module for module in model.modules() if not served.isdisjoint(module.children())]
    check_unwrapped(model, layers)
    facts = {"the plan": repr(plan), **describe_tensors(model, ""), **describe_values(dict(model.named_parameters()))}
    check_agreement(facts, mesh, refusal=old_gradient(model) or _obstacle(model, layers, mesh.size(-1)))
    if not modules:
        raise ValueError(f"{type(model).__name__} has no experts that moe_hal can run")
    check_untied(model, set(map(id, modules)))

    ensure_registered()
    share_balancing_loss(layers)
    for number, module in enumerate(modules):
        _keep_share(module, mesh, plan, number)
    for layer in layers:
        vars(layer)["token_groups"] = tuple(str(group.group_name) for group in mesh.get_all_groups())
        layer.register_forward_pre_hook(check_none_inside)
        watch(layer)
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel):
            vars(owner)["_init_weights"] = partial(_initialize, owner._init_weights)
    watch(model)


def _obstacle(model: nn.Module, layers: list[nn.Module], ranks: int) -> str | None:
    if any("parameter_name" in vars(layer) for layer in layers):
        return "PEFT adapts the experts, which it cannot once they are sharded; merge that adapter first"
    for key, matrix in expert_matrices(model).items():
        module = matrix.module
        if matrix.is_quantized:
            return f"{key} is quantised; dequantize the model to train it, or serve it with load_sharded"
        try:
            check_replaceable(matrix, key)
        except ValueError as error:
            return str(error)
        if is_on_host(module):
            return f"{key} is kept on the CPU, so it cannot be sharded"
        if "forward" in vars(module) or getattr(module, "_is_expert_parallel", False):
            return f"the module of {key} is sharded or has been given another forward, which sharding would undo"
        if has_parameter_hooks(module):
            return f"the module of {key} has hooks on its parameters, which sharding would drop; shard it first"
        if not all(cuts.chunk_sizes(matrix.shape[0], ranks)):
            return f"the {matrix.shape[0]} experts of {key} would leave one of {ranks} ranks without any; use fewer"
    return None


def _sharded_names(module: Any) -> list[str]:
    weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return weights + [f"{name}_bias" for name in weights if module.has_bias]


def _keep_share(module: Any, mesh: DeviceMesh, plan: Plan, number: int) -> None:
    ranks, num_experts = Ranks.of(mesh), len(module.down_proj)
    cut = cuts.Cut(0, cuts.chunk_sizes(num_experts, ranks.size))
    for name in _sharded_names(module):
        whole = getattr(module, name)
        part = as_dtensor(cut.part(whole.detach(), ranks.rank), mesh, 0, num_experts)
        retire(module, name)
        setattr(module, name, nn.Parameter(part, whole.requires_grad))
        vars(getattr(module, name))["_is_hf_initialized"] = getattr(whole, "_is_hf_initialized", False)
    # The attributes of a `Share`.
    vars(module).update(mesh=mesh, ranks=ranks, plan=plan, replicas_compared=False, convention=None, resharded=False)
    module.dispatcher = _Dispatcher(cut, ranks, number, module.down_proj.device)
    keep_norms_whole(module, module.dispatcher.first)
    module.forward, module._apply = partial(_forward, module), partial(_convert, module)
    module.register_load_state_dict_pre_hook(_cut_entries)


class _Dispatcher(WrapperGuard):
    """Knows where a layer's experts are. It is a module so that its tensors follow the model's."""

    expert_map: Tensor
    number_tensor: Tensor

    def __init__(self, cut: cuts.Cut, ranks: Ranks, number: int, device: torch.device) -> None:
        super().__init__()
        backend = getattr(ALL_EXPERTS_FUNCTIONS[IMPLEMENTATION], "keywords", {}).get("device")
        self.dispatch = Dispatch(ranks, cut.sizes[0], None, checks.device_name(backend))
        self.cut, self.first, self.number = cut, sum(cut.sizes[: ranks.rank]), number
        self.fill(device)

    def fill(self, device: torch.device) -> None:
        expert_map = cuts.expert_map(self.cut.sizes, self.dispatch.ranks.rank, device)
        self.register_buffer("expert_map", expert_map, persistent=False)
        # A tensor, so that layers can share a compiled graph.
        self.register_buffer("number_tensor", torch.tensor(self.number, device=device), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Dispatcher":
        self.fill(fn(self.expert_map).device)  # `to_empty` would wipe them, and `type` cast them.
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        ensure_registered()


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    check_not_exporting()
    x, dispatcher = hidden_states, module.dispatcher
    ids = checks.as_ids("top_k_index", top_k_index, "[T, K]", (x.shape[0], None), x).value()
    ids = ids.masked_fill(ids >= len(dispatcher.expert_map), -1)  # As transformers says "no expert".
    weights = checks.as_wide_floats("top_k_weights", top_k_weights, "[T, K]", ids.shape, x).value()
    run_own = partial(_run_own, module)
    return dispatch_and_combine(
        dispatcher.dispatch, run_own, dispatcher.expert_map, dispatcher.number_tensor, x, weights, ids
    )


def _run_own(module: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    run, part = ALL_EXPERTS_FUNCTIONS[IMPLEMENTATION], partial(_own_part, module.convention)
    y: Tensor = run(module, x, module.dispatcher.expert_map[ids], weights, part=part)
    return y


def _own_part(convention: Convention | None, held: DTensor | None) -> Any:
    return None if held is None else applied(convention, held.to_local())


@torch.inference_mode(False)  # There, torch cannot detach a DTensor.
def _convert(module: Any, *arguments: Any, **options: Any) -> Any:
    type(module)._apply(module, *arguments, **options)
    for parameter in module.parameters():
        reconnect_notes(parameter)
    return module


@torch.no_grad()
def _initialize(original: Callable[[nn.Module], None], module: nn.Module) -> None:
    """On a CPU, torch would draw the same experts on every rank. So the model draws a layer's whole."""
    held = {
        (experts, name): parameter
        for experts in filter(is_share, (module, *module.children()))  # Some families do it from the layer.
        for name, parameter in experts.named_parameters(recurse=False)
        if isinstance(parameter, DTensor) and parameter.is_cpu and not getattr(parameter, "_is_hf_initialized", False)
    }
    wholes = {place: nn.Parameter(parameter.full_tensor()) for place, parameter in held.items()}
    try:
        for (experts, name), whole in wholes.items():
            experts._parameters[name] = whole
        original(module)
    finally:
        for (experts, name), parameter in held.items():
            experts._parameters[name] = cast(nn.Parameter, parameter)
    for place, parameter in held.items():
        mesh, placements = parameter.device_mesh, parameter.placements
        parameter.copy_(distribute_tensor(wholes[place].detach(), mesh, placements, src_data_rank=None))


def _cut_entries(module: Any, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """So that whole tensors load too."""
    for name in () if module.resharded else _sharded_names(module):
        if (saved := state_dict.get(prefix + name)) is not None:
            checks.check_shape(prefix + name, saved.shape, "of the whole layer's", getattr(module, name).shape)
            part = from_saved(saved.detach(), module.dispatcher.cut, module.mesh)
            state_dict[prefix + name] = as_dtensor(part, module.mesh, 0, len(saved))
            if module.dispatcher.expert_map.is_meta:  # With assign=True, the tensors bring their own device.
                module.dispatcher.fill(state_dict[prefix + name].device)
