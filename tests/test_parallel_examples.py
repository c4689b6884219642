"""The examples of parallelism, under torchrun."""

import re

import pytest
from rank_pools import torchrun
from test_examples import EXAMPLES, run_example


def steps(result):
    """Each step's loss, and the least and the greatest load."""
    assert result.returncode == 0, result.stderr
    return [(float(loss), loads) for loss, loads in re.findall(r"loss (\S+), .* loads (.+)", result.stdout)]


@pytest.mark.parametrize(
    ("layout", "routing"),
    [(["--pp", 2, "--ep", 2, "--inductor"], []), (["--pp", 1, "--ep", 2], ["--balanced"])],
    ids=["compiled pipeline", "balanced"],
)
def test_deepseek_trains_on_ranks_as_in_one_eager_process(layout, routing):
    options = ["--steps", "5", "--layers", "2", *routing]
    alone = steps(run_example("train_deepseek.py", *options))
    together = steps(torchrun(layout[1] * layout[3], EXAMPLES / "train_deepseek.py", *layout, *options))
    assert together == [(pytest.approx(loss, abs=1e-4), loads) for loss, loads in alone]
    assert alone[4][0] < alone[0][0] - 0.5
    assert (alone[4][1] == "256 to 256") == bool(routing)


def test_a_rank_s_peak_memory_is_its_share():
    result = torchrun(2, EXAMPLES / "expert_memory.py", "--preset", "granite")
    assert result.returncode == 0, result.stderr
    peaks = [int(peak) for peak in re.findall(r"(\d+) MiB", result.stdout)]
    assert len(peaks) == 3
    assert all(40 <= peak < 60 for peak in peaks)  # The whole layer has 96 MiB.
