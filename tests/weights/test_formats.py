"""The three weight types: what their bits mean, and what they refuse."""

import pytest
import torch

from moe_hal import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight


def fp8_ones(*shape):
    return torch.ones(shape).to(torch.float8_e4m3fn)


def uint8(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("scale", "options", "rows"),
    [
        ([2], {}, [[2, 2, 2]] * 6),
        ([[2]], {}, [[2, 2, 2]] * 6),
        ([[[2]]], {}, [[2, 2, 2]] * 6),
        ([[2, 3]], {}, [[2, 2, 2]] * 3 + [[3, 3, 3]] * 3),
        ([[[1], [2], [3], [4], [5], [6]]], {}, [[n, n, n] for n in range(1, 7)]),
        ([[[1, 2], [3, 4]]], {"block": (4, 2)}, [[1, 1, 2]] * 4 + [[3, 3, 4]] * 2),
        ([[[1, 2], [3, 4]]], {"block": (4, 2), "parts": 2}, [[1, 1, 2]] * 3 + [[3, 3, 4]] * 3),
    ],
)
def test_fp8_scale_shapes(scale, options, rows):
    assert Fp8Weight(fp8_ones(1, 6, 3), torch.tensor(scale).float(), **options).dequantize().tolist() == [rows]


def test_int4_reads_the_low_nibble_first():
    packed, scale = torch.tensor([[[0xF0, 0x98]]], dtype=torch.uint8), torch.tensor([[[0.5]]])
    assert Int4Weight(packed, scale).dequantize().tolist() == [[[-4, 3.5, 0, 0.5]]]
    assert Int4Weight(packed, scale, uint8(1, 1, 1) + 15).dequantize().tolist() == [[[-7.5, 0, -3.5, -3]]]


def test_mxfp4_codes():
    packed = torch.tensor([[[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2]], dtype=torch.uint8)
    doubled = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
    assert Mxfp4Weight(packed, uint8(1, 1, 1) + 128).dequantize().tolist() == [[doubled * 2]]


def test_moves_but_is_never_cast():
    weight = Fp8Weight(fp8_ones(1, 6, 3), torch.ones(1, 2, 2), (4, 2), 2)
    moved = weight.to("meta")
    assert (moved.codes.is_meta, moved.scale.is_meta, moved.block, moved.parts) == (True, True, (4, 2), 2)
    with pytest.raises(TypeError, match="dequantize"):
        weight.to(torch.bfloat16)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Fp8Weight(fp8_ones(2, 6, 3), torch.ones(2, 6)), r"\[2\] or \[2, 1\] or \[2, 1, 1\] or \[2, 6, 1\] or"),
        (lambda: Fp8Weight(fp8_ones(2, 6, 3), torch.ones(2, 1, 1), (4, 2)), r"shape \[2, 2, 2\]"),
        (lambda: Fp8Weight(fp8_ones(2, 6, 3), uint8(2)), "float32 or torch.bfloat16 or torch.float16"),
        (lambda: Fp8Weight(uint8(2, 6, 3), torch.ones(2)), "float8_e4m3fn"),
        (lambda: Int4Weight(uint8(1, 2, 96), torch.ones(1, 2, 2)), r"\[1, 2, 6\] or \[1, 2, 3\] or \[1, 2, 1\]"),
        (lambda: Int4Weight(uint8(1, 2, 32), torch.ones(1, 2, 2), uint8(1, 1, 2)), "one for each scale"),
        (lambda: Int4Weight(uint8(1, 2, 16), torch.ones(1, 2, 1, device="meta")), "scale is on meta"),
        (lambda: Mxfp4Weight(uint8(1, 2, 24), uint8(1, 2, 1)), "multiple of 32"),
        (lambda: Mxfp4Weight(uint8(1, 2, 16), torch.ones(1, 2, 1)), "torch.uint8"),
        (lambda: Int8Weight(uint8(1, 2, 64), torch.ones(1, 2, 1)), "torch.int8, but is torch.uint8"),
        (lambda: Int8Weight(uint8(1, 2, 64).char(), torch.ones(1, 2, 4)), r"\[1, 2, 2\] or \[1, 2, 1\]"),
        (lambda: Nvfp4Weight(uint8(1, 2, 12), fp8_ones(1, 2, 1), torch.ones(1)), "multiple of 16"),
        (lambda: Nvfp4Weight(uint8(1, 2, 8), uint8(1, 2, 1), torch.ones(1)), "float8_e4m3fn"),
        (lambda: Nvfp4Weight(uint8(1, 3, 8), fp8_ones(1, 3, 1), torch.ones(1, 2)), r"factor must have shape \[1\],"),
        (lambda: Nvfp4Weight(uint8(1, 2, 8), fp8_ones(1, 2, 1), 1.0), "factor must be a tensor of torch.float32"),
    ],
)
def test_errors_list_the_accepted_forms(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
