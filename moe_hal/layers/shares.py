"""Tells whose share a loaded DTensor is.

Its pickle has one rank's part and that rank's place, but torch takes it for the part of whoever opens it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import distributed, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def why_foreign(saved: "DTensor", mesh: "DeviceMesh") -> str | None:
    """Why this is not the share of this rank of `mesh`, if it is not."""
    theirs, place = saved.device_mesh, saved.device_mesh.get_coordinate()
    own_place = next(iter((mesh.mesh == distributed.get_rank()).nonzero().tolist()), None)
    if theirs.shape != mesh.shape or place is None or own_place is None:
        fault = f"is a share for a mesh of shape {list(theirs.shape)}, but this one's is {list(mesh.shape)}"
    elif any(a != b and not how.is_replicate() for a, b, how in zip(place, own_place, saved.placements, strict=True)):
        fault = f"is the share of another rank, at {list(place)} in the mesh, but this one is at {own_place}"
    else:
        return None
    return f"{fault}; load the file that this rank wrote, or save and load with torch.distributed.checkpoint"


def check_shares(experts: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    """For experts that `shard_experts` has not divided, though FSDP may have."""
    for key, saved in state_dict.items():
        if key.startswith(prefix) and _is_share(saved):
            if not (hasattr(experts, "_is_fsdp_managed_module") or any(map(_is_share, experts.parameters()))):
                raise ValueError(
                    f"{key} is one rank's share, but these experts are not sharded; shard them first, or gather the "
                    "state with get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
                )
            if reason := why_foreign(saved, saved.device_mesh):
                raise ValueError(f"{key} {reason}")


def _is_share(value: object) -> bool:
    return hasattr(value, "device_mesh")  # Importing DTensor is slow.
