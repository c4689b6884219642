"""The forms of this process's weights. A compiled graph has them built in, but a folder's config does not list them."""

import hashlib
from collections.abc import Iterable

from torch import Tensor

from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.weights.stored_form import layout_of

_seen = hashlib.sha256()


def record(layer_name: str, weights: Iterable[AnyWeight | None]) -> None:
    _seen.update(repr((layer_name, [_form(weight) for weight in weights if weight is not None])).encode())


def digest() -> str:
    return _seen.hexdigest()


def _form(weight: AnyWeight) -> object:
    if isinstance(weight, Tensor):
        return weight.shape, weight.dtype
    return layout_of(weight), [tensor.shape for tensor in weight.tensors().values()]
