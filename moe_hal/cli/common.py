"""What the subcommands share: consoles, one-line errors, and the options that several take."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from importlib.util import find_spec
from typing import Annotated, Any, NoReturn

import torch
import typer
from rich.console import Console

from moe_hal.backend.selection import Backend
from moe_hal.bench.presets import Layer
from moe_hal.errors import BackendUnavailableError

# Names, paths and compilers' messages pass through these, so nothing is read as markup.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

# Torch has no class for these errors.
_TOO_LARGE = re.compile(
    "can't allocate memory|not enough memory|bad_alloc|size calculation overflowed|Overflow when unpacking"
)
_MOST_TOKENS = 2**31 - 1
# Beyond these, dividing fp32 logits gives NaN. They already give the likeliest token, and an even choice.
_COLDEST, _HOTTEST = 1e-30, 1e30

DeviceOption = Annotated[
    str | None,
    typer.Option(help="A backend from 'moe-hal info', as NAME or NAME:INDEX. Left out, the one for CPU tensors."),
]


class Dtype(str, Enum):
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"

    @property
    def torch_dtype(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[self.value]


def fail(message: str) -> NoReturn:
    err.print("error:", " ".join(message.split()), soft_wrap=True)
    raise typer.Exit(1)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns the errors that a user can mend into one line and exit status 1."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has gone, and typer ends quietly.
    except (BackendUnavailableError, OSError, ValueError) as error:
        fail(str(error))
    except (MemoryError, OverflowError, RuntimeError, TypeError) as error:
        if isinstance(error, MemoryError | OverflowError | torch.OutOfMemoryError) or _TOO_LARGE.search(str(error)):
            reason = str(error).partition("\n")[0] or "out of memory"
            fail(f"a size is too large for this machine; choose a smaller one ({reason})")
        raise


def finite(option: typer.CallbackParam, value: float | None) -> float | None:
    """A callback for float options."""
    if value is not None and not math.isfinite(value):
        fail(f"{option.opts[0]} must be a finite number, but is {value}")
    return value


def sampling_options(temperature: float) -> dict[str, Any]:
    """For transformers' `generate`."""
    return {} if temperature < _COLDEST else {"do_sample": True, "temperature": min(temperature, _HOTTEST)}


def check_fits(layer: Layer, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
    """The system grants several allocations that each fit, and then kills the process as it fills them."""
    needed = (3 * layer.experts * layer.width + 2 * tokens) * layer.hidden * dtype.itemsize
    if device.type == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            fail(
                f"{tokens} tokens through a layer of {layer} need at least {needed >> 30} GiB, but this machine has "
                f"{memory >> 30}; choose fewer --tokens or a smaller --preset"
            )


def comma_separated(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def token_counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and float(part) > 0 for part in parts):
        fail(f"--tokens must be positive counts with commas between, like 1,64,512, but is {text!r}")
    if max(map(float, parts)) > _MOST_TOKENS:
        fail(f"--tokens must be at most {_MOST_TOKENS}, but is {text}")
    return list(dict.fromkeys(map(int, parts)))


def require_transformers(feature: str) -> None:
    if find_spec("transformers") is None:
        fail(f"{feature} needs transformers; install it with: pip install 'moe-hal[transformers]'")


def describe(backend: Backend) -> str:
    """The backend's name, with whatever qualifies a result that it gave."""
    notes = [backend.kernels.detail] if backend.kernels.detail else []
    if backend.emulated:
        notes.append("emulated on the CPU")
    if backend.dispatcher.stand_ins:
        notes.append(f"the reference stood in for {', '.join(backend.dispatcher.stand_ins)}")
    return f"{backend.name} ({'; '.join(notes)})" if notes else backend.name
