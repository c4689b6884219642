"""The XMX kernel with its instructions modelled, on sizes that block loads can read, which few of the suite's are."""

import ctypes
from dataclasses import replace

import pytest
import torch
from gpu_launches import launching
from torch._subclasses import FakeTensorMode

from moe_hal import Activation, grouped_gemm
from moe_hal.conformance.cases import test_hostile_gemm as hostile_cases
from moe_hal.conformance.kit import compare, hostile_weights, inputs, kernel_calls, quantized
from moe_hal_xpu import xmx

CPU, BF16, FP16 = torch.device("cpu"), torch.bfloat16, torch.float16
DTYPES = pytest.mark.parametrize("dtype", xmx.DTYPES, ids=inputs.dtype_name)
TILES = ["16x32", "16x64", "16x128", "32x128", "64x128", "64x256", "128x256", "256x128", "256x256"]
SHORT_AND_TALL = pytest.mark.parametrize("tiling", ["16x64", "128x256"])


@pytest.fixture
def only(xpu_library):
    kernels = {"xmx": "XmxGemm", "streamed": "StreamingGemm", "tiled": "TiledGemm", "tiled_grad": "WeightGrad<"}
    return lambda *gemms: launching(xpu_library, kernels, gemms)


def in_form(weight, form):
    if form in quantized.FORMATS:
        return quantized.FORMATS[form](*weight.shape)
    return inputs.LAYOUTS["transposed"](weight) if form == "transposed" else weight


@pytest.mark.parametrize("tiling", TILES)
def test_every_tiling_in_every_direction(xpu, only, tilings, tiling):
    """The first run fills one tile and starts another. No size is a whole number of steps or patches."""
    height, width = map(int, tiling.split("x"))
    sizes, out, depth = [height + 19, 0, 1], width + 40, 168
    arguments = inputs.gemm_arguments(sizes, out, depth, BF16, tail=2)
    grad = inputs.run_rows(sizes, out, BF16, tail=2)
    with only("xmx"), tilings.forced(tiling):
        assert tilings.used_by(lambda: compare.as_sums(xpu, grouped_gemm, **arguments)) == (tiling,)
        compare.as_sums(xpu, grouped_gemm, **arguments, bias=inputs.normal(len(sizes), out))
        compare.as_sums(xpu, kernel_calls.untransposed_gemm, **arguments | {"rows": grad})
        del arguments["weight"]
        compare.as_sums(xpu, kernel_calls.grouped_weight_grad, grad=grad, **arguments)


@DTYPES
@SHORT_AND_TALL
@pytest.mark.parametrize("format", hostile_weights.FORMATS)
def test_hostile_products(xpu, only, tilings, monkeypatch, format, tiling, dtype):
    """A 4-bit row of this width ends in half a step."""
    monkeypatch.setattr(hostile_cases, "WIDTH", 160)
    with only("xmx"), tilings.forced(tiling):
        hostile_cases.check_forward(xpu, hostile_weights.FORMATS[format], 3, dtype, dtype)
        hostile_cases.check_untransposed(xpu, hostile_weights.FORMATS[format], 19, dtype)


@SHORT_AND_TALL
def test_nan_and_infinity_stay_in_their_place(xpu, only, tilings, tiling):
    arguments = inputs.gemm_arguments([3, 0, 4], 40, 40, FP16)
    arguments["rows"][2, 39], arguments["rows"][3, 0] = torch.nan, torch.inf
    arguments["weight"][1], arguments["weight"][0, 7, 0] = torch.nan, torch.nan
    with only("xmx"), tilings.forced(tiling):
        compare.as_sums(xpu, grouped_gemm, **arguments)
        compare.as_sums(xpu, kernel_calls.untransposed_gemm, **arguments)
        del arguments["weight"]
        compare.as_sums(xpu, kernel_calls.grouped_weight_grad, grad=inputs.normal(7, 40, dtype=FP16), **arguments)


@pytest.mark.parametrize(("tiling", "tokens"), [("16x64", 1), ("64x128", 40), ("256x256", 270)])
@pytest.mark.parametrize(
    ("form", "width", "activation"),
    [
        ("dense", 88, Activation("silu")),
        ("dense", 88, Activation("relu2")),
        ("transposed", 88, Activation("gelu")),
        ("transposed", 88, Activation("gpt_oss", clamp=1.5, interleaved=True)),
        ("int4", 160, Activation("silu")),
    ],
)
def test_gate_and_up_meet_in_every_patch(xpu, only, tilings, form, width, activation, tiling, tokens):
    """270 tokens are too many to prepare in one launch, so they are sorted and then gathered."""
    arguments = inputs.experts_arguments(
        tokens, 3, 2, 128, width, FP16, activation=activation, biases=True, dropped=0.2
    )
    arguments |= {name: in_form(arguments[name], form) for name in ("w13", "w2")}
    with only("xmx"), tilings.forced(tiling):
        compare.by_rows(xpu, kernel_calls.fused_experts, **arguments)


