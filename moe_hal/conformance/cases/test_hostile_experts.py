"""`fused_experts` and its backward across the range of each type. Each step's weights are sized to suit its input."""

import pytest
import torch
from torch import Tensor

from moe_hal import Activation, fused_experts, options
from moe_hal.conformance.kit import compare, estimates, hostile, inputs, kernel_calls
from moe_hal.conformance.kit.elementwise import check_experts, hidden_rows
from moe_hal.conformance.kit.hostile_weights import FORMATS, GROUP, OTHER_FORMS, Maker
from moe_hal.conformance.kit.shapes import ACTIVATIONS, standard
from moe_hal.conformance.kit.subject import Subject

HIDDEN, WIDTH = 64, 32
FP32 = torch.float32
# Where slopes vanish, 1 + erf cancels, a sigmoid rounds to 1, and exp leaves the range of fp16 and then of fp32.
TAILS = [0.0, 1e-3, 0.3, 0.75, 1.28, 2.5, 4, 5.5, 7, 9, 12, 16, 18, 21, 30, 45, 53, 70, 87, 89, 104, 200, 3000]
ROUTING_WEIGHTS = torch.tensor([0.0, -0.0, 1, -1, 0.37, -0.61, 2.3, -1.7])
# An activation's own numbers are float inputs too.
EXTREME_ACTIVATIONS = {
    "negative_alpha_beta": Activation("gpt_oss", alpha=-0.625, beta=-2.5),
    "zero_alpha_beta": Activation("gpt_oss", alpha=0.0, beta=0.0),
    "huge_alpha_tiny_beta": Activation("gpt_oss", alpha=2.0**110, beta=2.0**-110),
    "tiny_alpha_huge_beta": Activation("gpt_oss", alpha=2.0**-110, beta=2.0**110),
    "tiny_clamp": Activation("silu", clamp=2.0**-110),
    "huge_clamp": Activation("silu", clamp=2.0**110),
}
EVERY_KIND = ACTIVATIONS | {kind: Activation(kind) for kind in options.ACTIVATIONS if kind not in ACTIVATIONS}


def check_chain(
    subject: Subject, make: Maker, count: int, activation: Activation, dtype: torch.dtype, *, keeps: bool
) -> None:
    x = hostile.in_every_range(count, HIDDEN, dtype, run=1 if make is hostile.within else GROUP)
    sums, room = hostile.sum_sizes(dtype, HIDDEN), hostile.largest(dtype) / 4
    # Half of the units are ordinary, so that the others' errors leave something to judge.
    gate, up = (hostile.dealt(torch.cat((sums, 8 * torch.ones_like(sums))), len(x), WIDTH) for _ in range(2))
    gate = gate.clamp(max=room if activation.gated else room**0.5)
    first_sums = estimates.joined(gate, up.minimum(room / gate.clamp(min=1)), activation)
    w13 = make(torch.stack([hostile.partner(*pair) for pair in zip(x, first_sums, strict=True)]), dtype)
    b13 = hostile.within(first_sums / 16, dtype if keeps else FP32)

    # A unit that rounding leaves uncertain gets a small weight, or its error would hide every other.
    hidden = hidden_rows(x, w13, b13, activation)[1]
    second_sums = hostile.dealt(hostile.sum_sizes(dtype, WIDTH), len(x), HIDDEN).clamp(max=room)
    pairs = zip(hidden.reach + 8 * hidden.error, second_sums, strict=True)
    w2 = make(torch.stack([hostile.partner(*pair) for pair in pairs]), dtype)
    b2 = hostile.within(second_sums / 16, dtype if keeps else FP32)
    weights = hostile.dealt(ROUTING_WEIGHTS, len(x) * count, 2)
    check_experts(subject, x, w13, w2, weights, activation, b13, b2, keeps=keeps)


@pytest.mark.every_dtype
@pytest.mark.parametrize(
    ("count", "activation", "keeps"),
    [(2, "silu", False), (7, "gpt_oss_plain", True), standard(2, "relu2", True), standard(60, "gelu_tanh", False)],
)
@pytest.mark.parametrize("format", FORMATS)
def test_hostile_experts(
    subject: Subject, format: str, count: int, activation: str, keeps: bool, dtype: torch.dtype
) -> None:
    check_chain(subject, FORMATS[format], count, ACTIVATIONS[activation], dtype, keeps=keeps)


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_hostile_experts_weight_forms(subject: Subject, form: str, dtype: torch.dtype) -> None:
    check_chain(subject, OTHER_FORMS[form], 2, ACTIVATIONS["gelu_interleaved"], dtype, keeps=True)


@pytest.mark.parametrize("keeps", [False, True], ids=["inference", "training"])
def test_hostile_routing_weights(subject: Subject, keeps: bool, dtype: torch.dtype) -> None:
    """Each weight meets results of every size, so that some of their products fit. So does a second bias."""
    sizes = torch.cat((hostile.ladder(FP32), hostile.ladder(dtype)))
    weights = torch.cat((sizes, -sizes, torch.zeros(2))).float()[:, None]
    x, w13 = inputs.normal(1, len(weights), HIDDEN, dtype=dtype), inputs.matrices(1, 2 * WIDTH, HIDDEN, dtype)
    columns = hostile.dealt(hostile.ladder(dtype), 1, HIDDEN)
    w2 = hostile.within(columns[..., None].expand(-1, -1, WIDTH) / 1024, dtype)
    check_experts(subject, x, w13, w2, weights, Activation(), b2=hostile.within(columns, dtype), keeps=keeps)


