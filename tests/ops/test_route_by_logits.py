"""`Groups(by="logits")` with the rest of `route`. The suite holds each backend's choice, and Megatron its meaning."""

import pytest
import torch
from torch.testing import assert_close

from moe_hal import Groups, MoE, route

GROUPS = Groups(2, 1, by="logits")
# By probabilities the first group would win.
LOGITS = torch.tensor([[5.0, -9, 1, 2]]).repeat(3, 1)


def test_masked_and_replayed_rows():
    logits, ids = LOGITS.clone(), torch.tensor([[-1, -1], [0, 2], [0, 1]], dtype=torch.int8)
    logits[2] = torch.nan
    weights, chosen = route(logits.requires_grad_(), 2, groups=GROUPS, ids=ids, mask=torch.tensor([1, 1, 0]))
    expected = torch.stack((logits[0, [3, 2]].softmax(0), logits[1, [0, 2]].softmax(0), torch.zeros(2)))
    assert chosen.tolist() == [[3, 2], [0, 2], [-1, -1]]
    assert_close(weights, expected)
    assert_close(*(torch.autograd.grad(each[:, 0].sum(), logits) for each in (weights, expected)))


@pytest.mark.parametrize("options", [{"renormalize": False}, {"score": "sigmoid"}])
def test_it_changes_only_the_choice(options):
    assert_close(
        route(LOGITS, 2, groups=GROUPS, **options), route(LOGITS, 2, ids=torch.tensor([[3, 2]] * 3), **options)
    )


def test_no_tokens():
    assert route(LOGITS[:0], 2, groups=GROUPS).ids.shape == (0, 2)


def test_it_compiles_whole():
    compiled = torch.compile(lambda x: route(x, 2, groups=GROUPS), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(compiled(LOGITS), route(LOGITS, 2, groups=GROUPS))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Groups(2, 1, by="logit"), ValueError, "by must be"),
        (lambda: route(LOGITS, 2, groups=GROUPS, bias=torch.zeros(4)), ValueError, "a routing bias"),
        (lambda: MoE(2, 2, 4, 2, groups=GROUPS, bias_update_rate=0.1), ValueError, "a routing bias"),
        (lambda: route(LOGITS, 3, groups=GROUPS), ValueError, "raise groups.keep"),
        (lambda: route([[1.0]], 2, groups=GROUPS), TypeError, "logits"),
        (lambda: route(LOGITS, 2, groups=GROUPS, ids=torch.full((3, 2), 4)), ValueError, "an id must be in"),
        (lambda: route(LOGITS, 2, groups=GROUPS, ids=torch.full((3, 2), -2)), ValueError, "an id must be in"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
