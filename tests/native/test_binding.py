"""How arguments and statuses cross the C ABI."""

import ctypes

import pytest
import torch

from moe_hal.native import Launch, Recipe, bind, build

SOURCE = """
#include "moe_hal/abi.h"
MOE_EXPORT double factor;
MOE_EXPORT void *probs, *stream;
double factor;
void *probs, *stream;
MOE_EXPORT const char* moe_last_error() { return "out of cheese"; }
MOE_EXPORT int64_t moe_aux_loss(const moe::AuxLossArgs* args, const moe::Launch* launch) {
  factor = args->factor, probs = args->probs.data, stream = launch->stream;
  return factor == 0 ? moe::kFailed : moe::kOk;
}
"""
# Intel's GPU driver gives addresses with the top bit set.
HIGH_ADDRESS = 0xFFFFD556B6400000


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_HAL_CACHE", str(tmp_path / "cache"))
    source = tmp_path / "source"
    source.mkdir()
    (source / "echo.cpp").write_text(SOURCE)
    flags = ("-std=c++17", "-fPIC")
    return ctypes.CDLL(str(build(Recipe(name="echo", directory=source, compiler=("c++",), flags=flags, remedy=""))))


def test_high_addresses_and_negative_doubles_arrive_whole(library):
    kernels, probs = bind(library, lambda _: Launch(stream=HIGH_ADDRESS + 8)), torch.ones(2, 2)
    probs.data_ptr = lambda: HIGH_ADDRESS
    kernels.aux_loss(probs, torch.ones(2), -1.5, torch.empty(()))
    assert kernels.own == ("aux_loss",)
    assert ctypes.c_double.in_dll(library, "factor").value == -1.5
    assert [ctypes.c_void_p.in_dll(library, name).value for name in ("probs", "stream")] == [
        HIGH_ADDRESS,
        HIGH_ADDRESS + 8,
    ]


def test_a_failure_gives_the_backend_s_words(library):
    with pytest.raises(RuntimeError, match="the aux_loss kernel failed: out of cheese"):
        bind(library, lambda _: Launch()).aux_loss(torch.ones(2, 2), torch.ones(2), 0.0, torch.empty(()))
