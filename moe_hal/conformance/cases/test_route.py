"""`route`: scores, bias, groups, masks and replay."""

import pytest
import torch

from moe_hal import Groups, route
from moe_hal.conformance.kit import compare, inputs
from moe_hal.conformance.kit.bounds import assert_equal, assert_near, assert_same_bits
from moe_hal.conformance.kit.inputs import LAYOUTS, dtype_name, ints, normal
from moe_hal.conformance.kit.shapes import named, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.options import SCORES

GROUPINGS = {
    "best_two": (32, 4, Groups(4, 2)),
    "maximum": (30, 3, Groups(6, 2, best=1)),
    "best_three": (35, 5, Groups(5, 3, best=3)),
    "every_allowed_expert": (12, 6, Groups(4, 2)),
    "one_group": (9, 2, Groups(1, 1)),
    "groups_of_one": (8, 2, Groups(8, 3, best=1)),
    "wide_groups": (260, 4, Groups(2, 1)),
    "many_groups": standard(4096, 64, Groups(128, 70)),
}


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(1, 1, 1), (1, 128, 8), (7, 5, 5), (3, 257, 10), (2, 896, 16), (2, 1025, 22), standard(19, 4096, 64)],
)
def test_route_shapes(subject: Subject, tokens: int, experts: int, top_k: int, dtype: torch.dtype) -> None:
    compare.routing(subject, logits=normal(tokens, experts, dtype=dtype, scale=2), top_k=top_k)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("renormalize", [True, False], ids=["renormalized", "raw"])
def test_route_scores(subject: Subject, score: str, renormalize: bool, dtype: torch.dtype) -> None:
    logits = normal(13, 60, dtype=dtype, scale=2)
    compare.routing(subject, logits=logits, top_k=4, score=score, renormalize=renormalize, scale=2.5)


@pytest.mark.parametrize("score", SCORES)
def test_route_scores_far_from_zero(subject: Subject, score: str, dtype: torch.dtype) -> None:
    """A softmax must subtract its maximum, and softplus must neither overflow nor lose its small tail."""
    logits = (normal(6, 9) + torch.tensor([-60, -25, -12, 15, 100, 3000])[:, None]).to(dtype)
    compare.routing(subject, logits=logits, top_k=9, score=score, renormalize=False)


@pytest.mark.parametrize("score", SCORES)
def test_bias_steers_only_the_choice(subject: Subject, score: str, dtype: torch.dtype) -> None:
    compare.routing(subject, logits=normal(13, 60, dtype=dtype), top_k=4, score=score, bias=normal(60, scale=0.3))


@pytest.mark.parametrize(("experts", "top_k", "groups"), named(GROUPINGS))
def test_route_groups(subject: Subject, experts: int, top_k: int, groups: Groups, dtype: torch.dtype) -> None:
    logits, bias = normal(9, experts, dtype=dtype), normal(experts, scale=0.2) - 1
    compare.routing(subject, logits=logits, top_k=top_k, score="sigmoid", bias=bias, groups=groups)
    compare.routing(subject, logits=logits, top_k=top_k, groups=groups, renormalize=False)


def test_groups_ranked_by_logits(subject: Subject, dtype: torch.dtype) -> None:
    """The core builds this on `select_topk`. The highest logit may lose, and the chosen scores may underflow."""
    logits = torch.tensor([[5, -9, -9, 1, 2, 0], [-1, -2, -1, -1, -1, -3], [200, -900, -900, -201, -202, -200]])
    weights, ids = subject.run(route, logits=logits.to(dtype), top_k=2, groups=Groups(2, 1, by="logits"))
    assert_equal(ids, [[4, 3], [0, 2], [5, 3]])
    assert_near(weights[:, 0], [0.7310586, 0.5, 0.7310586])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_route_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    logits, bias = LAYOUTS[layout](normal(5, 37, dtype=dtype)), LAYOUTS[layout](normal(37, scale=0.1))
    compare.routing(subject, logits=logits, top_k=3, bias=bias)


