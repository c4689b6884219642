"""A dense layer's quantised weight as part of a module."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.operand import Weight, shape_of
from moe_hal.weights.stored import StoredWeight


class StoredMatrix(StoredWeight):
    """Takes the place of an [out, in] parameter, and is stored as a weight with one expert.

    It has that parameter's `shape`, `dtype` and `device`, which models read to prepare a layer's input.
    """

    requires_grad = False

    @property
    def dtype(self) -> torch.dtype:
        return self.float_type

    def rows(self, ids: Tensor) -> Tensor:
        """The values of these rows, as `embedding` gives them. Only they are decoded."""
        if not ids.numel():
            return ids.new_empty((*ids.shape, self.shape[1]), dtype=self.float_type)
        whole, flat = self.unwrap().operand(), ids.reshape(-1)
        assert whole.scale is not None
        run, scale_rows = shape_of(whole)[1] // whole.parts, flat
        if whole.block_rows != 1:
            scale_rows = flat // run * -(-run // whole.block_rows) + flat % run // whole.block_rows
        extra = whole.zeros
        if extra is not None and extra.ndim > 1:  # Zero points lie as the scales do. Factors go by halves of the rows.
            extra = extra.index_select(1, scale_rows if extra.ndim == 3 else flat * 2 // self.shape[0])
        codes, scale = whole.data.index_select(1, flat), whole.scale.index_select(1, scale_rows)
        chosen = Weight(whole.format, codes, scale, extra, 1, whole.block_columns)
        return chosen.expert(0, self.float_type).view(*ids.shape, self.shape[1])

    def _describe(self, weight: QuantizedWeight) -> None:
        super()._describe(weight)
        self.shape = weight.shape[1:]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in self._buffers and hasattr(Tensor, name):
            raise _not_a_tensor(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # A module would keep the new values, and never use them.
            raise _not_a_tensor(name)
        super().__setattr__(name, value)


def _not_a_tensor(name: str) -> AttributeError:
    return AttributeError(
        f"this weight is quantised, so it is no tensor and has no {name!r}; call model.dequantize() first, or keep its "
        "layer in floats with replace_linears(..., exclude=[...])"
    )
