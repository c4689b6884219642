"""Real engines on tiny models, against transformers in fp32."""

import pytest
from vllm_models import save_model

# In fp32, only the order of sums differs.
EXACT = 1e-4


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    return folder, save_model("granitemoe", folder)


def test_float_experts_match_transformers(engines, granite):
    folder, model = granite
    run = engines.generate(folder, dtype="float32")
    assert run.summary.startswith(
        "moe_hal serves 2 layers of experts (float32) and 0 of 7 linear layers on backend 'cpu'"
    )
    assert run.errors(model).max() < EXACT
