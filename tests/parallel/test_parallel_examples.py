"""Whole programs that join ranks, such as the examples."""

import os
import re
import subprocess
import sys

import pytest
from example_programs import EXAMPLES, run_example
from rank_pools import LOOPBACK, torchrun

# Gloo's workers run only when the main thread sleeps, as on a busy machine. Its last sleep keeps the GIL.
LATE_WORKER = """
import ctypes, os, sys, time, torch
from moe_hal.parallel import join_ranks

sys.setswitchinterval(100)
with join_ranks("cpu"):
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    time.sleep(0.2)  # For the workers to start.
    core = [min(os.sched_getaffinity(0))]
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, core)
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    torch.distributed.all_reduce(torch.ones(1), async_op=True)
ctypes.PyDLL(None).usleep(100_000)
"""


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


@pytest.mark.skipif(sys.platform != "linux", reason="it sets threads' priorities as Linux does")
def test_a_late_gloo_worker_does_not_abort_the_exit():
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment = {**os.environ, **rank, "GLOO_SOCKET_IFNAME": LOOPBACK}
    command = [sys.executable, "-c", LATE_WORKER]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
