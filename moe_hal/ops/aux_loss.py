"""The loss that keeps a router balanced."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.op import Op, Values
from moe_hal.ops.plans import Call, Output
from moe_hal.ops.route import check_routing
from moe_hal.reference.formulas import sum_dtype
from moe_hal.storage import check_storage

_COUNT_DTYPES = (torch.int16, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32)


def aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    *,
    top_k: int,
    coeff: float = 1.0,
    total_tokens: int | Tensor | None = None,
    num_experts: int | None = None,
    device: Device = None,
) -> Tensor:
    """The fp32 scalar E · coeff / (K · total²) · Σ_e (Σ_t probs[t, e]) · count[e]. Perfect balance gives `coeff`.

    Args:
        probs: [T, E], from `router_probs`.
        tokens_per_expert: [E], in int16, int32, int64, bf16, fp16 or fp32. It gets no gradient.
        total_tokens: An int or a one-element tensor, for counts that were summed over ranks. Left out, it is the
            number of real tokens: the rows of `probs` that are not all zero.
        num_experts: E, if the columns hold one run of E for each sequence. The result is the sum over sequences.
    """
    checks.check_tensor("probs", probs, "[T, E]", (None, None))
    columns = probs.shape[1]
    num_experts = checks.check_count("num_experts", columns if num_experts is None else num_experts)
    if columns % num_experts:
        raise ValueError(f"probs must have a multiple of num_experts ({num_experts}) columns, but has {columns}")
    coeff = checks.check_factor("coeff", coeff)
    counts = tokens_per_expert.detach() if isinstance(tokens_per_expert, Tensor) else tokens_per_expert
    # The op's factor is a constant of a compiled graph, so the token count stays out of it.
    factor = num_experts * coeff / check_routing(num_experts, top_k)
    loss: Tensor = AUX_LOSS(probs, counts, factor, checks.device_name(device))
    total = _as_total(probs.detach().any(1).sum() if total_tokens is None else total_tokens, loss)
    # A negative total can be caught only by waiting for the device, so it shows as NaN.
    return loss * torch.where(total > 0, total.square().reciprocal(), total.sqrt())


def _as_total(total: int | Tensor, like: Tensor) -> Tensor:
    if not isinstance(total, Tensor):
        if isinstance(total, bool) or not isinstance(total, (int, torch.SymInt, Integral)):
            raise TypeError(f"total_tokens must be an int or a one-element tensor, but is {type(total).__name__}")
        if total < 0:
            raise ValueError(f"total_tokens cannot be negative, but is {total}")
        return like.new_full((), total)
    check_storage("total_tokens", total)
    checks.check_tensor("total_tokens", total.flatten(), "[1]", (1,), like)
    return total.detach().reshape(()).to(like.dtype)


def _validate(probs: Tensor, counts: Tensor, factor: float, device: str) -> Call:
    checks.check_floats("probs", probs, "[T, E]", (None, None))
    checks.check_tensor("tokens_per_expert", counts, "[E]", (probs.shape[1],), probs)
    if counts.dtype not in (*_COUNT_DTYPES, probs.dtype):
        raise TypeError(f"tokens_per_expert must be one of {_COUNT_DTYPES}, but is {counts.dtype}")
    out = Output((), sum_dtype(probs.dtype))
    return Call("aux_loss", (probs, checks.Cast("counts", counts, counts.dtype), factor, out), (out,))


def _save(given: Values, out: Tensor) -> dict[str, Any]:
    return {"counts": given.counts, "factor": given.factor, "tokens": given.probs.shape[0], "dtype": given.probs.dtype}


def _backward(kept: Values, grad: Tensor) -> dict[str, Tensor]:
    return {"probs": (grad * kept.factor * kept.counts.to(grad.dtype)).to(kept.dtype).expand(kept.tokens, -1)}


AUX_LOSS = Op("aux_loss(Tensor probs, Tensor counts, float factor, str device) -> Tensor", _validate)
AUX_LOSS.differentiate(_save, _backward)
