"""Each operator's gradients. The core writes backward once, on the backend's kernels."""

import pytest
import torch

from moe_hal import Groups, combine, fused_experts, grouped_gemm, permute, route
from moe_hal.conformance.kit import compare, inputs
from moe_hal.conformance.kit.bounds import assert_equal
from moe_hal.conformance.kit.compare import gradients
from moe_hal.conformance.kit.inputs import LAYOUTS, ints, normal
from moe_hal.conformance.kit.shapes import ACTIVATIONS, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_floats
from moe_hal.options import SCORES

ALL_OF_EXPERTS = gradients(fused_experts, "x", "w13", "w2", "weights", "b13", "b2")


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("replay", [False, True], ids=["fresh", "replayed"])
def test_route_gradient(subject: Subject, score: str, replay: bool, dtype: torch.dtype) -> None:
    # The bias is spaced too widely for a near-tie, so the oracle differentiates the same choice.
    options = {"bias": torch.randperm(12) * 10.0, "groups": Groups(2, 1, best=1), "mask": torch.arange(7) != 2}
    ids = torch.randint(-1, 12, (7, 3)) if replay else None
    arguments = {"logits": normal(7, 12, dtype=dtype), "top_k": 3, "score": score, "scale": 2.5, "ids": ids}
    upstream = normal(7, 3)
    compare.by_rows(subject, gradients(route, "logits"), **arguments, **options, renormalize=replay, upstream=upstream)


def test_permute_gradient(subject: Subject, dtype: torch.dtype) -> None:
    arguments = {"x": normal(9, 37, dtype=dtype), "ids": inputs.routed_ids(9, 6, 3, dropped=0.2), "num_experts": 6}
    options = {"expert_map": inputs.scattered_map(6, 4), "upstream": normal(27, 37, dtype=dtype)}
    compare.as_sums(subject, gradients(permute, "x"), **arguments, **options)


def test_combine_gradient(subject: Subject, dtype: torch.dtype) -> None:
    arguments = inputs.combine_arguments(5, 3, 37, dtype) | {"upstream": normal(5, 37, dtype=dtype)}
    arguments["weights"] = arguments["weights"].abs() + 0.1
    compare.by_rows(subject, gradients(combine, "rows", "weights"), **arguments)


@pytest.mark.parametrize("sizes", [[3, 0, 17], standard([200, 1, 0, 77])], ids=["short", "long"])
@pytest.mark.parametrize("layout", ["transposed", "unaligned"])
def test_gemm_gradient(subject: Subject, sizes: list[int], layout: str, dtype: torch.dtype) -> None:
    arguments = inputs.gemm_arguments(sizes, 21, 37, dtype, tail=2) | {"bias": normal(len(sizes), 21, dtype=dtype)}
    arguments["upstream"] = inputs.run_rows(sizes, 21, dtype, tail=2)
    operator = gradients(grouped_gemm, "rows", "weight", "bias")
    compare.as_sums(subject, operator, **map_floats(LAYOUTS[layout], arguments))


@pytest.mark.parametrize(
    "activation", ["silu", "gpt_oss_plain", "relu2", standard("gelu_tanh"), standard("gelu_interleaved")]
)
def test_experts_gradient(subject: Subject, activation: str, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(
        12, 4, 3, 40, 33, dtype, activation=ACTIVATIONS[activation], biases=True, dropped=0.1, local=3
    )
    compare.by_rows(subject, ALL_OF_EXPERTS, **arguments, upstream=normal(12, 40, dtype=dtype))


def test_experts_gradient_through_a_clamp(subject: Subject) -> None:
    """In fp32 only: rounding a pre-activation onto the limit rightly changes whether it passes a gradient."""
    arguments = inputs.experts_arguments(5, 2, 2, 24, 20, torch.float32, activation=ACTIVATIONS["gpt_oss"], biases=True)
    compare.by_rows(subject, ALL_OF_EXPERTS, **arguments, upstream=normal(5, 24))


@pytest.mark.standard
@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("layout", ["transposed", "unaligned"])
def test_experts_gradient_over_many_tiles(subject: Subject, layout: str, tokens: int, dtype: torch.dtype) -> None:
    arguments = inputs.experts_arguments(tokens, 6, 4, 200, 150, dtype, biases=True)
    arguments["upstream"] = normal(tokens, 200, dtype=dtype)
    compare.by_rows(subject, ALL_OF_EXPERTS, **map_floats(LAYOUTS[layout], arguments))


def test_dropped_routes_and_idle_experts_get_no_gradient(subject: Subject, dtype: torch.dtype) -> None:
    """The upstream gradient is one broadcast number, as `sum().backward()` gives."""
    arguments = inputs.experts_arguments(3, 3, 2, 24, 20, dtype, biases=True)
    arguments["ids"] = ints([[0, -1], [-1, -1], [2, 0]])
    arguments["x"][1] = arguments["weights"][0, 1] = torch.nan
    grads = subject.run(ALL_OF_EXPERTS, **arguments, upstream=torch.ones((), dtype=dtype).expand(3, 24))
    assert_equal(grads.pop("grad_weights") != 0, arguments["ids"] >= 0, "the routes with a gradient")
    for name, grad in grads.items():
        assert_equal(grad[1], 0, name)
        assert_equal(grad.isfinite(), True, f"finite {name}")
