"""Starts `vllm serve` on loopback. The scripts in this folder run in the environment that `make vllm` builds."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HOST = "127.0.0.1"
LOOPBACK_ONLY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"}
# By default vLLM takes most of the machine's memory for its cache.
SMALL_CACHE = "--max-model-len", "1024", "--kv-cache-memory-bytes", str(2**28)


@dataclass(frozen=True)
class Server:
    """A server that is ready. `summary` is the line that says what moe_hal serves in it, if it does."""

    model: str
    url: str
    summary: str | None


@contextmanager
def serving(model: str, flags: Sequence[str], *, switch: str) -> Iterator[Server]:
    """`switch` is the value of `MOE_HAL_VLLM`, and `flags` go to `vllm serve`."""
    port = _free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *SMALL_CACHE, *flags]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            env=os.environ | LOOPBACK_ONLY | {"MOE_HAL_VLLM": switch},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            log = Path(output.name)
            while not _is_healthy(port):
                if process.poll() is not None:
                    sys.exit(f"{log.read_text()}\nvllm serve ended before it was ready")
                time.sleep(0.5)
            yield Server(model, f"http://{HOST}:{port}", _summary(log.read_text()))
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _summary(log: str) -> str | None:
    return next((line[line.index("moe_hal serves") :] for line in log.splitlines() if "moe_hal serves" in line), None)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=20)
    with suppress(ProcessLookupError):  # Its workers, if they have outlived it.
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
