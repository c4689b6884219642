"""Checks at set-up that all ranks mean the same model. Otherwise their collectives would hang, or add up nonsense."""

import zlib

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

Facts = dict[str, str]

_SAME_MODEL = "build the same model on every rank, from one seed or checkpoint"
_REFUSAL = "refusal"
_SAMPLES = 1024
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, from init_device_mesh, but is {type(mesh).__name__}")


def check_agreement(facts: Facts, mesh: DeviceMesh, *, refusal: str | None = None, advice: str = _SAME_MODEL) -> None:
    """Raises on every rank of `mesh` if any of them has a `refusal`, or other facts."""
    check_groups_agree(facts, mesh.get_all_groups(), refusal=refusal, advice=advice)


def check_groups_agree(
    facts: Facts, groups: list[distributed.ProcessGroup], *, refusal: str | None = None, advice: str = _SAME_MODEL
) -> None:
    by_rank = {distributed.get_rank(): {_REFUSAL: refusal} if refusal else facts}
    for group in groups:
        gathered: list[dict[int, Facts]] = [{}] * group.size()
        distributed.all_gather_object(gathered, by_rank, group=group)
        by_rank = {rank: found for known in gathered for rank, found in known.items()}
    for rank, found in sorted(by_rank.items()):
        if _REFUSAL in found:
            raise ValueError(f"on rank {rank}, {found[_REFUSAL]}")
    (first, expected), *others = sorted(by_rank.items())
    for rank, found in others:
        for subject in {**expected, **found}:
            if expected.get(subject) != found.get(subject):
                raise ValueError(
                    f"the ranks disagree on {subject}: rank {first} has {expected.get(subject)}, but rank {rank} has "
                    f"{found.get(subject)}; {advice}"
                )


def describe_tensors(module: nn.Module, prefix: str) -> Facts:
    tensors = (*module.named_parameters(prefix), *module.named_buffers(prefix))
    return {name: f"{list(t.shape)} {t.dtype}{', trainable' * t.requires_grad}" for name, t in tensors}


def describe_values(tensors: dict[str, Tensor]) -> Facts:
    """Of those that are meant to be whole on every rank."""
    return {
        f"the values of {name}": "none yet" if t.is_meta or is_lazy(t) else f"checksum {fingerprint(t):08x}"
        for name, t in tensors.items()
        if not isinstance(t, DTensor)
    }


def fingerprint(tensor: Tensor) -> int:
    """Changes with any one element. It reads the tensor once, where it lies, and makes no copy of it."""
    bits = _bits(tensor)
    return zlib.crc32(_sample(bits) + _bytes(_weighted_sum(bits.sum(-1, dtype=bits.dtype).flatten())))


def sampled_checksum(tensor: Tensor) -> str:
    """Tells checkpoints apart, and leaves most of a mapped file unread."""
    return "no values" if tensor.is_meta else f"checksum {zlib.crc32(_sample(_bits(tensor))):08x}"


def _bits(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor if tensor.ndim else tensor[None]).view(_INTEGER_OF_SIZE[tensor.element_size()])


def _sample(bits: Tensor) -> bytes:
    count = min(bits.numel(), _SAMPLES)
    return _bytes(bits.take(torch.arange(count, device=bits.device) * (bits.numel() - 1) // max(count - 1, 1)))


def _weighted_sum(values: Tensor) -> Tensor:
    return (values * torch.arange(1, 2 * len(values) + 1, 2, device=values.device)).sum(0, keepdim=True)


def _bytes(values: Tensor) -> bytes:
    return bytes(values.view(torch.uint8).tolist())  # Torch does not require numpy.
