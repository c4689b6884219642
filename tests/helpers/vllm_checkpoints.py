"""Quantised checkpoints that vLLM's CPU attention can run, each with the float model that has the same values."""

import re

import quantized_checkpoints as layouts
import torch
from transformers import AutoModelForCausalLM
from vllm_models import save_model

from moe_hal import quantize


def int8(key, weight):
    result = quantize(weight[None], "int8")
    return {key: result.codes[0], f"{key}_scale": result.scale[0]}, result.dequantize()[0]


def packed_mxfp4(key, weight):
    result = quantize(weight[None], "mxfp4")
    return {f"{key}_packed": result.packed[0], f"{key}_scale": result.scale[0]}, result.dequantize()[0]


def _nvfp4(weight):
    """Each matrix gets a factor of its own, as in real checkpoints."""
    result, shift = quantize(weight[None], "nvfp4"), 2.0 ** -int(torch.randint(3, ()))
    return result.packed[0], result.scale[0], result.factor[0] * shift, result.dequantize()[0] * shift


def packed_nvfp4(key, weight):
    packed, scale, factor, values = _nvfp4(weight)
    parts = {"weight_packed": packed, "weight_scale": scale, "weight_global_scale": 1 / factor[None]}
    parts["input_global_scale"] = torch.ones(1)
    return {key.removesuffix("weight") + name: tensor for name, tensor in parts.items()}, values


def modelopt_nvfp4(key, weight):
    packed, scale, factor, values = _nvfp4(weight)
    parts = {"weight": packed, "weight_scale": scale, "weight_scale_2": factor, "input_scale": torch.ones(())}
    return {key.removesuffix("weight") + name: tensor for name, tensor in parts.items()}, values


def shuffled_gptq(key, weight):
    """Act-order, in which a group's columns lie anywhere."""
    parts, _ = layouts.gptq(key, weight)
    codes, scale, zeros, _ = layouts.int4(weight)
    name = key.removesuffix("weight") + "g_idx"
    groups = parts[name] = parts[name][torch.randperm(weight.shape[1])]
    return parts, (codes.float() - zeros[:, groups]) * scale[:, groups]


def floats(key, weight):
    return {key: weight}, weight


def _group(format, **weights):
    return {"format": format, "weights": weights}


# For compressed-tensors, which lets each module have a format of its own.
COMPRESSED = {
    "block-fp8": (
        layouts.block_fp8,
        _group("float-quantized", type="float", num_bits=8, block_structure=layouts.BLOCK),
    ),
    "channel-fp8": (layouts.channel_fp8, _group("float-quantized", type="float", num_bits=8, strategy="channel")),
    "tensor-fp8": (layouts.tensor_fp8, _group("float-quantized", type="float", num_bits=8, strategy="tensor")),
    "int8": (int8, _group("int-quantized", type="int", num_bits=8, strategy="channel")),
    "int4": (layouts.packed_int4, _group("pack-quantized", type="int", num_bits=4, group_size=layouts.GROUP)),
    "mxfp4": (packed_mxfp4, _group("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32)),
    "nvfp4": (packed_nvfp4, _group("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16)),
}
LAYOUTS = layouts.LAYOUTS | {
    "modelopt-nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    **{
        f"compressed-{name}": (store, layouts.compressed_tensors(group["format"], **group["weights"]))
        for name, (store, group) in COMPRESSED.items()
    },
}


def write(root, kind, store, settings, is_matrix=layouts.is_matrix, **sizes):
    """Gives the quantised folder, and its twin as a model."""
    save_model(kind, root / "twin", **sizes)
    folder, twin = layouts.quantize_folder(root, store, settings, is_matrix)
    return folder, AutoModelForCausalLM.from_pretrained(twin).eval()


def write_mixed(root, kind, formats, **sizes):
    """A compressed-tensors checkpoint. `formats` gives the format for each pattern; the rest stays floats."""
    groups = {pattern: {**COMPRESSED[name][1], "targets": [f"re:{pattern}"]} for pattern, name in formats.items()}

    def store(key, weight):
        found = [name for pattern, name in formats.items() if re.match(pattern, key.removesuffix(".weight"))]
        return (COMPRESSED[found[0]][0] if found else floats)(key, weight)

    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    return write(root, kind, store, settings, lambda _, weight: weight.ndim == 2, **sizes)


def edit_tensors(folder, edit):
    tensors = layouts.read_shards(folder)
    edit(tensors)
    for file in folder.glob("*.safetensors"):
        file.unlink()
    layouts.write_shards(folder, tensors)
