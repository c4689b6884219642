"""The choice of an instruction set, from what the system says of the processor."""

import io
import platform
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from moe_hal import BackendUnavailableError
from moe_hal_cpu import instruction_sets

ZEN_4 = "avx512f avx512_vnni avx512_bf16 avx512vbmi"
GRAVITON_3 = "fp asimd asimddp sve svei8mm svebf16 i8mm bf16"


@pytest.fixture
def processor(monkeypatch):
    monkeypatch.delenv("MOE_HAL_CPU_ISA", raising=False)
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)

    def pretend(machine, capability, features, system="Linux"):
        cpuinfo = f"processor\t: 0\n{'Features' if machine == 'aarch64' else 'flags'}\t: {features}\n"
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        monkeypatch.setattr(instruction_sets, "Path", lambda _: SimpleNamespace(open=lambda: io.StringIO(cpuinfo)))

    return pretend


@pytest.mark.parametrize(
    "machine, capability, features, best",
    [
        ("x86_64", "DEFAULT", ZEN_4, "portable"),
        ("x86_64", "AVX2", ZEN_4, "avx2"),
        ("x86_64", "AVX2", "avx2 avx_vnni", "avx2_vnni"),
        ("x86_64", "AVX512", "avx512f", "avx512"),
        ("x86_64", "AVX512", "avx512f avx512_vnni avx512_bf16", "avx512_vnni"),
        ("x86_64", "AVX512", ZEN_4, "avx512_bf16"),
        ("x86_64", "AVX512", f"{ZEN_4} avx_vnni", "avx512_bf16"),
        ("aarch64", "DEFAULT", "fp asimd", "portable"),
        ("aarch64", "DEFAULT", "fp asimd asimddp", "neon_dot"),
        ("aarch64", "DEFAULT", "fp asimd asimddp i8mm", "neon_dot"),
        ("aarch64", "SVE256", GRAVITON_3, "neon_i8mm"),
        ("ppc64le", "VSX", GRAVITON_3, "portable"),
    ],
)
def test_the_choice_follows_the_processor(processor, machine, capability, features, best):
    processor(machine, capability, features)
    assert instruction_sets.chosen() == best


@pytest.mark.parametrize("has_more, best", [(0, "neon_dot"), (1, "neon_i8mm")])
def test_macos_is_asked_through_sysctl(processor, monkeypatch, has_more, best):
    processor("arm64", "DEFAULT", "", "Darwin")
    features = {"DotProd": 1, "BF16": has_more, "I8MM": has_more}
    listing = "".join(f"hw.optional.arm.FEAT_{name}: {value}\n" for name, value in features.items())
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listing))
    assert instruction_sets.chosen() == best


def test_a_system_with_no_cpuinfo_has_what_torch_finds(processor, monkeypatch, tmp_path):
    processor("x86_64", "AVX512", ZEN_4)
    monkeypatch.setattr(instruction_sets, "Path", lambda _: Path(tmp_path, "absent"))
    assert instruction_sets.runnable() == ["portable", "avx2", "avx512"]


def test_torch_s_variable_limits_arm_too(processor, monkeypatch):
    processor("aarch64", "DEFAULT", GRAVITON_3)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert instruction_sets.chosen() == "portable"


def test_the_variable_picks_any_set_that_the_processor_has_and_no_other(processor, monkeypatch):
    processor("x86_64", "AVX512", ZEN_4)
    for name in ("portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16"):
        monkeypatch.setenv("MOE_HAL_CPU_ISA", name)
        assert instruction_sets.chosen() == name
    for name in ("avx2_vnni", "neon_dot", "sse"):
        monkeypatch.setenv("MOE_HAL_CPU_ISA", name)
        with pytest.raises(BackendUnavailableError, match=f"MOE_HAL_CPU_ISA is '{name}'"):
            instruction_sets.chosen()
