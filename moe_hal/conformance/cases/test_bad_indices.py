"""An index out of range never touches memory and never passes quietly."""

import pytest
import torch

from moe_hal import align, combine, fused_experts, grouped_gemm, permute, route
from moe_hal.conformance.kit import compare, inputs, kernel_calls, quantized
from moe_hal.conformance.kit.inputs import ints, normal
from moe_hal.conformance.kit.shapes import named, standard
from moe_hal.conformance.kit.subject import Subject

# For E = 4: the ids, the map, and the argument that the error must name.
BAD_IDS = {
    "too_large": (ints([[0, 4], [0, 2**31 - 1]]), None, "ids"),
    "too_large_mapped": (ints([[0, 4], [0, 2**31 - 1]]), ints([0, 1, -1, -1]), "ids"),
    "one_past_the_end": (ints([[0, 4]]), None, "ids"),
    "below_minus_one": (ints([[0, 1], [-2, 3]]), None, "ids"),
    "valid_if_cut_to_32_bits": (torch.tensor([[0, 2**32 + 1]]), None, "ids"),
    "map_too_large": (ints([[0, 1]]), ints([0, 4, -1, -1]), "expert_map"),
    "map_below_minus_one": (ints([[0, 1]]), ints([0, -2, -1, -1]), "expert_map"),
    "last_of_many": standard(ints([[0, 1]] * 5000 + [[2, 4]]), None, "ids"),
}
# For three experts and six rows.
BAD_OFFSETS = {
    "fall": [4, 2, 6],
    "overrun": [2, 4, 7],
    "negative": [-1, 4, 6],
    "far_overrun": [2, 2**31 - 1, 2**31 - 1],
}


@pytest.mark.parametrize("operator", ["align", "permute", "fused_experts"])
@pytest.mark.parametrize(("ids", "expert_map", "culprit"), named(BAD_IDS))
def test_bad_ids(
    subject: Subject, operator: str, ids: torch.Tensor, expert_map: torch.Tensor | None, culprit: str
) -> None:
    routes = {"ids": ids, "expert_map": expert_map}
    if operator == "align":
        subject.rejects(align, culprit, **routes, num_experts=4, block_size=4)
    elif operator == "permute":
        subject.rejects(permute, culprit, x=normal(len(ids), 8), **routes, num_experts=4)
    else:
        subject.rejects(
            fused_experts, culprit, **inputs.experts_arguments(len(ids), 4, 2, 8, 8, torch.float32) | routes
        )


def test_map_past_the_local_experts(subject: Subject) -> None:
    arguments = inputs.experts_arguments(1, 4, 2, 8, 8, torch.float32, local=2)
    subject.rejects(
        fused_experts, "expert_map", **arguments | {"ids": ints([[0, 2]]), "expert_map": ints([0, 1, 2, 3])}
    )


@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1])
def test_bad_replayed_ids(subject: Subject, bad: int) -> None:
    subject.rejects(route, "ids", logits=normal(2, 4), top_k=2, ids=torch.tensor([[0, 1], [2, bad]]))


@pytest.mark.parametrize("bad", [4, -2, 2**31 - 1, 2**32 + 1])
def test_bad_slots(subject: Subject, bad: int) -> None:
    subject.rejects(combine, "slots", rows=normal(4, 8), slots=torch.tensor([[0, 1], [2, bad]]))


@pytest.mark.parametrize("kernel", ["gemm", "untransposed", "quantized", "weight_grad"])
@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_bad_offsets(subject: Subject, kernel: str, fault: str) -> None:
    arguments = {"rows": normal(6, 32), "offsets": ints(BAD_OFFSETS[fault])}
    if kernel == "weight_grad":
        subject.rejects(kernel_calls.grouped_weight_grad, "offsets", grad=normal(6, 8), **arguments)
    else:
        weight = quantized.int4(3, 32, 32) if kernel == "quantized" else normal(3, 32, 32)
        operator = kernel_calls.untransposed_gemm if kernel == "untransposed" else grouped_gemm
        subject.rejects(operator, "offsets", **arguments, weight=weight)


def test_an_error_leaves_nothing_behind(subject: Subject) -> None:
    """A flag that stays set would fail the good call, and a check made only once would pass the second bad one."""
    for _ in range(2):
        subject.rejects(align, "ids", ids=ints([[0, 4]]), num_experts=4, block_size=4)
        compare.exactly(subject, align, ids=ints([[0, 3]]), num_experts=4, block_size=4)
