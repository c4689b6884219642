"""The kernels that no operator calls by itself, or with every argument, and fused kernels beside their composition."""

from typing import Any

import pytest
import torch

import moe_hal
from moe_hal import Activation, Groups
from moe_hal.backend import RouteOptions
from moe_hal.conformance.kit import compare, inputs, kernel_calls
from moe_hal.conformance.kit.bounds import assert_equal, assert_rows
from moe_hal.conformance.kit.inputs import LAYOUTS, ints, normal
from moe_hal.conformance.kit.shapes import ACTIVATIONS, GEMM_SHAPES, named, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_floats


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(1, 1, 1), (5, 7, 7), (9, 65, 10), (2, 1025, 22), standard(33, 4096, 64), standard(3000, 256, 8)],
)
def test_select_topk(subject: Subject, tokens: int, experts: int, top_k: int) -> None:
    compare.exactly(subject, kernel_calls.select_topk, values=normal(tokens, experts), top_k=top_k)


def test_select_topk_gives_a_tie_to_the_lower_place(subject: Subject) -> None:
    compare.exactly(subject, kernel_calls.select_topk, values=torch.randint(-2, 2, (6, 130)).float(), top_k=40)


def test_select_topk_orders_special_values(subject: Subject) -> None:
    nan, inf = torch.nan, torch.inf
    values = torch.tensor([[1, -nan, inf, nan, -inf], [-0.0, 0.0, -0.0, -1, 0.0], [-inf] * 5, [nan] * 5])
    places = subject.run(kernel_calls.select_topk, values=values, top_k=5)
    assert_equal(places, [[1, 3, 2, 0, 4], [0, 1, 2, 4, 3], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_select_topk_strides(subject: Subject, layout: str) -> None:
    compare.exactly(subject, kernel_calls.select_topk, values=LAYOUTS[layout](normal(5, 37)), top_k=4)


@pytest.mark.parametrize("block_size", [None, 1, 16])
@pytest.mark.parametrize(("experts", "local"), [(9, None), (70, 20)])
def test_sort_routes(subject: Subject, experts: int, local: int | None, block_size: int | None) -> None:
    ids = inputs.routed_ids(23, experts, 3, dropped=0.1).to(torch.int32 if block_size else torch.int64)
    expert_map = None if local is None else inputs.scattered_map(experts, local)
    options = {"num_experts": local or experts, "block_size": block_size, "expert_map": expert_map}
    compare.exactly(subject, kernel_calls.sort_routes, ids=ids, **options)


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden"), [(1, 8, 64), (37, 1, 1), (6, 3, 131), (2, 2, 2051), standard(700, 8, 1030)]
)
def test_gather_rows(subject: Subject, tokens: int, top_k: int, hidden: int, dtype: torch.dtype) -> None:
    count = tokens * top_k
    routes = torch.cat((torch.randint(0, count, (count,)).int(), ints([-1, count, count - 1, 2**31 - 1, -(2**31), 0])))
    compare.exactly(
        subject, kernel_calls.gather_rows, x=normal(tokens, hidden, dtype=dtype), routes=routes, top_k=top_k
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gather_rows_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    x = LAYOUTS[layout](normal(5, 37, dtype=dtype))
    compare.exactly(subject, kernel_calls.gather_rows, x=x, routes=torch.randperm(11).int(), top_k=2)


@pytest.mark.parametrize(("sizes", "out", "width"), named(GEMM_SHAPES))
def test_untransposed_gemm(subject: Subject, sizes: list[int], out: int, width: int, dtype: torch.dtype) -> None:
    arguments = inputs.gemm_arguments(sizes, out, width, dtype) | {"rows": inputs.run_rows(sizes, out, dtype, tail=2)}
    compare.as_sums(subject, kernel_calls.untransposed_gemm, **arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_untransposed_gemm_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    arguments = inputs.gemm_arguments([9, 1], 37, 21, dtype) | {"rows": normal(10, 37, dtype=dtype)}
    compare.as_sums(subject, kernel_calls.untransposed_gemm, **map_floats(LAYOUTS[layout], arguments), wide=True)


def weight_grad_arguments(sizes: list[int], out: int, width: int, dtype: torch.dtype) -> inputs.Arguments:
    grad, rows = (inputs.run_rows(sizes, columns, dtype, tail=2) for columns in (out, width))
    return {"grad": grad, "rows": rows, "offsets": inputs.offsets_of(sizes)}


@pytest.mark.parametrize(("sizes", "out", "width"), named(GEMM_SHAPES))
def test_grouped_weight_grad(subject: Subject, sizes: list[int], out: int, width: int, dtype: torch.dtype) -> None:
    compare.as_sums(subject, kernel_calls.grouped_weight_grad, **weight_grad_arguments(sizes, out, width, dtype))


@pytest.mark.every_dtype
def test_backward_on_whole_lines(subject: Subject, dtype: torch.dtype) -> None:
    """As in real models, every row is aligned and fills a cache line, which a matrix unit's loads may need."""
    sizes = [35, 0, 2]
    arguments = weight_grad_arguments(sizes, 40, 72, dtype)
    compare.as_sums(subject, kernel_calls.grouped_weight_grad, **arguments)
    gemm = inputs.gemm_arguments(sizes, 40, 72, dtype) | {"rows": arguments["grad"]}
    compare.as_sums(subject, kernel_calls.untransposed_gemm, **gemm)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_grouped_weight_grad_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    arguments = map_floats(LAYOUTS[layout], weight_grad_arguments([9, 0, 1], 21, 37, dtype))
    compare.as_sums(subject, kernel_calls.grouped_weight_grad, **arguments)


def test_grouped_weight_grad_of_one_row_in_fp32(subject: Subject, dtype: torch.dtype) -> None:
    """This is how backward sums a bias gradient."""
    arguments = weight_grad_arguments([300, 0, 5], 1, 37, dtype)
    compare.as_sums(subject, kernel_calls.grouped_weight_grad, **arguments, wide=True)


@pytest.mark.parametrize("groups", [None, Groups(4, 2)], ids=["plain", "grouped"])
def test_composed_route(subject: Subject, groups: Groups | None) -> None:
    logits, bias = normal(9, 24), normal(24, scale=0.1)
    options = RouteOptions("sigmoid", True, 1.0, groups, bias, None, None)
    result = subject.run(kernel_calls.composed_route, logits=logits, top_k=3, options=options)
    arguments = {"logits": logits, "top_k": 3, "score": "sigmoid", "bias": bias, "groups": groups}
    compare.check_routing(subject, result["weights"], result["ids"], arguments)


@pytest.mark.parametrize(("tokens", "local"), [(1, None), (1, 5), (21, None), (21, 5), standard(900, 5)])
def test_fused_permute(subject: Subject, tokens: int, local: int | None, dtype: torch.dtype) -> None:
    x, ids = normal(tokens, 37, dtype=dtype), inputs.routed_ids(tokens, 12, 4, dropped=0.1)
    expert_map = None if local is None else inputs.scattered_map(12, local)
    compare.exactly(subject, kernel_calls.fused_permute, x=x, ids=ids, num_experts=local or 12, expert_map=expert_map)


@pytest.mark.parametrize(("tokens", "activation"), [(1, "silu"), (19, "gpt_oss"), (19, "relu2"), standard(600, "gelu")])
def test_fused_experts_keeps_the_preactivation(
    subject: Subject, tokens: int, activation: str, dtype: torch.dtype
) -> None:
    options: dict[str, Any] = {"activation": ACTIVATIONS[activation], "biases": True, "dropped": 0.1, "local": 3}
    arguments = inputs.experts_arguments(tokens, 4, 3, 40, 24, dtype, **options)
    compare.by_rows(subject, kernel_calls.fused_experts, **arguments)


def test_fused_experts_matches_the_composition(subject: Subject, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(11, 3, 2, 40, 24, dtype, biases=True, dropped=0.1)
    composed = subject.run(kernel_calls.fused_experts, **arguments, compose=True)["out"]
    assert_rows(composed, subject.oracle(moe_hal.fused_experts, **arguments), dtype, "the composition")
    assert_rows(subject.run(moe_hal.fused_experts, **arguments), composed, dtype, "the fused kernel")


def activation_grad_arguments(rows: int, width: int, activation: Activation, dtype: torch.dtype) -> inputs.Arguments:
    return {
        "preactivation": normal(rows, activation.projections * width, dtype=dtype, scale=2),
        "grad_hidden": normal(rows, width, dtype=dtype),
        "weights": torch.rand(rows) + 0.1,
        "activation": activation,
    }


@pytest.mark.parametrize(("rows", "width"), [(7, 37), standard(300, 1100)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_activation_grad(subject: Subject, activation: str, rows: int, width: int, dtype: torch.dtype) -> None:
    arguments = activation_grad_arguments(rows, width, ACTIVATIONS[activation], dtype)
    # A value right on the clamp still passes its gradient, as with `torch.clamp`.
    arguments["preactivation"][0] = arguments["preactivation"][0].sign() * (ACTIVATIONS[activation].clamp or 1)
    compare.by_rows(subject, kernel_calls.fused_activation_grad, **arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fused_activation_grad_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    arguments = activation_grad_arguments(7, 37, Activation(), dtype)
    strided = {name: LAYOUTS[layout](arguments[name]) for name in ("preactivation", "grad_hidden")}
    compare.by_rows(subject, kernel_calls.fused_activation_grad, **arguments | strided)
