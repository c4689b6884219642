"""The activations that a backend need not list: those with no gate, and gpt-oss's gate with another alpha or beta."""

from collections.abc import Callable

import pytest
import torch
from torch.nn import functional

from moe_hal import Activation, fused_experts
from moe_hal.conformance.kit import compare, inputs, kernel_calls
from moe_hal.conformance.kit.bounds import assert_rows
from moe_hal.conformance.kit.compare import gradients
from moe_hal.conformance.kit.inputs import ints, normal
from moe_hal.conformance.kit.subject import Subject

# Each with its formula in plain torch, for gate = up = x.
FORMULAS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    Activation("relu"): functional.relu,
    Activation("gelu_ungated"): functional.gelu,
    Activation("silu_ungated"): functional.silu,
    Activation("gpt_oss", alpha=0.6): lambda x: (x + 1) * x * (0.6 * x).sigmoid(),
    Activation("gpt_oss", interleaved=True, beta=-0.25): lambda x: (x - 0.25) * x * (1.702 * x).sigmoid(),
}
each_activation = pytest.mark.parametrize("activation", FORMULAS, ids=["relu", "gelu", "silu", "alpha", "beta"])


def sweeps() -> torch.Tensor:
    """The last row overflows a careless exp, and each has an exact zero."""
    return torch.stack([torch.arange(-16, 17) / 16 * limit for limit in (0.01, 1, 3, 8, 200)])


@each_activation
def test_activation_follows_its_formula(subject: Subject, activation: Activation) -> None:
    """With nothing but the activation between x and the result."""
    x = sweeps()
    eye = torch.eye(x.shape[1])
    w13 = eye.repeat_interleave(2, 0) if activation.interleaved else eye.repeat(activation.projections, 1)
    routes = {"weights": torch.ones(len(x), 1), "ids": ints([[0]] * len(x))}
    result = subject.run(fused_experts, x=x, w13=w13[None], w2=eye[None], **routes, activation=activation)
    assert_rows(result, FORMULAS[activation](x.double()), torch.float32)


@each_activation
def test_activation_in_experts(subject: Subject, activation: Activation, dtype: torch.dtype) -> None:
    """A NaN in one token must reach its row, and no other."""
    arguments = inputs.experts_arguments(7, 2, 2, 40, 37, dtype, activation=activation, biases=True)
    arguments["x"][1, 3] = torch.nan
    compare.by_rows(subject, fused_experts, **arguments)


@each_activation
def test_activation_slopes(subject: Subject, activation: Activation, dtype: torch.dtype) -> None:
    x = sweeps().to(dtype)
    compare.by_rows(
        subject,
        kernel_calls.fused_activation_grad,
        preactivation=x.repeat(1, activation.projections),
        grad_hidden=normal(*x.shape, dtype=dtype).abs() / 4,
        weights=torch.full((len(x),), 0.75),
        activation=activation,
    )


@each_activation
def test_activation_in_backward(subject: Subject, activation: Activation) -> None:
    arguments = inputs.experts_arguments(5, 2, 2, 24, 20, torch.float32, activation=activation, biases=True)
    operator = gradients(fused_experts, "x", "w13", "w2", "weights")
    compare.by_rows(subject, operator, **arguments, upstream=normal(5, 24))
