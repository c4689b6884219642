"""`MoE` against a plain loop, and under the tools that training wraps around it."""

import copy

import numpy
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from moe_hal import Activation, Groups, MoE

H, WIDTH, E, K = 12, 10, 6, 2
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 0, 0, 0, 0]])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_layer(**options):
    layer = MoE(H, WIDTH, E, K, **options)
    for name, tensor in layer.state_dict().items():
        if name.endswith(("bias", "b13", "b2")):
            tensor.normal_(std=0.2)
    return layer


def plain_expert(experts, index, token):
    projected = functional.linear(token, experts.w13[index], None if experts.b13 is None else experts.b13[index])
    if experts.activation.kind == "relu2":
        hidden = projected.relu().square()
    else:
        gate, up = projected.chunk(2)
        hidden = getattr(functional, experts.activation.kind)(gate) * up
    return functional.linear(hidden, experts.w2[index], None if experts.b2 is None else experts.b2[index])


def plain_token(layer, token):
    router = layer.router
    logits = router.weight @ token
    scores = logits.softmax(0) if router.score == "softmax" else logits.sigmoid()
    choice = scores.detach() + (0 if router.bias is None else router.bias)
    if router.groups is not None:
        runs = choice.view(router.groups.count, -1)
        runs[runs.topk(router.groups.best).values.sum(1).argsort(descending=True)[router.groups.keep :]] = -torch.inf
    ids = choice.topk(K).indices
    weights = router.scale * scores[ids] / (scores[ids].sum() if router.renormalize else 1)
    y = sum(weight * plain_expert(layer.experts, index, token) for weight, index in zip(weights, ids, strict=True))
    return y if layer.shared is None else y + plain_expert(layer.shared, 0, token)


def plain_layer(layer, x):
    return torch.stack([plain_token(layer, token) for token in x.reshape(-1, H)]).view(x.shape)


def output_and_gradients(layer, run, x):
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = run(x)
    (y * torch.linspace(-1, 2, H)).sum().backward()
    return {"y": y, "x": x.grad} | {name: parameter.grad for name, parameter in layer.named_parameters()}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"renormalize": False, "activation": "gelu", "expert_bias": True},
        {"activation": "relu2", "num_shared_experts": 2, "shared_intermediate_size": 3, "expert_bias": True},
        {"score": "sigmoid", "scale": 2.5, "groups": Groups(3, 2), "router_bias": True, "num_shared_experts": 1},
    ],
    ids=lambda options: "+".join(options),
)
def test_matches_a_plain_loop(options, device):
    layer, x = make_layer(**options, device=device), torch.randn(3, 5, H)
    expected = output_and_gradients(layer, lambda x: plain_layer(layer, x), x)
    torch.testing.assert_close(output_and_gradients(layer, layer, x), expected)


@pytest.mark.parametrize("part", ["router", "experts", "shared"])
def test_a_hook_s_change_to_the_input_is_counted(part):
    layer, x = MoE(16, 8, 4, 2, num_shared_experts=int(part == "shared")), torch.randn(2, 3, 16)
    layer.get_submodule(part).register_forward_pre_hook(lambda _, given: (given[0].mul_(2), *given[1:]))
    with torch.no_grad():
        layer(x)
    assert x._version == 1


def test_numpy_s_numbers_compile():
    activation = Activation("gpt_oss", numpy.float32(7), alpha=numpy.float64(1.5))
    layer = MoE(16, 8, 4, 2, scale=numpy.float64(2.5), groups=Groups(*numpy.array([2, 1])), activation=activation)
    x = torch.randn(3, 16)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    with pytest.raises(TypeError, match="clamp must be a number"):
        Activation("silu", torch.tensor(7.0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [(16,), (0, 3, 16), (1, 1, 16), (2, 3, 16), (2, 1, 3, 16)])
def test_inference_reshapes_as_training_does(mode, shape):
    layer, whole = MoE(16, 8, 4, 2), torch.randn(2, *shape)
    for x in (whole[1], torch.randn(*shape, 2)[..., 1], torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))):
        expected = layer(x)
        with mode():
            found = layer(x)
        assert torch.equal(found, expected) and found.is_contiguous() and not found._is_view()


