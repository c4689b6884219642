"""Makes all ranks load one checkpoint, each its own share of it, or else all refuse before anything has changed."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_hal.layers.shares import why_foreign
from moe_hal.parallel.agreement import check_agreement, sampled_checksum
from moe_hal.weights.distributed_checkpoint import EXPERTS_KEY


def check_load(module: nn.Module, meshes: list[DeviceMesh], state_dict: dict[str, Any], prefix: str) -> None:
    """Once ranks agree on every key, shape and type, whatever else refuses the load does so on all of them."""
    found = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
    refusal = None
    for key, value in found.items():
        if isinstance(value, DTensor) and EXPERTS_KEY.search(key):
            reasons = [why_foreign(value, mesh) for mesh in meshes]
            if all(reasons):
                refusal = refusal or f"{key} {reasons[0]}"
    # Statistics, such as a batch norm's, may rightly be a rank's own.
    buffers = {prefix + name for name, _ in module.named_buffers() if not name.endswith(("router.bias", ".layout"))}
    facts = {f"the checkpoint's {key}": _describe(value, key not in buffers) for key, value in found.items()}
    for mesh in meshes:
        check_agreement(facts, mesh, refusal=refusal, advice="load the same checkpoint on every rank")


def _describe(value: object, with_values: bool) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    form = f"{list(value.shape)} {value.dtype}{' on meta' * value.is_meta}"
    if isinstance(value, DTensor):
        return f"a share of {form}, as {value.placements}"
    return f"{form}, {sampled_checksum(value)}" if with_values else form
