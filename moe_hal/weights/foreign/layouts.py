"""Groups a checkpoint's tensors into matrices, by their names alone."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from moe_hal.weights.foreign.schemes import FETCH_AGAIN, USE_ANOTHER_RELEASE

# What follows the name that a matrix has in a float checkpoint, and the part that such a tensor plays.
_AFTER_WEIGHT = {
    "_packed": "packed",
    "_blocks": "blocks",
    "_scale": "scale",
    "_scales": "scale",
    "_scale_inv": "scale",
    "_weight_scale": "scale",
    "_scale_2": "factor",
    "_weight_scale_2": "factor",
    "_global_scale": "divisor",
    "_zero_point": "zeros",
    "_g_idx": "g_idx",
    "_shape": "shape",
}
# The same for what takes the place of a module's ".weight".
_AFTER_MODULE = {
    "qweight": "qweight",
    "scales": "scale",
    "scale": "scale",
    "qscale_weight": "scale",
    "qzeros": "zeros",
    "g_idx": "g_idx",
    "pre_quant_scale": "pre_quant_scale",
}
# For each kind of codes, the parts that it needs and those that it may have.
_LAYOUTS = {
    "qweight": ({"scale", "zeros"}, {"g_idx"}),
    "packed": ({"scale"}, {"shape", "zeros", "g_idx", "divisor"}),
    "blocks": ({"scale"}, set()),
    "codes": ({"scale"}, {"shape", "zeros", "g_idx", "factor", "divisor"}),
}
# Activations and caches stay in their float type, so their scales have no use.
_UNUSED = re.compile(
    r"(?:[._](?:input|output)_(?:global_scale|scale|scale_2|scale_ub|zero_point)|activation_scale"
    r"|\.(?:[qkv]|kv|prob)_(?:scale|zero_point)|\.[kv]_bias|_quantizer\._?amax)$"
)


@dataclass(frozen=True)
class StoredMatrix:
    """One matrix, or all the experts' at once.

    Attributes:
        name: What a float checkpoint calls it.
        keys: Its tensors, by the part that each plays. Floats have only "codes".
    """

    name: str
    keys: dict[str, str]

    @property
    def module(self) -> str:
        """What settings call it."""
        return self.name.removesuffix(".weight")

    @property
    def is_quantized(self) -> bool:
        return self.keys.keys() != {"codes"}

    @property
    def layout(self) -> str:
        return next(codes for codes in _LAYOUTS if codes in self.keys)

    def check(self) -> None:
        """Refuses a matrix that lacks a tensor, or has one that would change its values in a way unknown to us."""
        if not self.is_quantized:
            return
        listed = ", ".join(sorted(self.keys.values()))
        if not self.keys.keys() & _LAYOUTS.keys():
            raise ValueError(f"cannot load {self.name}: its codes are missing beside {listed}. {FETCH_AGAIN}")
        needed, optional = _LAYOUTS[self.layout]
        if extra := sorted(self.keys.keys() - needed - optional - {self.layout}):
            raise ValueError(
                f"cannot load {self.name}: a form with {self.keys[extra[0]]} beside {self.keys[self.layout]} is not "
                f"supported. {USE_ANOTHER_RELEASE}"
            )
        if missing := sorted(needed - self.keys.keys()):
            raise ValueError(f"cannot load {self.name}: it has {listed}, but no {missing[0]}. {FETCH_AGAIN}")


def find_matrices(
    keys: Iterable[str], is_model_tensor: Callable[[str], bool] = lambda key: False
) -> dict[str, StoredMatrix]:
    """Every tensor or group of tensors, by the name that a float checkpoint has for it. Call `check` on those used.

    Args:
        is_model_tensor: Whether the model itself has this tensor, which is then no scale, whatever it is called.
    """
    found: dict[str, dict[str, str]] = {}
    for key in keys:
        name, part = (key, "codes") if is_model_tensor(key) else _split(key)
        if part != "unused":
            parts = found.setdefault(name, {})
            parts[key if part in parts else part] = key
    # Such as a low-rank term. Leaving it out would change the values.
    for name in [name for name in found if not name.endswith((".weight", ".bias")) and not is_model_tensor(name)]:
        owner = found.get(f"{name.rpartition('.')[0]}.weight") or found.get(name.rpartition("_")[0], {})
        if len(owner) > 1 and found[name].keys() == {"codes"} and not name.endswith("_bias"):
            owner[name] = found.pop(name)["codes"]
    return {name: StoredMatrix(name, parts) for name, parts in found.items()}


def _split(key: str) -> tuple[str, str]:
    if _UNUSED.search(key):
        return key, "unused"
    module, _, last = key.rpartition(".")
    if last in _AFTER_MODULE:
        return f"{module}.weight", _AFTER_MODULE[last]
    endings = [ending for ending in _AFTER_WEIGHT if last.endswith(ending) and last != ending]
    if not endings:
        return key, "codes"
    ending = max(endings, key=len)
    return key.removesuffix(ending), _AFTER_WEIGHT[ending]
