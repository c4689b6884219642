"""The losses that keep a router balanced and its logits small."""

from numbers import Integral

import torch
from torch import Tensor
from torch.nn import functional

from moe_hal.backend.selection import Device
from moe_hal.operators import checks
from moe_hal.operators.routing import check_score
from moe_hal.reference.formulas import widen
from moe_hal.torch_ops import layout, routing

_COUNT_DTYPES = (torch.int16, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float32)
# Below this, log(softplus(x)) equals x to float64's precision, and further down softplus underflows.
_SOFTPLUS_TAIL = -40.0


def router_probs(
    logits: Tensor, *, score: str = "softmax", mask: Tensor | None = None, device: Device = None
) -> Tensor:
    """The fp32 scores of `logits` [T, E], divided by each row's sum. Rows where `mask` [T] is false are 0."""
    check_score(score)
    logits, real = _without_padding(logits, mask, device)
    # Normalising the logarithms keeps a row's sum at 1 even when every score underflows.
    if score == "sigmoid":
        logits = functional.logsigmoid(logits)
    elif score == "sqrtsoftplus":
        body = functional.softplus(logits.clamp(min=_SOFTPLUS_TAIL)).log()
        logits = 0.5 * torch.where(logits < _SOFTPLUS_TAIL, logits, body)
    return torch.where(real[:, None], logits.softmax(1), 0)


def z_loss(logits: Tensor, *, mask: Tensor | None = None, device: Device = None) -> Tensor:
    """The mean of logsumexp(logits)² over the rows where `mask` is true, and 0 if there are none."""
    logits, real = _without_padding(logits, mask, device)
    return torch.where(real, logits.logsumexp(1).square(), 0).sum() / real.sum().clamp(min=1)


def count_tokens(ids: Tensor, num_experts: int, *, device: Device = None) -> Tensor:
    """How many of the routes in `ids` [T, K] go to each expert, as int64 [E]. Id -1 counts for none."""
    ids = checks.as_ids("ids", ids, "[T, K]", (None, None))
    num_experts = checks.check_count("num_experts", num_experts)
    ends: Tensor = layout.sort_routes(ids, None, num_experts, checks.device_name(device))[1].long()
    return ends - functional.pad(ends[:-1], (1, 0))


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
        total_tokens: An int or a one-element tensor; T if left out. With padding, pass the number of real tokens,
            and with counts summed over ranks, the total over ranks.
        num_experts: E, if the columns hold one run of E for each sequence. The result is the sum over sequences.
    """
    checks.check_floats("probs", probs, "[T, E]", (None, None))
    tokens, columns = probs.shape
    checks.check_tensor("tokens_per_expert", tokens_per_expert, "[E]", (columns,), probs)
    if tokens_per_expert.dtype not in (*_COUNT_DTYPES, probs.dtype):
        raise TypeError(f"tokens_per_expert must be one of {_COUNT_DTYPES}, but is {tokens_per_expert.dtype}")
    num_experts = columns if num_experts is None else num_experts
    num_experts = checks.check_count("num_experts", num_experts)
    if columns % num_experts:
        raise ValueError(f"probs must have a multiple of num_experts ({num_experts}) columns, but has {columns}")
    checks.check_factor("coeff", coeff)
    top_k = checks.check_count("top_k", top_k)
    if top_k > num_experts:
        raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts; lower it")

    counts = tokens_per_expert.detach().contiguous()
    # The op's factor is a constant of a compiled graph, so the token count stays out of it.
    loss: Tensor = routing.aux_loss(probs, counts, num_experts * coeff / top_k, checks.device_name(device))
    total = _as_total(tokens if total_tokens is None else total_tokens, loss)
    # A negative total can be caught only by waiting for the device, so it shows as NaN.
    return loss * torch.where(total > 0, total.square().reciprocal(), total.sqrt())


def _as_total(total: int | Tensor, like: Tensor) -> Tensor:
    if not isinstance(total, Tensor):
        if isinstance(total, bool) or not isinstance(total, (int, torch.SymInt, Integral)):
            raise TypeError(f"total_tokens must be an int or a one-element tensor, but is {type(total).__name__}")
        if total < 0:
            raise ValueError(f"total_tokens cannot be negative, but is {total}")
        return like.new_full((), total)
    checks.check_tensor("total_tokens", total.flatten(), "[1]", (1,), like)
    return total.detach().reshape(()).to(like.dtype)


def _without_padding(logits: Tensor, mask: Tensor | None, device: Device) -> tuple[Tensor, Tensor]:
    """The widened logits with padding rows zeroed, since a NaN there would reach the gradient; and the real rows."""
    checks.check_floats("logits", logits, "[T, E]", (None, None))
    checks.check_backend_serves(device, logits)
    if mask is None:
        return widen(logits), logits.new_ones(logits.shape[0], dtype=torch.bool)
    mask = checks.as_mask(mask, logits.shape[0], logits)
    return torch.where(mask[:, None], widen(logits), 0), mask
