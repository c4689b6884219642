"""What a checkpoint's settings say of each matrix, in the same terms whichever library wrote them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from moe_hal.weights.formats import WHOLE_ROW
from moe_hal.weights.formats.integer_groups import INTEGER_GROUP_SIZES

USE_ANOTHER_RELEASE = (
    "Choose a release of this model in FP8, NVFP4, MXFP4, symmetric int8 or int4 without act-order, or load its float "
    "weights and call quantize_experts"
)
FETCH_AGAIN = "The checkpoint is incomplete or does not match its config; download or export it again"


@dataclass(frozen=True)
class Scheme:
    """Tensors show their own format. This holds what they cannot show, and None where the settings are silent.

    Attributes:
        bits: Of integer codes.
        block: The rows and columns that share a scale, if rows do.
        packing: How `qweight` is laid out: "gptq", "gptq_v2" or "awq".
        unreadable: The form, if its values cannot even be worked out.
        by_output: There is a scale for each output, whichever axis they are stored along.
    """

    bits: int | None = None
    group_size: int | None = None
    block: tuple[int, int] | None = None
    symmetric: bool | None = None
    act_order: bool = False
    packing: str | None = None
    unreadable: str | None = None
    by_output: bool = False

    @property
    def only_as_floats(self) -> str | None:
        """The form, if none of our types holds it."""
        if self.bits is None:
            return None
        if self.act_order:
            return f"int{self.bits} with act-order (GPTQ's desc_act, compressed-tensors' actorder='group')"
        if self.bits == 8 and self.symmetric is False:
            return "asymmetric int8"
        if self.group_size not in (None, WHOLE_ROW) and (self.group_size or 0) % INTEGER_GROUP_SIZES[0]:
            return f"int{self.bits} in groups of {self.group_size}"
        return None


@dataclass(frozen=True)
class Settings:
    """The schemes of a checkpoint, and the modules that each is for.

    Attributes:
        defaults: For modules that nothing else names.
        by_name: For a module and all that it contains.
        by_pattern: The first that matches the start of a name holds.
        unclaimed: Those of rules that name no module of the checkpoint; see `among`.
    """

    defaults: Sequence[Scheme]
    by_name: dict[str, Scheme] = field(default_factory=dict)
    by_pattern: Sequence[tuple[re.Pattern[str], Scheme]] = ()
    unclaimed: Sequence[Scheme] = ()

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys([*self.defaults, *self.by_name.values(), *(each for _, each in self.by_pattern)]))

    def schemes_for(self, module: str) -> Sequence[Scheme]:
        """Those that the settings give it, or all of them if they give it none."""
        if module in self.by_name:
            return [self.by_name[module]]
        for pattern, scheme in self.by_pattern:
            if pattern.match(module):
                return [scheme]
        for name in _with_parents(module):
            if name in self.by_name:
                return [self.by_name[name]]
        return self.defaults or self.schemes

    def among(self, modules: Sequence[str]) -> "Settings":
        """Rules may name modules as another release of the model's code did. Those then go to tensors that fit them."""
        names = {name for module in modules for name in _with_parents(module)}
        unclaimed = [scheme for name, scheme in self.by_name.items() if name not in names]
        unclaimed += [scheme for pattern, scheme in self.by_pattern if not any(map(pattern.match, modules))]
        return replace(self, unclaimed=list(dict.fromkeys(unclaimed)))

    def check(self, example: str) -> None:
        """Refuses what the settings alone show to be beyond us. `example` names a weight that the defaults cover."""
        named = [*((example, each) for each in self.defaults), *self.by_name.items()]
        named += [(f"what matches {pattern.pattern!r}", each) for pattern, each in self.by_pattern]
        for name, scheme in named:
            if scheme.unreadable:
                raise ValueError(f"cannot load {name}: {scheme.unreadable} is not supported. {USE_ANOTHER_RELEASE}")
        _check_any_stays_quantized((example, scheme) for scheme in self.schemes)

    def check_experts(self, modules: Iterable[str]) -> None:
        """A few matrices may become floats. If all would, the model would take several times the checkpoint's size."""
        _check_any_stays_quantized((module, scheme) for module in modules for scheme in self.schemes_for(module))


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


def _check_any_stays_quantized(schemes: Iterable[tuple[str, Scheme]]) -> None:
    refusal = None
    for name, scheme in schemes:
        if scheme.only_as_floats is None:
            return
        refusal = refusal or f"cannot load {name}: {scheme.only_as_floats} cannot be converted exactly"
    if refusal:
        raise ValueError(f"{refusal}. {USE_ANOTHER_RELEASE}")
