"""Reads PEFT's two matrices as a `Lora`."""

import torch
from torch import Tensor

from moe_hal.weights.lora import Lora


def as_lora(a: Tensor, b: Tensor, scale: float, experts: int) -> Lora:
    """Views of PEFT's A [E·r, in] and B [out, r·E]. In B the expert is the fastest axis, and in A the slowest."""
    rank = a.shape[0] // experts
    return Lora(a.reshape(experts, rank, -1), b.reshape(-1, rank, experts).permute(2, 0, 1), scale)


def for_each_expert(lora: Lora, experts: int) -> Lora:
    """From one that adapts all the experts' rows as one matrix. They share its A."""
    return Lora(lora.a.expand(experts, -1, -1), lora.b.reshape(experts, -1, lora.b.shape[2]), lora.scale)


def transposed(lora: Lora) -> Lora:
    return Lora(lora.b.mT, lora.a.mT, lora.scale)


def joined(loras: list[Lora]) -> Lora:
    """One whose update is the sum of theirs."""
    if len(loras) == 1:
        return loras[0]
    return Lora(torch.cat([lora.a for lora in loras], 1), torch.cat([lora.b * lora.scale for lora in loras], 2))
