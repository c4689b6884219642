"""Adapters beside torch's tools, and their checks. Their arithmetic on each backend is in the conformance suite."""

import dataclasses
import io
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_hal import Activation, Lora, fused_experts, get_backend, quantize
from moe_hal.backend import BackendSpec
from moe_hal.backend.selection import temporary_backend
from moe_hal.conformance.kit import inputs
from moe_hal.ops.experts_in_steps import experts_in_steps
from moe_hal.options import ACTIVATIONS
from moe_hal.reference.formulas import activate
from moe_hal.weights.lora import for_runs

T, E, K, H, I = 7, 5, 2, 64, 32  # noqa: E741
FLOATS = "x", "w13", "w2", "weights", "b13", "b2"


def peft_lora(experts, rows, columns, rank, dtype=torch.float32, transposed=False):
    """Views of two `Linear` weights, as PEFT reads them."""
    if transposed:
        a, b, scale = peft_lora(experts, columns, rows, rank, dtype)
        return Lora(b.mT, a.mT, scale)
    a, b = torch.randn(experts * rank, columns, dtype=dtype) / 8, torch.randn(rows, rank * experts, dtype=dtype) / 2
    return Lora(a.view(experts, rank, columns), b.view(rows, rank, experts).permute(2, 0, 1), 0.5)


def example(tokens=T, dtype=torch.float32, ranks=(4, 3), transposed=False, **options):
    torch.manual_seed(0)
    arguments = inputs.experts_arguments(tokens, E, K, H, I, dtype, biases=True, dropped=0.1, **options)
    wide = torch.promote_types(dtype, torch.float32)
    for name, rank in zip(("13", "2"), ranks, strict=True):
        arguments[f"lora{name}"] = (
            None if rank is None else peft_lora(*arguments[f"w{name}"].shape, rank, wide, transposed)
        )
    return arguments


def merged(lora13, lora2, w13, w2, **rest):
    w13, w2 = (w if lora is None else w + lora.scale * lora.b @ lora.a for w, lora in ((w13, lora13), (w2, lora2)))
    return fused_experts(w13=w13, w2=w2, **rest)


def factors(arguments):
    return [factor for name in ("lora13", "lora2") for factor in (arguments[name] or ())[:2]]


def with_gradients(function, arguments, leaves=None):
    leaves = leaves or [*(arguments[name] for name in FLOATS), *factors(arguments)]
    for leaf in leaves:
        leaf.requires_grad_()
    y = function(**arguments)
    return y, *torch.autograd.grad(y, leaves, torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view_as(y))


def assert_as_merged(function, arguments, leaves=None):
    got, expected = (with_gradients(each, arguments, leaves) for each in (function, merged))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "activation", [*map(Activation, ACTIVATIONS), Activation("gpt_oss", clamp=1.5, interleaved=True, beta=2)]
)
def test_every_activation_and_gradient_matches_merged_weights(activation):
    assert_as_merged(fused_experts, example(activation=activation, local=3, transposed=activation.interleaved))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    "options", [{"tokens": 0}, {"tokens": 1}, {"local": 0}, {"ranks": (None, 1)}, {"ranks": (99, None)}], ids=str
)
def test_edges_match_merged_weights(options, device):
    assert_as_merged(fused_experts, example(**options) | {"device": device})


@pytest.mark.parametrize("ranks", [(0, 2), (0, 0)])
def test_rank_zero_adds_nothing(ranks):
    assert_as_merged(fused_experts, example(ranks=ranks))


def test_float64_on_the_reference():
    arguments = example(dtype=torch.float64) | {"device": "reference"}
    got, expected = (with_gradients(each, arguments) for each in (fused_experts, merged))
    torch.testing.assert_close(got, expected, rtol=1e-7, atol=1e-12)


def test_float64_factors_serve_narrower_input():
    arguments = example()
    wide = Lora(*(factor.double() for factor in arguments["lora2"][:2]), 0.5)
    torch.testing.assert_close(fused_experts(**arguments | {"lora2": wide}), fused_experts(**arguments))


@pytest.mark.parametrize("place", range(4))
def test_one_factor_alone_can_learn(place):
    arguments = example()
    assert_as_merged(fused_experts, arguments, [factors(arguments)[place]])


def test_one_tensor_can_serve_as_two_factors():
    arguments = example(ranks=(4, 4))
    arguments["lora2"] = arguments["lora2"]._replace(b=arguments["lora13"].b)
    assert_as_merged(fused_experts, arguments)


