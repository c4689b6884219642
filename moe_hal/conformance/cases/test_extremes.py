"""No tokens, more tokens than a launch grid's short axes hold, and tensors past 2^31 elements."""

import pytest
import torch
from torch import Tensor

from moe_hal import Fp8Weight, align, aux_loss, combine, count_tokens, fused_experts, grouped_gemm, permute, route
from moe_hal.conformance.kit import compare, inputs, kernel_calls
from moe_hal.conformance.kit.bounds import assert_equal, assert_rows
from moe_hal.conformance.kit.inputs import ints, normal
from moe_hal.conformance.kit.subject import Subject

PAST_GRID_LIMIT = 65_537
BF16 = torch.bfloat16


def test_no_tokens(subject: Subject, dtype: torch.dtype) -> None:
    x, ids = torch.empty(0, 8, dtype=dtype), torch.empty(0, 2, dtype=torch.int32)
    assert [tensor.shape for tensor in subject.run(route, logits=x, top_k=2)] == [(0, 2), (0, 2)]
    assert [tensor.tolist() for tensor in subject.run(align, ids=ids, num_experts=3, block_size=4)] == [[], [], [0]]
    assert [tensor.tolist() for tensor in subject.run(permute, x=x, ids=ids, num_experts=3)] == [[], [0, 0, 0], []]
    assert subject.run(combine, rows=x, slots=ids).shape == (0, 8)
    assert subject.run(grouped_gemm, **inputs.gemm_arguments([0, 0], 5, 8, dtype)).shape == (0, 5)
    assert_equal(subject.run(count_tokens, ids=ids, num_experts=3), [0, 0, 0])
    assert_equal(subject.run(aux_loss, probs=x, tokens_per_expert=ints([0] * 8), top_k=2), 0)


