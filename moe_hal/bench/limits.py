"""What the machine can do at best."""

import torch

from moe_hal.bench.timing import time_call

# Far more than any cache holds.
BUFFER_BYTES = 2**30
_COLUMNS = 1024
_REPEATS = 3


def read_bandwidth(device: torch.device) -> float:
    """The most bytes per second that torch reads from memory. Which of its calls comes nearest varies by machine."""
    buffer = torch.ones(BUFFER_BYTES // (4 * _COLUMNS), _COLUMNS, dtype=torch.float32, device=device)
    row = buffer[0].clone()
    readers = (buffer.sum, buffer.max, lambda: buffer @ row)
    return buffer.nbytes / min(time_call(read, device) for read in readers * _REPEATS)
