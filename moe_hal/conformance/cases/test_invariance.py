"""What must not change a result: running again, the rest of the batch, the thread count, or an earlier call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from moe_hal import Groups, QuantizedWeight, align, aux_loss, combine, fused_experts, grouped_gemm, permute, route
from moe_hal.conformance.kit import compare, elementwise, inputs
from moe_hal.conformance.kit.bounds import assert_rows, assert_same_bits
from moe_hal.conformance.kit.inputs import LAYOUTS, Arguments, ints, normal
from moe_hal.conformance.kit.kernel_calls import AnyWeight
from moe_hal.conformance.kit.layer import layer_arguments, moe_layer
from moe_hal.conformance.kit.probes import zeroed
from moe_hal.conformance.kit.quantized import FORMATS, Maker, fp8, int4, int8, mxfp4, nvfp4
from moe_hal.conformance.kit.shapes import standard
from moe_hal.conformance.kit.subject import Operator, Subject, on_cpu
from moe_hal.conformance.kit.trees import map_tensors, named_tensors

WEIGHT_FORMS = ("dense", "transposed", *FORMATS)

# An operator, its arguments, and those of them that have a row for each token.
Batch = tuple[Operator, Arguments, tuple[str, ...]]


def routing(tokens: int, width: int, dtype: torch.dtype) -> Batch:
    options = {"top_k": 4, "bias": normal(width, scale=0.01), "groups": Groups(2, 1)}
    return route, {"logits": normal(tokens, width, dtype=dtype), **options}, ("logits",)


def combining(tokens: int, width: int, dtype: torch.dtype) -> Batch:
    return combine, inputs.combine_arguments(tokens, 5, width, dtype), ("slots", "weights")


def in_form(form: str, weight: Tensor) -> Tensor | QuantizedWeight:
    return FORMATS[form](*weight.shape) if form in FORMATS else LAYOUTS.get(form, Tensor.contiguous)(weight)


def unrounded_gemm(rows: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Rounding to 16 bits would hide nearly every change in the order of a sum."""
    return grouped_gemm(rows, weight, ints([len(rows)]).to(rows.device), out_dtype=torch.float32, **options)


def gemm(form: str, tokens: int, width: int, dtype: torch.dtype) -> Batch:
    weight = in_form(form, inputs.matrices(1, 37, width, dtype))
    return unrounded_gemm, {"rows": normal(tokens, width, dtype=dtype), "weight": weight}, ("rows",)


def experts_in_form(form: str, tokens: int, width: int, dtype: torch.dtype) -> Arguments:
    arguments = inputs.experts_arguments(tokens, 3, 3, width, width // 2, dtype, biases=True, dropped=0.1)
    return arguments | {name: in_form(form, arguments[name]) for name in ("w13", "w2")}


def experts(form: str, tokens: int, width: int, dtype: torch.dtype) -> Batch:
    arguments = experts_in_form(form, tokens, width, dtype)
    if form not in FORMATS:
        # Two large terms that cancel make the order of the sum show even in 16 bits.
        arguments["x"][:, [0, -1]] = 2**15
        arguments["w13"][:, :, -1] = -arguments["w13"][:, :, 0]
    return fused_experts, arguments, ("x", "weights", "ids")


def layer(tokens: int, width: int, dtype: torch.dtype) -> Batch:
    return moe_layer, layer_arguments(tokens, width, dtype), ("x",)


def rounding(batch: Callable[..., Batch], format: str, tokens: int, width: int, dtype: torch.dtype) -> Batch:
    operator, arguments, per_token = batch(format, tokens, width, dtype)
    return operator, arguments | {"quantize_activations": True}, per_token


def with_outliers(format: str, tokens: int, width: int, dtype: torch.dtype) -> Batch:
    """A kernel may need other arithmetic for these rows, and must not let that spread to their neighbours."""
    operator, arguments, per_token = gemm(format, tokens, width, dtype)
    arguments["rows"][::3, 5] = 1e4
    return operator, arguments | {"weight": zeroed(arguments["weight"], torch.arange(width) == 5)}, per_token


BATCHES: dict[str, Callable[[int, int, torch.dtype], Batch]] = {
    "route": routing,
    "combine": combining,
    **{f"gemm_{form}": partial(gemm, form) for form in WEIGHT_FORMS},
    **{f"experts_{form}": partial(experts, form) for form in WEIGHT_FORMS},
    "layer": layer,
    **{f"rounded_gemm_{format}": partial(rounding, gemm, format) for format in FORMATS},
    **{f"rounded_experts_{format}": partial(rounding, experts, format) for format in FORMATS},
    **{f"outliers_{format}": partial(with_outliers, format) for format in FORMATS},
}


@pytest.fixture
def invariant(subject: Subject) -> Subject:
    if not subject.backend.kernels.batch_invariant:
        pytest.skip("the backend does not declare itself batch-invariant")
    subject.repeats = False
    return subject


@pytest.fixture
def restored_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("tokens", "width"), [(35, 64), standard(700, 576)])
@pytest.mark.parametrize("name", BATCHES)
def test_batch_invariance(invariant: Subject, name: str, tokens: int, width: int, dtype: torch.dtype) -> None:
    operator, arguments, per_token = BATCHES[name](tokens, width, dtype)
    whole = invariant.run(operator, **arguments)
    for count in [count for count in (1, 5, 40, 200) if count < tokens]:
        some = torch.randperm(tokens)[:count]
        part = invariant.run(operator, **arguments | {key: arguments[key][some] for key in per_token})
        same_tokens = {key: tensor[some] for key, tensor in named_tensors(whole).items()}
        assert_same_bits(part, same_tokens, f"a batch of {count} and one of {tokens}")


