"""Spreads the experts of a transformers model over ranks that all have the same tokens."""

import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_hal.integrations.transformers.activations import fusable_activation
from moe_hal.integrations.transformers.checkpoint_floats import StoredFloats
from moe_hal.integrations.transformers.checkpoints import Unread, load_but_experts
from moe_hal.integrations.transformers.experts import IMPLEMENTATION, experts_modules, register
from moe_hal.integrations.transformers.matrices import MATRIX_NAMES, ExpertMatrix, expert_matrices
from moe_hal.integrations.transformers.rounding_config import MoeHalConfig
from moe_hal.integrations.transformers.selection import check_served
from moe_hal.integrations.transformers.weights import has_separate_matrices
from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.parallel import cuts
from moe_hal.parallel.agreement import check_agreement, check_mesh, describe_tensors, sampled_checksum
from moe_hal.parallel.collectives import Ranks, sum_parts, used_in_parts
from moe_hal.parallel.plans import AllReduce
from moe_hal.parallel.tokens import TokenCheck
from moe_hal.parallel.wrappers import Unwrappable, check_not_exporting
from moe_hal.weights.quantize import quantize
from moe_hal.weights.stored import StoredWeight, replace_weight

_Whole = AnyWeight | StoredFloats


def load_sharded(
    name: str | Path,
    mesh: DeviceMesh,
    plan: AllReduce,
    *,
    dtype: torch.dtype | None = None,
    quantization: MoeHalConfig | Mapping[str, Any] | None = None,
) -> Any:
    """A causal language model on the CPU, with only this rank's share of the routed experts, which are frozen.

    The checkpoint is mapped and cut a layer at a time, so no rank ever holds all the experts. Every rank of the mesh
    must call this, and then run the model on the same input.

    Args:
        name: A folder, or a name on the Hugging Face Hub, with float weights or any that `load_quantized` reads.
        mesh: Its last dimension divides the experts.
        dtype: Left out, the checkpoint's.
        quantization: A `MoeHalConfig` or its keyword arguments, to round floats as they load.
    """
    check_mesh(mesh)
    if not isinstance(plan, AllReduce):
        raise TypeError(f"plan must be AllReduce('experts') or AllReduce('width'), but is {plan!r}")
    config = MoeHalConfig(**dict(quantization)) if quantization else None
    if config is not None and mesh.get_rank():  # One rank speaks for all.
        config.progress = False
    model, pending = load_but_experts(str(name), dtype, config)
    recipe = config.experts_recipe if config else None
    facts = {"the plan": repr(plan), "the quantization": repr(recipe), **describe_tensors(model, "")}
    tensors = {key: tensor for key, tensor in model.state_dict().items() if key not in pending}
    check_agreement(facts | _sampled(tensors), mesh)
    check_shardable(model)
    matrices = list(expert_matrices(model).items())
    if not matrices:
        raise ValueError(f"{type(model).__name__} has no experts that moe_hal can serve")
    if IMPLEMENTATION not in ALL_EXPERTS_FUNCTIONS:
        register()
    model.set_experts_implementation(IMPLEMENTATION)

    ranks = Ranks.of(mesh)
    for number, ((up_key, up), (down_key, down)) in enumerate(zip(matrices[::2], matrices[1::2], strict=True)):
        w13, w2 = _whole(up, pending.pop(up_key, None)), _whole(down, pending.pop(down_key, None))
        check_agreement(_sampled({up_key: w13, down_key: w2}), mesh)
        _keep_share(up, down, w13, w2, ranks, plan, recipe)
        up.module.forward = partial(_forward_in_parts, up.module, TokenCheck(ranks, number))
    for module in model.modules():  # The outermost one that is loaded refuses, before anything has changed.
        if any(isinstance(inner, Unwrappable) for inner in module.modules()):
            module.register_load_state_dict_pre_hook(_refuse_to_load)
    return model


def check_shardable(model: nn.Module) -> None:
    check_served(model)
    for module in filter(has_separate_matrices, experts_modules(model)):
        raise ValueError(
            f"{type(model).__name__} cannot be sharded, since {type(module).__name__} does not hold gate, up and down "
            "as other families do; run it in one process"
        )


def _sampled(weights: Mapping[str, _Whole]) -> dict[str, str]:
    def tensors(weight: _Whole) -> Iterable[Tensor]:
        if isinstance(weight, StoredFloats):
            return weight.found.tensors.values()
        return [weight if isinstance(weight, Tensor) else weight.operand().data]

    sums = {key: " ".join(map(sampled_checksum, tensors(weight))) for key, weight in weights.items()}
    return {f"the values of {key}": f"checksum {zlib.crc32(text.encode()):08x}" for key, text in sums.items()}


