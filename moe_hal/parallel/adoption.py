"""Puts sharded layers under the convention of the DDP or FSDP around them, if its ranks fit theirs."""

import math
import weakref
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from moe_hal.parallel.agreement import check_groups_agree, describe_values
from moe_hal.parallel.convention import Convention
from moe_hal.parallel.plans import AllToAll
from moe_hal.parallel.shares import Share, experts_in, layers_in
from moe_hal.parallel.summing import Groups, local

_WRAPPERS: "weakref.WeakKeyDictionary[Share, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()


class Wrapper(NamedTuple):
    """DDP or FSDP, which gives the `managed` parameters the sum of their gradients on `ranks`, over `divisor`."""

    name: str
    ranks: frozenset[int]
    divisor: float
    managed: Collection[Tensor]


class Handling(NamedTuple):
    """What FSDP does with one layer's experts. If it holds them, it sums over `groups` and divides by `divisor`."""

    groups: Groups | None = None
    divisor: float = 1.0
    dtype: torch.dtype | None = None


class Adoption(NamedTuple):
    """A layer's experts under a wrapper: their convention, and the layer's `token_groups` and `loss_scale`."""

    convention: Convention
    token_groups: tuple[str, ...]
    loss_scale: float


def settle(model: nn.Module, wrapper: Wrapper, handling: Mapping[Share, Handling]) -> dict[Share, Adoption]:
    """Changes nothing, and raises if some gradient could not be made right. Every rank of the wrapper must call."""
    _check_encloses(model, wrapper)
    return {experts: _adoption(experts, wrapper, handling.get(experts, Handling())) for experts in experts_in(model)}


def adopt(model: nn.Module, wrapper: nn.Module, adoptions: Mapping[Share, Adoption]) -> None:
    for layer in layers_in(model).values():
        for experts in experts_in(layer):
            experts.convention, layer.token_groups, layer.loss_scale = adoptions[experts]
            _WRAPPERS[experts] = weakref.ref(wrapper)


def wrapper_of(experts: Share) -> nn.Module | None:
    """None also for a copy of wrapped experts, and once the wrapper has been dropped."""
    found = _WRAPPERS.get(experts)
    return None if found is None else found()


def ranks_of(group: ProcessGroup) -> frozenset[int]:
    return frozenset(distributed.get_process_group_ranks(group))


def check_spans(experts: Share, name: str, ranks: frozenset[int]) -> None:
    """The wrapper must cover every rank that has its own tokens."""
    *copies, sharing = map(ranks_of, experts.mesh.get_all_groups())
    same_tokens = not isinstance(experts.plan, AllToAll) and len(sharing & ranks) == 1
    for group in copies if same_tokens else (*copies, sharing):
        if not group <= ranks:
            raise ValueError(
                f"{name} averages over ranks {sorted(ranks)}, but the experts' mesh also has rank "
                f"{min(group - ranks)}, whose gradients would be left out; give {name} all the ranks of that mesh"
            )


def _check_encloses(model: nn.Module, wrapper: Wrapper) -> None:
    layers = layers_in(model)
    if not {experts for layer in layers.values() for experts in experts_in(layer)}.issuperset(experts_in(model)):
        raise ValueError(
            f"{wrapper.name} holds sharded experts but not their router; wrap their layer or the whole model too, and "
            "call that"
        )
    for path, layer in layers.items():
        for name, parameter in layer.named_parameters(path):
            if parameter.requires_grad and not isinstance(parameter, DTensor) and parameter not in wrapper.managed:
                raise ValueError(
                    f"{wrapper.name} ignores {name}, which is whole on every rank, so the ranks would train it apart; "
                    "ignore only the experts' sharded weights"
                )


def _adoption(experts: Share, wrapper: Wrapper, handling: Handling) -> Adoption:
    check_spans(experts, wrapper.name, wrapper.ranks)
    sharing = experts.mesh.get_all_groups()[-1]
    together = len(ranks_of(sharing) & wrapper.ranks)
    copies = _find_copies(experts, wrapper.ranks) if handling.groups is None else handling.groups
    if together * math.prod(group.size() for group in copies) != len(wrapper.ranks) or not all(
        ranks_of(group) <= wrapper.ranks for group in copies
    ):
        raise ValueError(
            f"{wrapper.name} averages over {len(wrapper.ranks)} ranks, but the experts' meshes are not made of just "
            "those; give shard_experts a mesh with all of them, or shard the experts again over the rest"
        )
    names = tuple(str(group.group_name) for group in copies if group.size() > 1)
    if isinstance(experts.plan, AllToAll):
        divisor, token_groups = wrapper.divisor, (*names, experts.ranks.group)
    else:  # The wrapper adds up the same gradient from each of these ranks.
        divisor, token_groups = wrapper.divisor / together, names
    if handling.groups is not None:
        return Adoption(Convention(handling.divisor / divisor), token_groups, divisor)
    _compare_copies(experts, copies)
    return Adoption(Convention(1 / divisor, names, handling.dtype), token_groups, divisor)


def _find_copies(experts: Share, ranks: frozenset[int]) -> Groups:
    """The leading dimensions of the experts' mesh, and those of the mesh that it was sliced from."""
    *leading, sharing = experts.mesh.get_all_groups()
    found = [sharing]
    for group in (*leading, *experts.mesh._get_root_mesh().get_all_groups()):
        members = ranks_of(group)
        if len(members) > 1 and members <= ranks and all(len(members & ranks_of(other)) == 1 for other in found):
            found.append(group)
    return found[1:]


def _compare_copies(experts: Share, copies: Groups) -> None:
    """DDP starts all ranks from the first one's weights, but not from its experts."""
    if copies:
        parameters = experts.named_parameters("experts")
        parts = {name: local(p) for name, p in parameters if getattr(p, "device_mesh", None) == experts.mesh}
        check_groups_agree(describe_values(parts | dict(experts.named_buffers("experts"))), copies)
