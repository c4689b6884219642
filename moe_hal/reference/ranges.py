"""Checks on the values in index tensors: ValueError on the host, and on a device an assertion that needs no wait."""

import torch
from torch import Tensor


def check_ids(ids: Tensor, num_experts: int) -> None:
    _require((ids >= -1) & (ids < num_experts), ids, "ids", f"an id must be in [0, {num_experts}), or -1 for no expert")


def check_slots(slots: Tensor, num_rows: int) -> None:
    _require((slots >= -1) & (slots < num_rows), slots, "slots", f"a slot must be in [0, {num_rows}), or -1 for no row")


def check_offsets(offsets: Tensor, num_rows: int) -> None:
    rising = offsets >= torch.cat((offsets.new_zeros(1), offsets))[:-1]
    rule = f"offsets are cumulative ends, so they must never fall, and must lie in [0, {num_rows}]"
    _require(rising & (offsets <= num_rows), offsets, "offsets", rule)


def local_ids(ids: Tensor, expert_map: Tensor | None, num_local_experts: int) -> Tensor:
    """Checks `ids` and the entries of the map that they name, and gives each route's local expert, or -1."""
    check_ids(ids, num_local_experts if expert_map is None else len(expert_map))
    if expert_map is None:
        return ids
    # Id -1 indexes the appended entry.
    local = torch.cat((expert_map, expert_map.new_full((1,), -1)))[ids]
    rule = f"a local id must be in [0, {num_local_experts}), or -1 for an expert that is elsewhere"
    _require((local >= -1) & (local < num_local_experts), local, "expert_map[ids]", rule)
    return local


def _require(holds: Tensor, values: Tensor, name: str, rule: str) -> None:
    if not values.is_cpu:
        torch._assert_async(holds.all(), f"{name}: {rule}")
    elif not holds.all():
        place = (~holds).nonzero()[0].tolist()
        raise ValueError(f"{name}{place} is {values[tuple(place)].item()}, but {rule}")
