"""All of the XMX kernel that can run with no card, and the check that guards it on one."""

import ctypes
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from moe_hal import grouped_gemm
from moe_hal.backend import FORMATS, BackendSpec, Kernels
from moe_hal.backend.selection import get_backend, temporary_backend
from moe_hal.conformance.kit import compare, inputs, kernel_calls, quantized
from moe_hal.conformance.kit.subject import Subject
from moe_hal.native import Launch, bind, build
from moe_hal_xpu import toolchain, xmx

CPU, BF16, FP16 = torch.device("cpu"), torch.bfloat16, torch.float16


@pytest.fixture(scope="module")
def plain_xmx(xpu_library, tmp_path_factory):
    recipe = toolchain.recipe()
    folder = shutil.copytree(recipe.directory, tmp_path_factory.mktemp("xmx") / "csrc")
    shutil.copy(Path(__file__).with_name("plain_matrices.cpp"), folder)
    path = build(replace(recipe, name="xpu-test", directory=folder, sources=("plain_matrices.cpp", "device.cpp")))
    return bind(ctypes.CDLL(str(path)), lambda _: Launch(), formats=FORMATS)


@pytest.mark.parametrize(("format", "dtype"), [("dense", BF16), ("dense", FP16), ("fp8", FP16), ("mxfp4", BF16)])
def test_panels_and_addresses(plain_xmx, format, dtype):
    torch.manual_seed(0)
    sizes, out, width = [67, 0, 9], 131, 96
    arguments = inputs.gemm_arguments(sizes, out, width, dtype, tail=2)
    if format != "dense":
        arguments["weight"] = quantized.FORMATS[format](len(sizes), out, width)
    check = compare.as_sums if format == "dense" else compare.by_rows
    grad = inputs.run_rows(sizes, out, dtype, tail=2)
    with temporary_backend(BackendSpec(name="plain", contract_version=1, device_type="cpu", load=lambda: plain_xmx)):
        subject = Subject("plain", get_backend("plain"), lambda call: None)
        subject.repeats = False
        check(subject, grouped_gemm, **arguments)
        check(subject, kernel_calls.untransposed_gemm, **arguments | {"rows": grad})
        del arguments["weight"]
        compare.as_sums(subject, kernel_calls.grouped_weight_grad, grad=grad, **arguments)


def test_a_sycl_exception_becomes_a_python_error(plain_xmx):
    with pytest.raises(RuntimeError, match=r"the select_topk kernel failed: .*ext_intel_matrix"):
        plain_xmx.select_topk(torch.ones(1, 1), torch.empty(1, 1, dtype=torch.int32))


class Card:
    """Runs one table of kernels or the other, as the library does by its switch."""

    def __init__(self, tiled, on_xmx):
        self.tables, self.on = {False: tiled, True: on_xmx}, {BF16: False, FP16: False}

    def switch(self, dtype, on):
        self.on[dtype] = on
        return on

    def check(self):
        def kernel(name):
            return lambda first, *rest: getattr(self.tables[self.on[first.dtype]], name)(first, *rest)

        kernels = Kernels(grouped_gemm=kernel("grouped_gemm"), grouped_weight_grad=kernel("grouped_weight_grad"))
        return xmx.enable_where_right(kernels, CPU, self.switch)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_kernel_that_agrees_stays_on_even_if_loaded_under_fake_tensors(xpu, plain_xmx):
    card = Card(xpu.backend.kernels, plain_xmx)
    with FakeTensorMode():
        assert card.check() == [BF16, FP16]
    assert card.on == {BF16: True, FP16: True}


def off_by_one(kernel, rows, *rest):
    kernel(rows, *rest)
    rest[-1].view(-1)[-1] += rows.dtype == FP16


def flushing_subnormals(kernel, rows, *rest):
    kernel(rows.masked_fill(rows.abs() < torch.finfo(rows.dtype).tiny, 0), *rest)


def throwing(kernel, rows, *rest):
    if rows.dtype == FP16:
        raise RuntimeError("no such shape")
    kernel(rows, *rest)


@pytest.mark.parametrize("name", ["grouped_gemm", "grouped_weight_grad"])
@pytest.mark.parametrize("fault", [off_by_one, flushing_subnormals, throwing])
def test_a_kernel_that_fails_is_turned_off_with_a_warning(xpu, fault, name):
    tiled = xpu.backend.kernels
    card = Card(tiled, replace(tiled, **{name: lambda *arguments: fault(getattr(tiled, name), *arguments)}))
    with pytest.warns(RuntimeWarning, match=r"tiled GEMM for torch\.float16"):
        assert card.check() == [BF16]
    assert card.on == {BF16: True, FP16: False}


def test_a_device_with_no_matrix_units_declines(xpu_library):
    assert not xmx.switch(xpu_library, xpu_library.moe_xpu_emulation_queue(), BF16, True)