def test_gradients_over_quantised_weights_match_the_dequantised():
    arguments = example()
    codes = {name: quantize(arguments[name], "int4", group_size=32) for name in ("w13", "w2")}
    arguments |= {name: weight.dequantize(torch.float32) for name, weight in codes.items()}
    leaves = [arguments["x"], arguments["weights"], *factors(arguments)]
    assert_as_merged(lambda **given: fused_experts(**given | codes), arguments, leaves)


@pytest.mark.parametrize("tokens", [1, T])
def test_a_custom_activation_takes_adapters(tokens):
    def in_steps(activation, **given):
        return experts_in_steps(**given, activation=lambda rows: activate(rows, Activation(activation)))

    arguments = example(tokens, local=4)
    torch.testing.assert_close(in_steps(**arguments), merged(**arguments), rtol=1e-4, atol=1e-4)
    assert_as_merged(in_steps, arguments)


def test_few_rows_copy_only_their_experts_factors():
    a, b, offsets = for_runs(peft_lora(64, 8, 8, 2), torch.tensor([0] * 9 + [2] * 55).int(), 3, torch.bfloat16)
    assert (len(a), len(b), offsets.tolist()) == (3, 3, [1, 2, 2])


@pytest.mark.parametrize("dtype", inputs.FLOAT_DTYPES)
def test_the_cpu_gives_the_same_bits_for_any_layout_batch_and_thread_count(dtype):
    arguments, threads = inputs.experts_arguments(50, 19, 3, 150, 77, torch.float32), torch.get_num_threads()
    loras = {f"lora{name}": peft_lora(*arguments[f"w{name}"].shape, 11, dtype) for name in ("13", "2")}
    expected = fused_experts(**arguments, **loras)
    try:
        torch.set_num_threads(1)
        for lay_out in (torch.Tensor.contiguous, *inputs.LAYOUTS.values()):
            moved = {name: Lora(lay_out(a), lay_out(b), scale) for name, (a, b, scale) in loras.items()}
            for count in (1, 6, 50):
                some = {name: arguments[name][:count] for name in ("x", "weights", "ids")}
                assert torch.equal(fused_experts(**arguments | some, **moved), expected[:count])
    finally:
        torch.set_num_threads(threads)


def test_the_composition_is_as_batch_invariant_as_its_kernels():
    kernels = dataclasses.replace(get_backend("cpu").kernels, fused_lora_experts=None)
    with temporary_backend(BackendSpec(name="unfused", contract_version=1, device_type="cpu", load=lambda: kernels)):
        arguments = example(tokens=23) | {"device": "unfused"}
        whole = fused_experts(**arguments)
        for token in range(23):
            one = {name: arguments[name][token : token + 1] for name in ("x", "weights", "ids")}
            assert torch.equal(fused_experts(**arguments | one)[0], whole[token])
    torch.testing.assert_close(whole, merged(**arguments | {"device": None}), rtol=1e-4, atol=1e-4)


def test_each_chunk_of_tokens_packs_its_own_experts():
    """A wide expert fills one of the CPU's chunks with 2,048 tokens."""
    arguments = inputs.experts_arguments(2100, 3, 2, 8, 4096, torch.float32, activation="relu2")
    arguments["ids"] = torch.tensor([[0, 1], [2, 1]]).repeat_interleave(1050, 0)
    arguments |= {"lora13": peft_lora(3, 4096, 8, 2), "lora2": peft_lora(3, 8, 4096, 2, transposed=True)}
    torch.testing.assert_close(fused_experts(**arguments), merged(**arguments), rtol=1e-3, atol=1e-3)


def test_an_update_in_place_is_seen_at_once():
    arguments = example(tokens=1)
    fused_experts(**arguments)
    for factor in factors(arguments):
        factor.data.mul_(2)
    torch.testing.assert_close(fused_experts(**arguments), merged(**arguments), rtol=1e-4, atol=1e-4)