def _whole(matrix: ExpertMatrix, unread: Unread | None) -> _Whole:
    if unread is not None:
        return unread if isinstance(unread, StoredFloats) else unread()
    return matrix.held.unwrap() if isinstance(matrix.held, StoredWeight) else matrix.floats()


def _keep_share(
    up: ExpertMatrix,
    down: ExpertMatrix,
    w13: _Whole,
    w2: _Whole,
    ranks: Ranks,
    plan: AllReduce,
    recipe: Mapping[str, Any] | None,
) -> None:
    module, num_experts, dtype = up.module, up.shape[0], up.float_type

    def read(weight: _Whole, experts: range | None = None) -> AnyWeight:
        if isinstance(weight, StoredFloats):
            return weight.read(dtype, recipe, experts)
        return quantize(weight, **recipe) if recipe and isinstance(weight, Tensor) else weight

    if plan.split == "experts":
        if num_experts < ranks.size:
            raise ValueError(f"{num_experts} experts cannot fill {ranks.size} ranks; use fewer, or split the width")
        sizes = cuts.even_sizes(num_experts, ranks.size)
        cut, own = cuts.cut_experts(sizes), range(sum(sizes[: ranks.rank]), sum(sizes[: ranks.rank + 1]))
        parts = [
            read(whole, own) if isinstance(whole, StoredFloats) else read(each.part(whole, ranks.rank))
            for whole, each in ((w13, cut.w13), (w2, cut.w2))
        ]
        _map_ids(module, sizes, ranks.rank)
    else:
        activation = fusable_activation(module)
        if activation is None or getattr(module, "has_post_expert_norm", False):
            raise ValueError(
                f"{type(module).__name__} has its own activation or norm, which may need an expert's whole width; "
                "split whole experts instead"
            )
        # They are rounded before the cut, since a scale may span it.
        w13, w2 = cuts.sliceable(read(w13), activation), read(w2)
        cut = cuts.cut_width(w13, w2, activation, ranks.size)
        parts = [cut.w13.part(w13, ranks.rank), cut.w2.part(w2, ranks.rank)]
        module.expert_map = None

    for matrix, part in zip((up, down), parts, strict=True):
        if isinstance(part, Tensor):
            replace_weight(module, matrix.name, nn.Parameter(part.mT if module.is_transposed else part))
        else:
            matrix.install(part)
    if module.has_bias:
        b13, b2 = getattr(module, f"{up.name}_bias"), module.down_proj_bias
        b13.data = cut.b13.part(b13.data, ranks.rank)
        if plan.split == "experts":
            b2.data = cut.b13.part(b2.data, ranks.rank)
        elif ranks.rank:  # The sum over ranks must hold it once.
            b2.data = torch.zeros_like(b2)
    module.requires_grad_(False)
    module.register_state_dict_pre_hook(_refuse_to_save)
    module.unwrappable = Unwrappable()


def _map_ids(module: Any, sizes: tuple[int, ...], rank: int) -> None:
    # One more entry, for the ids that mean no expert: -1, and transformers' E.
    module.register_buffer("expert_map", cuts.expert_map((*sizes, 1), rank, torch.device("cpu")), persistent=False)
    keep_norms_whole(module, sum(sizes[:rank]))


def keep_norms_whole(module: Any, first: int) -> None:
    """The norm after each expert has weights for all of them. `first` is this rank's first expert."""
    if getattr(module, "has_post_expert_norm", False):
        module._apply_post_expert_norm = partial(_norm_by_global_id, module, first)


def _norm_by_global_id(module: Any, first: int, rows: Tensor, local_ids: Tensor) -> Any:
    return type(module)._apply_post_expert_norm(module, rows, local_ids + first)


def _forward_in_parts(
    module: Any, check_tokens: TokenCheck, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    check_not_exporting()
    group, ids = check_tokens.ranks.group, check_tokens(hidden_states, top_k_weights, top_k_index)
    ids = ids if module.expert_map is None else module.expert_map[ids]
    x, weights = used_in_parts(hidden_states, group), used_in_parts(top_k_weights, group)
    return sum_parts(ALL_EXPERTS_FUNCTIONS[IMPLEMENTATION](module, x, ids, weights), group)


def _refuse_to_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    for name, experts in module.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(getattr(experts, "unwrappable", None), Unwrappable):
            own = tuple(f"{name}.{part}".removeprefix(".") for part in MATRIX_NAMES)
            if key := next((key for key in state_dict if key.startswith(own)), None):
                raise ValueError(f"this rank holds only a share of {key}; call load_sharded on the new checkpoint")


def _refuse_to_save(*_: object) -> None:
    raise ValueError("this rank holds only a share of the experts, so a checkpoint made from it would lose the rest")
