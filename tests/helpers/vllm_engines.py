"""Runs real vLLM engines on tiny models, in the environment that `make vllm` builds. See also `vllm_host`."""

import os
import pickle
import signal
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
PROGRAMS = ROOT / ".toolchains/vllm/bin"

PROMPTS = [[(7 * place + 31 * length) % 251 for place in range(length)] for length in (19, 5, 12)]
# Only so that a hung engine cannot hang the suite.
PATIENCE_S = 900


def environment(cache, **variables):
    """The variables that keep an engine on loopback and on one thread, and its files in `cache`."""
    # Without cached bytecode, each new process would compile vLLM's source again. Importing TRL silences vLLM's log.
    dropped = ("PYTHONDONTWRITEBYTECODE", "VLLM_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(HELPERS), os.environ.get("PYTHONPATH")))),
        "MOE_HAL_VLLM": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(cache),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        **variables,
    }


class JobFailedError(AssertionError):
    """Its message is all that the job printed."""


@dataclass
class Run:
    """Each prompt with its continuation, and the [length - 1, V] log-probabilities that the engine gave along it."""

    sequences: list[list[int]]
    logprobs: list[torch.Tensor]
    log: str

    @property
    def summary(self):
        """The line that says what moe_hal serves. Every worker prints it."""
        (line,) = {line[line.index("moe_hal serves") :] for line in self.log.splitlines() if "moe_hal serves" in line}
        return line

    @torch.no_grad()
    def errors(self, model):
        """At each position, the largest difference from a transformers model's log-probabilities."""
        expected = [model(torch.tensor([each[:-1]])).logits[0].float().log_softmax(-1) for each in self.sequences]
        return (torch.cat(self.logprobs) - torch.cat(expected)).abs().amax(-1)


class Engines:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        with (folder / "host.log").open("w") as log:
            self.host = subprocess.Popen(
                [PROGRAMS / "python", "-m", "vllm_host"],
                env=environment(self.cache),
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def call(self, name, *args, variables=None, **kwargs):
        """Runs "module:function", from tests/helpers, in a process of its own. Gives its result and its output."""
        job = Path(tempfile.mkdtemp(dir=self.folder))
        (job / "job").write_bytes(pickle.dumps((name, args, kwargs, variables or {})))
        print(job, file=self.host.stdin, flush=True)
        watchdog = threading.Timer(PATIENCE_S, self.close)
        watchdog.start()
        try:
            assert self.host.stdout.readline(), (self.folder / "host.log").read_text()
        finally:
            watchdog.cancel()
        log = (job / "log").read_text()
        if not (job / "result").exists():
            raise JobFailedError(log)
        return pickle.loads((job / "result").read_bytes()), log

    def generate(self, model, *, prompts=PROMPTS, new_tokens=4, variables=None, **options):
        """Starts an engine on the folder `model`, with `LLM`'s options, and continues all prompts in one batch."""
        result, log = self.call("vllm_host:generate", model, prompts, new_tokens, variables=variables, **options)
        return Run(*result, log)

    def refusal(self, model, **options):
        """Why moe_hal stopped this engine's start."""
        return reason_of(self.generate, model, **options)

    def close(self):
        os.killpg(self.host.pid, signal.SIGKILL)
        self.host.wait()


def reason_of(start, *args, **kwargs):
    """Why moe_hal stopped the job that `start` runs."""
    try:
        start(*args, **kwargs)
    except JobFailedError as failure:
        _, found, reason = str(failure).rpartition("UnservedError: ")
        assert found, failure
        return reason.splitlines()[0]
    raise AssertionError("nothing was refused")
