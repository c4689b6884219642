"""Quantised experts in `MoE`: running, moving, casting, storing and compiling."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_hal import Fp8Weight, Int4Weight, MoE, fused_experts, quantize, route


def layer(seed=0, hidden=64, width=96, **options):
    torch.manual_seed(seed)
    return MoE(hidden, width, 3, 2, **options)


def block_fp8(experts):
    """Blocks that restart at the gate and up boundary, which the scale's shape cannot show, in transposed codes."""
    codes = [torch.randn(3, *shape).to(torch.float8_e4m3fn).mT for shape in ((64, 192), (96, 64))]
    w13 = Fp8Weight(codes[0], torch.rand(3, 2, 1) / 8, (128, 128), 2)
    experts.set_weights(w13, Fp8Weight(codes[1], torch.rand(3).half() / 8))


RECIPES = {
    "fp8": lambda experts: experts.quantize("fp8"),
    "block-fp8": block_fp8,
    "int4": lambda experts: experts.quantize("int4"),
    "int4-zero-points": lambda experts: experts.quantize("int4", zero_points=True),
    "mxfp4": lambda experts: experts.quantize("mxfp4"),
    "int8": lambda experts: experts.quantize("int8"),
    "nvfp4": lambda experts: experts.quantize("nvfp4"),
}
X = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=RECIPES)
def quantized(request):
    result = layer(expert_bias=True)
    RECIPES[request.param](result.experts)
    return result


def stored(module):
    """The quantised weights' entries, with their types and values."""
    entries = module.experts.state_dict().items()
    return {key: (tensor.dtype, tensor.tolist()) for key, tensor in entries if key.startswith("w")}


def test_runs_and_trains_the_router_as_its_dequantised_twin(quantized):
    twin = copy.deepcopy(quantized)
    twin.experts.dequantize()
    results = []
    for module in (quantized, twin):
        x = X.clone().requires_grad_()
        y = module(x)
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, module.router.weight, module.experts.b13))))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert [name for name, _ in quantized.experts.named_parameters()] == ["b13", "b2"]


def test_frees_the_float_weights():
    module = layer()
    original = weakref.ref(module.experts.w13)
    module.experts.quantize("int4")
    assert original() is None


def test_a_failure_changes_nothing():
    module = layer()
    with pytest.raises(ValueError, match="rows of 96"):
        module.experts.quantize("int4", group_size=64)
    with pytest.raises(ValueError, match=r"w2 must have shape \[E, H, I\], here \[3, 64, 96\]"):
        module.experts.set_weights(quantize(module.experts.w13, "fp8"), quantize(module.experts.w2.mT, "fp8"))
    with pytest.raises(TypeError, match="w13 must be a float tensor"):
        module.experts.set_weights(module.experts.w13.to(torch.float8_e4m3fn), module.experts.w2)
    assert torch.equal(module(X), layer()(X))


def test_is_not_rounded_twice(quantized):
    with pytest.raises(ValueError, match="quantised already"):
        quantized.experts.quantize("int4")


def test_casts_pass_codes_and_scales_by(quantized):
    before, expected = stored(quantized), quantized(X)
    quantized.double().type(torch.float32).to("cpu", torch.float64).float()
    assert torch.equal(quantized(X), expected)
    quantized.half().to(torch.bfloat16)
    assert stored(quantized) == before
    assert quantized(X.bfloat16()).dtype == torch.bfloat16


def test_moves_with_the_layer(quantized):
    state, expected = copy.deepcopy(quantized.state_dict()), quantized(X)
    quantized.to("meta")
    assert all(tensor.is_meta for tensor in quantized.state_dict().values())
    quantized.to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(quantized(X), expected)


@pytest.mark.parametrize("target", ["fresh", "meta", *RECIPES])
def test_loads_from_safetensors_into_any_layer_of_its_shape(quantized, target, tmp_path):
    save_file(quantized.state_dict(), tmp_path / "layer.safetensors")
    other = layer(1, expert_bias=True, device="meta" if target == "meta" else None)
    RECIPES.get(target, id)(other.experts)
    other.load_state_dict(load_file(tmp_path / "layer.safetensors"), assign=target == "meta")
    assert stored(other) == stored(quantized)
    torch.testing.assert_close(other(X), quantized(X))


def test_loading_copies_and_keeps_addresses(quantized):
    other = layer(1, expert_bias=True)
    other.load_state_dict(quantized.state_dict())
    address = other.experts.w13.codes.data_ptr()
    other.load_state_dict(quantized.state_dict())
    assert other.experts.w13.codes.data_ptr() == address != quantized.experts.w13.codes.data_ptr()


def test_a_float_checkpoint_makes_the_layer_dense_again(quantized):
    dense = layer(1, expert_bias=True)
    quantized.load_state_dict(dense.state_dict())
    assert torch.equal(quantized(X), dense(X))
    assert quantized.experts.w13.requires_grad


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("w2.scale", None),
        ("w2.codes", torch.ones(3, 64, 16).byte()),
        ("b2", torch.ones(3, 5)),
        ("b2", torch.ones(3, 64, device="meta")),
        ("b13", "text"),
    ],
)
def test_a_refused_load_leaves_the_experts_as_they_were(quantized, key, tensor):
    module, state = layer(1, expert_bias=True), quantized.experts.state_dict() | {key: tensor}
    with pytest.raises((TypeError, ValueError), match=key.split(".")[0]):
        module.experts.load_state_dict({key: tensor for key, tensor in state.items() if tensor is not None})
    assert torch.equal(module(X), layer(1, expert_bias=True)(X))


