"""What the built library holds, and how it behaves on a caller's queue, as on a card."""

import os
import re
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moe_hal.native.builder import INCLUDE_DIRECTORY, build
from moe_hal_xpu import emulation, hardware, moe_hal_backend, toolchain, xmx

# From the SPIR-V specification.
MAGIC, HEADER_WORDS = struct.pack("<I", 0x07230203), 5
OP_EXTENSION, OP_IMPORT, OP_MEMORY_MODEL, OP_ENTRY_POINT, OP_CAPABILITY = 10, 11, 14, 15, 17
FLOAT64 = 10


def spirv_kernels(library):
    """Each kernel's name, with the capabilities and extensions of its module."""
    kernels = {}
    for module in Path(library._name).read_bytes().split(MAGIC)[1:]:
        needs, at = set(), 4 * (HEADER_WORDS - 1)
        while True:
            opcode, words, operand = struct.unpack_from("<HHI", module, at)
            if opcode == OP_CAPABILITY:
                needs.add(operand)
            elif opcode == OP_EXTENSION:
                needs.add(module[at + 4 : at + 4 * words].rstrip(b"\0").decode())
            elif opcode == OP_ENTRY_POINT:
                kernels[module[at + 12 : module.index(b"\0", at + 12)].decode()] = needs
            elif opcode not in (OP_IMPORT, OP_MEMORY_MODEL):
                break
            at += 4 * words
    return kernels


def test_every_kernel_is_spirv_with_no_fp64(xpu_library):
    kernels = spirv_kernels(xpu_library)
    registered = re.findall(rb"_ZTSN3moe3xpu(?:5|3xmx10Large)Entry\w+", Path(xpu_library._name).read_bytes())
    assert {name.decode() for name in registered} == set(kernels)
    assert [name for name, needs in kernels.items() if FLOAT64 in needs] == []


def run_compiler(*arguments):
    recipe = toolchain.card_recipe()
    command = [*recipe.compiler, *recipe.flags, f"-I{recipe.directory}", f"-I{INCLUDE_DIRECTORY}", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_sources_have_no_warnings(xpu_library, tmp_path):
    """As for a card, and as one file, since most of the time goes into SYCL's headers."""
    whole = tmp_path / "whole.cpp"
    whole.write_text("".join(f'#include "{path}"\n' for path in toolchain.recipe().directory.rglob("*.cpp")))
    done = run_compiler("-fsyntax-only", "-Wall", "-Wextra", "-Werror", whole)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("shared", "body", "complaint"),
    [("float all[16385];", "s.all[0] = 1;", "kMostLocalBytes"), ("float x;", "*to = sycl::exp(double{s.x});", "fp64")],
    ids=["local_memory", "fp64"],
)
def test_a_kernel_beyond_a_gpus_limits_does_not_build(xpu_library, tmp_path, shared, body, complaint):
    source = tmp_path / "greedy.cpp"
    source.write_text(f"""
        #include "device.h"
        struct Greedy {{
          struct Shared {{ {shared} }};
          float* to;
          void operator()(const moe::xpu::Block&, Shared& s) const {{ {body} }}
        }};
        void launch(moe::xpu::Device& device) {{ device.run(1, Greedy{{}}); }}
    """)
    done = run_compiler("-c", source, "-o", tmp_path / "greedy.o")
    assert done.returncode != 0 and complaint in done.stderr


def test_a_cards_driver_is_asked_for_64_bit_offsets(xpu_library, tmp_path, monkeypatch):
    """With one small kernel in place of the backend's, which take long to compile."""
    (tmp_path / "small.cpp").write_text("""
        #include <sycl/sycl.hpp>
        void launch(sycl::queue& queue, int* to) { queue.single_task([=] { *to = 1; }); }
    """)
    monkeypatch.setattr(toolchain, "build", lambda recipe: build(replace(recipe, directory=tmp_path)))
    assert b"-ze-opt-greater-than-4GB-buffer-required" in moe_hal_backend().build().read_bytes()


