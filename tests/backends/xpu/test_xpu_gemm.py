"""The streaming kernels, which take only few and aligned rows, and so meet few of the suite's ragged cases."""

import pytest
import torch
from gpu_launches import launching

from moe_hal import Activation, grouped_gemm
from moe_hal.conformance.kit import compare, inputs, kernel_calls, quantized

GEMMS = {"streamed": "StreamingGemm", "tiled": "TiledGemm", "xmx": "XmxGemm"}
# Runs that end inside a tile of four rows, with four rows to an expert at most, on average.
SIZES = [1, 0, 9, 0, 4, 2, 0]
ACTIVATIONS = [Activation("silu"), Activation("gpt_oss", clamp=1.5, interleaved=True), Activation("relu2")]
DTYPES = pytest.mark.parametrize("dtype", inputs.FLOAT_DTYPES, ids=inputs.dtype_name)


@pytest.fixture
def only(xpu_library, tilings):
    with tilings.forced("vector"):
        yield lambda *gemms: launching(xpu_library, GEMMS, gemms)


def in_form(weight, form):
    if form in quantized.FORMATS:
        return quantized.FORMATS[form](*weight.shape)
    return inputs.LAYOUTS["transposed"](weight) if form == "transposed" else weight


@DTYPES
@pytest.mark.parametrize("form", ["dense", "transposed", *quantized.FORMATS])
def test_streamed_products(xpu, only, form, dtype):
    arguments = inputs.gemm_arguments(SIZES, 136, 352, dtype, tail=5)
    arguments |= {"weight": in_form(arguments["weight"], form), "bias": inputs.normal(len(SIZES), 136)}
    check = compare.by_rows if form in quantized.FORMATS else compare.as_sums
    with only("streamed"):
        check(xpu, grouped_gemm, **arguments)


@DTYPES
def test_streamed_backward(xpu, only, dtype):
    arguments = inputs.gemm_arguments(SIZES, 72, 136, dtype) | {"rows": inputs.run_rows(SIZES, 72, dtype, tail=5)}
    with only("streamed"):
        compare.as_sums(xpu, kernel_calls.untransposed_gemm, **arguments)


@pytest.mark.parametrize(("gemm", "tokens"), [("streamed", 3), ("tiled", 70)])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
@pytest.mark.parametrize("form", ["dense", "transposed", "int4"])
def test_gate_and_up_meet_in_every_strip(xpu, only, form, activation, gemm, tokens):
    options = {"activation": activation, "biases": True, "dropped": 0.2}
    arguments = inputs.experts_arguments(tokens, 3, 2, 32, 160, torch.float32, **options)
    arguments |= {name: in_form(arguments[name], form) for name in ("w13", "w2")}
    with only(gemm):
        compare.by_rows(xpu, kernel_calls.fused_experts, **arguments)


@pytest.mark.parametrize(("gemm", "width"), [("streamed", 8), ("tiled", 9)])
@pytest.mark.parametrize("experts", [1, 3, 257, 5001])
def test_any_number_of_experts(xpu, only, experts, gemm, width):
    sizes = [2 * (index % 97 == 0) for index in range(experts - 1)] + [3]
    with only(gemm):
        compare.as_sums(xpu, grouped_gemm, **inputs.gemm_arguments(sizes, 5, width, torch.float32, tail=1))


def test_a_depth_beyond_32_bits_is_refused(xpu):
    rows = torch.ones(1, 1).expand(1, 2**31)
    with pytest.raises(RuntimeError, match="too long for 32 bits"):
        grouped_gemm(rows, rows[None], inputs.ints([1]), device="xpu")