def test_padding_gives_zeros_and_its_nans_reach_nothing():
    layer, x, real = make_layer(num_shared_experts=1, expert_bias=True), torch.randn(3, 5, H), MASK.bool()
    x[~real] = torch.nan
    found = output_and_gradients(layer, lambda x: layer(x, MASK), x)
    with torch.no_grad():
        assert torch.equal(layer(x, MASK), found["y"])
    for name in ("x", "y"):
        assert not found[name][~real].any()
        found[name] = found[name][real]
    torch.testing.assert_close(found, output_and_gradients(layer, layer, x[real]))


@pytest.mark.parametrize("shape", [(H,), (4, H), (2, 1, 3, H), (0, H), (2, 0, H), (0, 3, H)], ids=str)
def test_any_leading_shape(shape):
    layer, x = make_layer(num_shared_experts=1), torch.randn(shape, requires_grad=True)
    y, *losses, load = layer(x, return_losses=True)
    (y.sum() + sum(losses)).backward()
    assert torch.equal(y, layer(x.view(-1, H)).view(shape))
    assert load.sum() == layer.load.sum() == K * x.numel() // H
    assert all((loss > 0 if x.numel() else loss == 0) for loss in losses)
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_the_scale_applies_once_and_not_to_shared_experts():
    layer = MoE(128, 128, 1, 1, renormalize=True, scale=2.5, num_shared_experts=1)
    with torch.no_grad():
        for experts in (layer.experts, layer.shared):
            experts.w13.copy_(torch.eye(128).repeat(2, 1))
            experts.w2.copy_(torch.eye(128))
    torch.testing.assert_close(layer(torch.ones(3, 128)), torch.full((3, 128), 2.5587), atol=1e-4, rtol=0)


def test_ids_replace_the_routers_choice():
    layer, x = make_layer(), torch.randn(3, 5, H)
    ids = torch.tensor([4, 1], dtype=torch.uint8).expand(3, 5, K)
    assert layer(x, ids=ids, return_losses=True).tokens_per_expert.tolist() == [0, 15, 0, 0, 15, 0]


@pytest.mark.parametrize("train_router", [True, False])
def test_the_output_can_be_changed_in_place(train_router):
    layer, x = make_layer(), torch.randn(4, H)
    layer.router.requires_grad_(train_router)
    (expected,) = torch.autograd.grad(2 * layer(x).sum(), layer.experts.w2)
    torch.testing.assert_close(torch.autograd.grad(layer(x).mul_(2).sum(), layer.experts.w2)[0], expected)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_checkpointing_gives_the_same_bits(reentrant, autocast):
    layer, x = make_layer(num_shared_experts=1), torch.randn(3, 5, H)
    under_autocast = torch.autocast("cpu", enabled=autocast)
    found = output_and_gradients(layer, under_autocast(lambda x: checkpoint(layer, x, use_reentrant=reentrant)), x)
    torch.testing.assert_close(found, output_and_gradients(layer, under_autocast(layer), x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_equals_a_cast_layer_and_gives_fp32_gradients(dtype):
    layer, x = make_layer(router_bias=True), torch.randn(3, 5, H)
    cast = copy.deepcopy(layer).to(dtype)
    expected = output_and_gradients(cast, cast, x.to(dtype))
    with torch.autocast("cpu", dtype):
        found = output_and_gradients(layer, layer, x)
        assert all(loss.dtype == torch.float32 for loss in layer(x, return_losses=True)[1:4])
    assert torch.equal(found.pop("y"), expected["y"])
    for name, gradient in found.items():
        assert gradient.dtype == torch.float32
        assert torch.equal(gradient.to(dtype), expected[name])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MoE(H, WIDTH, E, E + 1), ValueError, "top_k"),
        (lambda: MoE(H, WIDTH, E, 1), ValueError, "renormalize must be given.*no gradient"),
        (lambda: MoE(H, WIDTH, E, K, bias_update_rate=-1), ValueError, "bias_update_rate"),
        (lambda: MoE(H, WIDTH, E, K, shared_intermediate_size=4), ValueError, "num_shared_experts"),
        (lambda: make_layer()(torch.ones(2, H + 1)), ValueError, "x must"),
        (lambda: make_layer()(torch.ones(5, 3, H), MASK), ValueError, "mask must have shape"),
        (lambda: make_layer()(torch.ones(3, 5, H), MASK.float()), TypeError, "mask must hold"),
        (lambda: make_layer()(torch.ones(2, H), ids=torch.ones(2, K + 1, dtype=torch.int8)), ValueError, "ids must"),
        (lambda: make_layer()(torch.ones(2, H), ids=torch.full((2, K), E)), ValueError, "ids"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
