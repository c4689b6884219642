"""Every instruction set compiles with no warning and passes the suite, emulated if this processor lacks it."""

import json
import os
import subprocess
import sys

import pytest
from emulation import builds

from moe_hal.native import build
from moe_hal_cpu import instruction_sets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the builds' hosts share memory as Linux does")

# The chosen set meets a larger suite in tests/conformance, and this one under the sanitizers.
TO_RUN = [name for name in builds.NAMES if name != instruction_sets.chosen()]
# Each takes a minute or two, and these only combine code that the others have.
COMBINATIONS = () if os.environ.get("MOE_HAL_CPU_ALL_BUILDS") == "1" else ("neon", "neon_dot", "avx512_vnni")
TO_RUN = [name for name in TO_RUN if name not in COMBINATIONS]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """One run, for all the builds whose tests were selected."""
    tests = [item for item in request.session.items if "outcomes" in item.fixturenames]
    names = [name for test in tests if not builds.why_not(name := test.callspec.params["name"])]
    if not names:
        return {}
    folder = tmp_path_factory.mktemp("builds")
    commands = json.dumps({name: builds.host_command(name, folder) for name in names}, default=str)
    subprocess.run([sys.executable, builds.HERE / "on_every_build.py", commands, folder / "report.json"], check=True)
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize("name", TO_RUN)
def test_a_build_passes_the_small_suite(name, outcomes):
    if reason := builds.why_not(name):
        stop = pytest.fail if os.environ.get("MOE_HAL_REQUIRE_EMULATORS") == "1" else pytest.skip
        stop(f"{name} cannot run here: {reason}")
    failures = outcomes[name]["failures"]
    assert not failures, "\n\n".join(failures[:5])
    assert outcomes[name]["passed"] > 700


@pytest.mark.parametrize(
    "name", [name for name in instruction_sets.buildable() if name not in (*instruction_sets.runnable(), *COMBINATIONS)]
)
def test_a_set_that_this_processor_lacks_compiles_to_its_own_instructions(name):
    assert build(builds.recipe(name)).exists()
