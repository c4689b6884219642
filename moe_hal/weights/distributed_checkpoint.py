"""Makes torch.distributed.checkpoint refuse experts of another form, or with parts missing, before it reads anything.

It writes straight into a model's tensors. It compares their shapes, but casts to their types, and skips what the model
lacks. It has no hook, so its default planner and its broadcast are extended, whenever they are imported.
"""

import functools
import math
import re
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import wrapt
from torch import Tensor

from moe_hal.weights.borrowing import stop_borrowing
from moe_hal.weights.stored_form import DESCRIBED_TENSORS

EXPERTS_KEY = re.compile(r"(^|\.)(w13|w2|b13|b2|(gate_up|up|down)_proj(_bias)?)(\.(codes|scale|zeros|factor))?$")
# What wrappers add to a model's keys, and a checkpoint's lack.
_WRAPPER_STEPS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_ADVICE = (
    "give the model the checkpoint's format first, or call load_state_dict with the whole checkpoint, which "
    "dcp_to_torch_save makes of a distributed one"
)
# Each `StoredWeight` that has given out its layout, by that tensor's id.
_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def guard_loads_into(weight: Any) -> None:
    """Call it when a `StoredWeight` gives out its tensors."""
    _OWNERS[id(weight.layout)] = weight


def _extend_planner(planners: Any) -> None:
    planner_type = planners.DefaultLoadPlanner
    plan, commit = planner_type.create_local_plan, planner_type.commit_tensor

    @functools.wraps(plan)
    def create_local_plan(planner: Any) -> Any:
        if planner.metadata is not None:
            _check_entries(planner.state_dict, planner.metadata.state_dict_metadata)
            _check_types(planner.state_dict, planner.metadata.state_dict_metadata)
        planned = plan(planner)
        _check_complete(planner.state_dict, planner.metadata.state_dict_metadata, planned.items)
        stop_borrowing(planner.state_dict.values())
        return planned

    @functools.wraps(commit)
    def commit_tensor(planner: Any, read_item: Any, tensor: Any) -> None:
        commit(planner, read_item, tensor)
        # Tensors of one shape may have blocks of another, which compiled code would not notice by itself.
        if owner := _OWNERS.get(id(planner.state_dict.get(read_item.dest_index.fqn))):
            with suppress(ValueError):  # `load_state_dict` may yet mend it, and until then it refuses to run.
                owner.unwrap()

    planner_type.create_local_plan, planner_type.commit_tensor = create_local_plan, commit_tensor


def _extend_broadcast(utilities: Any) -> None:
    """`set_model_state_dict` drops the entries that a rank's model lacks, on every rank but the first."""
    broadcast = utilities._broadcast_tensors

    @functools.wraps(broadcast)
    def broadcast_tensors(saved: Any, wanted: Any, keys: list[str], *arguments: Any, **options: Any) -> None:
        # Every rank knows all of the checkpoint's keys before the first tensor is sent.
        sent = (k for k, v in saved.items() if type(v) is utilities._TensorInfo or (isinstance(v, Tensor) and v.ndim))
        if next(sent, None) in keys:
            _check_entries(*({_WRAPPER_STEPS.sub("", key) for key in side} for side in (wanted, saved)))
        broadcast(saved, wanted, keys, *arguments, **options)

    utilities._broadcast_tensors = broadcast_tensors


def _quantized_in(keys: Collection[str]) -> list[str]:
    names = (key.removesuffix(".layout") for key in keys if key.endswith(".layout"))
    return sorted(name for name in names if f"{name}.codes" in keys)


def _check_entries(wanted: Collection[str], saved: Collection[str]) -> None:
    """A load that may be partial would skip a weight of another form, as if the checkpoint had none."""
    here, there = _quantized_in(wanted), _quantized_in(saved)
    for name in (*here, *there):
        if name not in here and name in wanted:
            raise ValueError(f"{name} is quantised in the checkpoint, but floats here; {_ADVICE}")
        if name not in there and name in saved:
            raise ValueError(f"{name} is floats in the checkpoint, but quantised here; {_ADVICE}")
        for key in (f"{name}.{part}" for part in DESCRIBED_TENSORS if name in here and name in there):
            if (key in wanted) != (key in saved):
                found, held = ("present", "absent") if key in saved else ("absent", "present")
                raise ValueError(f"{key} is {found} in the checkpoint, but {held} here; {_ADVICE}")


def _check_types(wanted: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for key in (f"{name}.{part}" for name in _quantized_in(wanted) for part in DESCRIBED_TENSORS):
        if key in wanted and key in saved and (here := wanted[key].dtype) != (there := saved[key].properties.dtype):
            raise ValueError(f"{key} is {there} in the checkpoint, but {here} here; {_ADVICE}")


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


# Importing them here would be slow.
wrapt.register_post_import_hook(_extend_planner, "torch.distributed.checkpoint.default_planner")
wrapt.register_post_import_hook(_extend_broadcast, "torch.distributed._state_dict_utils")
