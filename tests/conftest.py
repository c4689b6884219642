"""Fixtures that several test files share."""

import pytest

from moe_hal.backend.discovery import plugins
from moe_hal.backend.selection import _backend_for


@pytest.fixture
def plugin_table():
    """The live list of plugins, for a test to change. It is put back afterwards."""
    installed = plugins().copy()
    _backend_for.cache_clear()
    yield plugins()
    plugins()[:] = installed
    _backend_for.cache_clear()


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
