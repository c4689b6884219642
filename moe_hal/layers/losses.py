"""A layer's balancing losses. They are returned, not stored, so checkpointing and compilers see plain data flow."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_hal.layers.ranks import sum_over_ranks
from moe_hal.layers.router import Router
from moe_hal.ops.aux_loss import aux_loss
from moe_hal.ops.checks import check_choice
from moe_hal.ops.counting import count_routes
from moe_hal.ops.logit_losses import router_probs, z_loss
from moe_hal.ops.route import route

AUX_COUNTS = ("routes", "top_scores")
SEQUENCE_WEIGHTS = ("equal", "length_squared")


class MoEOutput(NamedTuple):
    """What `MoE` returns with `return_losses=True`. The losses are unweighted fp32 scalars that ignore padding.

    It is flat because reentrant checkpointing cuts the gradient of a tensor inside a nested result.

    Where ranks divide the batch, each loss is this rank's share: they add up to what one process would find. Under
    DDP or FSDP they are scaled as its gradients are, so that by default they average to it.

    Attributes:
        output: What the layer returns otherwise.
        aux_loss: The balancing loss over the whole batch; 1 at perfect balance.
        sequence_aux_loss: The same within each sequence, averaged over the sequences that have a real token.
        z_loss: The mean of logsumexp(logits)².
        tokens_per_expert: int64 [E], this call's load, over all those ranks. Dropped routes are no part of it.
    """

    output: Tensor
    aux_loss: Tensor
    sequence_aux_loss: Tensor
    z_loss: Tensor
    tokens_per_expert: Tensor


def counted_routes(aux_counts: str, router: Router, logits: Tensor, chosen: Tensor, mask: Tensor | None) -> Tensor:
    """The ids that the balancing losses count. None is dropped, or a full expert would seem no worse than full."""
    if check_choice("aux_counts", aux_counts, AUX_COUNTS) == "routes":
        return chosen
    return route(logits.detach(), router.top_k, score=router.score, mask=mask, device=router.backend).ids


def scaled(out: MoEOutput, scale: float) -> MoEOutput:
    losses = (out.aux_loss * scale, out.sequence_aux_loss * scale, out.z_loss * scale)
    return MoEOutput(out.output, *losses, out.tokens_per_expert)


def with_losses(
    output: Tensor,
    router: Router,
    logits: Tensor,
    ids: Tensor,
    served: Tensor,
    mask: Tensor | None,
    sequence_weights: str,
    token_groups: tuple[str, ...],
) -> MoEOutput:
    """`output` is [..., S, H], so its shape says where sequences end. The other tensors have a row for each token.

    The losses count `ids`, and the load counts `served`.
    """
    sequences, length = math.prod(output.shape[:-2]), output.shape[-2] if output.ndim > 1 else 1
    num_experts, top_k, device = router.num_experts, router.top_k, router.backend

    probs = router_probs(logits, score=router.score, mask=mask)
    counts = count_routes(ids.view(sequences, length * top_k), num_experts)
    lengths = counts.new_full((sequences,), length) if mask is None else mask.view(sequences, length).sum(1)
    by_length = check_choice("sequence_weights", sequence_weights, SEQUENCE_WEIGHTS) == "length_squared"
    # The mean length includes the empty sequences, as Megatron's does.
    tokens, num_sequences = lengths.sum(), (lengths >= (0 if by_length else 1)).sum()
    loads = counts.sum(0) if served is ids else torch.cat((counts.sum(0), count_routes(served.flatten(), num_experts)))
    logit_loss = z_loss(logits, mask=mask)
    if token_groups:
        totals = sum_over_ranks(torch.cat((loads, torch.stack((tokens, num_sequences)))), token_groups)
        logit_loss = logit_loss * tokens / totals[-2].clamp(min=1)
        loads, tokens, num_sequences = totals[:-2], totals[-2], totals[-1]
    batch_loss = aux_loss(probs, loads[:num_experts], top_k=top_k, total_tokens=tokens, device=device)

    # Each sequence is reduced to one average token. Dividing by the mean length in place of its own weights it.
    num_sequences = num_sequences.clamp(min=1)
    divisors = lengths.clamp(min=1).to(probs.dtype)[:, None]
    if by_length:
        divisors = tokens.clamp(min=1).to(probs.dtype) / num_sequences
    mean_probs = probs.view(sequences, length, num_experts).sum(1) / divisors
    sequence_losses = aux_loss(
        mean_probs.view(1, sequences * num_experts),
        (counts / divisors).flatten(),
        top_k=top_k,
        num_experts=num_experts,
        device=device,
    )
    return MoEOutput(output, batch_loss, sequence_losses / num_sequences, logit_loss, loads[-num_experts:].clone())