@pytest.mark.parametrize(
    ("kernel", "name", "change"),
    [
        ("xmx", "rows", lambda rows: torch.cat((rows, rows), 1)[:, :64]),
        ("tiled", "rows", lambda rows: torch.cat((rows, rows), 1)[:, 8:72]),
        ("tiled", "rows", lambda rows: torch.cat((rows, rows[:, :4]), 1)[:, :64]),
        ("tiled", "rows", lambda rows: rows[:1].expand(40, 64)),
        ("xmx", "weight", lambda weight: weight[:1].expand(2, 40, 64)),
        ("tiled", "weight", inputs.LAYOUTS["every_other"]),
        ("tiled", "weight", lambda weight: quantized.int4(2, 40, 64)),
        ("tiled", "weight", lambda weight: quantized.fp8(2, 40, 64, block=(8, 24))),
    ],
    ids=["gaps", "base", "pitch", "one_row", "one_expert", "strided", "narrow", "odd_scales"],
)
def test_only_what_block_loads_can_read_goes_to_xmx(xpu, only, kernel, name, change):
    arguments = inputs.gemm_arguments([30, 10], 40, 64, BF16)
    with only(kernel):
        compare.by_rows(xpu, grouped_gemm, **arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("experts", "rows", "width", "tiling"),
    [
        (128, 8, 1536, "16x64"),
        (128, 1024, 1536, "16x64"),
        (128, 1025, 1536, "32x128"),
        (128, 4096, 1536, "64x256"),
        (128, 16384, 1536, "128x256"),
        (128, 65536, 1536, "256x256"),
        (1, 256, 2048, "64x256"),
        (1, 256, 128, "16x64"),
    ],
)
def test_the_rule(xpu_library, experts, rows, width, tiling):
    xpu_library.moe_xpu_tiling_by_rule.restype = ctypes.c_char_p
    assert xpu_library.moe_xpu_tiling_by_rule(*map(ctypes.c_int64, (experts, rows, width))).decode() == tiling


def test_a_benchmark_learns_the_alternatives(xpu, tilings):
    def alternatives(dtype):
        return tilings.alternatives(lambda: xpu.run(grouped_gemm, **inputs.gemm_arguments([1], 40, 64, dtype)))

    others = [name for name in [*TILES, "vector"] if name != "16x64"]
    assert alternatives(BF16) == {"rule": ("16x64",)} | {name: (name,) for name in others}
    assert alternatives(torch.float32) == {"rule": ()}
    with pytest.raises(ValueError, match="no alternative tiling is named '1x1'"), tilings.forced("1x1"):
        pass


@pytest.fixture
def check(xpu, xpu_library):
    """The check that a card runs at load, with some kernels replaced."""
    queue = xpu_library.moe_xpu_emulation_queue()
    yield lambda **kernels: xmx.enable_if_right(xpu_library, queue, replace(xpu.backend.kernels, **kernels), CPU)
    for dtype in xmx.DTYPES:
        xmx.switch(xpu_library, queue, dtype, True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_check_passes_even_under_fake_tensors(check, tilings):
    enabled = []
    with FakeTensorMode():
        assert tilings.used_by(lambda: enabled.extend(check())) == ("16x64", "64x128", "256x256")
    assert enabled == [BF16, FP16]


def test_the_check_turns_off_the_type_that_fails(xpu, check, only, tilings):
    def wrong_on_xmx(rows, *rest):
        on_xmx = tilings.used_by(lambda: xpu.backend.kernels.grouped_gemm(rows, *rest))
        rest[-1][-1, -1] += bool(on_xmx) and rows.dtype == FP16

    with pytest.warns(RuntimeWarning, match=r"for torch\.float16"):
        assert check(grouped_gemm=wrong_on_xmx) == [BF16]
    for dtype, kernel in ((BF16, "xmx"), (FP16, "tiled")):
        with only(kernel):
            compare.as_sums(xpu, grouped_gemm, **inputs.gemm_arguments([30, 10], 40, 64, dtype))
