"""Other libraries' MoE kernels, each used only where it is installed and can compute the same layer.

A peer is a module with `contenders(layer, storage, experts, dtype)`, which gives none where it does not apply.
"""

from collections.abc import Sequence
from importlib.util import find_spec

import torch

from moe_hal.bench.contenders import Contender
from moe_hal.bench.inputs import Experts
from moe_hal.bench.peers import onnxruntime, transformers, vllm
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage

PEERS = {"transformers": transformers, "onnxruntime": onnxruntime, "vllm": vllm}


def installed_peers() -> list[str]:
    return [name for name, peer in PEERS.items() if all(find_spec(package) for package in peer.PACKAGES)]


def peer_contenders(
    names: Sequence[str], layer: Layer, storage: Storage, experts: Experts, dtype: torch.dtype, backward: bool
) -> list[Contender]:
    installed = installed_peers()
    if missing := [name for name in names if name not in installed]:
        raise ValueError(f"{missing[0]!r} is not an installed peer; those are {installed}, of {list(PEERS)}")
    chosen = [PEERS[name] for name in names if PEERS[name].HAS_BACKWARD or not backward]
    return [contender for peer in chosen for contender in peer.contenders(layer, storage, experts, dtype)]
