"""`moe-hal evaluate`."""

import gc
import io
from enum import Enum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from moe_hal.backend.selection import get_backend
from moe_hal.cli.common import DeviceOption, Dtype, describe, fail, out, reporting_errors, require_transformers
from moe_hal.cli.cpu_experts import CpuExpertsOption, describe_placement, host_backend, layers_beside, load_beside
from moe_hal.cli.generate import (
    DEFAULT_MODEL,
    CompileOption,
    GroupSizeOption,
    ModelOption,
    QuantizeActivationsOption,
    QuantizeDenseOption,
    QuantizeTiedOption,
    ZeroPointsOption,
    dense_recipe,
    describe_activations,
    describe_sizes,
    quantized_only,
)

_PROMPT_TOKENS = 512
_NEW_TOKENS = 65
# Far more than any text averages. Tokenizing all of a corpus would take many times its size in memory.
_CHARACTERS_FOR_A_TOKEN = 64
# Given every code page to choose from, the detector takes Windows-1252 for Korean or Czech.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# In these, every space and line end has a zero byte.
_UNMARKED_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_GUESS = " (Windows-1252), which is a guess; if it is in another code page, name that with --encoding"


class Format(str, Enum):
    original = "original"
    fp8 = "fp8"
    int8 = "int8"
    int4 = "int4"
    mxfp4 = "mxfp4"
    nvfp4 = "nvfp4"


