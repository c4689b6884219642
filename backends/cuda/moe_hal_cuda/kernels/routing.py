"""Choosing experts. A program keeps whole rows of scores in registers, and takes their maximum K times.

Up to 256 experts a program is one warp, so its reductions are shuffles and it never meets a barrier. Scores are
compared as integer keys, which lets NaN rank highest and leaves a key below -inf for what cannot be chosen.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_hal.backend import Groups, RouteOptions
from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.target import WITH_ASSERTIONS, Target, ceil_div, next_power_of_2

_SCORES_PER_WARP = 256
_MOST_WARPS = 16
_MOST_TOKENS = 8
_NO_GROUPS = Groups(1, 1)
_HIGHEST = tl.constexpr(2**31 - 1)
_EXCLUDED = tl.constexpr(1 - 2**31)
_RENORMALIZE_EPSILON = tl.constexpr(1e-20)
# Below this softplus is exp, which underflows long before its root does.
_SOFTPLUS_TAIL = tl.constexpr(-80.0)


def select_topk(target: Target, values: Tensor, out: Tensor) -> None:
    tokens, width = values.shape
    grid, tile = _divide(tokens, next_power_of_2(width), out.shape[1])
    target.launch(topk_kernel, grid, strided(values), out, tokens, width, out.shape[1], **tile)


def fused_route(target: Target, logits: Tensor, options: RouteOptions, weights: Tensor, ids: Tensor) -> None:
    (tokens, num_experts), top_k = logits.shape, ids.shape[1]
    groups = options.groups or _NO_GROUPS
    group_size = num_experts // groups.count
    padded_groups = next_power_of_2(groups.count)
    grid, tile = _divide(tokens, padded_groups * next_power_of_2(group_size), top_k)
    target.launch(
        route_kernel,
        grid,
        *(strided(logits), options.bias, options.mask, options.replay, weights, ids),
        *(tokens, num_experts, top_k, group_size, groups.keep, groups.best),
        int(options.renormalize),
        float(options.scale),
        SCORE=options.score,
        GROUPS=padded_groups,
        **tile,
        **WITH_ASSERTIONS,
    )


def _divide(tokens: int, width: int, top_k: int) -> tuple[tuple[int], dict[str, int]]:
    rows = min(max(_SCORES_PER_WARP // width, 1), _MOST_TOKENS)
    warps = min(max(width // _SCORES_PER_WARP, 1), _MOST_WARPS)
    tile = {"ROWS": rows, "WIDTH": width, "CHOICES": next_power_of_2(max(top_k, 8)), "num_warps": warps}
    return (ceil_div(tokens, rows),), tile


@triton.jit(do_not_specialize=["tokens", "top_k"])
def topk_kernel(
    values: Strided,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, choices = tl.arange(0, WIDTH), tl.arange(0, CHOICES)[None, :]
    real, present = (rows < tokens)[:, None], (columns < width)[None, :]
    keys = _to_keys(tl.load(addresses(values, rows, columns), real & present, 0.0))
    places = _top_places(tl.where(present, keys, _EXCLUDED), top_k, CHOICES)
    tl.store(out + rows[:, None] * top_k + choices, places, real & (choices < top_k))


@triton.jit(do_not_specialize=["tokens", "top_k", "keep", "best", "renormalize"])
def route_kernel(
    logits: Strided,
    bias: tl.tensor,
    mask: tl.tensor,
    replay: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    num_experts: tl.tensor,
    top_k: tl.tensor,
    group_size: tl.tensor,
    keep: tl.tensor,
    best: tl.tensor,
    renormalize: tl.tensor,
    scale: tl.tensor,
    SCORE: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    # Each group is padded to a power of two by itself. Places still rise with ids, so ties fall the same way.
    PITCH: tl.constexpr = WIDTH // GROUPS
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    places = tl.arange(0, WIDTH)
    experts = places // PITCH * group_size + places % PITCH
    present = (places % PITCH < group_size) & (experts < num_experts)
    real = (rows < tokens)[:, None]
    values = tl.load(addresses(logits, rows, experts), real & present[None, :], 0.0).to(tl.float32)

    peak, total = 0.0, 1.0
    if SCORE == "softmax":
        values = tl.where(present[None, :], values, -float("inf"))
        peak = tl.max(values, 1)[:, None]
        total = tl.sum(tl.exp(values - peak), 1)[:, None]
    preference = _score(values, peak, total, SCORE)
    if bias is not None:
        preference += tl.load(bias + experts, present, 0.0)[None, :]
    keys = tl.where(present[None, :], _to_keys(preference), _EXCLUDED)
    if GROUPS > 1:
        keys = _within_best_groups(keys, num_experts // group_size, keep, best, GROUPS)
    chosen = _top_places(keys, top_k, CHOICES)
    chosen = chosen // PITCH * group_size + chosen % PITCH

    choices = tl.arange(0, CHOICES)[None, :]
    routes, wanted = rows[:, None] * top_k + choices, real & (choices < top_k)
    if replay is not None:
        chosen = _replayed(tl.load(replay + routes, wanted, -1), chosen, num_experts)
    kept = wanted & (chosen >= 0)
    if mask is not None:
        kept &= (tl.load(mask + rows, rows < tokens, 0) != 0)[:, None]
    # Scoring the few chosen logits again is cheaper than picking their scores out of the row.
    picked = logits.data + rows[:, None] * logits.row_stride + chosen.to(tl.int64) * logits.column_stride
    weight = tl.where(kept, _score(tl.load(picked, kept, 0.0).to(tl.float32), peak, total, SCORE), 0.0)
    if renormalize != 0:
        weight /= tl.sum(weight, 1)[:, None] + _RENORMALIZE_EPSILON
    tl.store(weights + routes, tl.where(kept, weight * scale, 0.0), wanted)
    tl.store(ids + routes, tl.where(kept, chosen, -1), wanted)


@triton.jit
def _score(logits: tl.tensor, peak: tl.tensor, total: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax":
        scores = tl.exp(logits - peak) / total
    elif SCORE == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        # log(1 + tail), corrected for the rounding of the sum, which would otherwise lose a small tail.
        far = logits < _SOFTPLUS_TAIL
        tail = tl.exp(tl.where(far, 0.5 * logits, -tl.abs(logits)))
        rounded = 1 + tail
        log1p = tl.where(rounded == 1, tail, tl.log(rounded) * (tail / (rounded - 1)))
        scores = tl.where(far, tail, tl.sqrt_rn(tl.where(logits > 0, logits, 0.0) + log1p))
    return scores


@triton.jit
def _replayed(recorded: tl.tensor, fresh: tl.tensor, num_experts: tl.tensor) -> tl.tensor:
    known = (recorded >= 0) & (recorded < num_experts)
    tl.device_assert(known | (recorded == -1), "ids: an id must be below the number of experts, or -1 for no expert")
    recorded = tl.where(known, recorded, -1).to(tl.int32)
    return tl.where(tl.max(recorded, 1)[:, None] >= 0, recorded, fresh)


@triton.jit
def _within_best_groups(
    keys: tl.tensor, count: tl.tensor, keep: tl.tensor, best: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = keys.shape[0]
    PITCH: tl.constexpr = keys.shape[1] // GROUPS
    members = tl.reshape(keys, (ROWS * GROUPS, PITCH))
    sums = tl.zeros((ROWS * GROUPS, 1), tl.float32)
    for _round in range(best):
        highest, _place, members = _take_highest(members)
        sums += _flip_negatives(highest).to(tl.float32, bitcast=True)
    groups = tl.where(tl.arange(0, GROUPS)[None, :] < count, _to_keys(tl.reshape(sums, (ROWS, GROUPS))), _EXCLUDED)
    for _round in range(keep):
        _key, _group, groups = _take_highest(groups)
    # The kept groups are those taken out, and the padding, whose members are excluded already.
    allowed = tl.where((groups == _EXCLUDED)[:, :, None], tl.reshape(keys, (ROWS, GROUPS, PITCH)), _EXCLUDED)
    return tl.reshape(allowed, (ROWS, GROUPS * PITCH))


@triton.jit
def _top_places(keys: tl.tensor, count: tl.tensor, CHOICES: tl.constexpr) -> tl.tensor:
    places = tl.zeros((keys.shape[0], CHOICES), tl.int32)
    for choice in range(count):
        _key, place, keys = _take_highest(keys)
        places = tl.where(tl.arange(0, CHOICES)[None, :] == choice, place, places)
    return places


@triton.jit
def _take_highest(keys: tl.tensor) -> tl.tuple:
    """Each row's highest key, its first place, and the row with that place excluded."""
    places = tl.arange(0, keys.shape[1])[None, :]
    highest = tl.max(keys, 1)[:, None]
    place = tl.min(tl.where(keys == highest, places, _HIGHEST), 1)[:, None]
    return highest, place, tl.where(places == place, _EXCLUDED, keys)


@triton.jit
def _to_keys(values: tl.tensor) -> tl.tensor:
    keys = tl.where(values == 0, 0, _flip_negatives(values.to(tl.int32, bitcast=True)))  # -0 ties with 0.
    return tl.where(values != values, _HIGHEST, keys)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Makes the bits of floats order as integers do. It is its own inverse."""
    return bits ^ ((bits >> 31) & _HIGHEST)