# Each has a depth that ends in a short or odd part. The longest have more than 64 groups.
DEEP_WEIGHTS: dict[str, tuple[Maker, int]] = {
    "fp8-row": (partial(fp8, grid=(-1, 1)), 333),
    "fp8-block": (partial(fp8, block=(16, 128)), 688),
    "fp8-narrow": (partial(fp8, block=(1, 16), scale_dtype=torch.float16), 1064),
    "fp8-wide": (partial(fp8, block=(24, 768)), 1600),
    "int4-32": (partial(int4, scale_dtype=torch.bfloat16), 2144),
    "int4-256": (partial(int4, group=256, zeros=True), 768),
    "int4-row": (partial(int4, group=None, zeros=True), 70),
    "mxfp4": (mxfp4, 736),
    "int8-32": (int8, 2144),
    "int8-128": (partial(int8, group=128), 384),
    "int8-row": (partial(int8, group=None), 333),
    "nvfp4": (nvfp4, 1120),
    "nvfp4-odd": (nvfp4, 1072),
}


def check_short_runs(subject: Subject, one: AnyWeight, dtype: torch.dtype, rounding: bool) -> None:
    """Kernels for decoding are often built for each row count, and only for a whole number of column tiles."""
    lengths, rows = [20, *range(1, 14)], normal(20, one.shape[2], dtype=dtype)
    weight = map_tensors(lambda _, tensor: tensor.repeat_interleave(len(lengths), dim=0), one)
    sources = torch.cat([torch.arange(length) for length in lengths])
    arguments = {"rows": rows[sources], "weight": weight, "offsets": ints(lengths).cumsum(0)}
    sums = subject.run(grouped_gemm, **arguments, out_dtype=torch.float32, quantize_activations=rounding)
    if rounding:
        elementwise.check_sums(sums[None, :20], rows[None], one, quantize_activations=True)
    else:
        assert_rows(sums, subject.oracle(grouped_gemm, **arguments), dtype, "the sums")
    assert_same_bits(sums, sums[sources], "runs of 1 to 13 rows and one of 20")


@pytest.mark.parametrize("form", ["dense", *DEEP_WEIGHTS])
def test_every_short_run_gives_the_bits_of_a_long_one(invariant: Subject, form: str, dtype: torch.dtype) -> None:
    make, depth = DEEP_WEIGHTS.get(form, (partial(inputs.matrices, dtype=dtype), 416))
    check_short_runs(invariant, make(1, 32, depth), dtype, rounding=False)


@pytest.mark.parametrize("form", DEEP_WEIGHTS)
def test_every_short_rounded_run_gives_the_bits_of_a_long_one(
    invariant: Subject, form: str, dtype: torch.dtype
) -> None:
    make, depth = DEEP_WEIGHTS[form]
    weight = make(1, 32, depth)
    invariant.require_rounding(weight.format)
    check_short_runs(invariant, weight, dtype, rounding=True)


@pytest.mark.standard
@pytest.mark.usefixtures("restored_threads")
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("name", BATCHES)
def test_thread_invariance(invariant: Subject, name: str, tokens: int, dtype: torch.dtype) -> None:
    operator, arguments, _ = BATCHES[name](tokens, 576, dtype)
    torch.set_num_threads(1)
    alone = invariant.run(operator, **arguments)
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert_same_bits(invariant.run(operator, **arguments), alone, f"runs on {threads} threads and on 1")


@pytest.mark.parametrize("tokens", [24, standard(3000)])
def test_runs_repeat_bit_for_bit(subject: Subject, tokens: int, dtype: torch.dtype) -> None:
    """Many routes meet in each sum here, so any order that is left to a race shows."""
    subject.repeats = True
    arguments = inputs.experts_arguments(tokens, 3, 3, 40, 24, dtype, biases=True)
    x, ids, logits = arguments["x"], arguments["ids"], normal(tokens, 40, dtype=dtype)
    subject.run(route, logits=logits, top_k=3)
    subject.run(align, ids=ids, num_experts=3, block_size=16)
    rows, _, slots = subject.run(permute, x=x, ids=ids, num_experts=3)
    subject.run(combine, rows=rows, slots=slots, weights=arguments["weights"])
    subject.run(aux_loss, probs=logits.softmax(1), tokens_per_expert=torch.randint(0, 99, (40,)), top_k=3)
    subject.run(fused_experts, **arguments)
    subject.run(compare.gradients(fused_experts, "x", "w13", "w2", "weights", "b13", "b2"), **arguments, upstream=x)


@pytest.mark.parametrize("form", WEIGHT_FORMS)
def test_weights_are_read_in_place(subject: Subject, form: str, dtype: torch.dtype) -> None:
    """The second values arrive at the same addresses and with no version bump, so any kept copy would be stale."""
    first, second = (experts_in_form(form, 5, 64, dtype) for _ in range(2))
    placed, updates = subject.place(first), named_tensors(second)
    for values in (first, second):
        for operator in (fused_experts, first_gemm):
            result = on_cpu(operator(**placed, device=subject.name))
            assert_rows(result, subject.oracle(operator, **values), dtype, "the result for the current weights")
        map_tensors(lambda name, tensor: tensor.data.copy_(updates[name]), placed)


def first_gemm(x: Tensor, w13: Tensor, device: str, **_: object) -> Tensor:
    return grouped_gemm(x, w13, ints([1, 1, len(x)]).to(x.device), device=device)
