"""`moe-hal generate`."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import typer

from moe_hal.backend.selection import Backend, get_backend
from moe_hal.cli.common import (
    DeviceOption,
    Dtype,
    describe,
    fail,
    finite,
    out,
    reporting_errors,
    require_transformers,
    sampling_options,
)
from moe_hal.cli.cpu_experts import CpuExpertsOption, describe_placement, host_backend, layers_beside, load_beside

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

ModelOption = Annotated[str, typer.Option(help="A folder, or a name on the Hugging Face Hub.")]
GroupSizeOption = Annotated[
    int | None,
    typer.Option(help="Columns that share a scale. For int4: 32 (the default), 64, 128, 256, or -1 for a row."),
]
ZeroPointsOption = Annotated[bool, typer.Option("--zero-points", help="Give each int4 group a zero point.")]
QuantizeActivationsOption = Annotated[
    bool, typer.Option("--quantize-activations", help="Let the backend round quantised weights' inputs to 8 bits.")
]


class Quantization(str, Enum):
    fp8 = "fp8"
    int8 = "int8"
    int4 = "int4"
    mxfp4 = "mxfp4"
    nvfp4 = "nvfp4"


QuantizeDenseOption = Annotated[
    Quantization | None, typer.Option(help="Quantise the attention projections, shared experts, dense blocks and head.")
]
QuantizeTiedOption = Annotated[
    bool, typer.Option("--quantize-tied", help="With --quantize-dense, round a head and its tied embedding too.")
]
CompileOption = Annotated[
    bool, typer.Option("--compile", help="Compile the decoding step. It takes longest the first time.")
]


def generate(
    prompt: Annotated[str, typer.Option(help="What to ask.")],
    model: ModelOption = DEFAULT_MODEL,
    adapter: Annotated[str | None, typer.Option(help="A PEFT adapter's folder, or its name on the Hub.")] = None,
    device: DeviceOption = None,
    cpu_experts: CpuExpertsOption = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Left out, the checkpoint's own.")] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Quantise the experts as they load.")] = None,
    group_size: GroupSizeOption = None,
    zero_points: ZeroPointsOption = False,
    quantize_dense: QuantizeDenseOption = None,
    quantize_tied: QuantizeTiedOption = False,
    quantize_activations: QuantizeActivationsOption = False,
    compile: CompileOption = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, callback=finite, help="0 is greedy; more samples.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For sampling.")] = 0,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    ep: Annotated[int, typer.Option(min=1, help="Under torchrun: give each of this many ranks whole experts.")] = 1,
    tp: Annotated[int, typer.Option(min=1, help="Under torchrun: give each a slice of every expert.")] = 1,
) -> None:
    """Answer a prompt with a pretrained model whose experts run on moe_hal."""
    if not prompt:
        fail("--prompt is empty")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:  # Python passes on such bytes as surrogates, which no tokenizer takes.
        fail(f"--prompt is not valid text at character {error.start}; it may be cut short, or in another encoding")
    if quantize is None and (group_size is not None or zero_points):
        fail("--group-size and --zero-points need --quantize")
    recipe = {"format": quantize.value, "group_size": group_size, "zero_points": zero_points} if quantize else None
    dense, split = dense_recipe(quantize_dense, quantize_tied), _split(ep, tp)
    on_cpu = layers_beside(device, cpu_experts)
    if on_cpu and split is not None:
        fail("--cpu-experts runs in one process, so it cannot be combined with --ep or --tp")
    if adapter is not None and split is not None:
        fail("--adapter runs in one process; merge it into the model to use --ep or --tp")
    require_transformers("moe-hal generate")
    if adapter is not None and find_spec("peft") is None:
        fail("--adapter needs PEFT; install it with: pip install 'moe-hal[peft]'")
    # Imported here, since transformers is optional and takes seconds to import.
    from transformers import TextStreamer

    from moe_hal.integrations.transformers import dense_bytes, expert_bytes, register
    from moe_hal.integrations.transformers.checkpoint_files import quantization_settings
    from moe_hal.integrations.transformers.command_line import check_adapter, check_model, load_adapter, load_model
    from moe_hal.integrations.transformers.generation import compiled_options, timed_generate

    with reporting_errors(), _joined(device, split) as place:
        backend = get_backend(device)
        register(device, quantize_activations=quantize_activations)
        if quantize_activations and not (recipe or dense) and not quantization_settings(check_model(model)):
            fail("--quantize-activations applies to quantised experts; add --quantize int4")
        if adapter is not None:
            check_adapter(adapter)
        load = partial(load_model, model, dtype.torch_dtype if dtype else None, recipe=recipe, split=split, dense=dense)
        network, tokenizer = load_beside(load, place, on_cpu)
        if adapter is not None:
            load_adapter(network, adapter)
        ids = _encode(tokenizer, prompt, chat)
        if not ids:
            fail(f"the tokenizer of {model!r} gives no tokens for this prompt; check that its files are there")
        streamer = TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        # All ranks have the same logits and the same seed, so they find the same tokens. One speaks for them.
        speaks = split is None or torch.distributed.get_rank() == 0
        options = sampling_options(temperature) | {"max_new_tokens": max_new_tokens}
        if compile:
            options |= compiled_options(network, len(ids) + max_new_tokens, progress=speaks)
        torch.manual_seed(seed)
        result = timed_generate(network, ids, streamer=streamer if speaks else None, **options)

    if not speaks:
        return
    out.print()
    out.print(f"prefill: {result.prompt_length} tokens, {result.prefill_rate:.1f} tokens/s")
    if result.decode_rate is not None:
        out.print(f"decode:  {len(result.tokens) - 1} tokens, {result.decode_rate:.1f} tokens/s")
    experts, others = expert_bytes(network), dense_bytes(network)
    out.print(f"experts: {describe_sizes(experts)}{f' on the first of {ep * tp} ranks' if split else ''}")
    out.print(f"dense:   {describe_sizes(others)}")
    if quantize_activations:
        out.print(describe_activations(backend, experts | quantized_only(others)))
    if on_cpu:
        out.print(describe_placement(network, device), soft_wrap=True)
        if quantize_activations:
            out.print("on the CPU,", describe_activations(host_backend(device), experts))
    out.print(f"backend: {describe(backend)}, {str(network.dtype).removeprefix('torch.')}", soft_wrap=True)


def dense_recipe(format: Quantization | None, tied: bool) -> dict[str, Any]:
    """The arguments of `replace_linears` for `--quantize-dense` and `--quantize-tied`."""
    if tied and format is None:
        fail("--quantize-tied needs --quantize-dense")
    return {"format": format.value, "tied": tied} if format else {}


def quantized_only(sizes: dict[str, int]) -> dict[str, int]:
    return {kind: size for kind, size in sizes.items() if kind in Quantization.__members__}


def describe_sizes(sizes: dict[str, int]) -> str:
    return "; ".join(f"{kind}, {size / 2**20:.1f} MiB" for kind, size in sizes.items())


def describe_activations(backend: Backend, formats: Collection[str]) -> str:
    """What the backend made of `--quantize-activations` with weights in these formats."""
    rounded = [format for format in formats if format in backend.kernels.quantizes_activations]
    kinds = {"8 bits": rounded, "floats": [format for format in formats if format not in rounded]}
    return "activations: " + "; ".join(f"{kind} with {', '.join(names)}" for kind, names in kinds.items() if names)


def _split(ep: int, tp: int) -> str | None:
    """How the ranks divide the experts, or None for one process."""
    ranks = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1
    if ep > 1 and tp > 1:
        fail("--ep and --tp are two ways to divide the same experts; pass one")
    if ep * tp == 1 and ranks > 1:
        fail(f"torchrun started {ranks} ranks; say how they divide the experts, with --ep {ranks} or --tp {ranks}")
    if ep * tp != ranks:
        fail(
            f"--{'ep' if ep > 1 else 'tp'} {ep * tp} needs that many ranks, but has {ranks}; start it with: "
            f"torchrun --nproc-per-node {ep * tp} -m moe_hal generate ..."
        )
    return None if ranks == 1 else "experts" if ep > 1 else "width"


def _joined(device: str | None, split: str | None) -> AbstractContextManager[torch.device]:
    if split is None:
        return nullcontext(get_backend(device).device)
    from moe_hal.parallel import join_ranks  # It takes a second to import.

    return join_ranks(device)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    return list(encoded["input_ids"])
