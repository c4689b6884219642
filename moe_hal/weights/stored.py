"""A quantised weight as part of a module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from moe_hal.storage import is_plain
from moe_hal.tracing import is_exporting, is_traced
from moe_hal.weights.borrowing import stop_borrowing
from moe_hal.weights.casts import undo_cast
from moe_hal.weights.distributed_checkpoint import guard_loads_into
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.freezing import requested_trainability
from moe_hal.weights.operand import Blocks, WeightArguments
from moe_hal.weights.stored_form import (
    DESCRIBED_TENSORS,
    as_version_1,
    entries_of,
    layout_of,
    read_stored,
    tensors_of,
)

_PARAMETER_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class StoredWeight(nn.Module):
    """Takes the place of an [E, out, in] parameter. It moves between devices with its module, and ignores casts.

    Attributes:
        codes: uint8, for FP8 and int8 too, so that code which casts every float tensor passes them by.
        scale: For NVFP4, uint8 likewise.
        layout: Says what the other tensors are; see `moe_hal.weights.stored_form`.
        float_type, trainable: What it would have as a parameter. The type follows casts.
    """

    codes: Tensor
    scale: Tensor
    zeros: Tensor | None
    factor: Tensor  # None unless the format has one.
    layout: Tensor
    float_type = torch.float32
    trainable = True
    # The one buffer that may hold floats, and a second tensor on its memory, which outlives a cast of the first.
    _castable = "scale"
    _uncast: Tensor | None = None

    def __init__(
        self, weight: QuantizedWeight, float_type: torch.dtype = torch.float32, trainable: bool = True
    ) -> None:
        super().__init__()
        self.float_type, self.trainable = float_type, trainable
        tensors = tensors_of(weight)
        for part in ("codes", *DESCRIBED_TENSORS, "layout"):
            self.register_buffer(part, tensors.get(part))
        self._describe(weight)
        self._renew_layout()

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def unwrap(self) -> QuantizedWeight:
        """The weight, sharing this module's memory."""
        parts = self._parts()  # It may find another format.
        return self._type.from_parts(*parts, check=False)

    def arguments(self) -> WeightArguments:
        """`unwrap().arguments()`, for a forward, which has no time to make the object."""
        buffers: dict[str, Any] = self._buffers
        was_cast = buffers[self._castable].dtype is not self._castable_type
        if is_dynamo_compiling() or was_cast or not self._knows(buffers["layout"]):
            parts = self._parts()
            return self._type.arguments_of(*parts)
        return self._type.arguments_of(buffers["codes"], buffers["scale"], buffers[self._type.extra], self._blocks)

    def _parts(self) -> tuple[Tensor, Tensor, Tensor | None, Blocks]:
        buffers: dict[str, Any] = self._buffers
        if not torch.compiler.is_compiling():
            self._follow_layout(buffers["layout"])
        elif is_exporting():
            self._assert_layout(buffers["layout"])
        if buffers[self._castable].dtype is not self._castable_type:
            buffers = {**buffers, self._castable: self._undo_cast()}
        return buffers["codes"], buffers["scale"], buffers[self._type.extra], self._blocks

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        # FSDP and others cast buffers without telling their module, but come through here to find them.
        if not is_traced() and (floats := getattr(self, self._castable)).dtype is self._castable_type:
            self._uncast = floats.detach() if is_plain(floats) else None
        if not torch.compiler.is_compiling() and (trainable := requested_trainability()) is not None:
            self.trainable = trainable
        yield from super().named_modules(*arguments, **options)

    def _undo_cast(self) -> Tensor:
        restored = undo_cast(getattr(self, self._castable), self._uncast, by_element=False)
        if not torch.compiler.is_compiling():
            self._buffers[self._castable] = restored
        return restored

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The [E, out, in] values, for a parameter."""
        if dtype not in _PARAMETER_TYPES:
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, but is {dtype!r}")
        return self.unwrap().dequantize(dtype)

    def has_form_of(self, weight: QuantizedWeight) -> bool:
        """Whether `weight`'s tensors can be copied into these unchanged."""
        self._follow_casts()
        mine = {part: (t.shape, t.dtype) for part, t in self._buffers.items() if t is not None and part != "layout"}
        theirs = {part: (t.shape, t.dtype) for part, t in tensors_of(weight).items()}
        return mine == theirs and self._layout == layout_of(weight)

    def _describe(self, weight: QuantizedWeight) -> None:
        """Forward reads these copies, since reading a tensor would wait for the device."""
        self.format, self.shape = weight.format, weight.shape
        self._type, self._blocks, self._layout = type(weight), weight.blocks, layout_of(weight)
        self._castable = "factor" if weight.extra == "factor" else "scale"
        self._castable_type, self._uncast = weight.tensors()[self._castable].dtype, None

    @torch.inference_mode(False)  # An inference tensor does not count its changes.
    def _renew_layout(self) -> None:
        self.layout = torch.tensor(self._layout, device=self.device)
        self._layout_id, self._layout_changes = id(self.layout), self.layout._version

    def _knows(self, layout: Tensor) -> bool:
        """Whether this is the tensor that was last read, and unchanged. A tracer's stand-in is not."""
        return id(layout) == self._layout_id and layout._version == self._layout_changes

    def _follow_layout(self, layout: Tensor) -> None:
        """Notices a load that went past `load_state_dict`, by writing into the buffers or swapping them."""
        if self._knows(layout) or not is_plain(layout):
            return
        try:
            self._describe(self._read_own())
        except ValueError as error:
            raise ValueError(
                f"a weight in {self.format} was overwritten with one of another form ({error}); load it again with "
                "load_state_dict, which takes on any form"
            ) from error
        if not layout.is_inference():
            self._layout_id, self._layout_changes = id(layout), layout._version

    def _follow_casts(self) -> None:
        """Scales of another type may have been put in. What is saved must say so, or it would not load."""
        if self._knows(self.layout) and layout_of(weight := self.unwrap()) != self._layout:
            self._describe(weight)
            self._renew_layout()

    def _read_own(self) -> QuantizedWeight:
        return read_stored({part: tensor for part, tensor in self._buffers.items() if tensor is not None}, "weight")

    def _assert_layout(self, layout: Tensor) -> None:
        """An exported program has the form built in, but torch copies any `state_dict` of the right shapes into it."""
        accepted = torch.tensor((self._layout, as_version_1(self._layout)), device=layout.device)
        message = f"this program was exported with weights in {self.format}, and was given others of another form"
        torch._assert_async((layout == accepted).all(1).any(), message)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StoredWeight:
        def keeping_type(tensor: Tensor) -> Tensor:
            # Casts leave integers alone, all but `Module.type`.
            bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
            moved = fn(bits)
            if moved is bits:  # Under inference_mode, a view of another type would be an inference tensor.
                return tensor
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        self.unwrap()  # It notices loads and undoes casts.
        self._uncast = None
        self.float_type = fn(torch.empty(0, dtype=self.float_type, device=self.device)).dtype
        for part, tensor in self._buffers.items():
            if tensor is not None and part != "layout":
                self._buffers[part] = keeping_type(tensor)
        if self.layout.device != self.device:
            self._renew_layout()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # As a tracer asks for them.
            self._follow_casts()
        guard_loads_into(self)
        # Kernels take any strides, but safetensors does not.
        destination.update({prefix + part: t.contiguous() for part, t in self._buffers.items() if t is not None})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        """The module that has this weight has given it the stored form already, unless it is loaded by itself."""
        name = prefix.removesuffix(".") or "weight"
        entries = entries_of(state_dict, name) if prefix else state_dict
        if entries:
            if not self.has_form_of(read_stored(entries, name)):
                raise ValueError(f"{name} is stored in another form than {self.extra_repr()}; load its whole layer")
            stop_borrowing(self._buffers.values())
            with torch.inference_mode(False):
                state_dict[f"{prefix}layout"] = torch.tensor(self._layout, device=entries["codes"].device)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        self._uncast = None
        if entries:  # So that the next forward, which a graph may be capturing, need not read the layout.
            self._layout_id, self._layout_changes = id(self.layout), self.layout._version

    def __getstate__(self) -> Any:
        self._follow_casts()
        return super().__getstate__() | {"_uncast": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._castable_type, self._uncast = getattr(self, self._castable).dtype, None
        if is_plain(self.layout):
            self._describe(self._read_own())
        self._renew_layout()

    def extra_repr(self) -> str:
        return f"{self.format}, {list(self.shape)}"


def unwrap(weight: Tensor | StoredWeight) -> Tensor | QuantizedWeight:
    """A module's weight, dense or quantised, as operators take it."""
    return weight.unwrap() if isinstance(weight, StoredWeight) else weight


def replace_weight(module: nn.Module, name: str, weight: nn.Parameter | StoredWeight) -> None:
    # Torch does not let a module take a parameter's name while the parameter is there.
    delattr(module, name)
    setattr(module, name, weight)
