"""Where a kernel that multiplies in fixed point could go wrong. The bounds are the ordinary ones, which 8 bits miss."""

import pytest
import torch

from moe_hal import Activation
from moe_hal.conformance.kit import elementwise, probes
from moe_hal.conformance.kit.bounds import assert_equal
from moe_hal.conformance.kit.inputs import dtype_name, normal
from moe_hal.conformance.kit.probes import EXTREME_WEIGHTS, FEW, MANY
from moe_hal.conformance.kit.quantized import FORMATS
from moe_hal.conformance.kit.shapes import standard
from moe_hal.conformance.kit.subject import Subject

OUT, WIDTH = 32, 64
# In octaves. No kernel would see an outlier in 5, where 8 bits fall short. 16 bits do in 8 for fp16, and 11 for bf16.
SPREADS = (5, 8, 11)

# For slow cases. bf16 has the loosest bound, and so the most room for a shortcut.
bf16_first = pytest.mark.parametrize(
    "rows_type", [torch.bfloat16, standard(torch.float16), standard(torch.float32)], ids=dtype_name
)


@pytest.mark.every_dtype
@pytest.mark.parametrize("count", [FEW, MANY])
@pytest.mark.parametrize("format", FORMATS)
def test_weights_that_pick_one_activation(subject: Subject, format: str, count: int, dtype: torch.dtype) -> None:
    """A small activation keeps the accuracy of its type, whatever shares its group."""
    rows = torch.cat([probes.spread_rows(1, count, WIDTH, dtype, octaves) for octaves in SPREADS])
    elementwise.check_gemm(subject, rows, probes.picking(FORMATS[format](len(rows), WIDTH, WIDTH)))


@bf16_first
@pytest.mark.parametrize(("count", "keeps"), [(FEW, False), (MANY, True), standard(FEW, True), standard(MANY, False)])
@pytest.mark.parametrize("format", FORMATS)
def test_experts_that_pick_one_activation(
    subject: Subject, format: str, count: int, keeps: bool, rows_type: torch.dtype
) -> None:
    """In the middle expert the bias is the whole pre-activation, so only the second GEMM has anything to lose."""
    x = 64 * torch.cat([probes.spread_rows(1, count, WIDTH, rows_type, octaves) for octaves in SPREADS])
    x[1] = 0
    b13 = torch.zeros(len(x), 2 * OUT, dtype=rows_type)
    b13[1, :OUT], b13[1, OUT:] = 8, probes.spread_rows(1, 1, OUT, rows_type, SPREADS[0])
    w13, w2 = (probes.picking(FORMATS[format](len(x), *shape)) for shape in ((2 * OUT, WIDTH), (WIDTH, OUT)))
    elementwise.check_experts(subject, x, w13, w2, torch.ones(len(x) * count, 1), Activation(), b13, keeps=keeps)


@pytest.mark.parametrize("count", [FEW, standard(MANY)])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.every_dtype
def test_an_outlier_against_zero_weights(subject: Subject, format: str, count: int, dtype: torch.dtype) -> None:
    """Real models have activations 10^4 times their neighbours, where the weights were rounded to 0."""
    rows, columns = normal(2, count, WIDTH, dtype=dtype), torch.arange(WIDTH) % 32 == 5
    rows[0, ::2, columns], rows[1, 1::2, columns] = 1e4, -min(1e30, torch.finfo(dtype).max)
    weight = probes.zeroed(FORMATS[format](2, OUT, WIDTH), columns)
    elementwise.check_gemm(subject, rows, weight, normal(2, OUT, dtype=dtype, scale=0.1))


@pytest.mark.parametrize("count", [FEW, standard(MANY)])
@pytest.mark.parametrize("format", FORMATS)
def test_a_hidden_outlier_against_zero_weights(subject: Subject, format: str, count: int, dtype: torch.dtype) -> None:
    """One unit's gate and up come from their biases, and multiply to 10^4 or far more."""
    b13 = normal(2, 2 * OUT, dtype=dtype)
    b13[0, 5::OUT], b13[1, 5::OUT] = 100, 240 if dtype == torch.float16 else 1e15
    w13, w2 = probes.picking(FORMATS[format](2, 2 * OUT, WIDTH)), FORMATS[format](2, WIDTH, OUT)
    x, w2 = normal(2, count, WIDTH, dtype=dtype), probes.zeroed(w2, torch.arange(OUT) == 5)
    elementwise.check_experts(subject, x, w13, w2, torch.ones(2 * count, 1), Activation(), b13, keeps=False)


@pytest.mark.parametrize("count", [4, standard(MANY)])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.every_dtype
def test_infinity_keeps_its_sign_and_its_row(subject: Subject, format: str, count: int, dtype: torch.dtype) -> None:
    """Against a weight of 0 it gives NaN."""
    rows, weight = normal(1, count, WIDTH, dtype=dtype), FORMATS[format](1, OUT, WIDTH)
    weight = probes.zeroed(weight, torch.arange(OUT)[:, None] == 1)
    rows[0, [0, 2, 3], [3, 40, WIDTH - 1]] = torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=dtype)
    result = elementwise.run_gemm(subject, rows, weight)
    expected = (rows[0, :, None].double() * weight.dequantize(torch.float64)[0]).sum(2)
    spoiled = ~rows[0].isfinite().all(1)
    assert_equal(result[0, spoiled], expected[spoiled], "a row with infinity or NaN")
    elementwise.check_sums(result[:, ~spoiled], rows[:, ~spoiled], weight)


@pytest.mark.parametrize("count", [FEW, standard(MANY)])
@pytest.mark.parametrize("form", EXTREME_WEIGHTS)
@bf16_first
def test_the_largest_sums(subject: Subject, form: str, count: int, rows_type: torch.dtype) -> None:
    weight = EXTREME_WEIGHTS[form]()
    elementwise.check_gemm(subject, probes.extreme_rows(count, weight.shape[2], rows_type), weight)
