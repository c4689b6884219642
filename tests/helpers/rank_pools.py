"""Runs test functions on several gloo ranks. The ranks are started once, and serve test after test."""

import atexit
import functools
import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

LOOPBACK = socket.if_indextoname(1)
TIMEOUT = timedelta(minutes=10)  # One rank may compile long after the others have finished.

# Forking from a server that has imported torch makes each further rank nearly free.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["moe_hal.parallel", "torch._dynamo", "torch.distributed.checkpoint", "pytest"])
_pools = {}


class Pool:
    def __init__(self, size, timeout=TIMEOUT):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (theirs, rank, size, f"{self.folder.name}/store", timeout)
            self.processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def start(self, function, *arguments, **options):
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments, options))

    def first_failure(self):
        pending = list(self.pipes)
        while pending:
            for pipe in wait(pending):
                pending.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "it died"
                if failure:
                    return f"rank {self.pipes.index(pipe)}: {failure}"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run_on(size, function, *arguments, **options):
    """Calls a module's top-level `function` on every one of `size` ranks, and fails if any of them does."""
    if size not in _pools:
        _pools[size] = Pool(size)
    _pools[size].start(function, *arguments, **options)
    if failure := _pools[size].first_failure():
        _pools.pop(size).close()  # The others may be left waiting in a collective.
        pytest.fail(f"of {size} ranks, {failure}", pytrace=False)


def on_ranks(*sizes):
    """Makes a test's body run on that many ranks, for each size in turn."""

    def decorate(test):
        @functools.wraps(test)
        def run(**options):
            for size in sizes:
                run_on(size, test, **options)

        return run

    return decorate


@functools.cache
def world_mesh(copies=1):
    size = distributed.get_world_size()
    return init_device_mesh("cpu", (size,) if copies == 1 else (copies, size // copies))


@functools.cache
def named_mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def torchrun(ranks, *arguments, **environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", **environment}
    command = [*launcher, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def _serve(pipe, rank, size, store, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        module, name, arguments, options = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            getattr(function, "__wrapped__", function)(*arguments, **options)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not Exceptions.
            pipe.send(traceback.format_exc())


@atexit.register
def _close_pools():
    while _pools:
        _pools.popitem()[1].close()
