"""The shapes and options of real models: their routers at narrow widths, and their widths with two experts."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import Tensor

from moe_hal import Activation, Groups, fused_experts, route
from moe_hal.conformance.kit import compare, inputs, kernel_calls
from moe_hal.conformance.kit.bounds import assert_rows
from moe_hal.conformance.kit.inputs import Arguments, ints, normal
from moe_hal.conformance.kit.shapes import standard
from moe_hal.conformance.kit.subject import Subject


@dataclass(frozen=True)
class Model:
    experts: int
    top_k: int
    hidden: int
    width: int
    routing: Arguments = field(default_factory=dict)
    router_bias: bool = False
    activation: Activation = field(default_factory=Activation)
    expert_biases: bool = False
    transposed: bool = False


MODELS = {
    "qwen3_30b": Model(128, 8, 2048, 768),
    "deepseek_v3": Model(
        256, 8, 7168, 2048, {"score": "sigmoid", "groups": Groups(8, 4), "scale": 2.5}, router_bias=True
    ),
    "mixtral_8x7b": Model(8, 2, 4096, 14336),
    "gpt_oss_120b": Model(
        128, 4, 2880, 2880, activation=Activation("gpt_oss", 7.0, True), expert_biases=True, transposed=True
    ),
    "granite_1b": Model(32, 8, 1024, 512),
}


@pytest.mark.parametrize("tokens", [1, standard(64), standard(500)])
@pytest.mark.parametrize("name", MODELS)
def test_model_routing(subject: Subject, name: str, tokens: int, dtype: torch.dtype) -> None:
    model = MODELS[name]
    bias = normal(model.experts, scale=0.1) if model.router_bias else None
    routing = {"logits": normal(tokens, model.experts, dtype=dtype), "top_k": model.top_k, "bias": bias} | model.routing
    weights, ids = subject.run(route, **routing)
    compare.check_routing(subject, weights, ids, routing)
    arguments = inputs.experts_arguments(
        tokens, model.experts, model.top_k, 32, 24, dtype, activation=model.activation, biases=model.expert_biases
    )
    compare.by_rows(subject, fused_experts, **arguments | {"weights": weights, "ids": ids})


@pytest.mark.standard
@pytest.mark.parametrize("name", MODELS)
def test_model_widths(subject: Subject, name: str) -> None:
    """One expert gets a single token and the other nine, since kernels treat the two differently."""
    model, dtype = MODELS[name], torch.bfloat16
    x, weights = normal(9, model.hidden, dtype=dtype), torch.rand(9, 2) + 0.1
    experts: Arguments = {
        "w13": two_large_matrices(2 * model.width, model.hidden, model.transposed),
        "w2": two_large_matrices(model.hidden, model.width, model.transposed),
        "ids": ints([[0, 1]] + [[1, -1]] * 8),
        "activation": model.activation,
    }
    subject.repeats = False
    result = subject.run(fused_experts, x=x, weights=weights, **experts)
    # The oracle's kernels widen one matrix at a time. Its operator would need all four in float64 at once.
    with subject.unwatched():
        expected = kernel_calls.fused_experts(x.double(), weights=weights.double(), **experts, device="reference")
    assert_rows(result, expected["out"], dtype)


def two_large_matrices(rows: int, columns: int, transposed: bool) -> Tensor:
    """Drawing them whole would take most of the case's time. With a prime period, no two rows are the same."""
    period, count = 1_000_003, 2 * rows * columns
    values = normal(period, dtype=torch.bfloat16, scale=columns**-0.5).repeat(-(-count // period))[:count]
    return values.view(2, columns, rows).mT if transposed else values.view(2, rows, columns)