def test_autocast_leaves_the_factors_and_their_gradients_in_fp32():
    arguments = example()
    with torch.autocast("cpu", torch.bfloat16):
        y, *grads = with_gradients(fused_experts, arguments, factors(arguments))
    narrow = arguments | {name: arguments[name].bfloat16() for name in ("x", "w13", "w2")}
    expected = with_gradients(fused_experts, narrow, factors(arguments))
    torch.testing.assert_close((y, *grads), expected, rtol=0, atol=0)
    assert (y.dtype, grads[0].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    arguments = example()
    x, leaves = arguments.pop("x").requires_grad_(), [each.requires_grad_() for each in factors(arguments)]
    checkpoint(lambda x: fused_experts(x, **arguments), x, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(fused_experts(x, **arguments).sum(), [x, *leaves])
    torch.testing.assert_close([leaf.grad for leaf in (x, *leaves)], list(expected), rtol=0, atol=0)


def test_backward_keeps_only_the_preactivation_and_makes_nothing_of_a_weights_size():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            made.extend(each.numel() for each in (result if isinstance(result, tuple) else (result,)))
            return result

    arguments, made, kept = example(activation="relu2"), [], []
    given = [each for each in (*arguments.values(), *factors(arguments)) if isinstance(each, torch.Tensor)]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        leaves = [each.requires_grad_() for each in (arguments["x"], *factors(arguments))]
        y = fused_experts(**arguments)
    with Sizes():
        torch.autograd.grad(y, leaves, y.detach())
    addresses = {each.data_ptr() for each in given}
    assert [each.shape for each in kept if each.data_ptr() not in addresses] == [(T * K, I)]
    assert max(made) < E * H * I / 4


def test_flops():
    arguments = example()
    with FlopCounterMode(display=False) as forward:
        fused_experts(**arguments | {"lora2": None})
    with FlopCounterMode(display=False) as both:
        with_gradients(fused_experts, arguments, [arguments["x"], *factors(arguments)])
    frozen, first, second = (2 * T * K * each for each in (3 * H * I, 4 * (H + 2 * I), 3 * (I + H)))
    assert forward.get_total_flops() == frozen + first
    again = 2 * T * K * (4 * H + 3 * I)  # The products with `a` are not kept.
    assert both.get_total_flops() == 2 * frozen + 3 * (first + second) + again


def test_it_compiles_whole_for_any_token_count():
    compiled = torch.compile(fused_experts, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (T, 2):
        assert_as_merged(compiled, example(tokens))


def test_a_program_exported_for_inference_can_be_saved_and_trained():
    class Model(torch.nn.Module):
        def forward(self, x, w13, w2, weights, ids, b13, b2, lora13, lora2):
            return fused_experts(x, w13, w2, weights, ids, b13=b13, b2=b2, lora13=lora13, lora2=lora2)

    arguments, file = example(), io.BytesIO()
    del arguments["activation"], arguments["expert_map"]
    program = torch.export.export(Model(), (), arguments)
    program.example_inputs = None
    torch.export.save(program, file)
    assert_as_merged(torch.export.load(io.BytesIO(file.getvalue())).module(), arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda lora: tuple(lora), TypeError, r"must be a moe_hal.Lora\(a, b, scale\), but is tuple"),
        (lambda lora: Lora(None, None), TypeError, r"\.a must be a tensor"),
        (lambda lora: lora._replace(b=None), TypeError, r"\.b must be a tensor"),
        (lambda lora: lora._replace(a=lora.a.flatten(0, 1)), ValueError, r"\.a must have shape \[E, r, [HI]\]"),
        (lambda lora: lora._replace(a=lora.a[1:]), ValueError, r"\.a must have shape .* here \[5, any, "),
        (lambda lora: lora._replace(a=lora.a[:, 1:]), ValueError, r"\.b must have shape \[E, (2I|H), r\]"),
        (lambda lora: lora._replace(b=lora.b.mT), ValueError, r"\.b must have shape"),
        (lambda lora: lora._replace(b=lora.b.int()), TypeError, r"\.b must be float32"),
        (lambda lora: lora._replace(a=lora.a.to("meta")), ValueError, r"\.a is on meta"),
        (lambda lora: lora._replace(scale=torch.ones(())), TypeError, r"\.scale must be a number"),
        (lambda lora: lora._replace(scale=math.nan), ValueError, r"\.scale must be finite"),
    ],
)
@pytest.mark.parametrize("name", ["lora13", "lora2"])
def test_a_bad_adapter_is_named(name, change, error, message):
    arguments = example()
    fused_experts(**arguments)
    with pytest.raises(error, match=f"^{name} ?{message}"):
        fused_experts(**arguments | {name: change(arguments[name])})
