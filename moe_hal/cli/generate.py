"""`moe-hal generate`."""

from enum import Enum
from typing import Annotated, Any

import torch
import typer

from moe_hal.backend.selection import get_backend
from moe_hal.cli.common import DeviceOption, Dtype, describe, fail, out, reporting_errors, require_transformers

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

ModelOption = Annotated[str, typer.Option(help="A folder, or a name on the Hugging Face Hub.")]
GroupSizeOption = Annotated[
    int | None, typer.Option(help="Columns that share an int4 scale: 32 (the default), 64, 128, 256, or -1 for a row.")
]
ZeroPointsOption = Annotated[bool, typer.Option("--zero-points", help="Give each int4 group a zero point.")]


class Quantization(str, Enum):
    fp8 = "fp8"
    int4 = "int4"
    mxfp4 = "mxfp4"


def generate(
    prompt: Annotated[str, typer.Option(help="What to ask.")],
    model: ModelOption = DEFAULT_MODEL,
    device: DeviceOption = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Left out, the checkpoint's own.")] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Quantise the experts after loading.")] = None,
    group_size: GroupSizeOption = None,
    zero_points: ZeroPointsOption = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy; more samples.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For sampling.")] = 0,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
) -> None:
    """Answer a prompt with a pretrained model whose experts run on moe_hal."""
    if not prompt:
        fail("--prompt is empty")
    if quantize is None and (group_size is not None or zero_points):
        fail("--group-size and --zero-points need --quantize")
    recipe = {"format": quantize.value, "group_size": group_size, "zero_points": zero_points} if quantize else None
    require_transformers("moe-hal generate")
    # Imported here, since transformers is optional and takes seconds to import.
    from transformers import TextStreamer

    from moe_hal.integrations.transformers import expert_bytes, register
    from moe_hal.integrations.transformers.generation import timed_generate
    from moe_hal.integrations.transformers.loading import load_model

    with reporting_errors():
        backend = get_backend(device)
        register(device)
        network, tokenizer = load_model(model, dtype.torch_dtype if dtype else None, backend.device, recipe)
        ids = _encode(tokenizer, prompt, chat)
        if not ids:
            fail(f"the tokenizer of {model!r} gives no tokens for this prompt; check that its files are there")
        torch.manual_seed(seed)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
        streamer = TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        result = timed_generate(network, ids, streamer=streamer, max_new_tokens=max_new_tokens, **sampling)

    out.print()
    out.print(f"prefill: {result.prompt_length} tokens, {result.prefill_rate:.1f} tokens/s")
    if result.decode_rate is not None:
        out.print(f"decode:  {len(result.tokens) - 1} tokens, {result.decode_rate:.1f} tokens/s")
    sizes = (f"{kind}, {size / 2**20:.1f} MiB" for kind, size in expert_bytes(network).items())
    out.print(f"experts: {'; '.join(sizes)}")
    out.print(f"backend: {describe(backend)}, {str(network.dtype).removeprefix('torch.')}", soft_wrap=True)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    return list(encoded["input_ids"])
