"""Wrong places."""

import torch

from wrong_backends.registry import RIGHT, wrong


@wrong("sort_routes", caught_by="test_sort_routes", message="result.order differs")
def unstable_order(ids, expert_map, block_size, out):
    """Every route reaches the right expert, but in falling order."""
    RIGHT.sort_routes(ids.flip(0, 1), expert_map, block_size, out)
    out.order.copy_(torch.where(out.order < ids.numel(), ids.numel() - 1 - out.order, out.order))
    out.slots.copy_(out.slots.flip(0, 1))


@wrong("sort_routes", caught_by="test_align_known_answers and last_of_257", message="got 0, expected 256")
def ids_in_one_byte(ids, *rest):
    RIGHT.sort_routes(torch.where(ids < 0, ids, ids % 256), *rest)


@wrong("sort_routes", caught_by="test_bad_ids", message="a bad value in ids passed quietly")
def bad_ids_dropped(ids, expert_map, block_size, out):
    RIGHT.sort_routes(ids.masked_fill(ids >= len(out.offsets), -1), expert_map, block_size, out)


@wrong("grouped_gemm", caught_by="test_gemm_strides", message="is not an fp32 sum")
def strides_ignored(rows, weight, *rest):
    _, out, width = weight.shape
    RIGHT.grouped_gemm(rows, weight._replace(data=weight.data.as_strided(weight.shape, (out * width, width, 1))), *rest)


@wrong("combine_rows", caught_by="test_combine_reads_only", message="got nan, expected")
def dropped_slot_times_zero(rows, slots, weights, out):
    RIGHT.combine_rows(rows, slots.clamp(min=0), torch.where(slots < 0, 0, weights), out)
