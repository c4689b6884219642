"""Measures the peak of anonymous memory while a checkpoint with a tensor for each expert is quantised or converted.

python examples/quantize_memory.py [--preset H,I,E,K] [--layers 6]
python examples/quantize_memory.py --speed

It writes random Qwen3-MoE checkpoints to a temporary folder. Each case runs in a fork of a process that has only
imported the libraries, whose RssAnon is read every millisecond. Pages of mapped files are not counted, since the system
can drop them. It needs Linux.
"""

import argparse
import ctypes
import json
import multiprocessing
import re
import sys
import time
import timeit
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

from moe_hal import quantize
from moe_hal.bench.presets import PRESETS, Layer, parse_layer
from moe_hal.cli import app
from moe_hal.integrations.transformers import MoeHalConfig, quantize_experts
from moe_hal.weights.formats import FORMATS

MIB = 2**20
GROUP = 128
SETTINGS: dict[str, Any] = {
    "floats": None,
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False},
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}


def stored(kind: str, key: str, rows: int, columns: int) -> dict[str, Tensor]:
    """A random matrix, as a checkpoint of this kind has it."""
    if kind == "gptq":
        words = partial(torch.randint, 2**31 - 1, dtype=torch.int32)
        parts = {"qweight": words((columns // 8, rows)), "qzeros": words((columns // GROUP, rows // 8))}
        parts["scales"] = torch.rand(columns // GROUP, rows).half()
        return {key.removesuffix("weight") + name: part for name, part in parts.items()}
    values = torch.rand(rows, columns).sub_(0.5)
    if kind == "fp8":
        return {key: values.to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.rand(rows // GROUP, columns // GROUP)}
    return {key: values.bfloat16()}


def write_checkpoint(folder: Path, kind: str, sizes: Layer, layers: int) -> None:
    config = Qwen3MoeConfig(
        vocab_size=16384,
        hidden_size=sizes.hidden,
        moe_intermediate_size=sizes.width,
        num_experts=sizes.experts,
        num_experts_per_tok=sizes.top_k,
        num_hidden_layers=layers,
        num_attention_heads=2 * sizes.hidden // GROUP,
        num_key_value_heads=2,
        head_dim=GROUP,
        dtype="bfloat16",
    )
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in Qwen3MoeForCausalLM(config).state_dict().items()}
    tensors = {}
    for key, shape in shapes.items():
        module, _, name = key.rpartition(".")
        if len(shape) == 3:
            projections = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            for part in (f"{module}.{expert}.{each}.weight" for expert in range(shape[0]) for each in projections):
                tensors |= stored(kind, part, shape[1] // len(projections), shape[2])
        else:
            tensors |= stored(kind, key, *shape) if "_proj" in key else {key: torch.rand(shape).bfloat16()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": SETTINGS[kind]}))


def load_then_quantize(source: Path, result: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source)
    quantize_experts(model, "int4", low_memory=True).save_pretrained(result)


def quantize_while_loading(source: Path, result: Path) -> None:
    AutoModelForCausalLM.from_pretrained(source, quantization_config=MoeHalConfig("int4")).save_pretrained(result)


def command(options: list[str], source: Path, result: Path) -> None:
    with redirect_stdout(sys.stderr):
        app(["quantize", "--model", str(source), "--output", str(result), *options])


CASES: dict[str, dict[str, Callable[[Path, Path], None]]] = {
    "floats": {
        "from_pretrained, then quantize_experts": load_then_quantize,
        "MoeHalConfig('int4')": quantize_while_loading,
        "moe-hal quantize, int4 and int8 dense": partial(command, ["--format", "int4", "--quantize-dense", "int8"]),
    },
    "gptq": {"moe-hal quantize, from GPTQ": partial(command, [])},
    "fp8": {"moe-hal quantize, from FP8": partial(command, [])},
}


def anonymous_bytes(process: object) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0  # A process that has ended has none.


def peak_of(call: Callable[[], None]) -> int:
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident could be reused unseen.
    bare, peak = anonymous_bytes("self"), 0
    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    while child.is_alive():
        peak = max(peak, anonymous_bytes(child.pid))
        time.sleep(0.001)
    if child.exitcode:
        raise SystemExit(child.exitcode)
    return peak - bare


def quantized_bytes(folder: Path) -> int:
    """Of codes and scales. The result's floats are left out, since they stay mapped."""
    tensors = (item for file in folder.glob("*.safetensors") for item in load_file(file).items())
    return sum(tensor.nbytes for key, tensor in tensors if key.endswith((".codes", ".scale", ".zeros")))


def print_speeds() -> None:
    """In the process's own time, which other work on the machine hardly changes."""
    torch.set_num_threads(1)
    weight = torch.randn(2, 1536, 2048).bfloat16()
    for format in FORMATS[1:]:
        seconds = min(timeit.repeat(partial(quantize, weight, format), timer=time.process_time, repeat=3, number=1))
        print(f"{format}: {weight.numel() / seconds / 1e6:.0f} million weights a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    presets = f"{', '.join(PRESETS)}; or H,I,E,K, with H and I multiples of {GROUP}"
    parser.add_argument("--preset", default="1024,384,64,8", type=parse_layer, help=presets)
    parser.add_argument("--layers", default=6, type=int)
    parser.add_argument("--speed", action="store_true", help="time each format's rounding on one thread instead")
    args = parser.parse_args()
    if args.speed:
        print_speeds()
        return
    sizes: Layer = args.preset
    print(f"one layer's experts in bf16: {6 * sizes.experts * sizes.hidden * sizes.width / MIB:.0f} MiB", flush=True)
    for kind, cases in CASES.items():
        with TemporaryDirectory() as scratch:
            source = Path(scratch, kind)
            peak_of(partial(write_checkpoint, source, kind, sizes, args.layers))
            size = (source / "model.safetensors").stat().st_size
            for number, (name, case) in enumerate(cases.items()):
                peak = peak_of(partial(case, source, result := Path(scratch, str(number))))
                figures = {"checkpoint": size, "codes and scales": quantized_bytes(result), "peak": peak}
                print(f"{name}:", ", ".join(f"{key} {n / MIB:.0f} MiB" for key, n in figures.items()), flush=True)


if __name__ == "__main__":
    main()
