import subprocess

import pytest

from moe_hal_metax import emulator


@pytest.fixture(scope="session")
def sanitized():
    """The variables with which a new process runs the emulator under ASan and UBSan."""
    compiler = emulator.recipe().compiler
    # ASan looks for the C++ library's `throw` as it starts, which is before Python would load that library.
    preloads = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(preloads),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "MOE_HAL_SIMT": "sanitize",
    }
