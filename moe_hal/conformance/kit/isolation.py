"""Trips a device assertion in a process of its own, since the device is unusable afterwards."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from moe_hal.backend.selection import get_backend
from moe_hal.conformance.kit.calls import KernelCall, describe_call
from moe_hal.conformance.kit.inputs import Arguments
from moe_hal.conformance.kit.trees import map_tensors

_CALLING = "calling"


def expect_assertion(
    device: str, operator: Callable[..., Any], arguments: Arguments, record: Callable[[KernelCall], object]
) -> None:
    """Fails unless the call ends in an assertion. Some runtimes raise it at the next wait, and others abort."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "output")
        log.touch()
        child = context.Process(target=_call, args=(device, operator, arguments, sender, log))
        child.start()
        sender.close()
        messages = []
        with suppress(EOFError):
            while True:
                messages.append(receiver.recv())
        child.join()
        output = log.read_text(errors="replace")

    for message in messages:
        if isinstance(message, KernelCall):
            record(message)
    if _CALLING not in messages:
        raise AssertionError(f"the process for this case could not load the backend:\n{output}")
    if child.exitcode == 0:
        raise AssertionError("a bad index passed quietly; it must trip a device assertion")
    if "assert" not in output.lower():
        raise AssertionError(f"a bad index must trip a device assertion, but gave exit {child.exitcode}:\n{output}")


def _call(device: str, operator: Callable[..., Any], arguments: Arguments, parent: Connection, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    backend = get_backend(device)
    placed = map_tensors(lambda _, tensor: tensor.to(backend.device), arguments)
    parent.send(_CALLING)
    try:
        with backend.dispatcher.observed_by(lambda *call: parent.send(describe_call(*call))):
            map_tensors(lambda _, tensor: tensor.cpu(), operator(**placed, device=device))
    except RuntimeError as error:
        # Only the first line: torch adds advice about assertions to every device error, stray accesses included.
        raise SystemExit(str(error).partition("\n")[0]) from None
    except Exception as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