def test_a_refused_float_checkpoint_leaves_the_experts_quantised(quantized):
    before = stored(quantized)
    with pytest.raises(ValueError, match="w2 must have shape"):
        quantized.experts.load_state_dict(layer(expert_bias=True).experts.state_dict() | {"w2": torch.ones(3, 2, 2)})
    assert stored(quantized) == before


BACK_TO_FLOATS = {
    "dequantize": lambda module: module.experts.dequantize(),
    "load": lambda module: module.load_state_dict(layer().state_dict()),
    "set_weights": lambda module: module.experts.set_weights(*layer().experts.parameters()),
}


@pytest.mark.parametrize("way", BACK_TO_FLOATS)
@pytest.mark.parametrize("cast_later", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_floats_come_back_in_the_layers_type_and_as_frozen_as_they_were(way, cast_later, trainable):
    module = layer(dtype=None if cast_later else torch.bfloat16).requires_grad_(trainable)
    module.experts.quantize("int4")
    BACK_TO_FLOATS[way](module.bfloat16() if cast_later else module)
    assert [(p.dtype, p.requires_grad) for p in module.parameters()] == [(torch.bfloat16, trainable)] * 3
    assert module(X.bfloat16()).dtype == torch.bfloat16


def test_set_weights_keeps_each_weight_frozen_or_not():
    experts = layer().experts
    experts.w13.requires_grad_(False)
    experts.set_weights(experts.w13.data, experts.w2.data)
    assert (experts.w13.requires_grad, experts.w2.requires_grad) == (False, True)


def test_moving_and_loading_under_inference_mode_leave_ordinary_tensors(quantized):
    fresh, dense = layer(1, expert_bias=True), copy.deepcopy(quantized)
    state = copy.deepcopy(fresh.state_dict())
    with torch.inference_mode():
        quantized.to("cpu").float()
        fresh.load_state_dict(quantized.state_dict())
        dense.load_state_dict(state)
    for module in (quantized, fresh, dense):
        assert not any(tensor.is_inference() for tensor in (*module.parameters(), *module.buffers()))
        module(X).sum().backward()


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "block-fp8"])
def test_quantising_ignores_the_default_device(recipe):
    module, twin = layer(), layer()
    with torch.device("meta"):
        RECIPES[recipe](module.experts)
    RECIPES[recipe](twin.experts)
    assert stored(module) == stored(twin)


def test_compiles_to_one_graph(quantized):
    torch.compiler.reset()
    compiled = torch.compile(quantized, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        results = [module(X[:3].clone()) for module in (compiled, quantized)]
    gradients = [torch.autograd.grad(y.sum(), quantized.router.weight) for y in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*gradients)


def test_exports(quantized):
    torch.testing.assert_close(torch.export.export(quantized, (X,)).module()(X), quantized(X))


def test_inductor_with_mixed_formats_and_a_shared_expert():
    module = layer(num_shared_experts=1)
    block_fp8(module.experts)
    w2 = quantize(module.shared.w2, "int4")
    module.shared.set_weights(quantize(module.shared.w13, "mxfp4"), Int4Weight(w2.packed, w2.scale.float()))
    torch.compiler.reset()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(module, fullgraph=True)(X), module(X))


def rounding_layer(**options):
    """On the reference, which always uses the permission."""
    result = layer(device="reference", num_shared_experts=1, quantize_activations=True, **options)
    result.experts.quantize("int4")
    result.shared.quantize("fp8")
    return result


@pytest.mark.parametrize("activation", ["silu", torch.nn.SiLU()], ids=["fused", "in_steps"])
@pytest.mark.parametrize("allowed", [True, False])
def test_quantize_activations_reaches_routed_and_shared_experts_and_not_the_router(activation, allowed):
    module = rounding_layer(activation=activation)
    assert module.quantize_activations is True
    module(X)
    module.quantize_activations = allowed
    assert module.quantize_activations is allowed
    assert repr(module).count("quantize_activations=True") == 2 * allowed

    def run(part, *routing):
        return fused_experts(X, part.local("w13"), part.local("w2"), *routing, **options)

    options = {"quantize_activations": allowed, "device": "reference"}
    routed = run(module.experts, *route(X @ module.router.weight.T, 2))
    torch.testing.assert_close(module(X), routed + run(module.shared, torch.ones(5, 1), torch.zeros(5, 1).int()))


def test_compiled_exported_and_pickled_layers_keep_quantize_activations():
    module = rounding_layer().eval()
    compiled, expected = torch.compile(module, backend="aot_eager", fullgraph=True), module(X)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (X,)), file)
    for twin in (compiled, torch.export.load(file).module(), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(X), expected)
    module.quantize_activations = False
    assert torch.equal(compiled(X), module(X)) and not torch.equal(module(X), expected)


def test_a_layer_pickled_without_quantize_activations_keeps_floats():
    module = rounding_layer()
    module.quantize_activations = False
    expected = module(X)
    for part in module.modules():
        vars(part).pop("quantize_activations", None)
    loaded = pickle.loads(pickle.dumps(module))
    assert loaded.quantize_activations is False and torch.equal(loaded(X), expected)


def test_quantize_activations_must_be_a_bool():
    with pytest.raises(TypeError, match="quantize_activations must be True or False, but is 'int8'"):
        layer(quantize_activations="int8")
    with pytest.raises(TypeError, match="quantize_activations must be True or False, but is 'no'"):
        layer().quantize_activations = "no"
