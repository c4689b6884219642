"""How well a language model predicts a text."""

import math
from typing import Any

import torch
from torch.nn.functional import cross_entropy

# Bounds the fp32 copy of the logits.
_ROWS_AT_ONCE = 256


def perplexity(model: Any, tokens: list[int], context: int, opening: list[int]) -> float:
    """exp of the mean loss, over separate windows of `context` tokens. Nothing predicts a window's first token.

    Args:
        opening: What the model expects at the start of every window, such as its BOS token.
    """
    total, count = 0.0, 0
    length = context - len(opening)
    for start in range(0, len(tokens), length):
        ids = torch.tensor(opening + tokens[start : start + length], device=model.device)
        with torch.inference_mode():
            logits = model(ids[None], use_cache=False).logits[0, :-1]
        for rows, targets in zip(logits.split(_ROWS_AT_ONCE), ids[1:].split(_ROWS_AT_ONCE), strict=True):
            total += cross_entropy(rows.float(), targets, reduction="sum").item()
        count += len(logits)
    return math.exp(total / count)