def test_hostile_first_bias(subject: Subject, dtype: torch.dtype) -> None:
    """The bias is the whole pre-activation. In each unit either gate or up takes the ladder."""
    rungs, quarters = 0.95 * hostile.ladder(dtype).repeat(3), hostile.ones(30) / 4
    sizes = estimates.joined(torch.cat((rungs, quarters))[None], torch.cat((quarters, rungs))[None], Activation())
    x, b13 = inputs.normal(1, 2, WIDTH, dtype=dtype), hostile.within(sizes, dtype)
    w13 = torch.zeros(1, sizes.shape[1], WIDTH, dtype=dtype)
    hidden = hidden_rows(x, w13, b13, Activation())[1]
    w2 = hostile.within(hostile.partners(hidden.reach + 8 * hidden.error, hostile.ones(1), WIDTH), dtype)
    for keeps in (False, True):
        check_experts(subject, x, w13, w2, torch.ones(2, 1), Activation(), b13, keeps=keeps)


def landmarks(activation: Activation, dtype: torch.dtype) -> Tensor:
    """The tails, and the clamp with its neighbours, in both signs."""
    around_clamp = [(activation.clamp or 1) * (1 + step * torch.finfo(dtype).eps) for step in (-1, 0, 1)]
    points = torch.tensor(TAILS + around_clamp)
    return torch.cat((points, -points)).to(dtype)


def backward_inputs(activation: Activation, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """A pre-activation, its hidden rows' gradient, and routing weights.

    In most rows one of gate, up, gradient and weight is on a rung of the ladder, and in half of those another makes
    up for it. The last rows hold the landmarks.
    """
    rungs = torch.stack([hostile.ladder(each) for each in (dtype, dtype, dtype, FP32)])
    sizes = (1 + (rungs - 1)[:, :, None] * torch.eye(4)[:, None]).where(torch.eye(4)[:, None] == 0, rungs[:, :, None])
    sizes = sizes.flatten(0, 1)
    sizes = torch.cat((sizes, sizes / sizes.roll(1, 1), hostile.ones(4, 4)))
    points = landmarks(activation, dtype)
    gate, up, grad = (hostile.within(column[:, None].expand(-1, len(points)), dtype) for column in sizes.T[:3])
    gate[-3:], up[-4] = points, points
    weights = hostile.within(sizes[:, 3], FP32, zero_share=0)
    weights[-2] = 0
    return estimates.joined(gate, up, activation), grad, weights


def check_activation(subject: Subject, activation: Activation, dtype: torch.dtype) -> None:
    """Both matrices are the identity. Gate and up take every pair of rungs, and then each takes the landmarks."""
    rungs, points = hostile.ladder(dtype), landmarks(activation, dtype)
    sizes = hostile.ones(2, 16 * WIDTH)
    sizes[:, : 3 * len(rungs) ** 2] = torch.cartesian_prod(rungs, rungs).repeat(3, 1).T
    gate, up = hostile.within(sizes, dtype)
    gate[-3 * len(points) :], up[-4 * len(points) : -3 * len(points)] = points.repeat(3), points
    x = estimates.joined(gate.view(-1, WIDTH), up.view(-1, WIDTH), activation)
    identity, weights = torch.eye(x.shape[1], dtype=dtype)[None], torch.ones(len(x), 1)
    # One unit that overflowed would spoil its token's whole row.
    fits = hidden_rows(x[None], identity, None, activation)[1].reach[0] < 0.9 * hostile.largest(dtype)
    x = torch.where(estimates.joined(fits, fits, activation), x, x.clamp(-1, 1))
    check_experts(subject, x[None], identity, identity[:, :, :WIDTH], weights, activation, keeps=False)


def check_activation_grad(subject: Subject, activation: Activation, dtype: torch.dtype) -> None:
    preactivation, grad, weights = backward_inputs(activation, dtype)
    arguments = {"preactivation": preactivation, "grad_hidden": grad, "weights": weights}
    results = subject.run(kernel_calls.fused_activation_grad, **arguments, activation=activation)
    for name, estimate in estimates.activation_grads(preactivation, grad, weights, activation).items():
        estimate.check(results[name], f"result.{name}")


@pytest.mark.every_dtype
@pytest.mark.parametrize("activation", EVERY_KIND)
def test_hostile_activation(subject: Subject, activation: str, dtype: torch.dtype) -> None:
    check_activation(subject, EVERY_KIND[activation], dtype)


@pytest.mark.every_dtype
@pytest.mark.parametrize("activation", EVERY_KIND)
def test_hostile_activation_grad(subject: Subject, activation: str, dtype: torch.dtype) -> None:
    check_activation_grad(subject, EVERY_KIND[activation], dtype)


@pytest.mark.parametrize("activation", EXTREME_ACTIVATIONS)
def test_hostile_activation_settings(subject: Subject, activation: str) -> None:
    check_activation(subject, EXTREME_ACTIVATIONS[activation], FP32)
    check_activation_grad(subject, EXTREME_ACTIVATIONS[activation], FP32)


@pytest.mark.parametrize("spread", [False, True], ids=["ordinary", "spread"])
def test_hostile_routing_weights_get_gradients(subject: Subject, spread: bool, dtype: torch.dtype) -> None:
    """A weight of 0 on a real route has a gradient like any other. A token's upstream undoes its weights' size."""
    arguments = inputs.experts_arguments(8, 2, 2, 40, 24, dtype, biases=True)
    sizes = hostile.dealt(hostile.ladder(dtype)[4:7] if spread else hostile.ones(1), 8, 1)
    arguments["weights"] = (hostile.dealt(ROUTING_WEIGHTS, 8, 2) * sizes).float()
    operator = compare.gradients(fused_experts, "x", "w13", "w2", "weights", "b13", "b2")
    compare.by_rows(subject, operator, **arguments, upstream=(inputs.normal(8, 40) / sizes).to(dtype))
