"""Turns a library that implements include/moe_hal/abi.h into a table of kernels.

Every field of that ABI is 8 bytes wide, so a call's arguments are one flat run of integers. Packing that is several
times quicker than filling ctypes structures, which shows when a layer decodes one token.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moe_hal.backend import memory, ranges
from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS, ExpertWeights, Kernels, RouteOptions, SortedRoutes
from moe_hal.options import ACTIVATIONS, SCORES, Activation
from moe_hal.weights.formats import FORMATS
from moe_hal.weights.operand import Weight

Fields = Sequence[int]

# The codes of `DType` and `Status` in abi.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.uint8: 3,
    torch.float8_e4m3fn: 3,
    torch.bool: 3,
    torch.int16: 4,
    torch.int32: 5,
    torch.int64: 6,
}
_BAD_INDEX = -1

_NO_TENSOR = (0,) * 8
_MISSING_AXES = ((1, 1, 1), (1, 1), (1,), ())
_LAUNCH = struct.Struct("5Q")  # Unsigned, since an Intel GPU's addresses have the top bit set.


class Launch(NamedTuple):
    """Where a call runs: a GPU's stream or queue and the card's index, or the number of CPU threads."""

    stream: int = 0
    device_index: int = 0
    threads: int = 1


def bind(library: ctypes.CDLL, launch_on: Callable[[torch.device], Launch], **declared: Any) -> Kernels:
    """The kernels that `library` exports, each as `moe_<kernel>`. `declared` holds the other fields of `Kernels`."""
    binding = _Binding(library, launch_on)
    return Kernels(**{name: getattr(binding, name) for name in binding.functions}, **declared)


class _Binding:
    def __init__(self, library: ctypes.CDLL, launch_on: Callable[[torch.device], Launch]) -> None:
        self._launch_on = launch_on
        self._library = library
        self.functions = {
            name: library[f"moe_{name}"] for name in BASIC_KERNELS + FUSED_KERNELS if hasattr(library, f"moe_{name}")
        }
        for function in self.functions.values():
            function.restype = ctypes.c_int64

    def select_topk(self, values: Tensor, out: Tensor) -> None:
        self._call("select_topk", out, _tensors(values, out))

    def sort_routes(self, ids: Tensor, expert_map: Tensor | None, block_size: int, out: SortedRoutes) -> None:
        if not self._call("sort_routes", ids, (*_tensors(ids, expert_map, *out), block_size)):
            _explain(ranges.local_ids, ids, expert_map, len(out.offsets))

    def gather_rows(self, x: Tensor, routes: Tensor, top_k: int, out: Tensor) -> None:
        self._call("gather_rows", out, (*_tensors(x, routes, out), top_k))

    def combine_rows(self, rows: Tensor, slots: Tensor, weights: Tensor | None, out: Tensor) -> None:
        if not self._call("combine_rows", out, _tensors(rows, slots, weights, out)):
            _explain(ranges.check_slots, slots, len(rows))

    def grouped_gemm(
        self, rows: Tensor, weight: Weight, offsets: Tensor, bias: Tensor | None, untransposed: bool, out: Tensor
    ) -> None:
        if not self._call("grouped_gemm", out, (*_tensors(rows, offsets, bias, out), *_weight(weight), untransposed)):
            _explain(ranges.check_offsets, offsets, len(rows))

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        if not self._call("grouped_weight_grad", out, _tensors(grad, rows, offsets, out)):
            _explain(ranges.check_offsets, offsets, len(rows))

    def aux_loss(self, probs: Tensor, counts: Tensor, factor: float, out: Tensor) -> None:
        self._call("aux_loss", out, (*_tensors(probs, counts, out), _double(factor)))

    def fused_route(self, logits: Tensor, options: RouteOptions, weights: Tensor, ids: Tensor) -> None:
        score, renormalize, scale, groups, bias, mask, replay = options
        fields = (
            *_tensors(logits, bias, mask, replay, weights, ids),
            SCORES.index(score),
            renormalize,
            _double(scale),
            *((0, 0, 0) if groups is None else (groups.count, groups.keep, groups.best)),
        )
        if not self._call("fused_route", ids, fields):
            _explain(ranges.check_ids, replay, logits.shape[1])

    def fused_permute(
        self, x: Tensor, ids: Tensor, expert_map: Tensor | None, routes: SortedRoutes, rows: Tensor
    ) -> None:
        if not self._call("fused_permute", rows, (*_tensors(ids, expert_map, *routes), 1, *_tensors(x, rows))):
            _explain(ranges.local_ids, ids, expert_map, len(routes.offsets))

    def fused_experts(
        self,
        x: Tensor,
        experts: ExpertWeights,
        weights: Tensor,
        ids: Tensor,
        expert_map: Tensor | None,
        out: Tensor,
        preactivation: Tensor | None,
    ) -> None:
        w13, w2, b13, b2, activation = experts
        tensors = _tensors(x, weights, ids, expert_map, b13, b2, out, preactivation)
        if not self._call("fused_experts", out, (*tensors, *_weight(w13), *_weight(w2), *_activation(activation))):
            _explain(ranges.local_ids, ids, expert_map, w13.shape[0])

    def fused_activation_grad(
        self, preactivation: Tensor, grad_hidden: Tensor, weights: Tensor, activation: Activation, *outputs: Tensor
    ) -> None:
        fields = (*_tensors(preactivation, grad_hidden, weights, *outputs), *_activation(activation))
        self._call("fused_activation_grad", weights, fields)

    def _call(self, name: str, beside: Tensor, fields: Fields) -> bool:
        """Runs a kernel on the device of `beside`. False means that it met an index out of range."""
        function, device = self.functions[name], beside.device
        launch = self._launch_on(device)
        arguments = struct.pack(f"{len(fields)}Q", *fields)
        status: int = function(arguments, _LAUNCH.pack(*launch, 0, 0))
        if status > 0:
            scratch = memory.empty((status,), torch.uint8, device)
            status = function(arguments, _LAUNCH.pack(*launch, scratch.data_ptr(), status))
        if status not in (0, _BAD_INDEX):
            last_error = self._library["moe_last_error"]
            last_error.restype = ctypes.c_char_p
            raise RuntimeError(f"the {name} kernel failed: {last_error().decode(errors='replace')}")
        return status == 0


def _explain(check: Callable[..., object], *arguments: object) -> NoReturn:
    """The kernel says only that some index is bad. The core's check finds it, and words the error."""
    check(*arguments)
    raise ValueError("an index was out of range while the kernel ran; is another thread changing its inputs?")


def _tensors(*tensors: Tensor | None) -> list[int]:
    fields: list[int] = []
    for tensor in tensors:
        if tensor is None:
            fields += _NO_TENSOR
        else:
            shape = tensor.shape
            missing = _MISSING_AXES[len(shape)]
            fields += tensor.data_ptr(), DTYPE_CODES[tensor.dtype]
            fields += shape
            fields += missing
            fields += tensor.stride()
            fields += missing
    return fields


def _weight(weight: Weight) -> Fields:
    format, data, scale, zeros, *blocks = weight
    return (FORMATS.index(format), *_tensors(data, scale, zeros), *blocks)


def _activation(activation: Activation) -> Fields:
    limit = math.inf if activation.clamp is None else activation.clamp
    kind = ACTIVATIONS.index(activation.kind)
    return kind, _double(limit), activation.interleaved, _double(activation.alpha), _double(activation.beta)


def _double(value: float) -> int:
    return int(struct.unpack("Q", struct.pack("d", value))[0])
