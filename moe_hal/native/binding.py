"""Turns a library that implements include/moe_hal/abi.h into a table of kernels.

Every field of that ABI is 8 bytes wide, so a call's arguments are one flat run of numbers. A plan packs all but the
addresses once.
"""

import ctypes
import math
import struct
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS, Kernels, Launcher, PlannedKernel, leaves_of
from moe_hal.backend.memory import scratch
from moe_hal.options import ACTIVATIONS, SCORES, Activation
from moe_hal.reference import ranges
from moe_hal.weights.formats import FORMATS
from moe_hal.weights.operand import Weight

# The codes of `DType` and `Status` in abi.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.uint8: 3,
    torch.int8: 3,
    torch.float8_e4m3fn: 3,
    torch.bool: 3,
    torch.int16: 4,
    torch.int32: 5,
    torch.int64: 6,
}
_BAD_INDEX, _FAILED = -1, -2

_pack_launch = struct.Struct("5Q").pack  # Unsigned, since an Intel GPU's addresses have the top bit set.


class Launch(NamedTuple):
    """Where a call runs: a GPU's stream or queue and the card's index, or the number of CPU threads."""

    stream: int = 0
    device_index: int = 0
    threads: int = 1


def bind(library: ctypes.CDLL, launch_on: Callable[[torch.device], Launch], **declared: Any) -> Kernels:
    """The kernels that `library` exports, each as `moe_<kernel>`. `declared` holds the other fields of `Kernels`."""
    names = [name for name in BASIC_KERNELS + FUSED_KERNELS if hasattr(library, f"moe_{name}")]
    kernels: dict[str, Any] = {name: _NativeKernel(library, name, launch_on) for name in names}
    return Kernels(**kernels, **declared)


class _NativeKernel(PlannedKernel):
    alignment = 1  # The kernels look at their addresses themselves.

    def __init__(self, library: ctypes.CDLL, name: str, launch_on: Callable[[torch.device], Launch]) -> None:
        self._library, self._name, self._launch_on = library, name, launch_on
        self._function = library[f"moe_{name}"]
        self._function.restype = ctypes.c_int64

    def plan(self, *arguments: Any) -> Launcher:
        return self._launcher(arguments, on_bad_index=lambda: NotImplemented)

    def __call__(self, *arguments: Any) -> object:
        def explain() -> None:
            # The kernel says only that some index is bad. The core's check finds it, and words the error.
            _INDEX_CHECKS[self._name](*arguments)
            raise ValueError("an index was out of range while the kernel ran; is another thread changing its inputs?")

        return self._launcher(arguments, explain)(tuple(tensor.data_ptr() for tensor in _tensors_of(arguments)))

    def _launcher(self, arguments: tuple[Any, ...], on_bad_index: Callable[[], object]) -> Launcher:
        function, launch_on, device = self._function, self._launch_on, arguments[0].device
        fixed, arrange, pack = _packer(_FIELDS[self._name](*arguments), _tensors_of(arguments))
        on_host = device.type == "cpu"
        # The host has no stream, and its thread count is part of the signature.
        always = launch_on(device) if on_host else None
        most_needed = 0  # The need for scratch can depend on the routing.

        def launch(addresses: tuple[int, ...]) -> object:
            nonlocal most_needed
            packed, size = pack(*arrange(addresses + fixed)), most_needed
            stream, index, threads = always or launch_on(device)
            while True:
                memory = scratch(size, device, on_host) if size else (None, 0)
                status = function(packed, _pack_launch(stream, index, threads, memory[1], size))
                if status <= 0:
                    break
                size = most_needed = status
            if not status:
                return None
            if status == _FAILED:
                last_error = self._library["moe_last_error"]
                last_error.restype = ctypes.c_char_p
                raise RuntimeError(f"the {self._name} kernel failed: {last_error().decode(errors='replace')}")
            return on_bad_index() if status == _BAD_INDEX else NotImplemented

        return launch


def _tensors_of(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in leaves_of(arguments) if isinstance(leaf, Tensor)]