def evaluate(
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="A text file.")],
    encoding: Annotated[
        str | None, typer.Option(help="The text's, as Python names it.", show_default="Unicode's or Windows-1252")
    ] = None,
    model: ModelOption = DEFAULT_MODEL,
    formats: Annotated[
        list[Format] | None,
        typer.Option("--format", help="May be repeated. Left out, all; for a quantised model, original."),
    ] = None,
    group_size: GroupSizeOption = None,
    zero_points: ZeroPointsOption = False,
    quantize_dense: QuantizeDenseOption = None,
    quantize_tied: QuantizeTiedOption = False,
    quantize_activations: QuantizeActivationsOption = False,
    compile: CompileOption = False,
    tokens: Annotated[int, typer.Option(min=2, help="How much of the text to score, from its start.")] = 8192,
    context: Annotated[int, typer.Option(min=4, help="The length of each window of it.")] = 2048,
    device: DeviceOption = None,
    cpu_experts: CpuExpertsOption = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Left out, the checkpoint's own.")] = None,
) -> None:
    """Measure perplexity, expert memory and tokens/s with a model's experts in each format."""
    dense = dense_recipe(quantize_dense, quantize_tied)
    on_cpu = layers_beside(device, cpu_experts)
    require_transformers("moe-hal evaluate")
    if encoding is None and find_spec("charset_normalizer") is None:
        fail("pass --encoding, or install what detects it with: pip install 'moe-hal[transformers]'")
    # Imported here, since transformers is optional and takes seconds to import.
    from moe_hal.integrations.transformers import dense_bytes, expert_bytes, register
    from moe_hal.integrations.transformers.checkpoint_files import quantization_settings
    from moe_hal.integrations.transformers.command_line import check_model, load_model
    from moe_hal.integrations.transformers.generation import compiled_options
    from moe_hal.integrations.transformers.perplexity import perplexity

    table = Table("experts + dense" if dense else "experts", box=None, pad_edge=False)
    for heading in ("perplexity", "change", "MiB", "prefill tokens/s", "decode tokens/s"):
        table.add_column(heading, justify="right")
    with reporting_errors():
        prose, read_as = _read(text, encoding)
        prose = prose[: _CHARACTERS_FOR_A_TOKEN * tokens]
        backend = get_backend(device)
        register(device, quantize_activations=quantize_activations)
        config = check_model(model)
        if not formats:
            formats = [Format.original] if quantization_settings(config) else list(Format)
        if group_size is not None and not {Format.int8, Format.int4} & set(formats):
            fail("--group-size applies to int8 and int4 alone; add --format int4")
        if zero_points and Format.int4 not in formats:
            fail("--zero-points applies to int4 alone; add --format int4")
        if quantize_activations and set(formats) == {Format.original} and not (dense or quantization_settings(config)):
            fail("--quantize-activations applies to quantised experts; add --format int4")
        options: dict[Format, dict[str, Any]] = {
            Format.int8: {"group_size": group_size},
            Format.int4: {"group_size": group_size, "zero_points": zero_points},
        }
        recipes = [
            None if each is Format.original else {"format": each.value, **options.get(each, {})}
            for each in Format
            if each in formats
        ]
        check_model(model, [recipe for recipe in recipes if recipe], dense)
        # The model as it is stored comes first, since the others are compared with it.
        runs: list[tuple[Any, dict[str, Any]]] = [(None, {})] if dense and None in recipes else []
        runs += [(recipe, dense) for recipe in recipes]
        context = min(context, getattr(config.get_text_config(), "max_position_embeddings", None) or context)

        baseline = None
        measured: dict[str, int] = {}
        dense_sizes: list[str] = []
        for recipe, dense_options in runs:
            load = partial(load_model, model, dtype.torch_dtype if dtype else None, recipe=recipe, dense=dense_options)
            network, tokenizer = load_beside(load, backend.device, on_cpu)
            opening, ids = _encode(tokenizer, prose, tokens)
            decoding = compiled_options(network, max(context, _NEW_TOKENS + context // 2)) if compile else None
            score = perplexity(network, ids, context, opening, decoding)
            change = "" if baseline is None else f"{score / baseline - 1:+.2%}"
            baseline = score if recipe is None and not dense_options else baseline
            sizes, others = expert_bytes(network), dense_bytes(network)
            measured |= sizes | quantized_only(others)
            dense_sizes.append(describe_sizes(others))
            label = " and ".join(sizes) + (f" + {dense_options['format']}" if dense_options else "")
            rates = _rates(network, (opening + ids)[: min(_PROMPT_TOKENS, context // 2)], decoding or {})
            table.add_row(label, f"{score:.3f}", change, f"{sum(sizes.values()) / 2**20:.1f}", *rates)
            placement = describe_placement(network, device) if on_cpu else None
            del network
            gc.collect()  # A model has cycles, and two may not fit.

    out.print(f"{model}: {len(ids)} tokens of {text.name}, in windows of {context}", soft_wrap=True)
    is_guess = encoding is None and read_as == "cp1252"
    out.print(f"text:    read as {read_as}{_GUESS if is_guess else ''}", soft_wrap=True)
    out.print(f"backend: {describe(backend)}", soft_wrap=True)
    out.print(f"dense:   {', then '.join(dict.fromkeys(dense_sizes))}", soft_wrap=True)
    if quantize_activations:
        out.print(describe_activations(backend, measured))
    if placement is not None:
        out.print(placement, soft_wrap=True)
        if quantize_activations:
            out.print("on the CPU,", describe_activations(host_backend(device), measured))
    out.print(table)


def _read(text: Path, encoding: str | None) -> tuple[str, str]:
    """The text and its encoding. With no byte order mark or Windows' line ends, every form gives the same tokens."""
    content = text.read_bytes()  # Once, since it may be a pipe.
    encoding = encoding or _detect_encoding(content)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff"), encoding
    except (LookupError, UnicodeError) as error:
        fail(f"cannot read {text} as {encoding}: {error}")


def _detect_encoding(content: bytes) -> str:
    from charset_normalizer import from_bytes  # It comes with the transformers extra.

    candidates = _ENCODINGS + _UNMARKED_ENCODINGS if b"\0" in content else _ENCODINGS
    found = from_bytes(content, cp_isolation=candidates, preemptive_behaviour=False).best()
    if found is None:
        fail("--text is not UTF-8, UTF-16, UTF-32 or Windows-1252; name its encoding with --encoding")
    return found.encoding


def _encode(tokenizer: Any, prose: str, limit: int) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before every text, and this text's first tokens."""
    ids = tokenizer(prose, add_special_tokens=False, verbose=False)["input_ids"][:limit]
    if len(ids) < 2:
        fail(f"--text has {len(ids)} tokens, which leaves nothing to predict")
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id], ids


def _rates(network: Any, prompt: list[int], options: dict[str, Any]) -> tuple[str, str]:
    from moe_hal.integrations.transformers.generation import timed_generate

    timed_generate(network, prompt, max_new_tokens=2, **options)  # Warms up both phases.
    result = timed_generate(network, prompt, max_new_tokens=_NEW_TOKENS, eos_token_id=None, **options)
    return f"{result.prefill_rate:.1f}", f"{result.decode_rate:.1f}"
