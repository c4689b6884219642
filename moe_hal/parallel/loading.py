"""Makes all ranks load one checkpoint, each its own share of it, or else all refuse before anything has changed."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_hal.layers.shares import why_foreign
from moe_hal.layers.weight_loading import saved_path
from moe_hal.parallel.agreement import check_agreement, sampled_checksum
from moe_hal.parallel.shares import experts_in, is_share
from moe_hal.weights.distributed_checkpoint import EXPERTS_KEY


def check_load(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Once ranks agree on every key, shape and type, whatever else refuses the load does so on all of them."""
    found = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
    refusal = _foreign_share(module, found, prefix)
    # Statistics, such as a batch norm's, may rightly be a rank's own.
    buffers = {prefix + name for name, _ in module.named_buffers() if not name.endswith(("router.bias", ".layout"))}
    facts = {f"the checkpoint's {key}": _describe(value, key not in buffers) for key, value in found.items()}
    for mesh in dict.fromkeys(experts.mesh for experts in experts_in(module)):
        check_agreement(facts, mesh, refusal=refusal, advice="load the same checkpoint on every rank")


def _foreign_share(module: nn.Module, found: dict[str, Any], prefix: str) -> str | None:
    """What FSDP holds is on a mesh of its own, where torch itself refuses any other."""
    meshes = {
        saved_path(path): experts.mesh
        for path, experts in module.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False)
        if is_share(experts) and not experts.resharded
    }
    for key, value in found.items():
        if isinstance(value, DTensor):
            name = EXPERTS_KEY.search(key)
            mesh = meshes.get(saved_path(key[: name.start()])) if name else None
            if reason := why_foreign(value, value.device_mesh if mesh is None else mesh):
                return f"{key} {reason}"
    return None


def _describe(value: object, with_values: bool) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    form = f"{list(value.shape)} {value.dtype}{' on meta' * value.is_meta}"
    if isinstance(value, DTensor):
        return f"a share of {form}, as {value.placements}"
    return f"{form}, {sampled_checksum(value)}" if with_values else form
