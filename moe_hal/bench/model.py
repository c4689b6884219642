"""Times a whole model, switching one loaded copy between two ways to run its experts."""

from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch

from moe_hal.backend.selection import get_backend
from moe_hal.bench.contenders import OURS, OURS_QUANTIZING, TRANSFORMERS
from moe_hal.bench.timing import Progress, Spread, interleave, spread
from moe_hal.integrations.transformers import register
from moe_hal.integrations.transformers.checkpoint_files import quantization_settings
from moe_hal.integrations.transformers.command_line import Recipe, check_model, load_model
from moe_hal.integrations.transformers.experts import experts_modules
from moe_hal.integrations.transformers.generation import Generation, timed_generate

# Enough to reach nearly every expert, and so to page in a memory-mapped checkpoint.
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class ModelResult:
    """Tokens per second, by implementation. The second is the one that the first is compared with.

    Attributes:
        agreeing_tokens: How many of the `new_tokens` greedy tokens are the same, up to the first that differs.
    """

    prompt_tokens: int
    new_tokens: int
    prefill: dict[str, Spread]
    decode: dict[str, Spread]
    agreeing_tokens: int


def bench_model(
    name: str,
    prompt_tokens: int = 512,
    new_tokens: int = 32,
    dtype: torch.dtype = torch.bfloat16,
    device: str | None = None,
    rounds: int = 3,
    quantize_activations: bool = False,
    recipe: Recipe | None = None,
    progress: Progress = lambda _: None,
) -> ModelResult:
    """Each round, each implementation reads the prompt and then decodes `new_tokens` greedily.

    They are moe_hal and transformers' `grouped_mm`, or with `quantize_activations`, moe_hal with and without that.
    The experts must then be quantised, in the checkpoint or by `recipe`.
    """
    if new_tokens < 2:
        raise ValueError(f"new_tokens must be at least 2, since the prefill gives the first, but is {new_tokens}")
    is_quantized = bool(quantization_settings(check_model(name)) or recipe)
    if is_quantized and not quantize_activations:
        raise ValueError(f"{name} is quantised, which {TRANSFORMERS} cannot run; use moe-hal evaluate")
    if quantize_activations and not is_quantized:
        raise ValueError(f"--quantize-activations needs quantised weights, but {name} has floats; add --formats int4")
    register(device)
    progress(f"loading {name}")
    model, tokenizer = load_model(name, dtype, get_backend(device).device, recipe)
    prompt = _prose(tokenizer, prompt_tokens)

    first, second = (OURS_QUANTIZING, OURS) if quantize_activations else (OURS, TRANSFORMERS)
    runs: dict[str, list[Generation]] = {first: [], second: []}
    for implementation in runs:
        progress(f"warming up {implementation}")
        _generate(model, implementation, device, prompt[:_WARM_UP_TOKENS], 2)
    for number, implementation in interleave(list(runs), rounds):
        progress(f"round {number} of {rounds}, {implementation}")
        runs[implementation].append(_generate(model, implementation, device, prompt, new_tokens))

    same = [ours == theirs for ours, theirs in zip(runs[first][0].tokens, runs[second][0].tokens, strict=True)]
    return ModelResult(
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        prefill={key: spread([run.prefill_rate for run in found]) for key, found in runs.items()},
        decode={key: spread([(new_tokens - 1) / run.decode_seconds for run in found]) for key, found in runs.items()},
        agreeing_tokens=[*same, False].index(False),
    )


def _prose(tokenizer: Any, length: int) -> list[int]:
    """Real text, for real routing: the language reference that comes with Python."""
    text = " ".join(" ".join(topics[topic] for topic in ("objects", "execmodel", "types", "specialnames")).split())
    ids: list[int] = tokenizer(text, truncation=True, max_length=length)["input_ids"]
    if len(ids) < length:
        raise ValueError(f"the benchmark's text has {len(ids)} tokens, so the prompt cannot have {length}")
    return ids


def _generate(model: Any, contender: str, device: str | None, prompt: list[int], new_tokens: int) -> Generation:
    register(device, quantize_activations=contender == OURS_QUANTIZING)
    implementation = TRANSFORMERS if contender == TRANSFORMERS else OURS
    model.set_experts_implementation(implementation)
    # transformers ignores the call for some models, and both columns would then time the same code.
    if any(module.config._experts_implementation != implementation for module in experts_modules(model)):
        raise ValueError(f"{type(model).__name__} cannot switch its experts to {implementation} once it is loaded")
    return timed_generate(model, prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
