import os

import pytest
from vllm_engines import PROGRAMS, Engines


def pytest_collection_modifyitems(config, items):
    """Slow cases are deselected, so that a skip always means that the engine is missing."""
    if os.environ.get("MOE_HAL_THOROUGH") != "1":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    if not (PROGRAMS / "vllm").exists():
        stop = pytest.fail if os.environ.get("MOE_HAL_REQUIRE_EMULATORS") == "1" else pytest.skip
        stop("needs vLLM's environment, which `make vllm` builds")
    started = Engines(tmp_path_factory.mktemp("vllm"))
    yield started
    started.close()
