"""The entries of a quantised weight in a `state_dict`, number by number."""

import pytest
import torch

from moe_hal import MoE


def entries(layout, codes, scale, zeros=None, factor=None):
    """Both weights of one ungated expert of 32 by 32, with the same 16 or 32 bytes in each row."""
    parts = {"layout": torch.tensor(layout), "codes": torch.tensor([[codes] * 32], dtype=torch.uint8), "scale": scale}
    parts |= {part: tensor for part, tensor in (("zeros", zeros), ("factor", factor)) if tensor is not None}
    return {f"experts.{weight}.{part}": tensor for weight in ("w13", "w2") for part, tensor in parts.items()}


def by_row(value, dtype):
    return torch.full((1, 32, 1), value, dtype=dtype)


# Users have these on disk. Never change them: add the next version beside them.
LAYOUTS = {
    "fp8": {1: [1, 1, 0, 0, 1], 2: [2, 1, 0, 0, 0x0401]},
    "block-fp8": {1: [1, 1, 20, 30, 2], 2: [2, 1, 20, 30, 0x0402]},
    "int4": {1: [1, 2, 0, 0, 1], 2: [2, 2, 0, 0, 0x0301]},
    "int4-zeros": {1: [1, 2, 0, 0, 1], 2: [2, 2, 0, 0, 0x010201]},
    "mxfp4": {1: [1, 3, 0, 0, 1], 2: [2, 3, 0, 0, 0x0101]},
    "int8": {2: [2, 4, 0, 0, 0x0301]},
    "nvfp4": {2: [2, 5, 0, 0, 0x04000101]},
}
TENSORS = {
    "fp8": ([0x38, 0xC4] * 16, torch.tensor([0.5])),
    "block-fp8": ([0x38, 0xC4] * 16, torch.tensor([[[1.0, 2], [4, 8]]])),
    "int4": ([0xF1] * 16, by_row(-2, torch.bfloat16)),
    "int4-zeros": ([0xF1] * 16, by_row(2, torch.float16), by_row(3, torch.uint8)),
    "mxfp4": ([0xF1] * 16, by_row(129, torch.uint8)),
    "int8": ([0x80, 0x05] * 16, by_row(0.5, torch.bfloat16)),
    "nvfp4": ([0xF1] * 16, torch.tensor([[[0x38, 0x48]] * 32]).byte(), None, torch.tensor([[2.0, 3]])),
}
VALUES = {
    "fp8": [[0.5, -1.5] * 16] * 32,
    "block-fp8": [[1, -3] * 15 + [2, -6]] * 16 + [[4, -12] * 15 + [8, -24]] * 16,
    "int4": [[14, -14] * 16] * 32,
    "int4-zeros": [[-4, 24] * 16] * 32,
    "mxfp4": [[2, -24] * 16] * 32,
    "int8": [[-64, 2.5] * 16] * 32,
    "nvfp4": [[1, -12] * 8 + [4, -48] * 8] * 16 + [[1.5, -18] * 8 + [6, -72] * 8] * 16,
}


def stored(form, version=2):
    return entries(LAYOUTS[form][version], *TENSORS[form])


def loaded(state):
    module = MoE(32, 32, 1, 1, renormalize=True, activation="relu2")
    present = {key: tensor for key, tensor in state.items() if tensor is not None}
    module.load_state_dict({**present, "router.weight": module.router.weight})
    return module


@pytest.mark.parametrize(("form", "version"), [(form, version) for form in LAYOUTS for version in LAYOUTS[form]])
def test_every_version_is_read_and_the_last_is_written(form, version):
    module = loaded(stored(form, version))
    assert module.experts.w2.unwrap().dequantize().tolist() == [VALUES[form]]
    torch.testing.assert_close(module.experts.state_dict(prefix="experts."), stored(form), atol=0, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("layout", torch.tensor([3, 9, 0, 0, 1, 7]), "version 3.*upgrade moe-hal"),
        ("layout", torch.tensor([2, 99, 0, 0, 0x0301]), "format 99.*upgrade moe-hal"),
        ("layout", torch.tensor([2, 2, 0, 0, 0x6301]), "type 99.*upgrade moe-hal"),
        ("layout", torch.tensor([2, 2, 0, 0, 0x04000301]), r"w2\.factor is missing"),
        ("layout", torch.tensor([2, 2, 0, 0, 0x0100000301]), "describes no weight in int4"),
        ("layout", torch.tensor([1, 2, 4, 4, 1]), "describes no weight in int4"),
        ("layout", torch.zeros(5).long(), "a version and a format"),
        ("layout", torch.tensor([1, 2, 0, 0, 1]).bfloat16(), "must be 5 integers"),
        ("layout", torch.ones(5, device="meta").long(), "no values to load"),
        ("layout", None, r"experts\.w2\.layout is missing"),
        ("scale", None, r"experts\.w2\.scale is missing"),
        ("scale", torch.ones(1, 32, 2).bfloat16(), r"experts\.w2: Int4Weight: scale must have shape"),
        ("codes", torch.ones(1, 32, 16), "do not cast"),
        ("codes", torch.ones(1, 32, 8).byte(), r"experts\.w2 must have shape \[E, H, I\]"),
        ("offsets", torch.ones(1), r"w2\.offsets is no part of a weight in int4"),
    ],
)
def test_a_damaged_or_newer_weight_is_refused(version, part, tensor, message):
    with pytest.raises(ValueError, match=message):
        loaded(stored("int4", version) | {f"experts.w2.{part}": tensor})


@pytest.mark.parametrize(
    ("form", "part", "tensor", "message"),
    [
        ("int4-zeros", "zeros", None, r"w13\.zeros is missing, though"),
        ("int4", "zeros", by_row(3, torch.uint8), r"w13\.zeros belongs to another weight"),
        ("int4", "factor", torch.ones(1), r"w13\.factor belongs to another weight"),
        ("nvfp4", "factor", None, r"w13\.factor is missing, though"),
        ("nvfp4", "factor", torch.ones(1, 3), r"factor must have shape \[1\] or \[1, 2\]"),
        ("nvfp4", "factor", torch.ones(1, 2).bfloat16(), "says torch.float32; it was cast"),
        ("fp8", "scale", torch.tensor([0.5]).bfloat16(), "says torch.float32; it was cast"),
        ("mxfp4", "scale", by_row(129, torch.bfloat16), "says torch.uint8; it was cast"),
    ],
)
def test_the_layout_says_which_tensors_exist_and_their_types(form, part, tensor, message):
    with pytest.raises(ValueError, match=message):
        loaded(stored(form) | {f"experts.w13.{part}": tensor})
