"""The rules that choose a GEMM's tiling, and the alternatives that a benchmark can force."""

import pytest

pytest.importorskip("triton")

from cuda_targets import CARDS, Recorder, run_experts

from moe_hal_cuda import tilings
from moe_hal_cuda.tilings import Gemm, Load


def launched(recorder, *arguments):
    recorder.launches.clear()
    run_experts(recorder.kernels, *arguments)
    return tuple(launch.tiling for launch in recorder.launches if launch.tiling)


@pytest.mark.parametrize(
    ("rows", "experts", "height"),
    [(8, 128, 16), (1024, 128, 16), (2048, 128, 32), (4096, 128, 64), (8192, 128, 128), (128, 1, 16), (513, 1, 128)],
)
def test_a_tile_holds_twice_the_average_run(rows, experts, height):
    assert tilings.tile_rows(Load(rows, rows, experts)) == height


@pytest.mark.parametrize(
    ("tokens", "form", "splits"), [(1, "dense", [2, 1]), (1, "int4", [4, 1]), (2, "int4", [2, 1]), (8, "int4", [1, 1])]
)
def test_the_depth_is_split_while_the_card_has_room(tokens, form, splits):
    assert [tiling.splits for tiling in launched(Recorder(CARDS["sm_90"]), tokens, form)] == splits


def test_no_split_has_more_tiles_than_counters():
    """With an expert map, many more rows may come than are likely to."""
    splits = [
        tilings.choose(CARDS["sm_90"], Gemm(Load(rows, 1, 2), 64, 4096, "dense", True)).splits for rows in (8, 2**15)
    ]
    assert splits == [8, 1]


@pytest.mark.parametrize(
    ("tokens", "form", "some"),
    [
        (1, "dense", {"rows=32", "splits=1", "splits=4"}),
        (8192, "dense", {"rows=64", "not persistent", "half the columns", "a stage fewer"}),
        (8192, "fp8_by_fp8", {"rows=64", "not persistent", "a stage more"}),
    ],
)
def test_each_alternative_is_what_a_call_launches_when_it_is_forced(tokens, form, some):
    recorder = Recorder(CARDS["sm_90"])
    usual = launched(recorder, tokens, form)
    listed = recorder.kernels.tilings.alternatives(lambda: launched(recorder, tokens, form))
    assert next(iter(listed.items())) == ("rule", usual)
    assert some <= set(listed)
    assert len(set(listed.values())) == len(listed)
    for name, expected in listed.items():
        with tilings.forced(name):
            assert launched(recorder, tokens, form) == expected
    assert launched(recorder, tokens, form) == usual


def test_an_unknown_alternative_is_refused():
    with pytest.raises(ValueError, match="rows=64"), tilings.forced("rows=48"):
        pass
