"""Hands torch's attention its arguments in the form that it is fastest with on a CPU.

It stays under transformers' own name, "sdpa", because models go by that name to choose how they mask.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from moe_hal.integrations.transformers.experts import IMPLEMENTATION

_HAS_FP16_ARITHMETIC = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
# Beyond this many elements, a widened copy costs more in page faults than one row of queries gains from it.
_MOST_WIDENED = 1 << 22
_NOT_BY_HEAD = ("position_ids", "cache_position")
_WITHOUT_GROUPS = SimpleNamespace(is_causal=False)
_sdpa: Callable[..., tuple[Tensor, Any]] = AttentionInterface()["sdpa"]


def runs_moe_hal(config: Any) -> bool:
    return bool(getattr(config, "__dict__", {}).get("_experts_implementation_internal") == IMPLEMENTATION)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **options: Any
) -> tuple[Tensor, Any]:
    """Takes the place of transformers' function, and leaves to it all but 16-bit inference in our models."""
    is_ours = query.is_cpu and query.dtype.itemsize == 2 and runs_moe_hal(getattr(module, "config", None))
    if not is_ours or rest or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or _has_more_tensors(options):
        return _sdpa(module, query, key, value, attention_mask, *rest, **options)
    dtype, is_step = query.dtype, query.shape[2] == 1
    lone_row = is_step and query.shape[1] == key.shape[1]
    if dtype == torch.float16 and not _HAS_FP16_ARITHMETIC and not (lone_row and key.numel() > _MOST_WIDENED):
        query, key, value = query.float(), key.float(), value.float()
        if attention_mask is not None and attention_mask.is_floating_point():
            attention_mask = attention_mask.float()
    if is_step and (attention_mask is None or (attention_mask.ndim == 4 and attention_mask.shape[1] == 1)):
        return _attend_by_groups(query, key, value, attention_mask, options).to(dtype), None
    return _sdpa(module, query, key, value, attention_mask, **options)[0].to(dtype), None


def _has_more_tensors(options: dict[str, Any]) -> bool:
    """Such as sinks or a bias, which would have to be rearranged with the heads."""
    return any(isinstance(given, Tensor) and name not in _NOT_BY_HEAD for name, given in options.items())


def _attend_by_groups(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
    """The heads that share a key become the rows of one, so that the cache is read once.

    In bf16, torch multiplies a lone row more slowly than two, so that is repeated.
    """
    batch, heads, _, width = query.shape
    group = heads // key.shape[1]
    rows = query.reshape(batch, key.shape[1], group, width)
    if group == 1 and query.dtype == torch.bfloat16:
        rows = rows.expand(-1, -1, 2, -1)
    result = _sdpa(_WITHOUT_GROUPS, rows, key, value, mask, **options | {"is_causal": False})[0]
    return result[:, :group].transpose(1, 2).reshape(result.shape[0], 1, heads, -1)


AttentionInterface.register("sdpa", attend)
