"""The backend that serves this process's engines."""

import torch
from torch import Tensor

from moe_hal.backend.selection import Backend, get_backend
from moe_hal.errors import BackendUnavailableError
from moe_hal.integrations.vllm import internals
from moe_hal.integrations.vllm.refusals import UnservedError
from moe_hal.ops.weight_arguments import weight_arguments
from moe_hal.weights.formats import QuantizedWeight

# The name in `MOE_HAL_VLLM`. It is looked up only in workers, since that may open a device or start a compiler.
requested: str | None = None


def serving_backend(device: torch.device) -> Backend:
    """The backend for a model on `device`. Unlike an operator, it never turns to the reference unasked."""
    name = requested or device.type
    try:
        backend = get_backend(name)
    except ValueError as error:
        raise UnservedError(f"on {name!r}", f"MOE_HAL_VLLM must be 0, 1 or a backend's name, and {error}") from error
    except BackendUnavailableError as error:
        raise UnservedError(f"on {name!r}", str(error)) from error
    if not backend.serves(device):
        raise UnservedError(f"on {name!r}", f"it takes tensors on {backend.device}, but vLLM's are on {device}")
    if internals.wants_batch_invariance() and not backend.kernels.batch_invariant:
        raise UnservedError("VLLM_BATCH_INVARIANT", f"backend {backend.name!r} does not promise that")
    return backend


def format_of(weight: Tensor | QuantizedWeight) -> str:
    return weight_arguments("weight", weight)[3]


def backend_reading(weight: Tensor | QuantizedWeight, layer_name: str) -> Backend:
    """The serving backend, if it has a kernel of its own for this weight's format."""
    data, _, _, format, _ = weight_arguments("weight", weight)
    backend = serving_backend(data.device)
    if format not in backend.kernels.formats:
        raise UnservedError(layer_name, f"backend {backend.name!r} has no kernel for {format} weights")
    return backend


def describe(weight: Tensor | QuantizedWeight) -> str:
    """A word for the line that says what is served, such as "int4" or "bfloat16"."""
    return str(weight.dtype).removeprefix("torch.") if isinstance(weight, Tensor) else format_of(weight)
