"""`fused_experts` on dense weights."""

import pytest
import torch
from torch import Tensor

from moe_hal import Activation, fused_experts, route
from moe_hal.conformance.kit import compare, inputs
from moe_hal.conformance.kit.bounds import assert_equal, assert_near, assert_rows, assert_same_bits
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, LAYOUTS, UNIT, UNIT_WIDTH, dtype_name, ints, unit_experts
from moe_hal.conformance.kit.shapes import ACTIVATIONS, named, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_floats, map_tensors

# T, E, K, H and I.
SHAPES = {
    "decode": (1, 8, 3, 64, 32),
    "ragged": (11, 5, 2, 67, 35),
    "past_one_tile_of_rows": (133, 2, 1, 24, 20),
    "wide_hidden": (3, 2, 1, 261, 19),
    "wide_experts": (3, 2, 1, 19, 133),
    "whole_tiles": standard(256, 4, 2, 256, 128),
    "ragged_tiles": standard(301, 7, 3, 391, 277),
    "many_tokens": standard(9001, 16, 4, 40, 24),
    "4096_experts": standard(9, 4096, 64, 24, 16),
}


@pytest.mark.parametrize(("tokens", "experts", "top_k", "hidden", "width"), named(SHAPES))
def test_experts_shapes(
    subject: Subject, tokens: int, experts: int, top_k: int, hidden: int, width: int, dtype: torch.dtype
) -> None:
    compare.by_rows(subject, fused_experts, **inputs.experts_arguments(tokens, experts, top_k, hidden, width, dtype))


@pytest.mark.parametrize(("hidden", "width"), [(1, 1), (3, 1), (1, 7)])
def test_experts_narrow_widths(subject: Subject, hidden: int, width: int, dtype: torch.dtype) -> None:
    """All values are positive, since terms that cancel would leave so short a row with no accuracy."""
    arguments = inputs.experts_arguments(5, 3, 2, hidden, width, dtype, biases=True)
    compare.by_rows(subject, fused_experts, **map_floats(Tensor.abs, arguments))


