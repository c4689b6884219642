"""Whole programs that join ranks, such as the examples."""

import io
import os
import re
import runpy
import subprocess
import sys
from contextlib import nullcontext, redirect_stdout
from unittest import mock

import pytest
import torch
from example_programs import EXAMPLES
from parallel_checks import needs_a_mesh_for_each_parameter
from rank_pools import LOOPBACK, run_on, torchrun
from torch import distributed

from moe_hal.bench.presets import Layer

CPU = torch.device("cpu")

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


def steps(printed):
    """Each step's loss and gradient norm, and the least and the greatest load."""
    found = re.findall(r"loss (\S+), gradient norm (\S+), .* loads (.+)", printed)
    return [(float(loss), float(norm), loads) for loss, norm, loads in found]


def close_to(expected):
    return [(pytest.approx(loss, abs=1e-4), pytest.approx(norm, rel=1e-4), loads) for loss, norm, loads in expected]


def train_deepseek(*options, ranks=1):
    """The example's steps, in this process. With several `ranks` it is one of them, and all get what one printed."""
    example = runpy.run_path(str(EXAMPLES / "train_deepseek.py"))
    with mock.patch.dict(os.environ, WORLD_SIZE=str(ranks)), redirect_stdout(io.StringIO()) as printed:
        args = example["parse"](["--layers", "2", *map(str, options)])
        example["train"](args, CPU, example["mesh_for"](args, CPU) if ranks > 1 else None)
    everyone = [printed.getvalue()] * ranks
    if ranks > 1:
        distributed.all_gather_object(everyone, printed.getvalue())
    return steps("".join(everyone))


def check_deepseek(options, expected):
    assert train_deepseek(*options, ranks=distributed.get_world_size()) == close_to(expected)


@needs_a_mesh_for_each_parameter
def test_deepseek_trains_compiled_under_fsdp_as_in_one_eager_process_and_resumes_on_other_meshes(tmp_path):
    alone = train_deepseek("--steps", 7)
    assert alone[4][0] < alone[0][0] - 0.5
    options = ["--dp", 2, "--ep", 2, "--inductor", "--steps", 5, "--layers", 2, "--save", tmp_path]
    result = torchrun(4, EXAMPLES / "train_deepseek.py", *options)
    assert result.returncode == 0, result.stderr
    assert steps(result.stdout) == close_to(alone[:5])

    resume = ["--steps", 7, "--resume", tmp_path]  # The second step shows the optimiser's state.
    for layout in ("--ep", "--dp", "--pp"):
        run_on(2, check_deepseek, [layout, 2, *resume], alone[5:])
    assert train_deepseek(*resume) == close_to(alone[5:])


@pytest.mark.parametrize(
    ("layout", "routing"),
    [
        (["--pp", 2, "--ep", 2], ["--balanced"]),
        (["--pp", 2, "--ep", 2], []),
        pytest.param(["--pp", 2, "--dp", 2], [], marks=needs_a_mesh_for_each_parameter),
    ],
    ids=["balanced", "experts", "copies"],
)
def test_deepseek_trains_in_a_pipeline_as_in_one_process(layout, routing):
    alone = train_deepseek("--steps", 2, *routing)
    assert (alone[1][2] == "256 to 256") == bool(routing)
    run_on(4, check_deepseek, [*layout, "--steps", 2, *routing], alone)


def check_training_memory():
    measure = runpy.run_path(str(EXAMPLES / "training_memory.py"))["measure"]
    sizes, whole = Layer(64, 32, 8, 2), 4 * (4 * 64 * 64 + 8 * 64 + 8 * 3 * 64 * 32)
    for dp, ep in ((1, 4), (2, 2), (4, 1)):
        parameters, gradients, state = measure(sizes, dp, ep, "cpu", CPU)
        assert parameters == gradients == whole // 4
        assert 0 <= state - 2 * parameters < 64  # Adam also counts each parameter's steps.


@needs_a_mesh_for_each_parameter
def test_a_rank_trains_with_its_share_of_the_parameters_gradients_and_optimiser_state():
    run_on(4, check_training_memory)


def run_recipe(source, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("moe_hal.parallel.join_ranks", lambda _: nullcontext(CPU))  # The pool has joined them.
        exec(source, names := {})
    assert names["norm"].isfinite() and names["norm"] > 0


@needs_a_mesh_for_each_parameter
@pytest.mark.parametrize("heading", ["With FSDP2", "Without a wrapper"])
def test_the_documented_recipes_run(heading, tmp_path):
    page = (EXAMPLES.parent / "docs" / "parallelism.md").read_text()
    source = re.search(rf"### {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    run_on(4, run_recipe, source, tmp_path)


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
