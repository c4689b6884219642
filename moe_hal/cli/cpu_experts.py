"""`--cpu-experts`, for the commands that run a model."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

from moe_hal.backend.selection import Backend, get_backend
from moe_hal.cli.common import describe, fail
from moe_hal.layers.host import backend_on_host

_ALL = 2**30  # More layers than any model has.

CpuExpertsOption = Annotated[
    str | None,
    typer.Option(metavar="all|N", help="Keep the experts of all layers, or of the first N, on the CPU."),
]


def layer_count(option: str | None) -> int:
    if option is None:
        return 0
    if option != "all" and not option.isdecimal():
        fail(f"--cpu-experts takes 'all' or a number of layers, but is {option!r}")
    return _ALL if option == "all" else int(min(float(option), _ALL))


def layers_beside(device: str | None, option: str | None) -> int:
    """`layer_count`, for a command that runs on the CPU unless it is given a device."""
    if (count := layer_count(option)) and device is None:
        fail("--cpu-experts keeps experts off an accelerator; name that with --device, such as --device cuda")
    return count


def load_beside(load: Callable[[torch.device], tuple[Any, Any]], device: torch.device, layers: int) -> tuple[Any, Any]:
    """The model and tokenizer that `load` gives. If experts are to stay on the CPU, it loads and quantises there."""
    from moe_hal.integrations.transformers import keep_experts_on_cpu  # It needs transformers.

    model, tokenizer = load(torch.device("cpu") if layers else device)
    return keep_experts_on_cpu(model, device, layers) if layers else model, tokenizer


def host_backend(device: str | None) -> Backend:
    return get_backend(backend_on_host(device))


def describe_placement(model: Any, device: str | None) -> str:
    from moe_hal.integrations.transformers.host_experts import count_on_cpu  # It needs transformers.

    kept, layers = count_on_cpu(model)
    return f"on the CPU: the experts of {kept} of {layers} layers, with {describe(host_backend(device))}"
