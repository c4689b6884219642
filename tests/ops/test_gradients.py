"""The core's backward: its values on the reference, and what it computes and keeps."""

import dataclasses
from collections import Counter
from itertools import product

import pytest
import torch
from torch.autograd import gradcheck

import moe_hal
from moe_hal import Activation, Groups
from moe_hal.backend import BackendSpec
from moe_hal.backend.reference import KERNELS
from moe_hal.backend.selection import temporary_backend
from moe_hal.options import ACTIVATIONS, SCORES

REFERENCE = {"device": "reference"}
# One expert twice, a dropped route, a token with no expert, and no route to expert 2.
IDS = torch.tensor([[1, 1], [3, -1], [-1, -1], [0, 3], [1, 0]])
MASK = torch.tensor([True, False, True, True, False])
EXPERT_MAP = torch.tensor([1, -1, 2, 0])
T, K, E, H, WIDTH = 5, 2, 4, 7, 3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def expert_tensors(experts=E, projections=2, dtype=torch.float64):
    shapes = {
        "x": (T, H),
        "w13": (experts, projections * WIDTH, H),
        "w2": (experts, H, WIDTH),
        "weights": (T, K),
        "b13": (experts, projections * WIDTH),
        "b2": (experts, H),
    }
    return {name: leaf(*shape, dtype=dtype) for name, shape in shapes.items()}


