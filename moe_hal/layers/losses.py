"""A layer's balancing losses. They are returned, not stored, so checkpointing and compilers see plain data flow."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.layers.ranks import sum_over_ranks
from moe_hal.layers.router import Router
from moe_hal.ops.aux_loss import aux_loss
from moe_hal.ops.counting import count_routes
from moe_hal.ops.logit_losses import router_probs, z_loss


class MoEOutput(NamedTuple):
    """What `MoE` returns with `return_losses=True`. The losses are unweighted fp32 scalars that ignore padding.

    It is flat because reentrant checkpointing cuts the gradient of a tensor inside a nested result.

    Where ranks divide the batch, each loss is this rank's share: they add up to what one process would find.

    Attributes:
        output: What the layer returns otherwise.
        aux_loss: The balancing loss over the whole batch; 1 at perfect balance.
        sequence_aux_loss: The same within each sequence, averaged over the sequences that have a real token.
        z_loss: The mean of logsumexp(logits)².
        tokens_per_expert: int64 [E], this call's load, over all those ranks.
    """

    output: Tensor
    aux_loss: Tensor
    sequence_aux_loss: Tensor
    z_loss: Tensor
    tokens_per_expert: Tensor


def with_losses(
    output: Tensor, router: Router, logits: Tensor, ids: Tensor, mask: Tensor | None, token_groups: tuple[str, ...]
) -> MoEOutput:
    """`output` is [..., S, H], so its shape says where sequences end. The other tensors have a row for each token."""
    sequences, length = math.prod(output.shape[:-2]), output.shape[-2] if output.ndim > 1 else 1
    num_experts, top_k, device = router.num_experts, router.top_k, router.backend

    probs = router_probs(logits, score=router.score, mask=mask)
    counts = count_routes(ids.view(sequences, length * top_k), num_experts)
    lengths = counts.new_full((sequences,), length) if mask is None else mask.view(sequences, length).sum(1)
    load, tokens, real_sequences = counts.sum(0), lengths.sum(), (lengths > 0).sum()
    logit_loss = z_loss(logits, mask=mask)
    if token_groups:
        totals = sum_over_ranks(torch.cat((load, torch.stack((tokens, real_sequences)))), token_groups)
        logit_loss = logit_loss * tokens / totals[-2].clamp(min=1)
        load, tokens, real_sequences = totals[:-2].clone(), totals[-2], totals[-1]
    batch_loss = aux_loss(probs, load, top_k=top_k, total_tokens=tokens, device=device)

    # Lengths differ, so each sequence is reduced to one average token first.
    divisors = lengths.clamp(min=1).to(probs.dtype)[:, None]
    mean_probs = probs.view(sequences, length, num_experts).sum(1) / divisors
    sequence_losses = aux_loss(
        mean_probs.view(1, sequences * num_experts),
        (counts / divisors).flatten(),
        top_k=top_k,
        num_experts=num_experts,
        device=device,
    )
    return MoEOutput(output, batch_loss, sequence_losses / real_sequences.clamp(min=1), logit_loss, load)
