"""Checks at set-up that all ranks mean the same model. Otherwise their collectives would hang, or add up nonsense."""

import hashlib

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh

Facts = dict[str, str]


def check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, from init_device_mesh, but is {type(mesh).__name__}")


def check_agreement(facts: Facts, mesh: DeviceMesh) -> None:
    """Raises on every rank of `mesh` if any of them has other facts."""
    by_rank = {distributed.get_rank(): facts}
    for group in mesh.get_all_groups():
        gathered: list[dict[int, Facts]] = [{}] * group.size()
        distributed.all_gather_object(gathered, by_rank, group=group)
        by_rank = {rank: found for known in gathered for rank, found in known.items()}
    (first, expected), *others = sorted(by_rank.items())
    for rank, found in others:
        for subject in {**expected, **found}:
            if expected.get(subject) != found.get(subject):
                raise ValueError(
                    f"the ranks disagree on {subject}: rank {first} has {expected.get(subject)}, but rank {rank} has "
                    f"{found.get(subject)}; build the same model on every rank, from one seed or checkpoint"
                )


def describe_tensors(module: nn.Module, prefix: str) -> Facts:
    tensors = (*module.named_parameters(prefix), *module.named_buffers(prefix))
    return {name: f"{list(t.shape)} {t.dtype}{', trainable' * t.requires_grad}" for name, t in tensors}


def checksum(tensor: Tensor) -> str:
    if tensor.is_meta:
        return "none yet"
    # Hashing bytes in place would take numpy, which torch does not require. 4096 spread values tell seeds apart.
    sample = tensor.detach().flatten()[:: max(tensor.numel() // 4096, 1)].to("cpu", torch.float64)
    return f"checksum {hashlib.sha256(str(sample.tolist()).encode()).hexdigest()[:8]}"
