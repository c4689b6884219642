"""Wrong choices of experts, or wrong weights for them."""

import torch

from moe_hal.reference import formulas
from wrong_backends.registry import RIGHT, wrong


def from_the_top(values, out):
    RIGHT.select_topk(values.flip(1), out)
    out.copy_(values.shape[1] - 1 - out)


@wrong("select_topk", caught_by="tie", message="result differs")
def higher_id_wins_a_tie(values, out):
    from_the_top(values, out)


@wrong("fused_route", caught_by="test_lower_id_wins_a_tie", message="got 3, expected 1")
def higher_id_wins_a_tie_when_fused(logits, options, weights, ids):
    RIGHT.fused_route(logits, options, weights, ids)
    from_the_top(logits.float(), ids)


@wrong("select_topk", caught_by="test_select_topk_orders_special_values", message="result differs")
def nan_ranks_lowest(values, out):
    RIGHT.select_topk(values.masked_fill(values.isnan(), -torch.inf), out)


@wrong("fused_route", caught_by="test_bias_steers_only_the_choice", message="result.weights is too far")
def bias_in_the_weights(logits, options, weights, ids):
    RIGHT.fused_route(logits, options, weights, ids)
    picked = formulas.pick(formulas.scores(logits, options.score) + options.bias, ids)
    weights.copy_(picked / picked.sum(1, keepdim=True))


@wrong("fused_route", caught_by="test_bias_is_not_rounded", message="got 0, expected 1")
def bias_rounded(logits, options, *outputs):
    RIGHT.fused_route(logits, options._replace(bias=options.bias.to(logits.dtype).float()), *outputs)


@wrong("fused_route", caught_by="test_route_groups", message="result.ids differs")
def groups_ignored(logits, options, *outputs):
    RIGHT.fused_route(logits, options._replace(groups=None), *outputs)


@wrong("fused_route", caught_by="test_replay", message="result.ids differs")
def replay_ignored(logits, options, *outputs):
    RIGHT.fused_route(logits, options._replace(replay=None), *outputs)
