"""Lets transformers' `load_sharded_checkpoint`, with which `Trainer` resumes, load quantised experts.

It gives `load_state_dict` one file at a time, in any order, and a weight's entries may lie in several. It has no hook,
and programs import it by name, so the load looks at who calls.
"""

import inspect
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from safetensors.torch import load_file

from moe_hal.integrations.transformers.matrices import has_quantized_entries
from moe_hal.layers.weight_loading import read_forms
from moe_hal.layers.weight_slots import WeightSlot


def calling_frame(module: str, *functions: str) -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and not (frame.f_globals.get("__name__") == module and frame.f_code.co_name in functions):
        frame = frame.f_back
    return frame


def shards_being_loaded() -> dict[str, Path]:
    """The file of each key, if the caller is in the middle of loading quantised experts from shards."""
    return files if has_quantized_entries(files := shard_of_each_key()) else {}


def shard_of_each_key() -> dict[str, Path]:
    """Empty, unless the caller is in the middle of `load_sharded_checkpoint`."""
    frame = calling_frame("transformers.trainer_utils", "load_sharded_checkpoint")
    if frame is None or not frame.f_locals.get("load_safe"):
        return {}
    folder, files = frame.f_locals["folder"], frame.f_locals["index"]["weight_map"]
    return {key: Path(folder, file) for key, file in files.items()}


def regroup(shard: dict[str, Any], files: Mapping[str, Path], matrices: Mapping[str, WeightSlot]) -> None:
    """Gives each quantised weight whole to the shard that has its layout. All are checked before the first loads."""
    owners = {key: name for key in files for name in (key, key.rpartition(".")[0]) if name in matrices}
    mapped = {file: load_file(file) for file in {files[key] for key in owners}}
    entries = {key: mapped[files[key]][key] for key in owners if key in mapped[files[key]]}
    read_forms(matrices, entries)
    for key, tensor in entries.items():
        if f"{owners[key]}.layout" in shard:
            shard[key] = tensor
        elif f"{owners[key]}.layout" in entries:
            shard.pop(key, None)
