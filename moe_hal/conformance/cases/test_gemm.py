"""`grouped_gemm` on dense weights."""

import pytest
import torch

from moe_hal import grouped_gemm
from moe_hal.conformance.kit import compare, inputs
from moe_hal.conformance.kit.bounds import assert_equal
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, LAYOUTS, dtype_name, ints, normal
from moe_hal.conformance.kit.shapes import GEMM_SHAPES, named, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_floats


@pytest.mark.parametrize(("sizes", "out", "width"), named(GEMM_SHAPES))
def test_gemm_shapes(subject: Subject, sizes: list[int], out: int, width: int, dtype: torch.dtype) -> None:
    compare.as_sums(subject, grouped_gemm, **inputs.gemm_arguments(sizes, out, width, dtype, tail=3))


@pytest.mark.parametrize("count", [130, 260, 515])
def test_long_aligned_runs_in_16_bits(subject: Subject, count: int) -> None:
    """A GPU's tall tiles serve only such calls, so this one does not take its turn among the types."""
    compare.as_sums(subject, grouped_gemm, **inputs.gemm_arguments([count, 3], 16, 16, torch.bfloat16, tail=3))


@pytest.mark.standard
@pytest.mark.parametrize(("sizes", "out", "width"), named(GEMM_SHAPES))
def test_gemm_transposed_weights(subject: Subject, sizes: list[int], out: int, width: int, dtype: torch.dtype) -> None:
    arguments = inputs.gemm_arguments(sizes, out, width, dtype) | {"bias": normal(len(sizes), out, dtype=dtype)}
    compare.as_sums(subject, grouped_gemm, **arguments | {"weight": LAYOUTS["transposed"](arguments["weight"])})


@pytest.mark.parametrize("bias_dtype", FLOAT_DTYPES, ids=dtype_name)
@pytest.mark.parametrize("wide", [False, True], ids=["rounded", "fp32_result"])
def test_gemm_bias(subject: Subject, bias_dtype: torch.dtype, wide: bool, dtype: torch.dtype) -> None:
    """Rows after the last run get no bias."""
    arguments = inputs.gemm_arguments([1, 0, 18], 35, 40, dtype, tail=2)
    options = {"bias": normal(3, 35, dtype=bias_dtype)}
    operator = fp32_gemm if wide else grouped_gemm
    compare.as_sums(subject, operator, **arguments, **options)


def fp32_gemm(
    rows: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, bias: torch.Tensor, device: str
) -> torch.Tensor:
    out_dtype = torch.promote_types(rows.dtype, torch.float32)
    return grouped_gemm(rows, weight, offsets, bias=bias, out_dtype=out_dtype, device=device)


@pytest.mark.parametrize(("out", "width"), [(21, 37), standard(150, 300)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gemm_strides(subject: Subject, layout: str, out: int, width: int, dtype: torch.dtype) -> None:
    arguments = inputs.gemm_arguments([1, out], out, width, dtype) | {"bias": normal(2, out, dtype=dtype)}
    compare.as_sums(subject, grouped_gemm, **map_floats(LAYOUTS[layout], arguments))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gemm_broadcast_inputs(subject: Subject, axis: int, dtype: torch.dtype) -> None:
    arguments = inputs.gemm_arguments([3, 9], 21, 37, dtype) | {"bias": normal(2, 21, dtype=dtype)}
    broadcast = map_floats(lambda tensor: tensor.narrow(axis % tensor.ndim, 0, 1).expand_as(tensor), arguments)
    compare.as_sums(subject, grouped_gemm, **broadcast)


def test_odd_strides(subject: Subject, dtype: torch.dtype) -> None:
    rows, weight = torch.ones(1 + 4 * 33, dtype=dtype)[1:].view(4, 33), torch.ones(2, 33, 7, dtype=dtype).mT
    assert_equal(subject.run(grouped_gemm, rows=rows, weight=weight, offsets=ints([2, 4])), 33)


def test_unwritten_tail(subject: Subject, dtype: torch.dtype) -> None:
    rows = torch.ones(32, 16, dtype=dtype)
    rows[16:] = torch.nan
    arguments = {"rows": rows, "weight": torch.ones(2, 16, 16, dtype=dtype), "offsets": ints([8, 16])}
    sixteen_then_zero = [[16] * 16] * 16 + [[0] * 16] * 16
    assert_equal(subject.run(grouped_gemm, **arguments), sixteen_then_zero)
    grads = subject.run(compare.gradients(grouped_gemm, "rows", "weight"), **arguments, upstream=torch.ones_like(rows))
    assert_equal(grads["grad_rows"], sixteen_then_zero, "grad_rows")
    assert_equal(grads["grad_weight"], 8, "grad_weight")


def test_empty_experts_get_zero_gradients(subject: Subject, dtype: torch.dtype) -> None:
    rows, weight = torch.ones(8, 16, dtype=dtype), torch.ones(4, 16, 16, dtype=dtype)
    arguments = {"rows": rows, "weight": weight, "offsets": inputs.offsets_of([3, 0, 5, 0]), "upstream": rows}
    grad = subject.run(compare.gradients(grouped_gemm, "weight"), **arguments)["grad_weight"]
    assert_equal(grad, torch.tensor([3, 0, 5, 0])[:, None, None].expand(4, 16, 16), "grad_weight")


def test_gemm_sums_in_fp32(subject: Subject, dtype: torch.dtype) -> None:
    """Partial sums here lose their ones in bf16, and overflow fp16."""
    rows = torch.ones(2, 322, dtype=dtype)
    rows[:, 0], rows[:, -1] = 2**15, -(2**15)
    weight = torch.full((1, 3, 322), 4, dtype=dtype)
    assert_equal(subject.run(grouped_gemm, rows=rows, weight=weight, offsets=ints([2])), 1280)


def test_gemm_keeps_nan_and_infinity_in_their_place(subject: Subject, dtype: torch.dtype) -> None:
    """Padding a tile with a neighbour's values times zero would spread them."""
    arguments = inputs.gemm_arguments([3, 0, 4], 19, 21, dtype)
    arguments["rows"][2, 20], arguments["rows"][5, 0] = torch.nan, torch.inf
    arguments["weight"][1], arguments["weight"][0, 7, 0] = torch.nan, torch.nan
    compare.as_sums(subject, grouped_gemm, **arguments)


def test_gemm_small_values(subject: Subject, dtype: torch.dtype) -> None:
    """In fp16 these inputs and results are subnormal, as gradients often are."""
    arguments = inputs.gemm_arguments([1, 9], 19, 40, dtype)
    compare.as_sums(subject, grouped_gemm, **arguments | {"rows": arguments["rows"] * 2**-17})
