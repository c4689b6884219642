"""Puts a model on the devices of a `device_map`, with its experts arriving a stack at a time.

Quantised weights that the map sends to the CPU or the disk run on the CPU; see `moe_hal.integrations.device_maps`.
"""

import atexit
import dataclasses
import shutil
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.accelerate import _get_device_map, check_and_set_device_map, expand_device_map

from moe_hal.integrations.device_maps import hiding, holds_codes, with_sharers
from moe_hal.integrations.transformers.matrices import all_matrices
from moe_hal.layers.host import keep_on_host
from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.weights.formats import QuantizedWeight
from moe_hal.weights.stored import replace_weight


class Placement:
    """The arguments are `from_pretrained`'s."""

    def __init__(self, device_map: Any, max_memory: dict[Any, Any] | None, offload_folder: str | Path | None) -> None:
        self.device_map: Any = check_and_set_device_map(device_map)
        self.max_memory, self.offload_folder = max_memory, offload_folder
        self._check_folder()

    @property
    def needs_sizes(self) -> bool:
        return isinstance(self.device_map, str)

    def check(self, skeleton: Any) -> None:
        if isinstance(self.device_map, dict):
            from accelerate.utils import check_device_map  # It is optional.

            check_device_map(skeleton, self.device_map)

    def choose_devices(self, model: Any, sizes: Mapping[str, int]) -> None:
        """Turns "auto" and the like into a map. `sizes` has the bytes that blank weights will take."""
        matrices = all_matrices(model)
        blanks = {key: matrices[key].held for key in sizes}
        for key, size in sizes.items():
            matrices[key].hold_blank(size, torch.uint8)
        self.device_map = _get_device_map(model, self.device_map, self.max_memory, None)
        for key, blank in blanks.items():
            replace_weight(matrices[key].module, matrices[key].name, blank)
        self._check_folder()

    def device_of(self, key: str) -> torch.device:
        """Where that weight is computed with, if it is codes."""
        return torch.device("cpu" if (device := self._device(key)) == "disk" else device)

    def place(self, key: str, weight: AnyWeight) -> AnyWeight:
        device = self._device(key)
        if device != "disk":
            return weight.to(torch.device(device))
        return self._on_disk(key, weight) if isinstance(weight, QuantizedWeight) else weight

    def dispatch(self, model: Any) -> None:
        """Moves all that is not in place yet, and hooks the modules if there are several devices."""
        devices = set(self.device_map.values()) if self.device_map else {"cpu"}
        if len(devices) == 1 and "disk" not in devices:
            model.to(torch.device(devices.pop()))
            return
        from accelerate import dispatch_model

        places = {path: self._device(path) for path, module in model.named_modules() if holds_codes(module)}
        offloaded = with_sharers(model, (path for path, device in places.items() if device in ("cpu", "disk")))
        for path, device in places.items():
            if path in offloaded:
                keep_on_host(model.get_submodule(path))
            else:
                model.get_submodule(path).to(torch.device(device))
        folder = self._own_folder if "disk" in devices else None
        with hiding(model, offloaded):  # Or accelerate would write the codes to the disk a second time.
            # It writes no index if nothing is left for the disk, and would then fail to read one.
            index: dict[str, Any] | None = None if "disk" in map(self._device, model.state_dict()) else {}
            options = {"offload_dir": folder, "offload_index": index, "skip_keys": model._skip_keys_device_placement}
            dispatch_model(model, self.device_map, **options)

    def _device(self, key: str) -> Any:
        return expand_device_map(self.device_map, [key])[key] if self.device_map else "cpu"

    def _check_folder(self) -> None:
        if isinstance(self.device_map, dict) and "disk" in self.device_map.values() and self.offload_folder is None:
            raise ValueError("the device_map puts weights on the disk, so pass an offload_folder for them")

    def _on_disk(self, key: str, weight: QuantizedWeight) -> QuantizedWeight:
        """Mapped from a file, so that the system can drop its pages."""
        file = self._own_folder / f"{key}.safetensors"
        save_file({name: tensor.contiguous() for name, tensor in weight.tensors().items()}, file)
        return dataclasses.replace(weight, **load_file(file))

    @cached_property
    def _own_folder(self) -> Path:
        """In a folder that has been used before, accelerate would take the earlier model's weights for this one's."""
        parent = Path(self.offload_folder or "").absolute()
        parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(dir=parent)
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)