@pytest.mark.parametrize("tokens", [7, standard(200)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(subject: Subject, activation: str, tokens: int, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(tokens, 2, 2, 40, 37, dtype, activation=ACTIVATIONS[activation], biases=True)
    compare.by_rows(subject, fused_experts, **arguments)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_curves(subject: Subject, activation: str) -> None:
    """In fp32, with nothing but the activation between x and the result. The last row overflows a careless exp."""
    kind = ACTIVATIONS[activation]
    x = torch.stack([torch.linspace(-limit, limit, 32) for limit in (0.01, 1, 3, 8, 200)])
    w13 = torch.eye(32).repeat_interleave(2, 0) if kind.interleaved else torch.eye(32).repeat(kind.projections, 1)
    routes = {"weights": torch.ones(5, 1), "ids": ints([[0]] * 5)}
    compare.by_rows(subject, fused_experts, x=x, w13=w13[None], w2=torch.eye(32)[None], **routes, activation=kind)


@pytest.mark.parametrize("bias", ["b13", "b2"])
@pytest.mark.parametrize("bias_dtype", FLOAT_DTYPES, ids=dtype_name)
def test_experts_with_one_bias(subject: Subject, bias: str, bias_dtype: torch.dtype, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(5, 2, 2, 24, 20, dtype, biases=True, dropped=0.2)
    only = {"b13": None, "b2": None, bias: arguments[bias].to(bias_dtype)}
    compare.by_rows(subject, fused_experts, **arguments | only)


@pytest.mark.parametrize(("tokens", "local"), [(1, 3), (13, 3), (13, 1), (4, 0), standard(700, 4)])
def test_expert_map(subject: Subject, tokens: int, local: int, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(tokens, 6, 4, 24, 20, dtype, biases=True, dropped=0.1, local=local)
    compare.by_rows(subject, fused_experts, **arguments)


@pytest.mark.parametrize(("tokens", "hidden", "width"), [(6, 37, 21), standard(1, 300, 150), standard(90, 300, 150)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts_strides(
    subject: Subject, layout: str, tokens: int, hidden: int, width: int, dtype: torch.dtype
) -> None:
    activation = Activation(interleaved=layout in ("transposed", "unaligned") and dtype != torch.float16)
    arguments = inputs.experts_arguments(tokens, 2, 2, hidden, width, dtype, biases=True, activation=activation)
    compare.by_rows(subject, fused_experts, **map_tensors(lambda _, tensor: LAYOUTS[layout](tensor), arguments))


def test_dropped_routes_add_nothing(subject: Subject, dtype: torch.dtype) -> None:
    routes = {"weights": torch.full((3, 2), 0.5), "ids": ints([[0, -1], [-1, -1], [1, 0]])}
    result = subject.run(fused_experts, **unit_experts(2, 3, dtype), **routes)
    assert result.dtype == dtype
    assert_near(result, torch.tensor([0.5, 0, 1.5])[:, None].expand(3, UNIT_WIDTH) * UNIT, dtype)


def test_one_expert_twice(subject: Subject, dtype: torch.dtype) -> None:
    routes = {"weights": torch.tensor([[0.25, 0.75]]), "ids": ints([[1, 1]])}
    assert_near(subject.run(fused_experts, **unit_experts(2, 1, dtype), **routes), 2 * UNIT, dtype)


def test_clamp_is_honoured(subject: Subject, dtype: torch.dtype) -> None:
    options = {"weights": torch.ones(1, 1), "ids": ints([[0]]), "activation": Activation(clamp=10)}
    assert_near(subject.run(fused_experts, **unit_experts(1, 1, dtype, x=20), **options), 99.99546, dtype)


@pytest.mark.parametrize("mapping", [None, [0, -1]], ids=["whole", "mapped"])
def test_scale_is_applied_once(subject: Subject, mapping: list[int] | None) -> None:
    weights, ids = subject.run(route, logits=torch.tensor([[1.0, 0]]), top_k=1, scale=2.5)
    experts = unit_experts(2 if mapping is None else 1, 1, torch.float32)
    expert_map = None if mapping is None else ints(mapping)
    assert_near(subject.run(fused_experts, **experts, weights=weights, ids=ids, expert_map=expert_map), 2.5 * UNIT)


def test_types_of_routes_change_nothing(subject: Subject) -> None:
    arguments = inputs.experts_arguments(3, 2, 2, 24, 20, torch.float32)
    arguments["weights"] = torch.randint(1, 16, (3, 2)) / 16
    expected = subject.run(fused_experts, **arguments)
    id_dtypes = (torch.int8, torch.uint8, torch.int16, torch.int64)
    for id_dtype, weight_dtype in zip(id_dtypes, FLOAT_DTYPES[::-1] * 2, strict=False):
        routes = {"ids": arguments["ids"].to(id_dtype), "weights": arguments["weights"].to(weight_dtype)}
        assert_same_bits(subject.run(fused_experts, **arguments | routes), expected, f"{id_dtype} and {weight_dtype}")


def test_nan_stays_with_its_token(subject: Subject, dtype: torch.dtype) -> None:
    """NaN in one token, in a token with no expert, in the weight of a dropped route, and in an idle expert."""
    arguments = inputs.experts_arguments(5, 3, 2, 24, 20, dtype, biases=True)
    arguments["ids"] = ints([[1, 2], [2, 1], [-1, -1], [-1, 2], [1, 2]])
    arguments["x"][1, 3] = arguments["x"][2] = arguments["weights"][3, 0] = torch.nan
    for name in ("w13", "w2", "b13", "b2"):
        arguments[name][0] = torch.nan
    result = subject.run(fused_experts, **arguments)
    assert_equal(result.isnan().any(1), [False, True, False, False, False], "the rows with NaN")
    assert_rows(result, subject.oracle(fused_experts, **arguments), dtype)


@pytest.mark.parametrize("activation", ["relu2", "silu_clamped"])
def test_clamps_do_not_hide_nan(subject: Subject, activation: str) -> None:
    """A hardware minimum or maximum may return its other operand."""
    arguments = inputs.experts_arguments(2, 1, 1, 24, 20, torch.float32, activation=ACTIVATIONS[activation])
    arguments["x"][1, 3] = torch.nan
    compare.by_rows(subject, fused_experts, **arguments)


def test_routes_are_summed_in_fp32(subject: Subject, dtype: torch.dtype) -> None:
    """Adding each route to a 16-bit output would lose every one after the first."""
    weights = torch.tensor([[4096.0] + [1.0] * 63])
    one = torch.ones(1, 1, 1, dtype=dtype)
    arguments = {"x": one[0], "w13": one, "w2": one, "weights": weights, "ids": ints([[0] * 64])}
    assert_equal(subject.run(fused_experts, **arguments, activation="relu2"), torch.tensor([[4159.0]]).to(dtype))
