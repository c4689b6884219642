"""How well a language model predicts a text."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

# Bounds the fp32 copy of the logits.
_ROWS_AT_ONCE = 256


def perplexity(
    model: Any, tokens: list[int], context: int, opening: list[int], decoding: dict[str, Any] | None = None
) -> float:
    """exp of the mean loss, over separate windows of `context` tokens. Nothing predicts a window's first token.

    Args:
        opening: What the model expects at the start of every window, such as its BOS token.
        decoding: Options of `generate`. With them, it is led through each window a token at a time.
    """
    total, count = 0.0, 0
    length = context - len(opening)
    for start in range(0, len(tokens), length):
        ids = torch.tensor(opening + tokens[start : start + length], device=model.device)
        with torch.inference_mode():
            is_decoded = decoding is not None and len(ids) > 1
            logits = _decoded(model, ids, decoding) if is_decoded else model(ids[None], use_cache=False).logits[0, :-1]
        for rows, targets in zip(logits.split(_ROWS_AT_ONCE), ids[1:].split(_ROWS_AT_ONCE), strict=True):
            total += cross_entropy(rows.float(), targets, reduction="sum").item()
        count += len(logits)
    return math.exp(total / count)


def _decoded(model: Any, ids: Tensor, options: Any) -> Tensor:
    def follow_text(so_far: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).index_fill_(1, ids[so_far.shape[1]], 1)

    first = ids[None, :1]
    greedy = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "logits_processor": [follow_text]}
    output = model.generate(
        first,
        attention_mask=torch.ones_like(first),
        max_new_tokens=len(ids) - 1,
        return_dict_in_generate=True,
        output_logits=True,
        **greedy,
        **options,
    )
    return torch.cat(output.logits)
