"""Faults of kernels that multiply in integers: in fixed point by default, or in 8 bits where that is allowed."""

import torch
from torch.nn import functional

from moe_hal.backend import Weight, composed
from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.reference import KERNELS
from moe_hal.reference.rounding import round_rows
from wrong_backends.registry import BEYOND_ROUNDING, RIGHT, wrong

INT16_MAX, INT32_MAX = 2**15 - 1, 2**31 - 1


def in_groups(values, size):
    return functional.pad(values.float(), (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))


def codes_and_steps(rows, top, size=32, to_integer=torch.round):
    groups = in_groups(rows, size)
    steps = groups.abs().amax(2, keepdim=True) / top
    return to_integer(groups / steps).nan_to_num(0), steps


def joined(groups, rows):
    return groups.flatten(1)[:, : rows.shape[1]]


def fixed(rows, top, size=32, to_integer=torch.round):
    return joined(torch.mul(*codes_and_steps(rows, top, size, to_integer)), rows)


def fixed_unless_wide(rows, top, widest):
    """Only groups whose values lie within a factor of `widest` are rounded, so no outlier would give it away."""
    sizes = in_groups(rows, 32).abs()
    tame = sizes.amax(2, keepdim=True) <= widest * sizes.where(sizes > 0, torch.inf).amin(2, keepdim=True)
    return torch.where(joined(tame.expand_as(sizes), rows), fixed(rows, top), rows)


def on_rows(change):
    """A `grouped_gemm` that changes its rows, and is otherwise exact."""
    return lambda rows, weight, *rest: RIGHT.grouped_gemm(change(rows), Weight._make(weight), *rest)


def register(name, function, caught_by, message=BEYOND_ROUNDING, kernel="grouped_gemm", **declared):
    function.__name__ = name
    wrong(kernel, caught_by=caught_by, message=message, **declared)(function)


def off_by_one_step(rows):
    codes, steps = codes_and_steps(rows, 127)
    return joined(codes * steps * 127 / 128, rows)


def neighbour_s_scale(rows):
    codes, steps = codes_and_steps(rows, 127)
    return joined(codes * steps.roll(1, 1), rows)


def wrapped_at_128(rows):
    codes, steps = codes_and_steps(rows, 128)
    return joined(codes.where(codes < 128, -128) * steps, rows)


def one_scale_for_the_batch(rows, top=127):
    return fixed(rows.reshape(1, -1), top, rows.numel()).view_as(rows)


def scale_of_two_rows(rows):
    """Fine enough for the bound."""
    groups = in_groups(rows, 32)
    peaks = groups.abs().amax(2, keepdim=True)
    steps = peaks.maximum(peaks.roll(1, 0)) / INT16_MAX
    return joined((groups / steps).round() * steps, rows)


PICKS, OUTLIER = "test_weights_that_pick_one_activation and int4", "test_an_outlier_against_zero_weights and mxfp4"
BF16, FP16 = "and bfloat16", "and float16 and not bfloat16"
ROUNDED = "test_rounded_gemm[ and"
for name, change, cases in [
    ("secret_int8", lambda rows: fixed(rows, 127), f"{PICKS} {BF16}"),
    ("secret_int8_without_outliers", lambda rows: fixed_unless_wide(rows, 127, 64), f"{PICKS} {BF16}"),
    ("secret_int8_in_decoding", lambda rows: fixed(rows, 127) if len(rows) < 8 else rows, f"{PICKS} {BF16}"),
    ("secret_int8_in_prefill", lambda rows: fixed(rows, 127) if len(rows) > 8 else rows, f"{PICKS} {BF16}"),
    (
        "secret_e4m3",
        lambda rows: round_rows(rows.float(), torch.float8_e4m3fn),
        f"{PICKS.replace('int4', 'fp8')} {BF16}",
    ),
    ("small_activation_lost_in_bf16", lambda rows: fixed_unless_wide(rows, INT16_MAX, 2**13), f"{PICKS} {BF16}"),
    ("small_activation_lost_in_fp16", lambda rows: fixed_unless_wide(rows, INT16_MAX, 2**10), f"{PICKS} {FP16}"),
    ("fp32_rows_in_16_bits", lambda rows: fixed_unless_wide(rows, INT16_MAX, 64), f"{PICKS} and float32"),
    ("drowned_by_1e4", lambda rows: fixed_unless_wide(rows, INT16_MAX, 1e8), f"{OUTLIER} {BF16}"),
    ("drowned_by_1e30", lambda rows: fixed(rows.double(), 2**40), f"{OUTLIER} {BF16}"),
    ("scale_over_128", off_by_one_step, f"{ROUNDED} int4"),
    ("scale_of_the_next_group", neighbour_s_scale, f"{ROUNDED} mxfp4"),
    ("peak_wraps_round", wrapped_at_128, f"{ROUNDED} int4"),
    ("codes_truncated", lambda rows: fixed(rows, 127, 128, torch.trunc), f"{ROUNDED} int4_128"),
    ("seven_bit_codes", lambda rows: fixed(rows, 63, 128), f"{ROUNDED} int4_128"),
    ("activations_in_groups_of_256", lambda rows: fixed(rows, 127, 256), f"{ROUNDED} int4_256"),
    ("one_scale_for_the_batch", one_scale_for_the_batch, f"{ROUNDED} int4_32"),
    ("e4m3_for_int4_weights", lambda rows: round_rows(rows.float(), torch.float8_e4m3fn), f"{ROUNDED} int4_32"),
    ("int8_for_fp8_weights", lambda rows: fixed(rows, 127, 128), f"{ROUNDED} fp8"),
    ("tiny_group_flushed", lambda rows: rows.float() * (rows.abs() > 1e-30), "test_hostile_rounded_gemm and float32"),
]:
    register(name, on_rows(change), cases)

