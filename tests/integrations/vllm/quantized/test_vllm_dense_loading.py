"""Whatever a model's loader does with a stand-in, the layer ends with the values that floats would have given it."""

import random

import pytest
import torch
from torch import nn

from moe_hal import Fp8Weight, Nvfp4Weight, quantize
from moe_hal.integrations.vllm.quantized.dense_loading import DenseLoading, Destination
from moe_hal.integrations.vllm.quantized.slices import select
from moe_hal.integrations.vllm.quantized.stand_ins import StandIn
from moe_hal.weights.convert.arguments import NoExactFormError

ROWS, COLUMNS = 12, 256


def matrices():
    torch.manual_seed(0)
    values = torch.randn(1, ROWS, COLUMNS)
    codes, nvfp4 = values.to(torch.float8_e4m3fn), quantize(values, "nvfp4")
    return {
        **{format: quantize(values, format) for format in ("fp8", "int8", "int4", "mxfp4", "nvfp4")},
        "int4-zeros": quantize(values, "int4", group_size=128, zero_points=True),
        "int8-groups": quantize(values, "int8", group_size=64),
        "fp8-tensor": Fp8Weight(codes, torch.rand(1)),
        "fp8-blocks": Fp8Weight(codes, torch.rand(1, 3, 3), (5, 96)),
        "fp8-halves": Fp8Weight(codes, torch.rand(1, 4, 2), (4, 128), parts=2),
        "nvfp4-halves": Nvfp4Weight(nvfp4.packed, nvfp4.scale, torch.rand(1, 2)),
    }


MATRICES = matrices()


def load(loader, names, shape, takes_codes=True):
    """Runs `loader` on floats and on stand-ins. Gives the formats that the second ended in, and its complaints."""
    expected, parameter = (nn.Parameter(torch.full(shape, torch.nan), requires_grad=False) for _ in range(2))
    loader(expected, *(MATRICES[name].dequantize()[0] for name in names))
    destination, reasons = Destination(parameter, takes_codes), []
    with DenseLoading([destination], lambda _, reason: reasons.append(reason)):
        kept = loader(parameter, *(StandIn.of(MATRICES[name], name, torch.float32) for name in names))
    parts = destination.take_parts() or [parameter]
    found = torch.cat([part if isinstance(part, torch.Tensor) else part.dequantize()[0] for part in parts])
    assert torch.equal(found, expected)
    del kept
    assert not destination.is_partly_loaded
    return [getattr(part, "format", "floats") for part in parts], reasons


@pytest.mark.parametrize("name", MATRICES)
def test_any_slice_is_exact_or_refused(name):
    matrix, draw, exact = MATRICES[name], random.Random(0), 0
    for _ in range(40):
        step, first_row = draw.choice([1, 16, 32, 32, 128]), draw.choice([0, ROWS // 2])
        columns = range(*sorted(draw.sample(range(0, COLUMNS + 1, step), 2)))
        rows = torch.tensor(draw.sample(range(first_row, draw.choice([first_row + ROWS // 2, ROWS])), 4))
        try:
            part = select(matrix, rows, columns)
        except NoExactFormError:
            assert step < 32 or name == "nvfp4-halves"
            continue
        exact += 1
        assert torch.equal(part.dequantize(), matrix.dequantize()[:, rows][..., list(columns)])
    assert exact > 10


def merge(parameter, *sources):
    for place, source in zip(parameter.data.chunk(len(sources)), sources, strict=True):
        place.copy_(source.narrow(0, 6, 6))


@pytest.mark.parametrize(
    ("names", "formats"),
    [
        (["fp8", "fp8-tensor", "fp8"], ["fp8"]),
        (["fp8-blocks", "fp8-blocks", "int4"], ["fp8", "int4"]),
        (["nvfp4", "nvfp4", "nvfp4-halves"], ["nvfp4", "nvfp4"]),
    ],
)
def test_merged_layers_take_as_few_gemms_as_their_forms_allow(names, formats):
    assert load(merge, names, (18, COLUMNS)) == (formats, [])


def by_columns(parameter, source):
    parameter.data.copy_(source.chunk(2, 1)[1].contiguous())


def with_padding(parameter, source):
    parameter.data[:ROWS] = source[:, :128].to(parameter.dtype)
    parameter[ROWS:].data.fill_(0)


def with_rotated_heads(parameter, source):
    parameter.data.copy_(source.view(2, 3, 2, COLUMNS).transpose(1, 2).reshape(ROWS, COLUMNS)[:, 128:])


def with_swapped_columns(parameter, source):
    parameter.data.copy_(source.view(ROWS, 2, 128).transpose(1, 2).reshape(ROWS, COLUMNS)[:, :128])


def through_a_group(parameter, source):
    parameter.data.copy_(source[:, 8:136])


def with_arithmetic(parameter, source):
    parameter.data.copy_(source[:, :128] * 2)


def then_changed(parameter, source):
    by_columns(parameter, source)
    parameter.data.mul_(2)


def then_partly_overwritten(parameter, source):
    by_columns(parameter, source)
    parameter.data[3, 5:9] = 1


def then_viewed(parameter, source):
    by_columns(parameter, source)
    return parameter.data[:4]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("loader", "formats", "complains"),
    [
        (by_columns, ["int4"], False),
        (with_padding, ["int4", "floats"], False),
        (with_rotated_heads, ["int4"], False),
        (with_swapped_columns, ["floats"], True),
        (through_a_group, ["floats"], True),
        (with_arithmetic, ["floats"], False),
        (then_changed, ["floats"], False),
        (then_partly_overwritten, ["floats"], False),
        (then_viewed, ["floats"], False),
    ],
)
def test_what_loaders_do(loader, formats, complains, mode):
    with mode():
        found, reasons = load(loader, ["int4-zeros"], (ROWS + 4 * (loader is with_padding), 128))
    assert (found, bool(reasons)) == (formats, complains)


def test_a_layer_that_must_have_floats_gets_them():
    assert load(by_columns, ["mxfp4"], (ROWS, 128), takes_codes=False) == (["floats"], [])


def test_a_change_to_a_stand_in_is_not_lost_in_silence():
    with pytest.raises(ValueError, match="cannot load q_proj: this model's loader changes it in place"):
        StandIn.of(MATRICES["int4"], "q_proj", torch.float32)[:4].mul_(2)
