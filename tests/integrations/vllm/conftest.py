import os

import pytest
from vllm_engines import PROGRAMS, Engines


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    if not (PROGRAMS / "vllm").exists():
        stop = pytest.fail if os.environ.get("MOE_HAL_REQUIRE_EMULATORS") == "1" else pytest.skip
        stop("needs vLLM's environment, which `make vllm` builds")
    started = Engines(tmp_path_factory.mktemp("vllm"))
    yield started
    started.close()
