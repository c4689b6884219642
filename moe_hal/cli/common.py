"""What the subcommands share: consoles, one-line errors, and the options that several take."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from importlib.util import find_spec
from typing import Annotated, NoReturn

import torch
import typer
from rich.console import Console

from moe_hal.backend.selection import Backend
from moe_hal.errors import BackendUnavailableError

# Names, paths and compilers' messages pass through these, so nothing is read as markup.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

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


def comma_separated(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def token_counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        fail(f"--tokens must be positive counts with commas between, like 1,64,512, but is {text!r}")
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
