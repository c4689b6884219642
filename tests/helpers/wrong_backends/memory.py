"""Right numbers on fresh, roomy memory, and wrong ones otherwise."""

import torch

from moe_hal.backend import empty
from wrong_backends.registry import RIGHT, wrong


def neighbour(tensor, distance):
    """The element at this distance from the tensor's first, inside it or not."""
    return tensor.as_strided((), (), tensor.storage_offset() + distance)


@wrong("grouped_gemm", caught_by="test_unwritten_tail", message=r"result\[16, 0\] was never written")
def unwritten_tail(rows, weight, offsets, bias, untransposed, out):
    RIGHT.grouped_gemm(rows[: offsets[-1]], weight, offsets, bias, untransposed, out[: offsets[-1]])


@wrong("grouped_weight_grad", caught_by="test_empty_experts", message=r"grad_weight\[1, 0, 0\] was never written")
def empty_experts_skipped(grad, rows, offsets, out):
    result, busy = torch.empty_like(out), offsets.diff(prepend=offsets.new_zeros(1)) > 0
    RIGHT.grouped_weight_grad(grad, rows, offsets, result)
    out[busy] = result[busy]


@wrong("aux_loss", caught_by="test_aux_loss_shapes", message="never written|got nan")
def scratch_taken_for_zero(probs, counts, factor, out):
    RIGHT.aux_loss(probs, counts, factor, out)
    out += empty((), torch.float32, out.device)


@wrong("select_topk", caught_by="test_select_topk", message="a kernel changed the input values")
def input_overwritten(values, out):
    RIGHT.select_topk(values, out)
    values.scatter_(1, out.long(), -torch.inf)


@wrong("gather_rows", caught_by="test_gather_rows", message="wrote past the end of an output")
def write_past_the_end(x, routes, top_k, out):
    RIGHT.gather_rows(x, routes, top_k, out)
    neighbour(out, out.numel()).zero_()


@wrong("sort_routes", caught_by="test_sort_routes", message="wrote before the start of an output")
def write_at_minus_one(ids, expert_map, block_size, out):
    RIGHT.sort_routes(ids, expert_map, block_size, out)
    neighbour(out.order, -1).fill_(-1)


@wrong("grouped_gemm", caught_by="test_odd_strides", message="got nan, expected 33")
def read_past_the_end(rows, weight, offsets, bias, untransposed, out):
    """A vector load overruns the last row, and trusts a zero in the other operand to cancel it."""
    RIGHT.grouped_gemm(rows, weight, offsets, bias, untransposed, out)
    out[-1] += 0 * neighbour(rows, rows.numel())


_repacked = {}


@wrong("grouped_gemm", caught_by="test_weights_are_read_in_place", message="the result for the current weights")
def repacked_copy_kept(rows, weight, *rest):
    key = (weight.data.data_ptr(), weight.data._version, weight.shape, weight.data.dtype)
    # Holding the original keeps its address from being used again.
    _, copy = _repacked.setdefault(key, (weight.data, weight.data.clone()))
    RIGHT.grouped_gemm(rows, weight._replace(data=copy), *rest)
