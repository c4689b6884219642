"""Which of the parameters that PEFT can target are experts' weights that moe_hal runs."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from moe_hal.layers.expert_weights import BIASES, WEIGHTS, ExpertWeights
from moe_hal.layers.host import has_own_forward
from moe_hal.layers.shortcuts import member
from moe_hal.tracing import constant_when_compiled
from moe_hal.weights.stored import StoredWeight

# The argument of `fused_experts` that adapts each weight, in moe_hal's layers and in transformers' experts.
ARGUMENTS = {"w13": "lora13", "w2": "lora2", "gate_up_proj": "lora13", "up_proj": "lora13", "down_proj": "lora2"}
_TRANSFORMERS_NAMES = ("gate_up_proj", "up_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj", "down_proj_bias")


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """An experts module's, in the order that it makes them, which decides how PEFT nests its wrappers and keys."""
    if isinstance(module, ExpertWeights):
        return (*WEIGHTS, *BIASES)
    return separate_matrices(module) or (_TRANSFORMERS_NAMES if _is_from_transformers(module) else ())


def separate_matrices(module: nn.Module) -> tuple[str, ...]:
    """DBRX's and JetMoE's, which take their adapters by name."""
    names: tuple[str, ...] = module.__dict__.get("separate_matrices", ())
    return names


def is_matrix(module: nn.Module, name: str) -> bool:
    return name in ARGUMENTS or name in separate_matrices(module)


def runs_on_moe_hal(module: Any) -> bool:
    if isinstance(module, ExpertWeights):
        return True
    return _is_from_transformers(module) and module.config._experts_implementation == "moe_hal"


def _is_from_transformers(module: nn.Module) -> bool:
    return bool(separate_matrices(module)) or ("is_transposed" in module.__dict__ and hasattr(module, "_apply_gate"))


def is_sharded(module: nn.Module) -> bool:
    """By `shard_experts` or `load_sharded`. Their classes take a second to import."""
    return "unwrappable" in module._modules or {"ranks", "plan"} <= module.__dict__.keys()


def is_quantized(module: nn.Module, name: str) -> bool:
    return isinstance(module._modules.get(name), StoredWeight)


def takes_lora(module: Any, name: str) -> bool:
    """Whether calling `module` with a `Lora` for this weight would reach our kernels."""
    if not is_matrix(module, name) or not runs_on_moe_hal(module) or not _passes_on(type(module).forward):
        return False
    if has_own_forward(module) and "_hf_hook" not in module.__dict__:  # accelerate's passes on every argument.
        return False
    if isinstance(module, ExpertWeights):
        return True
    # Under transformers' own parallelism, the kernel sees a share that only transformers knows the place of.
    return not (module.__dict__.get("_is_expert_parallel") or hasattr(member(module, name), "placements"))


@constant_when_compiled
def _passes_on(forward: Callable[..., Any]) -> bool:
    return _is_ours_or_transformers(forward)


@cache
def _is_ours_or_transformers(forward: Callable[..., Any]) -> bool:
    """A subclass's own `forward` may refuse the adapters, or worse, take them and leave them out."""
    home: str = forward.__globals__["__name__"] if inspect.isfunction(forward) else ""
    return home == "transformers.integrations.moe" or home.startswith("moe_hal.")
