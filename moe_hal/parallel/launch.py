"""Joining the other processes that `torchrun` has started."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import distributed

from moe_hal.backend.selection import Device, get_backend


@contextmanager
def join_ranks(device: Device = None) -> Iterator[torch.device]:
    """Starts torch's default process group for a backend, and gives this rank's torch device.

    Args:
        device: The backend. With no index, each rank takes the accelerator numbered as its local rank.
    """
    if "LOCAL_RANK" not in os.environ:
        raise ValueError("this process is not one of several ranks; start it with torchrun --nproc-per-node N")
    place = get_backend(device).device
    if place.type != "cpu":
        index = int(os.environ["LOCAL_RANK"]) if place.index is None else place.index
        place = torch.device(place.type, index)
        torch.accelerator.set_device_index(index)
    distributed.init_process_group(distributed.get_default_backend_for_device(place))
    try:
        yield place
        # Not after an error: closing can wait for collectives that will now never finish.
        distributed.destroy_process_group()
    finally:
        # A gloo worker lets go of a collective's tensors after reporting it done, and needs the GIL for that. If Python
        # is exiting by then, the process aborts. Only a group's destructor joins its workers, and every DeviceMesh
        # keeps its groups alive. A barrier is no cure: it waits for the reports alone, and for the slowest rank.
        while _gloo_is_working():
            time.sleep(0.001)


def _gloo_is_working() -> bool:
    """Whether Linux lists a worker as ready to run. One that is idle, or waits for another rank, is asleep."""
    for status in Path("/proc/self/task").glob("*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            if b"(pt_gloo_runloop) R" in status.read_bytes():
                return True
    return False
