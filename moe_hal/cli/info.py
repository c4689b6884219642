"""`moe-hal info`."""

from importlib import metadata

import torch
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS, Kernels
from moe_hal.backend.discovery import DISTRIBUTION
from moe_hal.backend.selection import Backend, BackendStatus, list_backends
from moe_hal.cli.common import out
from moe_hal.integrations import ipex


def info() -> None:
    """List each backend: whether it can run here or why not, and which kernels are its own."""
    out.print(f"moe-hal {metadata.version(DISTRIBUTION)}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    out.print(ipex.describe_installed(), soft_wrap=True)
    for status in list_backends():
        facts = Table.grid(padding=(0, 2))
        facts.add_column(style="dim", no_wrap=True)
        facts.add_column(overflow="fold")
        rows = {"reason": str(status.reason)} if status.backend is None else _facts(status.backend)
        for label, value in rows.items():
            if value:
                facts.add_row(label, value)
        out.print()
        out.print(_heading(status))
        out.print(Padding.indent(facts, 2))


def _heading(status: BackendStatus) -> Text:
    if status.backend is None:
        state = ("unavailable", "red")
    else:
        state = ("available, emulated on the CPU", "yellow") if status.backend.emulated else ("available", "green")
    origin = "" if status.distribution == DISTRIBUTION else f" (from {status.distribution})"
    return Text.assemble((status.name, "bold"), origin, ": ", state)


def _facts(backend: Backend) -> dict[str, str]:
    kernels = backend.kernels
    return {
        "detail": kernels.detail,
        "tensors on": "any device" if backend.serves_any_device else str(backend.device),
        "own kernels": ", ".join(kernels.own) or "none",
        "reference stands in": ", ".join(name for name in BASIC_KERNELS if name not in kernels.own),
        "composed": ", ".join(name for name in FUSED_KERNELS if name not in kernels.own),
        "float types": ", ".join(str(dtype).removeprefix("torch.") for dtype in kernels.dtypes),
        "weight formats": ", ".join(kernels.formats),
        "8-bit activations": _rounding(kernels),
        "batch-invariant": "yes" if kernels.batch_invariant else "no",
    }


def _rounding(kernels: Kernels) -> str:
    formats = ", ".join(kernels.quantizes_activations)
    return f"with {formats}, if quantize_activations is set" if formats else "never"