def check_experts(tensors, **options):
    def run(*values):
        return moe_hal.fused_experts(**dict(zip(tensors, values, strict=True)), ids=IDS, **options, **REFERENCE)

    assert gradcheck(run, tuple(tensors.values()), fast_mode=True)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 2.5, "bias": torch.tensor([0.3, -0.2, 0.1, 0.0])},
        {"groups": Groups(2, 1)},
        {"mask": MASK},
        {"ids": IDS},
        {"balanced": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_route_gradcheck(score, renormalize, options):
    def weights(logits):
        return moe_hal.route(logits, K, score=score, renormalize=renormalize, **options, **REFERENCE).weights

    assert gradcheck(weights, leaf(T, E))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("value", [-200.0, 200.0])
def test_extreme_logits_give_finite_gradients(score, value):
    logits = torch.full((2, E), value, requires_grad=True)
    probs = moe_hal.router_probs(logits, score=score)
    weights = moe_hal.route(logits, K, score=score).weights
    (weights[:, 0].sum() + probs[:, 0].sum() + moe_hal.z_loss(logits)).backward()
    assert logits.grad.isfinite().all()
    torch.testing.assert_close(probs, torch.full_like(probs, 1 / E))


@pytest.mark.parametrize("expert_map", [None, EXPERT_MAP])
def test_permute_gradcheck(expert_map):
    assert gradcheck(lambda x: moe_hal.permute(x, IDS, E, expert_map=expert_map, **REFERENCE).rows, leaf(T, H))


@pytest.mark.parametrize("weighted", [True, False])
def test_combine_gradcheck(weighted):
    # As slots, these ids read some rows several times and others never.
    inputs = (leaf(6, H), leaf(T, K) if weighted else None)
    assert gradcheck(lambda rows, weights: moe_hal.combine(rows, IDS, weights, **REFERENCE), inputs)


def test_combine_rounds_a_rows_gradient_once():
    rows, weights, grad = leaf(64, H, dtype=torch.bfloat16), torch.rand(64, 1), torch.randn(64, H).bfloat16()
    moe_hal.combine(rows, torch.arange(64)[:, None], weights).backward(grad)
    assert torch.equal(rows.grad, (weights * grad).bfloat16())


@pytest.mark.parametrize(("biased", "transposed"), list(product([True, False], repeat=2)))
def test_grouped_gemm_gradcheck(biased, transposed):
    offsets = torch.tensor([3, 3, 4, 6])

    def run(rows, weight, bias):
        return moe_hal.grouped_gemm(rows, weight.mT if transposed else weight, offsets, bias=bias, **REFERENCE)

    weight = leaf(E, H, WIDTH) if transposed else leaf(E, WIDTH, H)
    assert gradcheck(run, (leaf(8, H), weight, leaf(E, WIDTH) if biased else None))


@pytest.mark.parametrize(
    "activation",
    [Activation(kind) for kind in ACTIVATIONS if not Activation(kind).gated]
    + [Activation("gpt_oss", 1.5, alpha=0.8, beta=-0.25)]
    + [
        Activation(kind, clamp, interleaved)
        for kind, clamp, interleaved in product(ACTIVATIONS, [None, 1.5], [False, True])
        if Activation(kind).gated
    ],
    ids=str,
)
def test_fused_experts_gradcheck(activation):
    check_experts(expert_tensors(projections=activation.projections), activation=activation)


def test_fused_experts_gradcheck_with_a_map():
    check_experts(expert_tensors(experts=3), expert_map=EXPERT_MAP)


def test_fused_experts_gradcheck_with_transposed_weights_and_no_biases():
    tensors = {name: tensor for name, tensor in expert_tensors().items() if name not in ("b13", "b2")}
    for name in ("w13", "w2"):
        tensors[name] = tensors[name].detach().mT.contiguous().mT.requires_grad_()
    check_experts(tensors)


@pytest.mark.parametrize("trained", ["x", "w13", "w2", "weights", "b13", "b2"])
def test_fused_experts_gradcheck_with_all_but_one_frozen(trained):
    check_experts({name: tensor.requires_grad_(name == trained) for name, tensor in expert_tensors().items()})


def test_quantised_experts_pass_gradients_like_their_values():
    tensors = expert_tensors(dtype=torch.float32)
    packed = {
        name: moe_hal.Fp8Weight(tensors.pop(name).detach().to(torch.float8_e4m3fn), torch.rand(E) + 0.5)
        for name in ("w13", "w2")
    }
    found, expected = (
        torch.autograd.grad(moe_hal.fused_experts(**tensors, **weights, ids=IDS).sum(), list(tensors.values()))
        for weights in (packed, {name: weight.dequantize() for name, weight in packed.items()})
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("mask", [None, MASK])
def test_losses_gradcheck(score, mask):
    def losses(logits):
        probs = moe_hal.router_probs(logits, score=score, mask=mask)
        counts = torch.tensor([3, 0, 5, 2])
        return (
            probs,
            moe_hal.z_loss(logits, mask=mask),
            moe_hal.aux_loss(probs, counts, top_k=K, coeff=0.3, total_tokens=torch.tensor([3]), **REFERENCE),
            moe_hal.aux_loss(probs, counts, top_k=1, num_experts=2, **REFERENCE),
        )

    assert gradcheck(losses, leaf(T, E))


def test_no_tokens_give_zero_gradients():
    tensors = expert_tensors(dtype=torch.float32)
    logits = leaf(0, E, dtype=torch.float32)
    tensors["x"] = leaf(0, H, dtype=torch.float32)
    weights, ids = moe_hal.route(logits, K)
    rows, _, slots = moe_hal.permute(tensors["x"], ids, E)
    y = moe_hal.fused_experts(**{**tensors, "weights": weights}, ids=ids) + moe_hal.combine(rows, slots, weights)
    y.sum().backward()
    assert logits.grad.shape == (0, E)
    for name in ("x", "w13", "w2", "b13", "b2"):
        assert torch.equal(tensors[name].grad, torch.zeros_like(tensors[name]))


def test_a_second_derivative_is_refused():
    tensors = expert_tensors(dtype=torch.float32)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(moe_hal.fused_experts(**tensors, ids=IDS).sum(), tensors["x"], create_graph=True)


@pytest.fixture
def weight_grads():
    """Counts, by shape, the weight gradients that the backend "counting" computes."""
    calls = Counter()

    def grouped_weight_grad(grad, rows, offsets, out):
        calls[tuple(out.shape)] += 1
        KERNELS.grouped_weight_grad(grad, rows, offsets, out)

    kernels = dataclasses.replace(KERNELS, grouped_weight_grad=grouped_weight_grad)
    with temporary_backend(BackendSpec(name="counting", contract_version=1, device_type=None, load=lambda: kernels)):
        yield calls


@pytest.mark.parametrize("trained", [(), ("w13",), ("w2",), ("w13", "w2")], ids=str)
def test_frozen_experts_cost_no_weight_gradient(weight_grads, trained):
    tensors = {name: t.requires_grad_(name in ("x", "weights", *trained)) for name, t in expert_tensors().items()}
    moe_hal.fused_experts(**tensors, ids=IDS, device="counting").sum().backward()
    assert weight_grads == {tuple(tensors[name].shape): 1 for name in trained}


@pytest.mark.parametrize("trained", [True, False])
def test_a_frozen_gemm_costs_no_weight_gradient(weight_grads, trained):
    weight = leaf(E, WIDTH, H).requires_grad_(trained)
    moe_hal.grouped_gemm(leaf(8, H), weight, torch.tensor([3, 3, 4, 6]), device="counting").sum().backward()
    assert weight_grads.total() == trained


def saved_shapes(run, parameters):
    """The sorted shapes of what `run` keeps for backward, each storage once, and the parameters not at all."""
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    for parameter in parameters:
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sorted(tuple(tensor.shape) for tensor in kept.values())


@pytest.mark.parametrize("frozen", [False, True])
def test_backward_keeps_only_input_routing_and_preactivation(frozen):
    tensors = expert_tensors(dtype=torch.float32)
    parameters = [tensors[name].requires_grad_(not frozen) for name in ("w13", "w2", "b13", "b2")]
    expected = [(T, K), (T, K), (T * K, 2 * WIDTH)] + ([] if frozen else [(T, H)])
    assert saved_shapes(lambda: moe_hal.fused_experts(**tensors, ids=IDS), parameters) == sorted(expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_recompute_keeps_no_preactivation(frozen):
    tensors = expert_tensors()
    parameters = [tensors[name].requires_grad_(not frozen) for name in ("w13", "w2", "b13", "b2")]
    kept = saved_shapes(lambda: moe_hal.fused_experts(**tensors, ids=IDS, recompute=True, **REFERENCE), parameters)
    assert [shape for shape in kept if 0 not in shape] == [(T, K), (T, K), (T, H)]
    check_experts(tensors, recompute=True)


@pytest.mark.parametrize("mask", [None, MASK])
def test_the_layer_keeps_one_copy_of_its_input_and_no_permuted_rows(mask):
    layer, x = moe_hal.MoE(H, WIDTH, E, K, num_shared_experts=1), leaf(T, H, dtype=torch.float32)
    shapes = saved_shapes(lambda: layer(x, mask, return_losses=True), layer.parameters())
    assert [shape for shape in shapes if H in shape] == [(T, H)]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_matrix_with_one_offset_is_linear(device, transposed):
    rows = torch.randn(5, 6, requires_grad=True)
    weight = (torch.randn(6, 3).T if transposed else torch.randn(3, 6)).requires_grad_()
    results = moe_hal.grouped_gemm(rows, weight, torch.tensor([5]), device=device), rows @ weight.T
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), (rows, weight))) for y in results])


def test_top_1_routing_that_would_get_no_gradient_must_be_asked_for():
    logits = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(ValueError, match="renormalize must be given"):
        moe_hal.route(logits, 1)
    assert moe_hal.route(logits.detach(), 1).weights.eq(1).all()
    assert torch.autograd.grad(moe_hal.route(logits, 1, renormalize=False).weights.sum(), logits)[0].all()
