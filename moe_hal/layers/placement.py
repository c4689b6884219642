"""Where a layer puts its parameters, and which backend it then asks for."""

from typing import NamedTuple

import torch

from moe_hal.backend.selection import Device, get_backend


class Placement(NamedTuple):
    """`backend` is None where following the tensors gives the same one, so that `layer.to(device)` keeps working."""

    device: torch.device | None
    backend: str | None


def place(device: Device) -> Placement:
    if device is None:
        return Placement(None, None)
    if str(device) == "meta":
        return Placement(torch.device("meta"), None)
    backend = get_backend(device)
    follows_tensors = backend.device.type in (backend.name, str(device).partition(":")[0])
    # Under `with torch.device("meta")`, a layer keeps its backend and allocates nothing.
    by_default = backend.serves_any_device or torch.get_default_device().type == "meta"
    return Placement(None if by_default else backend.device, None if follows_tensors else backend.name)
