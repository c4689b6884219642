"""What `from_pretrained` is given to quantise a float checkpoint while it loads."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_hal.integrations.transformers.dense_plan import DensePlan, plan_dense
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.integrations.transformers.quantize_model import check_recipe
from moe_hal.integrations.transformers.selection import check_served
from moe_hal.ops.checks import check_flag
from moe_hal.weights.quantize import quantize

# It means that the weights are floats. A model that is saved with codes says "moe_hal".
ROUNDING_METHOD = "moe_hal_rounding"

_ROUNDING_OPTIONS = ("format", "group_size", "zero_points")
_DENSE_OPTIONS = (*_ROUNDING_OPTIONS, "exclude")
_USUAL_WIDTH, _WIDEST = 32, 2**30


@register_quantization_config(ROUNDING_METHOD)
class MoeHalConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantise each matrix as it is read, so that the floats never have to fit in memory.

    The model is the one that `quantize_experts` and then `replace_linears` would make of the float model.

    Args:
        format, group_size, zero_points: For the routed experts, as for `moe_hal.quantize`. With no format, they stay
            floats.
        dense: A format for the other linear layers; or a dict with `format`, and any of `replace_linears`'
            `group_size`, `zero_points` and `exclude`.
        tied: With `dense`, round a head that is tied to the embedding too.
        progress: Show a bar on stderr.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        group_size: int | None = None,
        zero_points: bool = False,
        dense: str | Mapping[str, Any] | None = None,
        tied: bool = False,
        progress: bool = True,
        quant_method: str = ROUNDING_METHOD,  # So that `from_dict` takes what `to_dict` gives.
    ) -> None:
        self.quant_method: Any = ROUNDING_METHOD
        self.format, self.group_size, self.zero_points = format, group_size, zero_points
        self.dense = dict(dense) if isinstance(dense, Mapping) else dense
        self.tied, self.progress = tied, progress
        self._check_options()

    @property
    def experts_recipe(self) -> dict[str, Any] | None:
        """The arguments of `moe_hal.quantize`."""
        return None if self.format is None else {option: getattr(self, option) for option in _ROUNDING_OPTIONS}

    @property
    def dense_recipe(self) -> dict[str, Any] | None:
        """The same, for the dense layers."""
        options = self.dense_options
        return options and {option: options[option] for option in _ROUNDING_OPTIONS if option in options}

    @property
    def dense_options(self) -> dict[str, Any] | None:
        """The arguments of `replace_linears`."""
        if self.dense is None:
            return None
        return (self.dense if isinstance(self.dense, dict) else {"format": self.dense}) | {"tied": self.tied}

    def plan_dense(self, model: Any) -> DensePlan:
        return plan_dense(model, **options) if (options := self.dense_options) else DensePlan([], {})

    def check_model(self, model: Any) -> None:
        """Raises if it does not fit the model, which need not have its weights yet."""
        self._check_options()  # Its attributes may have been set since.
        if recipe := self.experts_recipe:
            check_served(model)
            if not expert_matrices(model):
                raise ValueError(
                    f"{type(model).__name__} has no experts that moe_hal can serve; to quantise its linear layers, "
                    f"pass MoeHalConfig(dense={self.format!r})"
                )
            check_recipe(model, **recipe)
        self.plan_dense(model)

    def _check_options(self) -> None:
        for flag in ("zero_points", "tied", "progress"):
            check_flag(flag, getattr(self, flag))
        if self.format is None and self.dense is None:
            raise ValueError("MoeHalConfig needs a format, such as MoeHalConfig('int4'), or dense=")
        if self.format is None and (self.group_size is not None or self.zero_points):
            raise ValueError("group_size and zero_points are the experts', so they need a format; dense= takes a dict")
        if self.tied and self.dense is None:
            raise ValueError("tied=True rounds a dense layer, so it needs dense=, such as dense='int8'")
        if isinstance(self.dense, dict) and not {"format"} <= self.dense.keys() <= set(_DENSE_OPTIONS):
            raise ValueError(f"dense must have 'format', and may have {_DENSE_OPTIONS[1:]}, but has {list(self.dense)}")
        for owner, recipe in (("the experts", self.experts_recipe), ("dense", self.dense_recipe)):
            if recipe:
                _check_for_any_width(owner, recipe)


def as_recipe(settings: Any) -> MoeHalConfig | None:
    """This `quantization_config`, if it is a `MoeHalConfig` or the dict of one."""
    if isinstance(settings, dict) and settings.get("quant_method") == ROUNDING_METHOD:
        return MoeHalConfig(**settings)
    return settings if isinstance(settings, MoeHalConfig) else None


def take_recipe(config: Any) -> MoeHalConfig | None:
    """Removes one that was put into a model's config, where it would pass for a sign that the weights are codes."""
    if (recipe := as_recipe(getattr(config, "quantization_config", None))) is not None:
        del config.quantization_config
    return recipe


def _check_for_any_width(owner: str, recipe: Mapping[str, Any]) -> None:
    size = recipe.get("group_size")
    width = min(size, _WIDEST) if isinstance(size, int) and size > 1 else _USUAL_WIDTH
    try:
        quantize(torch.empty(1, 1, width, device="meta"), **recipe)
    except (TypeError, ValueError) as error:
        raise type(error)(f"for {owner}, {error}") from None
