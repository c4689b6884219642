"""Times a whole model in several forms, which share one copy of its float weights."""

import copy
from dataclasses import dataclass, field, replace
from pydoc_data.topics import topics
from typing import Any

import torch

from moe_hal.backend.selection import get_backend
from moe_hal.bench.contenders import OURS, TRANSFORMERS
from moe_hal.bench.timing import Progress, Spread, interleave, spread
from moe_hal.integrations.transformers import quantize_experts, register, replace_linears
from moe_hal.integrations.transformers.checkpoint_files import quantization_settings
from moe_hal.integrations.transformers.command_line import Recipe, check_model, load_model
from moe_hal.integrations.transformers.experts import experts_modules
from moe_hal.integrations.transformers.generation import Generation, compiled_options, timed_generate

# Enough to reach nearly every expert, and so to page in a memory-mapped checkpoint.
_WARM_UP_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What to time.

    Attributes:
        experts, dense: The arguments of `quantize_experts` and `replace_linears`, for a quantised form.
        quantize_activations: Also time the quantised form with 8-bit activations.
        compile: Also time the last form with its decoding compiled.
    """

    name: str
    prompt_tokens: int = 512
    new_tokens: int = 32
    dtype: torch.dtype = torch.bfloat16
    device: str | None = None
    rounds: int = 3
    experts: Recipe | None = None
    dense: Recipe | None = None
    quantize_activations: bool = False
    compile: bool = False


@dataclass(frozen=True)
class ModelResult:
    """Tokens per second, by form. The others are compared with the first.

    Attributes:
        agreeing_tokens: How many of the `new_tokens` greedy tokens the first two forms share, until they differ.
    """

    prompt_tokens: int
    new_tokens: int
    prefill: dict[str, Spread]
    decode: dict[str, Spread]
    agreeing_tokens: int


@dataclass(frozen=True)
class _Form:
    model: Any
    quantize_activations: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def generate(self, device: str | None, prompt: list[int], new_tokens: int) -> Generation:
        register(device, quantize_activations=self.quantize_activations)
        return timed_generate(self.model, prompt, max_new_tokens=new_tokens, eos_token_id=None, **self.options)


def bench_model(settings: ModelSettings, progress: Progress = lambda _: None) -> ModelResult:
    """Each round, each form reads the prompt and then decodes `new_tokens` greedily."""
    is_stored_quantized = _check(settings)
    device, new_tokens = settings.device, settings.new_tokens
    register(device)
    progress(f"loading {settings.name}")
    model, tokenizer = load_model(settings.name, settings.dtype, get_backend(device).device)
    prompt = _prose(tokenizer, settings.prompt_tokens)
    forms = {} if is_stored_quantized else _stock_form(model)
    forms |= _our_forms(model, settings, progress)

    runs: dict[str, list[Generation]] = {name: [] for name in forms}
    for name, form in forms.items():
        progress(f"warming up {name}")
        form.generate(device, prompt[:_WARM_UP_TOKENS], 2)
    for number, name in interleave(list(runs), settings.rounds):
        progress(f"round {number} of {settings.rounds}, {name}")
        runs[name].append(forms[name].generate(device, prompt, new_tokens))

    first, second, *_ = (found[0].tokens for found in runs.values())
    return ModelResult(
        prompt_tokens=settings.prompt_tokens,
        new_tokens=new_tokens,
        prefill={key: spread([run.prefill_rate for run in found]) for key, found in runs.items()},
        decode={key: spread([(new_tokens - 1) / run.decode_seconds for run in found]) for key, found in runs.items()},
        agreeing_tokens=[*(ours == theirs for ours, theirs in zip(first, second, strict=True)), False].index(False),
    )


def _check(settings: ModelSettings) -> bool:
    """Says whether the checkpoint is quantised."""
    name = settings.name
    if settings.new_tokens < 2:
        raise ValueError(f"new_tokens must be at least 2, as the prefill gives the first, but is {settings.new_tokens}")
    config = check_model(name, [settings.experts] if settings.experts else [], settings.dense)
    stored = bool(quantization_settings(config))
    if stored and not (settings.quantize_activations or settings.compile or settings.dense):
        raise ValueError(f"{name} is quantised, which {TRANSFORMERS} cannot run; use moe-hal evaluate")
    if settings.quantize_activations and not (stored or settings.experts or settings.dense):
        raise ValueError(f"--quantize-activations needs quantised weights, but {name} has floats; add --formats int4")
    return stored


def _stock_form(model: Any) -> dict[str, _Form]:
    stock, name = _twin(model), TRANSFORMERS
    try:
        stock.set_experts_implementation(name)
    except ValueError:  # Llama 4, DBRX and JetMoE have only their own code.
        stock.set_experts_implementation(name := "eager")
    # transformers ignores the call for some models, and two rows would then time the same code.
    if any(module.config._experts_implementation != name for module in experts_modules(stock)):
        raise ValueError(f"{type(model).__name__} cannot switch its experts to {name} once it is loaded")
    return {name: _Form(stock)}


def _our_forms(model: Any, settings: ModelSettings, progress: Progress) -> dict[str, _Form]:
    """Each adds something to the one before it."""
    name, form = OURS, _Form(replace_linears(model))
    forms = {name: form}
    if settings.experts or settings.dense:
        progress("quantising")
        form = _Form(_twin(model))
        if settings.experts:
            name += f" {settings.experts['format']}"
            quantize_experts(form.model, **settings.experts, progress=False)
        if settings.dense:
            name += f" dense-{settings.dense['format']}"
            replace_linears(form.model, **settings.dense, progress=False)
        forms[name] = form
    if settings.quantize_activations:
        name += " a8"
        form = forms[name] = replace(form, quantize_activations=True)
    if settings.compile:
        progress("compiling the decoding step")
        register(settings.device, quantize_activations=form.quantize_activations)
        options = compiled_options(form.model, settings.prompt_tokens + settings.new_tokens, progress=False)
        forms[f"{name} compiled"] = replace(form, options=options)
    return forms


def _twin(model: Any) -> Any:
    """Other modules around the same tensors."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def _prose(tokenizer: Any, length: int) -> list[int]:
    """Real text, for real routing: the language reference that comes with Python."""
    text = " ".join(" ".join(topics[topic] for topic in ("objects", "execmodel", "types", "specialnames")).split())
    ids: list[int] = tokenizer(text, truncation=True, max_length=length)["input_ids"]
    if len(ids) < length:
        raise ValueError(f"the benchmark's text has {len(ids)} tokens, so the prompt cannot have {length}")
    return ids
