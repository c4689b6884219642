"""Every instruction set compiles with no warning, and each that this processor can run passes the suite."""

import os
import subprocess
import sys

import pytest
import torch

from moe_hal import BackendUnavailableError
from moe_hal.native import build
from moe_hal_cpu import instruction_sets, library

STRICT = "c++ -Wall -Wextra -Werror"
# -O0 goes last, to override the recipe: optimising the instrumented kernels takes minutes.
SANITIZED = """sh -c 'exec c++ "$@" -O0 -fsanitize=address,undefined -fno-sanitize-recover=all' sh"""
# What torch.compile does is the same for every build.
KERNEL_CASES = ("--size", "small", "--complete", "-k", "not test_torch")


def conform(instruction_set, compiler, **environment):
    environment = {**os.environ, "CXX": compiler, "MOE_HAL_CPU_ISA": instruction_set, **environment}
    command = [sys.executable, "-m", "moe_hal", "conform", "--device", "cpu", *KERNEL_CASES]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"Backend cpu ({instruction_set})" in run.stdout


@pytest.mark.parametrize("instruction_set", instruction_sets.buildable())
def test_instruction_set(instruction_set, monkeypatch):
    monkeypatch.setenv("CXX", STRICT)
    build(library.recipe(instruction_set))
    if instruction_set not in instruction_sets.runnable():
        pytest.skip(f"{instruction_set} compiles, but this processor cannot run it")
    conform(instruction_set, STRICT)


def test_under_address_and_undefined_behaviour_sanitizers(monkeypatch):
    monkeypatch.setenv("CXX", SANITIZED)
    build(library.recipe(instruction_sets.chosen()))
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # ASan must see the C++ runtime at start-up, to follow exceptions.
    ]
    conform(instruction_sets.chosen(), SANITIZED, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.parametrize(
    "capability, flags, best",
    [
        ("DEFAULT", set(), "portable"),
        ("SVE256", set(), "portable"),
        ("AVX2", {"avx512_bf16", "avx512vbmi"}, "avx2"),
        ("AVX512", {"avx512_bf16"}, "avx512"),
        ("AVX512", {"avx512_bf16", "avx512vbmi"}, "avx512_bf16"),
    ],
)
def test_the_choice_follows_the_processor(monkeypatch, capability, flags, best):
    monkeypatch.delenv("MOE_HAL_CPU_ISA", raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(instruction_sets, "_linux_cpu_flags", lambda: flags)
    assert instruction_sets.chosen() == best


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setenv("MOE_HAL_CPU_ISA", "avx512")
    with pytest.raises(BackendUnavailableError, match="MOE_HAL_CPU_ISA is 'avx512'"):
        instruction_sets.chosen()
