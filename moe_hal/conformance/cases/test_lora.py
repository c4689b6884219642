"""`fused_experts` with adapters. The oracle merges them into float64 weights, and so shares no code with them."""

from typing import Any

import pytest
import torch
from torch import Tensor

from moe_hal import Lora, fused_experts
from moe_hal.conformance.kit import compare, inputs, quantized
from moe_hal.conformance.kit.bounds import assert_equal, assert_rows, assert_same_bits
from moe_hal.conformance.kit.compare import gradients
from moe_hal.conformance.kit.inputs import LAYOUTS, Arguments, dtype_name, ints, normal
from moe_hal.conformance.kit.shapes import ACTIVATIONS, named, standard
from moe_hal.conformance.kit.subject import Subject

FACTORS = "a13", "up13", "a2", "up2"
SCALES = 0.75, -1.5

# T, E, K, H, I and the two ranks.
SHAPES = {
    "decode": (1, 8, 3, 64, 32, 16, 8),
    "ragged": (11, 3, 2, 35, 19, 5, 3),
    "first_only": (3, 2, 2, 24, 20, 1, 0),
    "second_only": (3, 2, 2, 24, 20, 0, 2),
    "rank_above_width": standard(5, 2, 2, 24, 20, 70, 133),
    "few_rows_of_many_experts": standard(7, 40, 3, 300, 133, 9, 17),
    "many_tiles": standard(301, 19, 3, 391, 277, 16, 33),
}


def adapted(*, device: str, **arguments: Any) -> Tensor:
    """`fused_experts` with the factors as plain arguments, so that they can be differentiated by name."""
    for name, scale in zip(("13", "2"), SCALES, strict=True):
        a, b, weight = arguments.pop(f"a{name}"), arguments.pop(f"up{name}"), arguments[f"w{name}"]
        if a is not None and arguments["x"].dtype == torch.float64:
            dense = weight if isinstance(weight, Tensor) else weight.dequantize(torch.float64)
            arguments[f"w{name}"] = dense + scale * b @ a
        elif a is not None:
            arguments[f"lora{name}"] = Lora(a, b, scale)
    return fused_experts(**arguments, device=device)


def with_factors(arguments: Arguments, ranks: tuple[int, int] = (4, 3), dtype: Any = torch.float32) -> Arguments:
    """Updates as large as the weights, laid out as PEFT stores them: the expert is the fastest axis of b."""
    for name, rank in zip(("13", "2"), ranks, strict=True):
        experts, rows, columns = arguments[f"w{name}"].shape
        b = normal(rows, rank, experts, dtype=dtype, scale=max(rank, 1) ** -0.5).permute(2, 0, 1)
        factors = (inputs.matrices(experts, rank, columns, dtype), b) if rank else (None, None)
        arguments[f"a{name}"], arguments[f"up{name}"] = factors
    return arguments


@pytest.mark.parametrize(("tokens", "experts", "top_k", "hidden", "width", "rank13", "rank2"), named(SHAPES))
def test_lora_shapes(
    subject: Subject,
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    rank13: int,
    rank2: int,
    dtype: torch.dtype,
) -> None:
    arguments = inputs.experts_arguments(tokens, experts, top_k, hidden, width, dtype)
    compare.by_rows(subject, adapted, **with_factors(arguments, (rank13, rank2)))


@pytest.mark.parametrize("activation", ["gpt_oss", "relu2"])
def test_lora_activations(subject: Subject, activation: str) -> None:
    options: Arguments = {"activation": ACTIVATIONS[activation], "biases": True, "dropped": 0.2, "local": 2}
    compare.by_rows(
        subject, adapted, **with_factors(inputs.experts_arguments(5, 3, 2, 24, 20, torch.float32, **options))
    )


@pytest.mark.parametrize("tokens", [1, standard(30)])
@pytest.mark.parametrize(
    ("layout", "factor_dtype"),
    [
        ("transposed", torch.bfloat16),
        ("reversed_axes", torch.float16),
        standard("unaligned", torch.float32),
        standard("every_other", torch.bfloat16),
    ],
    ids=lambda value: dtype_name(value) if isinstance(value, torch.dtype) else None,
)
def test_lora_strides_and_types(subject: Subject, layout: str, factor_dtype: torch.dtype, tokens: int) -> None:
    arguments = with_factors(inputs.experts_arguments(tokens, 5, 2, 37, 21, torch.bfloat16), (9, 2), factor_dtype)
    compare.by_rows(subject, adapted, **arguments | {name: LAYOUTS[layout](arguments[name]) for name in FACTORS})


@pytest.mark.parametrize("format", quantized.FORMATS)
def test_lora_over_quantized_weights(subject: Subject, format: str, dtype: torch.dtype) -> None:
    make = quantized.FORMATS[format]
    arguments = inputs.experts_arguments(2, 2, 1, 32, 32, dtype) | {"w13": make(2, 64, 32), "w2": make(2, 32, 32)}
    compare.by_rows(subject, adapted, **with_factors(arguments))


def test_lora_never_gets_rounded_rows(subject: Subject) -> None:
    """The weights are zeros, so that all of the result comes through the adapters."""
    arguments = inputs.experts_arguments(2, 2, 1, 32, 32, torch.float16)
    for name, rows in (("w13", 64), ("w2", 32)):
        arguments[name] = quantized.int4(2, rows, 32)
        arguments[name].packed.fill_(0x88)
    compare.by_rows(subject, adapted, **with_factors(arguments), quantize_activations=True)


def test_lora_gradient(subject: Subject, dtype: torch.dtype) -> None:
    arguments = with_factors(inputs.experts_arguments(12, 3, 2, 24, 20, dtype, biases=True, dropped=0.1), (8, 5))
    operator = gradients(adapted, "x", "weights", "b13", "b2", *FACTORS)
    compare.by_rows(subject, operator, **arguments, upstream=normal(12, 24, dtype=dtype))


def test_lora_of_dropped_routes_and_idle_experts_is_never_read(subject: Subject) -> None:
    arguments = with_factors(inputs.experts_arguments(2, 5, 2, 24, 20, torch.float32))
    arguments["ids"] = ints([[-1, -1], [3, 1]])
    expected = subject.oracle(adapted, **arguments)
    arguments["x"][0] = torch.nan
    for name in FACTORS:
        arguments[name][::2] = torch.nan
    assert_rows(subject.run(adapted, **arguments), expected, torch.float32)
    grads = subject.run(gradients(adapted, *FACTORS), **arguments, upstream=normal(2, 24))
    for name, grad in grads.items():
        assert_equal(grad[::2], 0, name)
        assert_equal(grad.isfinite(), True, f"finite {name}")


def test_lora_refuses_a_bad_id(subject: Subject) -> None:
    arguments = inputs.experts_arguments(1, 3, 2, 24, 20, torch.float32) | {"ids": ints([[0, 3]])}
    subject.rejects(fused_experts, "ids", **arguments, lora2=Lora(normal(3, 2, 20), normal(3, 24, 2)))


def test_lora_is_batch_invariant(subject: Subject, dtype: torch.dtype) -> None:
    if not subject.backend.kernels.batch_invariant:
        pytest.skip("the backend does not promise batch invariance")
    arguments = with_factors(inputs.experts_arguments(13, 5, 2, 43, 21, dtype), (9, 5))
    whole = subject.run(adapted, **arguments)
    for part in (slice(0, 1), slice(10, 13)):
        some = {name: arguments[name][part] for name in ("x", "weights", "ids")}
        assert_same_bits(subject.run(adapted, **arguments | some), whole[part], "a part of the batch and the whole")
