"""How arguments and statuses cross the C ABI."""

import ctypes

import pytest
import torch

import moe_hal
from moe_hal.backend import FORMATS, BackendSpec
from moe_hal.backend.selection import temporary_backend
from moe_hal.native import Launch, Recipe, bind, build

SOURCE = """
#include "moe_hal/abi.h"
MOE_EXPORT double factor;
MOE_EXPORT void *probs, *stream;
double factor;
void *probs, *stream;
MOE_EXPORT int64_t calls;
int64_t calls;
MOE_EXPORT const char* moe_last_error() { return "out of cheese"; }
MOE_EXPORT int64_t moe_aux_loss(const moe::AuxLossArgs* args, const moe::Launch* launch) {
  factor = args->factor, probs = args->probs.data, stream = launch->stream;
  ++calls;
  // Like the CPU's GEMM, it needs scratch by the values in a tensor.
  const int64_t needed = args->counts.as<float>()[0];
  if (needed > launch->scratch_bytes) return needed;
  if (factor == 3) return moe::kDeclined;
  *args->out.as<float>() = launch->scratch_bytes;
  return factor == 0 ? moe::kFailed : moe::kOk;
}
MOE_EXPORT int64_t moe_grouped_gemm(const moe::GroupedGemmArgs* args, const moe::Launch*) {
  *args->out.as<float>() = args->weight.quantize_activations + 2 * args->untransposed;
  return moe::kOk;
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
    assert kernels.own == ("grouped_gemm", "aux_loss")
    assert ctypes.c_double.in_dll(library, "factor").value == -1.5
    assert [ctypes.c_void_p.in_dll(library, name).value for name in ("probs", "stream")] == [
        HIGH_ADDRESS,
        HIGH_ADDRESS + 8,
    ]


def test_a_failure_gives_the_backend_s_words(library):
    with pytest.raises(RuntimeError, match="the aux_loss kernel failed: out of cheese"):
        bind(library, lambda _: Launch()).aux_loss(torch.ones(2, 2), torch.ones(2), 0.0, torch.empty(()))


@pytest.fixture
def loss(library):
    kernels = bind(library, lambda _: Launch())
    with temporary_backend(BackendSpec(name="echo", contract_version=1, device_type="cpu", load=lambda: kernels)):
        yield lambda count, coeff=1.0: moe_hal.aux_loss(
            torch.ones(1, 1), torch.tensor([count]), top_k=1, coeff=coeff, device="echo"
        ).item()


def test_scratch_is_asked_for_only_when_a_call_needs_more_than_before(library, loss):
    assert [loss(needed) for needed in (64.0, 64.0, 8.0, 5e6, 8.0)] == [64, 64, 64, 5e6, 5e6]
    assert ctypes.c_int64.in_dll(library, "calls").value == 5 + 2


def test_the_permission_to_round_arrives_for_declared_formats_in_the_forward_pass(library):
    kernels = bind(library, lambda _: Launch(), formats=FORMATS, quantizes_activations=("int4",))
    rows, offsets, dense = torch.ones(1, 32, requires_grad=True), torch.tensor([1]), torch.ones(1, 1, 32)
    int4, mxfp4 = (moe_hal.quantize(dense, format, group_size=32) for format in ("int4", "mxfp4"))

    def gemm(weight, **options):
        return moe_hal.grouped_gemm(rows, weight, offsets, device="echo", **options)

    with temporary_backend(BackendSpec(name="echo", contract_version=1, device_type="cpu", load=lambda: kernels)):
        assert [gemm(weight, quantize_activations=True).item() for weight in (int4, mxfp4, dense)] == [1, 0, 0]
        assert gemm(int4).item() == 0
        assert torch.autograd.grad(gemm(int4, quantize_activations=True), rows)[0][0, 0] == 2


def test_a_native_kernel_can_decline(loss):
    assert loss(2.0, coeff=3.0) == loss(2.0, coeff=3.0) == 6
    assert moe_hal.get_backend("echo").dispatcher.stand_ins == {"aux_loss": 2}
