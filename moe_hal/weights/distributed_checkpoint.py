"""Makes torch.distributed.checkpoint refuse experts of another form, or with parts missing, before it reads anything.

It writes straight into a model's tensors. It compares their shapes, but casts to their types, and skips what the model
lacks. It has no hook, so its default planner is extended.
"""

import functools
import math
import re
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from moe_hal.weights.stored_form import DESCRIBED_TENSORS

EXPERTS_KEY = re.compile(r"(^|\.)(w13|w2|b13|b2)(\.(codes|scale|zeros))?$")
# Each `StoredWeight` that has given out its layout, by that tensor's id.
_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def guard_loads_into(weight: Any) -> None:
    """Call it when a `StoredWeight` gives out its tensors."""
    _OWNERS[id(weight.layout)] = weight
    guard_loads()


def guard_loads() -> None:
    """It does not import the package, which is slow."""
    if planners := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _extend(planners.DefaultLoadPlanner)


@functools.cache
def _extend(planner_type: Any) -> None:
    plan, commit = planner_type.create_local_plan, planner_type.commit_tensor

    @functools.wraps(plan)
    def create_local_plan(planner: Any) -> Any:
        if planner.metadata is not None:
            _check_forms(planner.state_dict, planner.metadata.state_dict_metadata)
        planned = plan(planner)
        _check_complete(planner.state_dict, planner.metadata.state_dict_metadata, planned.items)
        return planned

    @functools.wraps(commit)
    def commit_tensor(planner: Any, read_item: Any, tensor: Any) -> None:
        commit(planner, read_item, tensor)
        # Tensors of one shape may have blocks of another, which compiled code would not notice by itself.
        if owner := _OWNERS.get(id(planner.state_dict.get(read_item.dest_index.fqn))):
            with suppress(ValueError):  # `load_state_dict` may yet mend it, and until then it refuses to run.
                owner.unwrap()

    planner_type.create_local_plan, planner_type.commit_tensor = create_local_plan, commit_tensor


def _check_forms(wanted: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in [key.removesuffix(".layout") for key in wanted if key.endswith(".layout")]:
        if all(f"{name}.{part}" in keys for part in ("layout", "codes") for keys in (wanted, saved)):
            for key in (f"{name}.{part}" for part in DESCRIBED_TENSORS):
                here = wanted[key].dtype if key in wanted else "absent"
                there = saved[key].properties.dtype if key in saved else "absent"
                if here != there:
                    raise ValueError(
                        f"{key} is {there} in the checkpoint, but {here} here; give the model the checkpoint's format "
                        "first, or convert the checkpoint with dcp_to_torch_save and pass that to load_state_dict"
                    )


def _check_complete(wanted: Mapping[str, Any], saved: Mapping[str, Any], reads: Iterable[Any]) -> None:
    """A rank that saves alone writes its share under the whole's shape, and torch would leave the rest unread."""
    covered: Counter[str] = Counter()
    for read in reads:
        covered[read.dest_index.fqn] += math.prod(read.lengths)
    for key, value in wanted.items():
        tensor = getattr(value, "_local_tensor", value)
        if type(tensor) is Tensor and EXPERTS_KEY.search(key) and key in saved and covered[key] < tensor.numel():
            raise ValueError(
                f"the checkpoint has only some ranks' shares of {key}; every rank must call dcp.save, without no_dist"
            )
