"""Makes Triton's interpreter quicker. As shipped, it works out every value's type and shape afresh."""

from collections.abc import Callable
from operator import index
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

_init_block_type, _init_tensor, _numpy_type = tl.block_type.__init__, tl.tensor.__init__, stock._get_np_dtype

# Types are known by their names, since those of pointers and blocks have no hash.
_block_fields: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensor_fields: dict[str, dict[str, Any]] = {}
_numpy_types: dict[str, Any] = {}


def remember_types(scope: Any) -> None:
    """Until `scope` is restored, Triton's own code runs once for each type, and its results are copied."""
    scope.set_attr(tl.block_type, "__init__", _quick_block_type)
    scope.set_attr(tl.tensor, "__init__", _quick_tensor)
    scope.set_attr(stock, "_get_np_dtype", _quick_numpy_type)


def _quick_block_type(block: Any, element_ty: Any, shape: Any) -> None:
    _initialise(block, _block_fields, (element_ty.name, *map(index, shape)), _init_block_type, element_ty, shape)


def _quick_tensor(tensor: Any, handle: Any, type: Any) -> None:
    _initialise(tensor, _tensor_fields, type.name, _init_tensor, None, type)
    tensor.handle = handle


def _initialise(instance: Any, known: dict[Any, Any], key: object, init: Callable[..., None], *arguments: Any) -> None:
    if key in known:
        vars(instance).update(known[key])
    else:
        init(instance, *arguments)
        known[key] = vars(instance).copy()


def _quick_numpy_type(dtype: Any) -> Any:
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = _numpy_type(dtype)
    return _numpy_types[dtype.name]
