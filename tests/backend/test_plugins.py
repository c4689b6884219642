"""A broken plugin is reported, and breaks nothing else."""

import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import moe_hal
from moe_hal.backend.discovery import plugins
from moe_hal.cli import app


def plugin_source(**fields):
    """The fields are source text."""
    fields = {"name": "'bad'", "contract_version": "1", "device_type": "'cpu'", "load": "Kernels"} | fields
    arguments = ", ".join(f"{name}={value}" for name, value in fields.items())
    header = "import sys\nfrom moe_hal.backend import BackendSpec, Kernels, hookimpl\n"
    return f"{header}@hookimpl\ndef moe_hal_backend():\n    return BackendSpec({arguments})\n"


FAULTS = {
    "missing import": ("import no_such_vendor_library", "No module named 'no_such_vendor_library'"),
    "syntax error": ("def (", "SyntaxError"),
    "exits on import": ("raise SystemExit('no driver')", "no driver"),
    "no hook": ("", "needs a moe_hal_backend()"),
    "unmarked hook": (plugin_source().replace("@hookimpl\n", ""), "marked @hookimpl"),
    "hook raises": (plugin_source(name="1 / 0"), "ZeroDivisionError"),
    "contract version": (plugin_source(contract_version="99"), "contract version 99, but this moe_hal has version 1"),
    "reused name": (plugin_source(name="'reference'"), "the name 'reference' belongs to moe-hal"),
    "name with an index": (plugin_source(name="'bad:1'"), "its name must be made of"),
    "no name": (plugin_source(name="None"), "its name must be made of"),
    "aliases": (plugin_source(aliases="None"), "its aliases must be a tuple"),
    "emulator": (plugin_source(emulator="Kernels"), "its emulator must be a BackendSpec"),
    "device type": (plugin_source(device_type="'abacus'"), "abacus"),
    "probe raises": (plugin_source(probe="lambda: 1 / 0"), "ZeroDivisionError"),
    "load exits": (plugin_source(load="lambda: sys.exit('no licence')"), "no licence"),
    "load returns nothing": (plugin_source(load="lambda: None"), "must return moe_hal.backend.Kernels"),
}


@pytest.fixture
def install(plugin_table, write_plugin, tmp_path, monkeypatch):
    """Discovers these plugins beside the reference. Other built-in backends are left out, as loading them compiles."""
    modules = []

    def install(**sources):
        modules.extend(write_plugin(name, source) for name, source in sources.items())
        monkeypatch.syspath_prepend(tmp_path)
        plugin_table[:] = [found for found in plugins.__wrapped__() if not found.built_in or found.name == "reference"]

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_plugin_is_explained_and_harms_no_other(install, fault):
    source, reason = FAULTS[fault]
    install(bad=source, good=plugin_source(name="'good'"))
    statuses = {status.distribution: status for status in moe_hal.list_backends()}
    assert reason in statuses["plugin-bad"].reason
    assert statuses["plugin-good"].available
    assert statuses["moe-hal"].available
    for device in ("good", "reference", None):
        assert moe_hal.count_tokens(torch.tensor([[1]]), 2, device=device).tolist() == [0, 1]
    assert moe_hal.get_backend("reference").kernels.detail == "plain PyTorch"

    info = CliRunner().invoke(app, ["info"], catch_exceptions=False)
    assert info.exit_code == 0
    assert reason in " ".join(info.output.split())


def test_asking_for_a_broken_plugin_gives_its_reason(install):
    install(bad=FAULTS["missing import"][0])
    with pytest.raises(moe_hal.BackendUnavailableError, match=r"'bad' is unavailable.*no_such_vendor_library"):
        moe_hal.route(torch.zeros(1, 2), 1, device="bad")


def test_of_two_plugins_with_one_name_the_same_one_always_wins(install):
    install(second=plugin_source(name="'twin'"), first=plugin_source(name="'twin'"))
    statuses = {status.distribution: status for status in moe_hal.list_backends()}
    assert statuses["plugin-first"].available
    assert "belongs to plugin-first" in statuses["plugin-second"].reason


def test_a_broken_plugin_does_not_hide_the_one_that_serves_its_device_type(install):
    install(mps="import no_such_vendor_library", good=plugin_source(name="'good'", device_type="'mps'"))
    assert moe_hal.get_backend("mps").name == "good"


def test_importing_and_discovering_load_no_vendor_library_and_compile_nothing(write_plugin, tmp_path):
    write_plugin("lazy", plugin_source(name="'lazy'", load="lambda: __import__('os')._exit(3)"))
    script = """
import sys, torch
before = set(sys.modules)
events = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "ctypes.dlopen") and events.append(event))
import moe_hal
assert not [name for name in sys.modules if name.startswith(("moe_hal_", "plugin_"))]
moe_hal.get_backend("reference")
assert "plugin_lazy" in sys.modules
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
assert not loaded & {"triton", "transformers", "pytest", "hypothesis"}, loaded
assert not events, events
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