ON_A_QUEUE = """
import torch
from moe_hal.native import Launch, bind
from moe_hal_xpu import emulation

library = emulation.library()
queued = bind(library, lambda _: Launch(library.moe_xpu_emulation_queue()))
waiting = emulation.load()
rows, out, spare = torch.ones(2, 4), torch.zeros(1, 4), torch.zeros(1, 4)
good, bad = torch.tensor([[[0, 1]], [[0, 2]]], dtype=torch.int32)
for slots in (good, bad):
    queued.combine_rows(rows, slots, None, out)
    waiting.combine_rows(rows, good, None, spare)
    print("sum", out.tolist(), flush=True)
"""


def test_on_a_callers_queue_a_bad_index_trips_an_assertion(xpu_library):
    done = subprocess.run([sys.executable, "-c", ON_A_QUEUE], capture_output=True, text=True)
    assert done.returncode != 0
    assert re.findall("^sum.*", done.stdout, re.MULTILINE) == ["sum [[2.0, 2.0, 2.0, 2.0]]"]
    assert re.search("Assertion .* is out of range", done.stdout + done.stderr)


def test_a_missing_cpu_device_is_explained(xpu_library):
    environment = os.environ | {"MOE_HAL_EMULATE": "1", "ONEAPI_DEVICE_SELECTOR": "opencl:gpu"}
    command = [sys.executable, "-c", "import moe_hal; moe_hal.get_backend('xpu')"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "backend 'xpu' is unavailable: SYCL finds no CPU device" in done.stderr


def test_a_missing_compiler_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_HAL_ICPX", str(tmp_path / "icpx"))
    assert "make toolchains" in emulation.probe()


def test_a_torch_without_xpu_is_explained(monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", None)
    assert "MOE_HAL_EMULATE=1" in hardware.probe()


@pytest.mark.parametrize(
    ("torchs", "suits"), [("20250301", True), ("20250400", True), ("20250201", False), ("20260000", False)]
)
def test_the_compiler_must_suit_torchs_runtime(torchs, suits):
    assert toolchain.suits_torch(20250302, int(torchs)) == suits


@pytest.mark.parametrize(
    ("torchs", "chosen"), [(None, "checkout"), ("20250302", "checkout"), ("20260000", "path"), ("20240100", "checkout")]
)
def test_the_compiler_that_suits_torch_is_chosen(monkeypatch, tmp_path, torchs, chosen):
    for place, version in (("checkout", "2025.3.2"), ("path", "2026.0.0")):
        (tmp_path / place).mkdir()
        (tmp_path / place / "icpx").write_text(f"#!/bin/sh\necho 'Intel(R) oneAPI DPC++/C++ Compiler {version}'")
        (tmp_path / place / "icpx").chmod(0o755)
    monkeypatch.setattr(toolchain, "_IN_CHECKOUT", tmp_path / "checkout/icpx")
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.delenv("MOE_HAL_ICPX", raising=False)
    monkeypatch.setattr(torch.version, "xpu", torchs)
    assert shutil.which(toolchain.compiler()) == str(tmp_path / chosen / "icpx")


def test_loading_for_a_card(xpu_library, monkeypatch):
    """torch.xpu is a mock here, whose queue is the CPU device's."""
    queue, built_by = xpu_library.moe_xpu_emulation_queue(), xpu_library.moe_xpu_compiler_version()
    monkeypatch.setattr(toolchain, "build_for_cards", toolchain.build_for_emulation)
    monkeypatch.setattr(xmx, "enable_if_right", lambda library, on, *_: [torch.bfloat16] if on == queue else [])
    monkeypatch.setattr(torch._C, "_xpu_getCurrentRawStream", {1: queue}.get, raising=False)
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 1)
    monkeypatch.setattr(torch.xpu, "get_device_name", str)
    monkeypatch.setattr(torch.version, "xpu", str(built_by))
    assert hardware.load().detail == "xpu:1, XMX for bfloat16"
    monkeypatch.setattr(torch.version, "xpu", "20240100")
    with pytest.raises(RuntimeError, match=r"use the icpx of oneAPI 2024\.1"):
        hardware.load()
