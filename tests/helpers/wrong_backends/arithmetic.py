"""Wrong numbers."""

import dataclasses

import torch

from moe_hal.backend import Weight
from wrong_backends.registry import RIGHT, wrong

NOT_A_SUM = "is not an fp32 sum rounded once"
ROW_ERROR = "has a relative L2 error"


def without_low_bits(values, count):
    return (values.float().view(torch.int32) >> count << count).view(torch.float32)


@wrong("fused_experts", caught_by="test_experts_shapes and bfloat16", message=f"(?s){ROW_ERROR} of 1 .*got 0,")
def all_zeros(x, experts, weights, ids, expert_map, out, preactivation):
    out.zero_()


@wrong("fused_experts", caught_by="test_experts_shapes", message=ROW_ERROR)
def last_expert_dropped(x, experts, weights, ids, *rest):
    RIGHT.fused_experts(x, experts, weights, ids.masked_fill(ids == len(experts.w2.data) - 1, -1), *rest)


@wrong("fused_experts", caught_by="test_clamp_is_honoured", message="got (400|399.9).*expected 99.99")
def clamp_ignored(x, experts, *rest):
    RIGHT.fused_experts(x, experts._replace(activation=dataclasses.replace(experts.activation, clamp=None)), *rest)


@wrong("fused_experts", caught_by="test_activation_curves", message=ROW_ERROR)
def gelu_approximated(x, experts, *rest):
    kind = experts.activation.kind.replace("gelu_tanh", "gelu").replace("gelu", "gelu_tanh")
    RIGHT.fused_experts(x, experts._replace(activation=dataclasses.replace(experts.activation, kind=kind)), *rest)


@wrong("combine_rows", caught_by="test_combine_sums_in_fp32", message="got 4096, expected 4128")
def sum_in_the_input_type(rows, slots, weights, out):
    out.zero_()
    for k in range(slots.shape[1]):
        term = torch.empty_like(out)
        RIGHT.combine_rows(rows, slots[:, k, None], None if weights is None else weights[:, k, None], term)
        out += term


@wrong("grouped_gemm", caught_by="test_gemm_shapes and float32", message=NOT_A_SUM)
def tf32_products(rows, weight, *rest):
    RIGHT.grouped_gemm(without_low_bits(rows, 13), weight, *rest)


@wrong("grouped_gemm", caught_by="test_gemm_shapes and bfloat16", message=NOT_A_SUM)
def truncated_to_bf16(rows, weight, offsets, bias, untransposed, out):
    sums = torch.empty_like(out, dtype=torch.float32)
    RIGHT.grouped_gemm(rows, weight, offsets, bias, untransposed, sums)
    out.copy_(without_low_bits(sums, 16))


@wrong("grouped_gemm", caught_by="test_every_fp8_code", message=r"\(490 of 8960 elements\)")
def fp8_subnormals_flushed(rows, weight, *rest):
    codes = weight.data.view(torch.uint8)
    flushed = codes.masked_fill(codes & 0x78 == 0, 0).view(weight.data.dtype)
    RIGHT.grouped_gemm(rows, weight._replace(data=flushed), *rest)


@wrong("grouped_gemm", caught_by="test_fp8_blocks_at_the_gate_boundary", message=r"\[0, 96\]: got 1, expected 100")
def fp8_parts_ignored(rows, weight, *rest):
    RIGHT.grouped_gemm(rows, weight._replace(parts=1), *rest)


@wrong("grouped_gemm", caught_by="test_quantized_gemm and int4 and zeros", message=ROW_ERROR)
def zero_points_ignored(rows, weight, *rest):
    RIGHT.grouped_gemm(rows, weight._replace(zeros=None), *rest)


@wrong("aux_loss", caught_by="test_aux_loss_count_types", message=NOT_A_SUM)
def counts_in_the_type_of_probs(probs, counts, factor, out):
    RIGHT.aux_loss(probs, counts.to(probs.dtype), factor, out)


@wrong(
    "grouped_gemm",
    caught_by="test_batch_invariance and experts_dense",
    message="bits in a batch of",
    batch_invariant=True,
)
def small_batches_summed_differently(rows, weight, *rest):
    if len(rows) < 8:
        rows, weight = rows.double(), Weight("dense", weight.data.double())
    RIGHT.grouped_gemm(rows, weight, *rest)


@wrong("combine_rows", caught_by="test_runs_repeat_bit_for_bit", message="different bits in two runs")
def atomic_adds(rows, slots, weights, out):
    arrival = torch.randperm(slots.shape[1])
    RIGHT.combine_rows(rows, slots[:, arrival], None if weights is None else weights[:, arrival], out)