def test_one_special_shape(subject: Subject, dtype: torch.dtype) -> None:
    logits = torch.zeros(1, 128, dtype=dtype)
    logits[0, :8] = torch.arange(8, 0, -1)
    weights, ids = subject.run(route, logits=logits, top_k=8, score="sigmoid", renormalize=False)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert_equal(ids, [list(range(8))])
    assert_near(weights[0, [0, 7]], [0.9996646, 0.7310586])


@pytest.mark.parametrize("score", SCORES)
def test_lower_id_wins_a_tie(subject: Subject, score: str, dtype: torch.dtype) -> None:
    logits = torch.tensor([[1, 5, 5, 5, 0, 0, 0, 0]], dtype=dtype)
    assert_equal(subject.run(route, logits=logits, top_k=2, score=score).ids, [[1, 2]])
    logits = torch.zeros(1, 384, dtype=dtype)
    assert_equal(subject.run(route, logits=logits, top_k=8, score=score).ids, [list(range(8))])
    compare.routing(subject, logits=torch.randint(-2, 2, (4, 77)).to(dtype), top_k=30, score=score)


def test_lower_id_wins_a_tie_between_groups(subject: Subject) -> None:
    """In the second row the last group is the best, but its tied expert still loses to the first group's."""
    logits = torch.tensor([[0, 0, 0, 0, 0, 0, 0, 0], [1, 0, -1, -1, -1, -1, 2, 1.0]])
    ids = subject.run(route, logits=logits, top_k=3, score="sigmoid", groups=Groups(4, 2)).ids
    assert_equal(ids, [[0, 1, 2], [6, 0, 7]])


@pytest.mark.parametrize("floor", [-2.0, -torch.inf])
def test_group_mask_with_negative_scores(subject: Subject, floor: float) -> None:
    """Masking with 0 picks the wrong group, and masking with -inf ties with a real -inf."""
    options = {"logits": torch.zeros(1, 8), "top_k": 2, "score": "sigmoid"}
    bias = torch.tensor([-1, -1.1, -1.2, -1.3, floor, floor, floor, floor])
    weights, ids = subject.run(route, **options, bias=bias, groups=Groups(2, 1))
    assert_equal(ids, [[0, 1]])
    assert_near(weights, 0.5)
    bias = torch.tensor([floor, floor, floor, floor, -1, floor, floor, floor])
    assert_equal(subject.run(route, **options, bias=bias, groups=Groups(2, 1, best=1)).ids, [[4, 5]])


@pytest.mark.parametrize("groups", [None, Groups(4, 2)], ids=["plain", "grouped"])
@pytest.mark.parametrize("score", SCORES)
def test_nan_logits(subject: Subject, score: str, groups: Groups | None, dtype: torch.dtype) -> None:
    logits = normal(5, 16, dtype=dtype)
    logits[0], logits[1], logits[2, 5], logits[4, 9] = torch.nan, -torch.inf, torch.inf, torch.nan
    options = {"top_k": 4, "score": score, "groups": groups}
    weights, ids = subject.run(route, logits=logits, **options)
    for row in ids.tolist():
        assert len(set(row) & set(range(16))) == 4, f"a row needs 4 distinct valid ids, but has {row}"
    assert weights[[0, 4]].isnan().any(1).all(), f"a NaN logit must show in its row's weights: {weights[[0, 4]]}"
    assert_equal(ids[[0, 4], 0], [0, 0 if score == "softmax" else 9], "the first id of rows with NaN")
    compare.check_routing(subject, weights[3:4], ids[3:4], {"logits": logits[3:4], **options})


