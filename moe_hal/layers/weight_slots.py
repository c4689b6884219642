"""Changes the form of weights, in moe_hal's layers and in other libraries' modules: all of them, or none."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from moe_hal.layers.parents import stop_ddp_around
from moe_hal.layers.replaced import retire
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored import StoredWeight, replace_weight

AnyWeight = Tensor | QuantizedWeight
_Slot = TypeVar("_Slot", bound="WeightSlot")
# The attribute that marks experts within a copy that PEFT made for `modules_to_save`.
TRAINED_IN_FULL = "_trained_in_full"


@dataclass(frozen=True)
class WeightSlot:
    """Where a module has a weight, as a parameter or a `StoredWeight`. It does not keep the weight alive."""

    module: Any
    name: str

    # For a weight that is divided among ranks, and whose module knows how to replace it.
    takes_subclasses: ClassVar[bool] = False
    stored_type: ClassVar[type[StoredWeight]] = StoredWeight

    @property
    def held(self) -> Any:
        return getattr(self.module, self.name)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.module._modules.get(self.name), StoredWeight)

    @property
    def times_quantized(self) -> int:
        """How often it has been given codes, even if it is floats again now."""
        count: int = vars(self.module).get(f"_{self.name}_times_quantized", 0)
        return count

    @property
    def float_type(self) -> torch.dtype:
        """The type that it has, or would have, as a parameter."""
        dtype: torch.dtype = self.held.float_type if self.is_quantized else self.held.dtype
        return dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """[E, out, in] of the whole weight."""
        raise NotImplementedError

    @property
    def float_shape(self) -> tuple[int, ...]:
        """The shape of its floats in a `state_dict`."""
        return self.shape

    @property
    def legend(self) -> str:
        return "[E, out, in]"

    def as_held(self, values: Tensor) -> Tensor:
        """[E, out, in] floats, laid out as the module's parameter is."""
        return values

    def floats(self) -> Tensor:
        """The unquantised weight as [E, out, in]."""
        weight: Tensor = self.held
        return weight

    def hold(self, weight: nn.Parameter | StoredWeight) -> None:
        """Swaps it unchecked. `replace_weights` also sees to optimisers and DDP."""
        replace_weight(self.module, self.name, weight)

    def hold_blank(self, size: int, dtype: torch.dtype) -> None:
        """Stands a flat parameter with no values in its place, for transformers to measure or to load into."""
        self.hold(nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=dtype.is_floating_point))


def check_replaceable(slot: WeightSlot, label: str) -> None:
    """Whatever computes, gathers or fetches a weight would fail on its successor, or write over it."""
    module, parameter = slot.module, slot.module._parameters.get(slot.name)
    if getattr(module, "_is_fsdp_managed_module", False):
        raise ValueError(f"{label} is managed by FSDP, so its form cannot change; change it before wrapping the model")
    if slot.is_quantized:
        return
    if parameter is None:
        raise ValueError(
            f"{label} is parametrized (by weight_norm, parametrize, prune or the like), so its form cannot change; "
            "first make it a plain parameter, with remove_parametrizations, remove_weight_norm or prune.remove"
        )
    offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
    if offloaded or not (type(parameter) is nn.Parameter or slot.takes_subclasses):
        raise ValueError(f"{label} is offloaded or sharded, so its form cannot change; change it before doing that")


def check_may_freeze(slot: WeightSlot, label: str) -> None:
    """Call it before a weight is given codes. PEFT would go on training everything in its copy but that weight."""
    # A copy has no mark if PEFT made it before moe_hal was imported.
    if (vars(slot.module).get(TRAINED_IN_FULL) or ".modules_to_save." in label) and _trains(slot.held):
        raise ValueError(f"modules_to_save trains {label}, which codes would stop; call merge_and_unload() first")


def tied_groups(slots: Iterable[_Slot]) -> list[tuple[_Slot, ...]]:
    """The slots, with those that hold one and the same weight together."""
    groups: dict[int, tuple[_Slot, ...]] = {}
    for slot in dict.fromkeys(slots):
        groups[id(slot.held)] = (*groups.get(id(slot.held), ()), slot)
    return list(groups.values())


def replace_weights(weights: Mapping[tuple[_Slot, ...], AnyWeight]) -> None:
    """Gives each group of checked slots one new weight. All that can fail comes before the first is replaced."""
    for slot in (slot for slots, weight in weights.items() if isinstance(weight, QuantizedWeight) for slot in slots):
        check_may_freeze(slot, slot.name)
    successors = {slots: _successor(slots[0], weight) for slots, weight in weights.items()}
    averaged = (slots for slots, new in successors.items() if _trains(slots[0].held) or _trains(new))
    stop_ddp_around([slot.module for slots in averaged for slot in slots])
    for slots in successors:
        for slot in slots:
            retire(slot.module, slot.name)
    for slots, successor in successors.items():
        for slot in slots:
            slot.hold(successor)
            if isinstance(successor, StoredWeight):
                vars(slot.module)[f"_{slot.name}_times_quantized"] = slot.times_quantized + 1


def _trains(weight: Tensor | StoredWeight) -> bool:
    return isinstance(weight, Tensor) and weight.requires_grad


def _successor(slot: WeightSlot, weight: AnyWeight) -> nn.Parameter | StoredWeight:
    trainable = slot.held.trainable if slot.is_quantized else slot.held.requires_grad
    if isinstance(weight, QuantizedWeight):
        return slot.stored_type(weight, slot.float_type, trainable)
    return nn.Parameter(slot.as_held(weight), trainable)
