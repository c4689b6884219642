"""Watches a model's own loader fill its dense layers, and keeps as codes whatever comes from quantised matrices.

That loader knows each model's names, merged layers, padding and cuts between workers, but reliably so only for floats.
So it is given stand-ins for floats, and its copies tell which rows and columns of which matrix go where.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_hal.integrations.vllm.quantized.slices import join_rows, select
from moe_hal.integrations.vllm.quantized.stand_ins import StandIn
from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.weights.convert.arguments import NoExactFormError
from moe_hal.weights.formats import QuantizedWeight

_aten = torch.ops.aten
_OVERWRITES = (_aten.copy_, _aten.fill_, _aten.zero_)
# A parameter, and the object through which the count is asked for.
_USERS_OF_UNSHARED_MEMORY = 2


class Destination:
    """A dense layer's weight or bias. Rows that are held as codes are never written, and so take no memory."""

    def __init__(self, parameter: Tensor, takes_codes: bool) -> None:
        self.parameter, self.takes_codes = parameter, takes_codes
        self._width = parameter[0].numel()
        self._unwritten = set(range(len(parameter)))
        self._held: dict[range, QuantizedWeight] = {}

    @property
    def is_partly_loaded(self) -> bool:
        return 0 < len(self._unwritten) < len(self.parameter)

    def rows_of(self, view: Tensor) -> range | None:
        """Those that a view of the parameter consists of, if it has whole ones in order."""
        first, rest = divmod(int(view.storage_offset() - self.parameter.storage_offset()), self._width)
        whole = not rest and view.is_contiguous() and view.numel() % self._width == 0
        return range(first, first + view.numel() // self._width) if whole else None

    def overwrite(self, rows: range | None, codes: QuantizedWeight | None = None) -> None:
        """Call it before floats are written, or in place of that. None stands for any of the rows."""
        rows = range(len(self.parameter)) if rows is None else rows
        if any(max(rows.start, held.start) < min(rows.stop, held.stop) for held in self._held):
            self.write_out()
        self._unwritten.difference_update(rows)
        if codes is not None:
            self._held[rows] = codes

    def write_out(self) -> None:
        """Turns what is held as codes into the parameter's floats."""
        while self._held:
            rows, codes = self._held.popitem()
            self.parameter.data[rows.start : rows.stop] = codes.dequantize(self.parameter.dtype)[0]

    def take_parts(self) -> list[AnyWeight]:
        """Its runs of rows in order, or nothing if the parameter holds all its values."""
        if torch._C._storage_Use_Count(self.parameter.untyped_storage()._cdata) > _USERS_OF_UNSHARED_MEMORY:
            self.write_out()  # The model keeps a view, through which it will read floats.
        held, self._held = self._held, {}
        if not held:
            return []
        edges = sorted({0, len(self.parameter), *(edge for rows in held for edge in (rows.start, rows.stop))})
        runs = map(range, edges, edges[1:])
        return join_rows([held.get(rows) or self.parameter.data[rows.start : rows.stop].clone() for rows in runs])


class DenseLoading(TorchDispatchMode):
    """Run the loader inside this. Whatever reads a parameter meanwhile finds its floats there.

    Args:
        on_floats: Is told the matrix's name and the reason, if a layer that takes codes has to get floats.
    """

    def __init__(self, destinations: Iterable[Destination], on_floats: Callable[[str, str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_address = {_address(each.parameter): each for each in destinations}
        self._on_floats = on_floats

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        overwrites = func.overloadpacket in _OVERWRITES
        if not func.is_view:
            for read in filter(None, map(self._destination_of, tree_leaves((args[overwrites:], kwargs)))):
                read.write_out()
        if overwrites and (destination := self._destination_of(args[0])):
            rows = destination.rows_of(args[0])
            codes = self._codes_for(destination, *args[:2]) if rows and func.overloadpacket is _aten.copy_ else None
            destination.overwrite(rows, codes)
            if codes is not None:
                return args[0]
        if func.overloadpacket is _aten.copy_ and isinstance(args[1], StandIn):  # A router may have a wider type.
            args = (args[0], args[1].floats(args[0].dtype), *args[2:])
        return func(*args, **kwargs)

    def _destination_of(self, value: object) -> Destination | None:
        is_real = isinstance(value, Tensor) and not isinstance(value, StandIn) and value.layout is torch.strided
        return self._by_address.get(_address(value)) if is_real else None  # type: ignore[arg-type]

    def _codes_for(self, destination: Destination, view: Tensor, source: Tensor) -> QuantizedWeight | None:
        if not (destination.takes_codes and isinstance(source, StandIn)):
            return None
        try:
            block = source.block()
            if block is None or source.shape != view.shape or view.shape[1:] != destination.parameter.shape[1:]:
                raise NoExactFormError("the model rearranges its columns")
            return select(source.matrix, *block)
        except NoExactFormError as error:
            self._on_floats(source.source, str(error))
            return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