def _packer(fields: tuple[Any, ...], tensors: list[Tensor]) -> tuple[tuple[bytes, ...], Any, Callable[..., bytes]]:
    """The runs of bytes around the addresses; what puts addresses and then runs in order; and what joins them."""
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    runs, order = [b""], [len(tensors)]
    for field in leaves_of(fields):
        if isinstance(field, Tensor):
            order += places[id(field)], len(tensors) + len(runs)
            ones = (1,) * (3 - field.ndim)
            runs.append(struct.pack("7q", DTYPE_CODES[field.dtype], *field.shape, *ones, *field.stride(), *ones))
        else:
            runs[-1] += bytes(64) if field is None else struct.pack("d" if isinstance(field, float) else "q", field)
    return tuple(runs), itemgetter(*order), struct.Struct("=" + "Q".join(f"{len(run)}s" for run in runs)).pack


def _weight(weight: Weight) -> tuple[Any, ...]:
    zeros = weight.zeros if weight.factor is None else None
    return FORMATS.index(weight.format), *weight[1:3], zeros, *weight[4:], weight.quantize_activations, weight.factor


def _activation(activation: Activation) -> tuple[Any, ...]:
    kind, limit = ACTIVATIONS.index(activation.kind), float(activation.clamp or math.inf)
    return kind, limit, bool(activation.interleaved), float(activation.alpha), float(activation.beta)


def _route(logits: Tensor, options: Any, *outputs: Tensor) -> tuple[Any, ...]:
    score, renormalize, scale, groups, *tensors = options
    limits = (0, 0, 0) if groups is None else (groups.count, groups.keep, groups.best)
    return logits, *tensors, *outputs, SCORES.index(score), renormalize, float(scale), limits


def _experts(x: Tensor, experts: Any, *rest: Tensor | None) -> tuple[Any, ...]:
    w13, w2, b13, b2, activation = experts
    return x, *rest[:3], b13, b2, *rest[3:], _weight(w13), _weight(w2), _activation(activation)


def _lora_experts(x: Tensor, experts: Any, lora13: Any, lora2: Any, *rest: Tensor | None) -> tuple[Any, ...]:
    return _experts(x, experts, *rest), *(lora or (None, None, 0.0) for lora in (lora13, lora2))


# Each kernel's arguments, in the order of its structure in abi.h. None is a tensor that was left out.
_FIELDS: dict[str, Any] = {
    "select_topk": lambda *tensors: tensors,
    "sort_routes": lambda ids, expert_map, block_size, out: (ids, expert_map, out, block_size),
    "gather_rows": lambda x, routes, top_k, out: (x, routes, out, top_k),
    "combine_rows": lambda *tensors: tensors,
    "grouped_gemm": lambda rows, weight, ends, bias, flip, out: (rows, ends, bias, out, _weight(weight), flip),
    "grouped_weight_grad": lambda *tensors: tensors,
    "aux_loss": lambda probs, counts, factor, out: (probs, counts, out, float(factor)),
    "fused_route": _route,
    "fused_permute": lambda x, ids, expert_map, routes, rows: (ids, expert_map, routes, 1, x, rows),
    "fused_experts": _experts,
    "fused_lora_experts": _lora_experts,
    "fused_activation_grad": lambda *given: (given[:3], given[4:], _activation(given[3])),
}
_INDEX_CHECKS: dict[str, Any] = {
    "sort_routes": lambda ids, expert_map, _, out: ranges.local_ids(ids, expert_map, len(out.offsets)),
    "combine_rows": lambda rows, slots, *_: ranges.check_slots(slots, len(rows)),
    "grouped_gemm": lambda rows, _, offsets, *rest: ranges.check_offsets(offsets, len(rows)),
    "grouped_weight_grad": lambda _, rows, offsets, out: ranges.check_offsets(offsets, len(rows)),
    "fused_route": lambda logits, options, *_: ranges.check_ids(options.replay, logits.shape[1]),
    "fused_permute": lambda x, ids, expert_map, routes, _: ranges.local_ids(ids, expert_map, len(routes.offsets)),
    "fused_experts": lambda x, experts, _, ids, mapping, *out: ranges.local_ids(ids, mapping, experts.w13.shape[0]),
    "fused_lora_experts": lambda x, experts, _, __, *rest: _INDEX_CHECKS["fused_experts"](x, experts, *rest),
}
