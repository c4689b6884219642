"""Fixtures that several test files share."""

import os
import sys

import pytest
import torch

from moe_hal.backend.discovery import plugins
from moe_hal.backend.selection import forget_choices
from moe_hal.layers.linear import Linear

# Tests read what commands print, whatever terminal they were started from.
os.environ["COLUMNS"] = "80"
for forcing in ("FORCE_COLOR", "TTY_COMPATIBLE"):
    os.environ.pop(forcing, None)


def process_settings():
    return {
        "environment": {name: value for name, value in os.environ.items() if name.startswith(("MOE_HAL", "CXX"))},
        "plugins": [plugin.name for plugin in plugins()],
        "threads": torch.get_num_threads(),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
    }


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    """Which files share a worker depends on timing, so a test that leaks a setting must fail by itself."""
    torch.manual_seed(0)
    before = process_settings()
    yield
    # `register` has no inverse, and commands call it too.
    if moe := sys.modules.get("transformers.integrations.moe"):
        moe.ExpertsInterface._global_mapping.pop("moe_hal", None)
    Linear.backend, Linear.quantize_activations = None, False
    assert process_settings() == before


@pytest.fixture
def plugin_table():
    """The live list of plugins, for a test to change. It is put back afterwards."""
    installed = plugins().copy()
    forget_choices()
    yield plugins()
    plugins()[:] = installed
    forget_choices()


@pytest.fixture
def write_plugin(tmp_path):
    """Writes a distribution with one module and a `moe_hal` entry point. With `tmp_path` on the path, it is found."""

    def write(name, source):
        module = f"plugin_{name}"
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[moe_hal]\n{name} = {module}\n")
        return module

    return write