def test_nan_bias_ranks_highest(subject: Subject) -> None:
    bias = torch.tensor([0, 0, torch.nan, 0, 0])
    weights, ids = subject.run(route, logits=torch.tensor([[1.0, 3, 0, 2, -1]]), top_k=3, bias=bias)
    assert_equal(ids, [[2, 1, 3]])
    assert_near(weights, torch.tensor([[0.0, 3, 2]]).double().softmax(1))


@pytest.mark.parametrize("score", ["sigmoid", "sqrtsoftplus"])
def test_scores_that_underflow_stay_finite(subject: Subject, score: str, dtype: torch.dtype) -> None:
    arguments = {"logits": torch.full((2, 8), -200, dtype=dtype), "top_k": 2, "score": score}
    assert_equal(subject.run(route, **arguments).weights.isfinite(), True, "finite weights")
    grads = subject.run(compare.gradients(route, "logits"), **arguments, upstream=normal(2, 2))
    assert_equal(grads["grad_logits"].isfinite(), True, "finite gradients")


def test_bias_is_not_rounded(subject: Subject, dtype: torch.dtype) -> None:
    for near_seven in (7.01, 7.001):
        bias = torch.tensor([7.0, near_seven, 0, 0])
        assert_equal(subject.run(route, logits=torch.zeros(1, 4, dtype=dtype), top_k=1, bias=bias).ids, [[1]])


def test_padding_gets_no_expert(subject: Subject, dtype: torch.dtype) -> None:
    logits, mask = normal(6, 20, dtype=dtype), torch.tensor([False, True, True, False, True, False])
    logits[3] = torch.nan
    weights, ids = subject.run(route, logits=logits, top_k=3, mask=mask)
    assert_equal(ids[~mask], -1)
    assert_equal(weights[~mask], 0)
    compare.check_routing(subject, weights, ids, {"logits": logits, "top_k": 3, "mask": mask})


@pytest.mark.parametrize("id_dtype", [torch.int8, torch.int32, torch.int64], ids=dtype_name)
def test_replay(subject: Subject, id_dtype: torch.dtype, dtype: torch.dtype) -> None:
    """The rows: as recorded, routed afresh, partly dropped, one expert twice, and padding."""
    recorded = ints([[7, 0, 3], [-1, -1, -1], [-1, 2, -1], [5, 5, 1], [1, 2, 3]]).to(id_dtype)
    mask, logits = torch.tensor([True, True, True, True, False]), normal(5, 8, dtype=dtype)
    compare.routing(subject, logits=logits, top_k=3, ids=recorded, mask=mask, scale=2.0)
    options = {"score": "sigmoid", "renormalize": False, "bias": normal(8), "groups": Groups(2, 1)}
    compare.routing(subject, logits=logits, top_k=3, ids=recorded, **options)


def test_replaying_a_fresh_choice_gives_its_weights(subject: Subject, dtype: torch.dtype) -> None:
    logits = normal(9, 40, dtype=dtype)
    fresh = subject.run(route, logits=logits, top_k=5)
    assert_same_bits(subject.run(route, logits=logits, top_k=5, ids=fresh.ids), fresh, "routing and its replay")


def test_balanced_routing(subject: Subject) -> None:
    logits = normal(4, 5)
    weights, ids = subject.run(route, logits=logits, top_k=2, balanced=True, renormalize=False)
    assert_equal(ids, [[0, 1], [2, 3], [4, 0], [1, 2]])
    assert_near(weights, logits.double().softmax(1).gather(1, ids.long()))


@pytest.mark.standard
def test_route_many_tokens(subject: Subject, dtype: torch.dtype) -> None:
    logits, mask = normal(2051, 256, dtype=dtype), torch.rand(2051) < 0.9
    replay = inputs.routed_ids(2051, 256, 8).masked_fill(torch.rand(2051, 1) < 0.8, -1)
    options = {"score": "sigmoid", "bias": normal(256, scale=0.1), "groups": Groups(8, 4)}
    compare.routing(subject, logits=logits, top_k=8, mask=mask, ids=replay, **options)
