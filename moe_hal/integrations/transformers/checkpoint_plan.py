"""Says which of a quantised checkpoint's tensors make up each of a model's weights, from their names alone."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from transformers.core_model_loading import Concatenate, MergeModulelist

from moe_hal.integrations.transformers.key_mapping import Locator, locator
from moe_hal.integrations.transformers.matrices import ExpertMatrix, expert_matrices
from moe_hal.weights.foreign import Stack, StoredMatrix, find_matrices
from moe_hal.weights.foreign.schemes import FETCH_AGAIN, USE_ANOTHER_RELEASE

# Quantisers split the experts of models whose float checkpoints have them fused, so transformers has no rule for these.
_BY_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate_proj|up_proj|down_proj|gate_up_proj)\.weight")
_NUMBER = re.compile(r"\.(\d+)(?=\.)")


class Plan(NamedTuple):
    """What the model does not read is left out, such as layers that draft tokens.

    Attributes:
        stacks: By the name of the experts' parameter.
        others: Each with the shape that it must have, unless transformers goes on to rearrange it.
        spare_biases: Of matrices that have none in the model. GPTQ's packers wrote zeros there.
    """

    stacks: dict[str, Stack]
    others: list[tuple[StoredMatrix, tuple[int, ...] | None]]
    spare_biases: list[str]

    @property
    def matrices(self) -> list[StoredMatrix]:
        return [*(each for stack in self.stacks.values() for each in stack.members), *(each for each, _ in self.others)]


class _Place(NamedTuple):
    """Which projection of how many, and which expert, or None for all at once.

    A `Linear`'s weight is [out, in], whichever way the model's own experts lie.
    """

    target: str
    projection: int = 0
    projections: int = 1
    expert: int | None = None
    is_linear: bool = False


def plan_for(skeleton: Any, keys: Iterable[str]) -> Plan:
    locate, parameters, experts = cache(locator(skeleton)), skeleton.state_dict(), expert_matrices(skeleton)
    found = find_matrices(keys, lambda key: locate(key)[0] in parameters)
    places: dict[str, list[tuple[_Place, StoredMatrix]]] = {}
    plan = Plan({}, [], [])
    for name, stored in found.items():
        target, converter, _ = locate(name)
        if place := _place(stored, locate, experts):
            places.setdefault(place.target, []).append((place, stored))
        elif target in parameters:
            plan.others.append((stored, tuple(parameters[target].shape) if converter is None else None))
        else:
            continue
        stored.check()
        if (bias := f"{stored.module}.bias") in found and stored.is_quantized and locate(bias)[0] not in parameters:
            plan.spare_biases.append(bias)
    left_to_transformers = {locate(stored.name)[0] for stored, _ in plan.others}
    for key, matrix in experts.items():
        if key in places:
            plan.stacks[key] = _stack(key, matrix, places[key])
        elif key not in left_to_transformers and key not in skeleton.all_tied_weights_keys:
            raise ValueError(f"the checkpoint lacks {key}, under any name that is known for it. {FETCH_AGAIN}")
    return plan


def _place(stored: StoredMatrix, locate: Locator, experts: dict[str, ExpertMatrix]) -> _Place | None:
    for name in (stored.name, stored.module):  # Fused experts may be stored as if they were a module.
        target, converter, pattern = locate(name)
        if target not in experts:
            continue
        if experts[target].is_flat:
            if not stored.is_quantized:
                return None
            raise ValueError(
                f"cannot load {stored.name}: quantised experts that lie end to end in one matrix are not supported. "
                "Load the float weights, and call quantize_experts"
            )
        if converter is None:
            return _Place(target)
        if _only_merges(converter, experts[target]):
            by_expert = any(isinstance(operation, MergeModulelist) for operation in converter.operations)
            expert = int(_NUMBER.findall(name)[-1]) if by_expert else None
            return _Place(target, converter.source_patterns.index(pattern), len(converter.source_patterns), expert)
        if stored.is_quantized:
            steps = " and ".join(type(operation).__name__ for operation in converter.operations)
            raise ValueError(
                f"cannot load {stored.name}: transformers reads it through {steps}, which needs float weights. Load "
                "those, and call quantize_experts"
            )
        return None
    return _place_by_expert(stored.name, locate, experts)


def _only_merges(converter: Any, matrix: ExpertMatrix) -> bool:
    merges = all(isinstance(operation, (MergeModulelist, Concatenate)) for operation in converter.operations)
    return merges and len(converter.source_patterns) <= (1 if matrix.is_transposed else 2)


def _place_by_expert(name: str, locate: Locator, experts: dict[str, ExpertMatrix]) -> _Place | None:
    if not (match := _BY_EXPERT.fullmatch(name)):
        return None
    module, expert, projection = match.groups()
    if locate(f"{module}.down_proj")[0] not in experts:  # Some of Gemma 4's have vLLM's name for the module.
        module = module.replace(".moe.experts", ".experts")
    place = _Place(locate(f"{module}.{projection}")[0], expert=int(expert))
    if place.target not in experts and projection in ("gate_proj", "up_proj"):
        place = _Place(locate(f"{module}.gate_up_proj")[0], int(projection == "up_proj"), 2, int(expert))
    if place.target not in experts:
        return None
    owner = experts[place.target].module
    if owner.has_bias or not getattr(owner, "is_concatenated", True):
        raise ValueError(
            f"cannot load {name}: {type(owner).__name__} is supported only with its experts fused in one tensor. "
            f"{USE_ANOTHER_RELEASE}, with fused experts"
        )
    return place._replace(is_linear=True)


def _stack(key: str, matrix: ExpertMatrix, places: list[tuple[_Place, StoredMatrix]]) -> Stack:
    """Each projection must be there once: fused, or for exactly the config's experts."""
    count, projections = matrix.shape[0], []
    for projection in range(max(place.projections for place, _ in places)):
        members = {place.expert: stored for place, stored in places if place.projection == projection}
        wanted: list[int | None] = [None] if None in members else list(range(count))
        if missing := [expert for expert in wanted if expert not in members]:
            like = f" ({next(iter(members.values())).name} is there)" if members else ""
            raise ValueError(
                f"{key} needs {count} experts, but the checkpoint lacks a matrix of expert {missing[0]}{like}. "
                f"{FETCH_AGAIN}"
            )
        projections.append([members[expert] for expert in wanted])
    stack = Stack(matrix.shape, projections, matrix.is_transposed and not places[0][0].is_linear)
    used = {member.name for member in stack.members}
    if spare := [stored.name for _, stored in places if stored.name not in used]:
        raise ValueError(f"{key} has {count} experts, which leaves no place for {spare[0]}. {FETCH_AGAIN}")
    return stack
