"""Reads one worker's share of a layer's experts."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.integrations.vllm.quantized.checkpoint import Checkpoint
from moe_hal.integrations.vllm.quantized.expert_tensors import ROLES, ExpertTensors, Members
from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.options import Activation
from moe_hal.parallel.cuts import cut_width, sliceable
from moe_hal.weights.foreign import Stack, StoredMatrix
from moe_hal.weights.foreign.schemes import FETCH_AGAIN, USE_ANOTHER_RELEASE


@dataclass(frozen=True)
class ExpertsLayer:
    """What the model expects of the whole layer, and the part that falls to this worker.

    Attributes:
        held: Its experts, in the order in which it keeps them.
        rank, ranks: Its place among the workers that split each expert's width.
        transposed: Whether fused floats are [E, in, out], for when their shapes do not tell.
    """

    experts: int
    hidden: int
    width: int
    activation: Activation
    has_bias: bool
    held: Sequence[int]
    rank: int = 0
    ranks: int = 1
    transposed: bool = False
    roles: Mapping[str, str] = dataclasses.field(default_factory=ROLES.copy)

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """[out, in] of `w13` and of `w2`."""
        return (self.activation.projections * self.width, self.hidden), (self.hidden, self.width)


class Share(NamedTuple):
    """It shares no memory with the checkpoint."""

    w13: AnyWeight
    w2: AnyWeight
    b13: Tensor | None
    b2: Tensor | None


def read_share(checkpoint: Checkpoint, found: ExpertTensors, layer: ExpertsLayer) -> Share:
    names = found.projections(layer.roles, gated=layer.activation.projections == 2)
    if layer.activation.interleaved and len(names[0]) > 1:
        raise ValueError(
            f"cannot load {found.owner}: this model's gate and up rows alternate, so they must be in one tensor. "
            f"{USE_ANOTHER_RELEASE}, with fused experts"
        )
    checkpoint.settings.check_experts(each.module for each in found.matrices if each.is_quantized)
    transposed = _is_transposed(checkpoint, found, names, layer)
    w13, w2 = (
        _read_weight(checkpoint, [found.weights[name] for name in parts], shape, layer, transposed)
        for parts, shape in zip(names, layer.shapes, strict=True)
    )
    b13, b2 = (
        _read_bias(checkpoint, found, parts, shape[0], layer) for parts, shape in zip(names, layer.shapes, strict=True)
    )
    share = Share(w13, w2, b13, b2)
    return share if layer.ranks == 1 else _cut(share, layer, found.owner)


def _read_weight(
    checkpoint: Checkpoint, projections: list[Members], shape: tuple[int, int], layer: ExpertsLayer, transposed: bool
) -> AnyWeight:
    if not any(None in members for members in projections):
        own = [_members(members, layer.held, layer) for members in projections]
        weight = checkpoint.read_stack(Stack((len(layer.held), *shape), own))
        return weight if len(layer.held) > 1 else _take(weight, [0])  # One matrix would still lie in the file.
    whole = [_members(members, range(layer.experts), layer) for members in projections]
    return _take(checkpoint.read_stack(Stack((layer.experts, *shape), whole, transposed)), layer.held)


def _members(members: Members, wanted: Sequence[int], layer: ExpertsLayer) -> list[StoredMatrix]:
    """One fused tensor, or a matrix for each expert that is wanted."""
    example = next(iter(members.values())).name
    expected = {None} if None in members else range(layer.experts)
    for spare in (members[expert].name for expert in members if expert not in expected):
        raise ValueError(f"the model has {layer.experts} experts, which leaves no place for {spare}. {FETCH_AGAIN}")
    if None in members:
        return [members[None]]
    for expert in (expert for expert in wanted if expert not in members):
        raise ValueError(f"the checkpoint has {example}, but lacks that tensor of expert {expert}. {FETCH_AGAIN}")
    return [members[expert] for expert in wanted]


def _take(weight: AnyWeight, experts: Sequence[int]) -> AnyWeight:
    def take(tensor: Tensor) -> Tensor:
        return torch.stack([tensor[expert] for expert in experts]).contiguous()

    if isinstance(weight, Tensor):
        return take(weight)
    return dataclasses.replace(weight, **{name: take(tensor) for name, tensor in weight.tensors().items()})


def _is_transposed(
    checkpoint: Checkpoint, found: ExpertTensors, names: tuple[list[str], list[str]], layer: ExpertsLayer
) -> bool:
    """Only plain codes and floats can be. Unless both matrices are square, one of them shows it."""
    shows = []
    for parts, (rows, columns) in zip(names, layer.shapes, strict=True):
        rows //= len(parts)
        stored = found.weights[parts[0]].get(None)
        if stored is None or "codes" not in stored.keys or "layout" in stored.keys:
            continue
        shape = checkpoint.tensors[stored.keys["codes"]].shape
        fits, fits_turned = shape[-2:-1] == (rows,), shape[-1:] == (rows,)
        shows.append(None if rows == columns and fits and fits_turned else fits_turned and not fits)
    return next((each for each in shows if each is not None), bool(shows) and layer.transposed)


def _read_bias(
    checkpoint: Checkpoint, found: ExpertTensors, names: list[str], rows: int, layer: ExpertsLayer
) -> Tensor | None:
    if not layer.has_bias:  # GPTQ's packers wrote zeros there.
        for stored in (stored for name in names for stored in found.biases.get(name, {}).values()):
            if checkpoint.tensors[stored.name].any():
                raise ValueError(f"the checkpoint has {stored.name}, but the model has no such bias. {FETCH_AGAIN}")
        return None
    parts = []
    for name in names:
        if name not in found.biases:
            raise ValueError(f"the checkpoint lacks the bias of {found.owner}.{name}. {FETCH_AGAIN}")
        members = _members(found.biases[name], range(layer.experts), layer)
        parts.append(torch.cat([torch.atleast_2d(checkpoint.tensors[each.name]) for each in members]))
        if parts[-1].shape != (needed := (layer.experts, rows // len(names))):
            raise ValueError(
                f"{members[0].name} makes a bias of {list(parts[-1].shape)}, but the config needs {list(needed)}. "
                f"{FETCH_AGAIN}"
            )
    return torch.cat(parts, 1)[list(layer.held)].to(checkpoint.dtype)


def _cut(share: Share, layer: ExpertsLayer, name: str) -> Share:
    """The workers' results are summed, so their parts may be as uneven as the format's groups need."""
    try:
        w13 = sliceable(share.w13, layer.activation)
        cut = cut_width(w13, share.w2, layer.activation, layer.ranks)
        weights = cut.w13.part(w13, layer.rank), cut.w2.part(share.w2, layer.rank)
    except ValueError as error:
        raise ValueError(
            f"cannot split the width of {name} between {layer.ranks} workers; pass --enable-expert-parallel ({error})"
        ) from error
    b13 = None if share.b13 is None else cut.b13.part(share.b13, layer.rank)
    return Share(*weights, b13, share.b2 if layer.rank == 0 else None)
