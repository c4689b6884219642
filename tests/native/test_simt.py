"""The emulator must catch what a card would punish. planted/faults.cpp commits each fault on request."""

import ctypes
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulated_gpus import sanitized

from moe_hal.errors import BackendUnavailableError
from moe_hal.native import Launch, bind, build, simt

THREADS = 256


def build_planted(options):
    return build(simt.recipe("planted", Path(__file__).with_name("planted"), ("faults.cpp",), options))


@pytest.fixture(scope="module", params=["native", "ucontext"])
def library(request):
    return ctypes.CDLL(str(build_planted([request.param])))


def reverse_rows(library, fault, *, backwards=False, card=0):
    library.plant(fault.encode())
    library.moe_simt_schedule(64, backwards)
    values = torch.randn(3, THREADS)
    out = torch.empty_like(values)
    bind(library, lambda _: Launch(device_index=card)).select_topk(values, out)
    return out.equal(values.flip(1))


@pytest.mark.parametrize("backwards", [False, True])
def test_a_missing_barrier_gives_a_wrong_result(library, backwards):
    assert reverse_rows(library, "none", backwards=backwards)
    assert not reverse_rows(library, "missing barrier", backwards=backwards)


@pytest.mark.parametrize("warp_size", [32, 64])
def test_a_race_between_any_two_threads_shows_in_one_order(library, warp_size):
    library.hand_off.restype = ctypes.c_float
    for writer, reader in itertools.permutations([0, 1, 31, 32, 63, 64, 255], 2):
        received = []
        for backwards in (False, True):
            library.moe_simt_schedule(warp_size, backwards)
            received.append(library.hand_off(writer, reader))
        assert sum(map(math.isnan, received)) == 1, (writer, reader)


def test_a_warp_can_overtake_another_across_matrix_instructions(library):
    library.overtake.restype = ctypes.c_float
    library.moe_simt_schedule(64, False)
    assert library.overtake() == 1


def test_the_warp_size_changes_the_order(library):
    library.hand_off.restype = ctypes.c_float
    library.moe_simt_schedule(64, False)
    assert library.hand_off(0, 32) == 1
    library.moe_simt_schedule(32, False)
    assert math.isnan(library.hand_off(0, 32))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("early exit", "left while others waited at a barrier"),
        ("part of a warp", "only some lanes of a warp"),
        ("shared overrun", "wrote outside its shared memory"),
        ("shared underrun", "wrote outside its shared memory"),
        ("too much shared memory", "at most 64 KiB"),
        ("too many threads", "1 to 512 threads"),
        ("no blocks", "a grid must have"),
        ("too many blocks", r"more than 2\^31 blocks"),
    ],
)
def test_a_refused_launch_is_a_python_error_that_leaves_nothing_behind(library, fault, message):
    with pytest.raises(RuntimeError, match=f"the select_topk kernel failed: .*{message}"):
        reverse_rows(library, fault)
    assert reverse_rows(library, "none")


def test_a_card_that_is_not_there_is_an_error(library):
    with pytest.raises(RuntimeError, match="has one card"):
        reverse_rows(library, "none", card=1)


# With no torch, which is slow to import under a sanitizer. The two arrays are the 8 fields of a `Tensor` each.
UNDER_SANITIZER = f"""
import ctypes, struct, sys
library = ctypes.CDLL(sys.argv[1])
library.plant(sys.argv[2].encode())
arrays = [(ctypes.c_float * {THREADS})() for _ in range(2)]
tensors = b"".join(struct.pack("8q", ctypes.addressof(array), 0, 1, {THREADS}, 1, {THREADS}, 1, 1) for array in arrays)
sys.exit(library.moe_select_topk(tensors, bytes(40)))
"""


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", ""),
        ("global overrun", "heap-buffer-overflow"),
        ("shared overrun", "heap-buffer-overflow"),
        ("misaligned load", "misaligned address"),
    ],
)
def test_the_sanitizers_catch_stray_accesses(fault, report):
    command = [sys.executable, "-c", UNDER_SANITIZER, build_planted(["sanitize"]), fault]
    finished = subprocess.run(command, env=os.environ | sanitized(), capture_output=True, text=True)
    assert (finished.returncode != 0) == bool(report), finished.stderr
    assert report in finished.stderr


@pytest.mark.parametrize(("options", "message"), [("warp16", "may list only warp32"), ("sanitize", "LD_PRELOAD")])
def test_options_that_cannot_be_honoured_are_refused(monkeypatch, options, message):
    monkeypatch.setenv("MOE_HAL_SIMT", options)
    with pytest.raises(BackendUnavailableError, match=message):
        simt.chosen_options()
