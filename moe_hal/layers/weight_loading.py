"""The one loader: gives expert weights the form that they have in a checkpoint, or refuses before any has changed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.layers.weight_slots import AnyWeight, WeightSlot, check_may_freeze, check_replaceable, replace_weights
from moe_hal.ops.checks import check_shape
from moe_hal.storage import check_storage
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored import StoredWeight
from moe_hal.weights.stored_form import entries_of, is_placeholder, layout_of, read_stored


def read_quantized(slot: WeightSlot, state_dict: Mapping[str, Any], key: str) -> QuantizedWeight | None:
    """The quantised weight under `key`, sharing its memory; or None if there are floats, or nothing."""
    entries, placeholder = entries_of(state_dict, key), is_placeholder(state_dict.get(key))
    if not entries and not placeholder:
        return None
    if key in state_dict and not placeholder:
        raise ValueError(f"the checkpoint has both floats under {key} and a quantised weight; remove one of them")
    weight = read_stored(entries, key)
    check_shape(key, weight.shape, slot.legend, slot.shape)
    return weight


def read_forms(
    slots: Mapping[str, WeightSlot],
    state_dict: Mapping[str, Any],
    own_parts: Callable[[dict[WeightSlot, AnyWeight]], dict[WeightSlot, AnyWeight]] = dict,
) -> dict[WeightSlot, AnyWeight]:
    """Checks each slot's entries, and gives their form as a weight on `meta`. Floats into floats are left to torch.

    `own_parts` gives what this process would hold of the whole weights.
    """
    found = {key: entries_of(state_dict, key) for key in slots}
    if not any(found[key] or slot.is_quantized or is_placeholder(state_dict.get(key)) for key, slot in slots.items()):
        return {}
    forms: dict[WeightSlot, AnyWeight] = {}
    for key, slot in slots.items():
        blanks = {f"{key}.{part}": value if part == "layout" else _blank(value) for part, value in found[key].items()}
        if form := read_quantized(slot, blanks | ({key: state_dict[key]} if key in state_dict else {}), key):
            check_may_freeze(slot, key)
            forms[slot] = form
            for part, tensor in found[key].items():
                _check_has_values(f"{key}.{part}", tensor, slot.held.device)
        elif key in state_dict:
            check_floats(key, state_dict[key], slot.legend, slot.float_shape, slot.held.device)
            forms[slot] = torch.empty(slot.shape, device="meta")
    parts = own_parts(forms) if forms else {}
    for key, slot in slots.items():
        if slot in parts and not _has_form(slot, parts[slot]):
            check_replaceable(slot, key)
    return forms


def check_floats(key: str, found: Any, legend: str, shape: tuple[int, ...], device: torch.device) -> None:
    """Raises if torch could not copy `found` into floats of this shape on this device."""
    if not holds_plain_floats(found):
        raise TypeError(f"{key} must be a float tensor, but is {getattr(found, 'dtype', type(found).__name__)}")
    _check_has_values(key, found, device)
    check_shape(key, found.shape, legend, shape)


def assigned_type(
    module: nn.Module, state_dict: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]
) -> torch.dtype | None:
    """The new type of `module`'s first parameter, if a load with `assign=True` is about to change it."""
    if metadata.get("assign_to_params_buffers"):
        for name, parameter in module.named_parameters():
            found: Any = state_dict.get(prefix + saved_path(name))
            if holds_plain_floats(found):
                return None if found.dtype == parameter.dtype else found.dtype
    return None


def take_forms(forms: Mapping[WeightSlot, AnyWeight], float_type: torch.dtype | None = None) -> bool:
    """Makes room for torch to copy into, and says whether any was needed.

    A weight that has its form already stays, since graphs may hold its address. A checkpoint does not say which
    float type a quantised weight had, so it takes the `assigned_type` of what is around it.
    """
    # Weights that were tied stay so, if they are stored alike.
    changing: dict[tuple[int, object], tuple[WeightSlot, ...]] = {}
    for slot, form in forms.items():
        if not _has_form(slot, form):
            kind = id(slot.held), None if isinstance(form, Tensor) else _signature(form)
            changing[kind] = (*changing.get(kind, ()), slot)
    with torch.inference_mode(False):  # Loading copies values, and must not leave inference tensors behind.
        replace_weights({slots: _room(slots[0], forms[slots[0]]) for slots in changing.values()})
    for slot in forms:
        if float_type is not None and slot.is_quantized:
            slot.held.float_type = float_type
    return bool(changing)


def drop_placeholders(slots: Mapping[str, WeightSlot], state_dict: dict[str, Any]) -> None:
    for key in slots:
        if is_placeholder(state_dict.get(key)):
            del state_dict[key]


def saved_path(path: str) -> str:
    """A module's name in a `state_dict`, which leaves out torch's wrapper for activation checkpointing."""
    return ".".join(step for step in path.split(".") if step != "_checkpoint_wrapped_module")


def holds_plain_floats(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.element_size() > 1


def _has_form(slot: WeightSlot, form: AnyWeight) -> bool:
    if isinstance(form, Tensor) or not slot.is_quantized:
        return isinstance(form, Tensor) and not slot.is_quantized
    writable = torch.is_inference_mode_enabled() or not any(buffer.is_inference() for buffer in slot.held.buffers())
    return writable and bool(slot.held.has_form_of(form))


def _signature(form: QuantizedWeight) -> object:
    return layout_of(form), *(tensor.shape for tensor in form.tensors().values())


def _room(slot: WeightSlot, form: AnyWeight) -> AnyWeight:
    if isinstance(form, Tensor):
        return torch.empty(form.shape, dtype=slot.float_type, device=slot.held.device)
    return StoredWeight(form).to_empty(device=slot.held.device).unwrap()


def _check_has_values(key: str, found: Tensor, device: torch.device) -> None:
    if found.is_meta and device.type != "meta":
        raise ValueError(f"{key} is on the meta device, so it has no values to load")
    if found.layout != torch.strided:
        raise TypeError(f"{key} must be a dense tensor, but is {found.layout}")
    check_storage(key, found)


def _blank(found: Any) -> Any:
    """A plain tensor with the whole shape of what may be a DTensor."""
    return torch.empty(found.shape, dtype=found.dtype, device="meta") if isinstance(found, Tensor) else found