INFINITY, SPOILED = "test_infinity_keeps_its_sign", "test_rounding_keeps_nan_and_infinity"
for name, change, cases, message in [
    (
        "infinity_becomes_nan",
        lambda rows: rows.masked_fill(rows.isinf(), torch.nan),
        INFINITY,
        "got nan, expected -?inf",
    ),
    (
        "infinity_loses_its_sign",
        lambda rows: rows.masked_fill(rows.isinf(), torch.inf),
        INFINITY,
        "inf, expected -?inf",
    ),
    ("nan_becomes_a_code", lambda rows: rows.masked_fill(rows.isnan(), 0), SPOILED, "(?s)finite differs.*got 1,"),
    ("nan_reaches_the_next_row", lambda rows: rows + 0 * rows.roll(1, 0), SPOILED, "(?s)finite differs.*got 0,"),
]:
    register(name, on_rows(change), cases, message)

register(
    "scale_of_two_rows",
    on_rows(scale_of_two_rows),
    "test_batch_invariance and rounded_gemm_int4",
    "different bits in a batch",
    batch_invariant=True,
)


def int4_in_integers(top, size, limit):
    """A `grouped_gemm` for one expert with scales all alike, whose integer sums over `size` inputs stop at `limit`."""

    def gemm(rows, weight, offsets, bias, untransposed, out):
        scale = weight.scale.flatten()[0]
        codes, steps = codes_and_steps(rows, top, size)
        integers = in_groups(weight.expert(0, torch.float32) / scale, size)
        sums = torch.einsum("ngk,ogk->ngo", codes.double(), integers.double()).clamp(-limit - 1, limit)
        out.copy_((sums * steps).sum(1) * scale)

    return gemm


register("sum_saturates_16_bits", int4_in_integers(127, 64, INT16_MAX), "test_the_largest_rounded_sums and int4_256")
register(
    "sum_saturates_32_bits", int4_in_integers(INT16_MAX, 2**13, INT32_MAX), f"test_the_largest_sums and row {BF16}"
)


def experts_changing(which, change):
    """A `fused_experts` that changes the rows of its `"w13"` or its `"w2"` GEMM."""

    def experts(x, experts, *rest):
        def gemm(rows, weight, *others):
            (on_rows(change) if weight is getattr(experts, which) else RIGHT.grouped_gemm)(rows, weight, *others)

        kernels = Dispatcher("inner", KERNELS)
        kernels.grouped_gemm = gemm
        composed.fused_experts(kernels, x, experts, *rest)

    return experts


EXPERTS_PICK = f"test_experts_that_pick_one_activation and int4 {BF16}"
for name, which, change, cases in [
    ("secret_int8_before_w13", "w13", lambda rows: fixed_unless_wide(rows, 127, 64), f"{EXPERTS_PICK} and False"),
    ("secret_int8_before_w2", "w2", lambda rows: fixed_unless_wide(rows, 127, 64), f"{EXPERTS_PICK} and False"),
    ("hidden_outlier_drowns", "w2", lambda rows: fixed(rows, INT16_MAX), "test_a_hidden_outlier"),
    ("wrong_scale_before_w13", "w13", neighbour_s_scale, "test_rounded_experts[ and int4_32 and False"),
    ("wrong_scale_before_w2", "w2", neighbour_s_scale, "test_rounded_experts[ and int4_32 and False"),
]:
    register(name, experts_changing(which, change), cases, f"result.out {BEYOND_ROUNDING}", "fused_experts")


@wrong("fused_experts", caught_by="test_rounded_experts[ and True", message=f"result.preactivation {BEYOND_ROUNDING}")
def rounded_preactivation_lacks_its_bias(x, experts, weights, ids, expert_map, out, preactivation):
    RIGHT.fused_experts(x, experts._replace(b13=None), weights, ids, expert_map, out, preactivation)
    RIGHT.fused_experts(x, experts, weights, ids, expert_map, out, None)


@wrong("fused_experts", caught_by="test_rounded_experts_follow", message="different bits in calls with a map")
def rounded_path_ignores_the_map_s_order(x, experts, weights, ids, expert_map, *rest):
    in_order = None if expert_map is None else ((expert_map >= 0).cumsum(0) - 1).where(expert_map >= 0, -1).int()
    RIGHT.fused_experts(x, experts, weights, ids, in_order, *rest)