def test_no_tokens_give_zero_gradients(subject: Subject, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(0, 3, 2, 8, 4, dtype, biases=True)
    wanted = ("x", "w13", "w2", "weights", "b13", "b2")
    grads = subject.run(compare.gradients(fused_experts, *wanted), **arguments, upstream=arguments["x"])
    for name in wanted:
        assert_equal(grads[f"grad_{name}"], torch.zeros_like(arguments[name]), name)


@pytest.mark.standard
def test_launch_limits_of_routing(subject: Subject) -> None:
    logits = normal(PAST_GRID_LIMIT, 3)
    compare.routing(subject, logits=logits, top_k=1, renormalize=False)
    compare.exactly(subject, kernel_calls.select_topk, values=logits, top_k=1)


@pytest.mark.standard
def test_launch_limits_of_layout(subject: Subject) -> None:
    x, ids = normal(PAST_GRID_LIMIT, 3), inputs.routed_ids(PAST_GRID_LIMIT, 3, 1)
    order = torch.randperm(PAST_GRID_LIMIT).int()
    compare.exactly(subject, align, ids=ids, num_experts=3, block_size=1)
    compare.exactly(subject, permute, x=x, ids=ids, num_experts=3)
    compare.exactly(subject, kernel_calls.gather_rows, x=x, routes=order, top_k=1)
    compare.exactly(subject, combine, rows=x, slots=order[:, None])


@pytest.mark.standard
def test_launch_limits_of_experts(subject: Subject) -> None:
    compare.as_sums(subject, grouped_gemm, **inputs.gemm_arguments([PAST_GRID_LIMIT, 1], 3, 5, torch.float32))
    arguments = inputs.experts_arguments(PAST_GRID_LIMIT, 3, 1, 16, 16, torch.float32)
    compare.by_rows(subject, fused_experts, **arguments)
    compare.by_rows(subject, compare.gradients(fused_experts, "x", "w2"), **arguments, upstream=arguments["x"])


@pytest.mark.standard
def test_launch_limits_of_combine_backward(subject: Subject) -> None:
    """It calls the weight gradient with one run for each row, so with more runs than any model has experts."""
    rows, slots = normal(PAST_GRID_LIMIT, 3), torch.randperm(PAST_GRID_LIMIT)[:, None]
    compare.exactly(subject, compare.gradients(combine, "rows"), rows=rows, slots=slots, upstream=rows)


def with_last(subject: Subject, count: int, last: Tensor) -> Tensor:
    """`count` slices on the device, of which only the last few are set. On the host, the rest cost no memory."""
    tensor = torch.empty(count, *last.shape[1:], dtype=last.dtype, device=subject.device)
    tensor[-len(last) :] = last
    return tensor


@pytest.mark.huge
def test_huge_permute_and_combine(subject: Subject) -> None:
    tokens, top_k, hidden = 37_500, 8, 7168
    subject.require(BF16)
    # Overlapping rows make every token different at no cost in memory.
    x = normal(tokens + hidden, dtype=BF16).to(subject.device).as_strided((tokens, hidden), (1, 1))
    ids = inputs.routed_ids(tokens, 16, top_k)
    ids[-1] = torch.arange(8, 16)
    rows, _, slots = permute(x, ids.to(subject.device), 16, device=subject.name)
    assert_equal(rows[-1].cpu(), x[-1].cpu(), "the last row")
    result = combine(rows, slots, device=subject.name)
    assert_equal(result[-2:].cpu(), top_k * x[-2:].cpu(), "the last tokens")


@pytest.mark.huge
def test_huge_input_rows(subject: Subject) -> None:
    tokens, hidden = 300_000, 7168
    subject.require(BF16)
    last = normal(2, hidden, dtype=BF16)
    x, routes = with_last(subject, tokens, last), ints([tokens - 2, tokens - 1]).to(subject.device)
    assert_equal(kernel_calls.gather_rows(x, routes, 1, subject.name).cpu(), last)
    weight, offsets = inputs.matrices(2, 16, hidden, BF16), ints([tokens - 2, tokens]).to(subject.device)
    result = grouped_gemm(x, weight.to(subject.device), offsets, device=subject.name)
    assert_rows(result[-2:].cpu(), last.double() @ weight[1].double().T, BF16)
    grad = kernel_calls.grouped_weight_grad(x[:, :4], x, offsets, subject.name)
    assert_rows(grad[1].cpu(), last[:, :4].double().T @ last.double(), BF16)


@pytest.mark.huge
def test_huge_gemm_output(subject: Subject) -> None:
    count, out = 300_000, 7168
    arguments = inputs.gemm_arguments([count - 2, 2], out, 8, BF16)
    result = grouped_gemm(**subject.place(arguments), device=subject.name)
    assert_rows(result[-2:].cpu(), arguments["rows"][-2:].double() @ arguments["weight"][1].double().T, BF16)


@pytest.mark.huge
@pytest.mark.parametrize("format", ["dense", "fp8"])
def test_huge_weights(subject: Subject, format: str) -> None:
    experts = 1030
    alone = inputs.experts_arguments(3, 1, 1, 2048, 512, BF16)
    if format == "fp8":
        alone["w13"] = alone["w13"].to(torch.float8_e4m3fn)
    arguments = subject.place(alone)
    arguments |= {name: with_last(subject, experts, alone[name]) for name in ("w13", "w2")}
    arguments["ids"] += experts - 1
    if format == "fp8":
        arguments["w13"] = Fp8Weight(arguments["w13"], torch.ones(experts, device=subject.device))
    assert_rows(fused_experts(**arguments, device=subject.name).cpu(), subject.oracle(fused_experts, **alone), BF16)


@pytest.mark.huge
def test_huge_weight_gradient(subject: Subject) -> None:
    ones = {"grad": torch.ones(3, 1024, dtype=BF16), "rows": torch.ones(3, 2048, dtype=BF16)}
    arguments = subject.place(ones | {"offsets": inputs.offsets_of([0] * 1029 + [3])})
    grad = kernel_calls.grouped_weight_grad(**arguments, device=subject.name)
    assert_equal(grad[-2].cpu(), 0, "an idle expert")
    assert_equal(grad[-1].cpu(), 3, "the last expert")
