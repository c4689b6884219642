"""Writes tiny checkpoints in other libraries' on-disk layouts, each beside a float twin with the same values."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, needs_the_pinned_transformers, save_tiny_model
from transformers import conversion_mapping, core_model_loading

from moe_hal import quantize
from moe_hal.weights.nibbles import pack_nibbles, unpack_nibbles

GROUP = 32
# Neither side divides the experts' width of 96.
BLOCK = (64, 40)


def sizes(family):
    """Settings under which every row is a multiple of 32 wide."""
    settings = FAMILIES[family][1]
    widths = {name: 96 for name in settings if name.endswith("intermediate_size")}
    return widths | ({"moe_latent_size": 32} if "moe_latent_size" in settings else {})


def block_fp8(key, weight):
    """DeepSeek's and Qwen's layout, with scales so unlike each other that a misplaced one shows."""
    rows, columns = weight.shape[-2:]
    grid = (*weight.shape[:-2], -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))
    scale = 0.01 * 4 ** torch.rand(grid)
    spread = scale.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)[..., :rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {key: codes, f"{key}_scale_inv": scale}, codes.float() * spread


def tensor_fp8(key, weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {
        key: codes,
        f"{key}_scale": scale,
        key.replace("weight", "input_scale"): torch.ones(()),
    }, codes.float() * scale


def channel_fp8(key, weight):
    result = quantize(weight[None], "fp8")
    return {key: result.codes[0], f"{key}_scale": result.scale[0]}, result.dequantize()[0]


def transposed_channel_fp8(key, weight):
    """Experts that are stored as [E, in, out] have their scales as [E, 1, out]."""
    if weight.ndim == 2:
        return channel_fp8(key, weight)
    result = quantize(weight.mT, "fp8")
    return {key: result.codes.mT, f"{key}_scale": result.scale.mT}, result.dequantize().mT


def gpt_oss(key, weight):
    if weight.ndim == 2:
        return {key: weight}, weight
    result = quantize(weight.mT, "mxfp4")
    return {
        f"{key}_blocks": result.packed.unflatten(2, (-1, 16)),
        f"{key}_scales": result.scale,
    }, result.dequantize().mT


def words(nibbles, order=range(8)):
    return pack_nibbles(nibbles.unflatten(-1, (-1, 8))[..., list(order)].flatten(-2)).contiguous().view(torch.int32)


def int4(weight):
    result = quantize(weight[None], "int4", group_size=GROUP, zero_points=True)
    return unpack_nibbles(result.packed[0]), result.scale[0].half(), result.zeros[0], result.dequantize()[0]


def gptq(key, weight):
    codes, scale, zeros, values = int4(weight)
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
    parts = {"qweight": words(codes).T, "scales": scale.T, "qzeros": words((zeros.T - 1) & 15), "g_idx": groups}
    return {key.removesuffix("weight") + name: tensor for name, tensor in parts.items()}, values


def awq(key, weight):
    codes, scale, zeros, values = int4(weight)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {"qweight": words(codes.T, order), "scales": scale.T, "qzeros": words(zeros.T, order)}
    return {key.removesuffix("weight") + name: tensor for name, tensor in parts.items()}, values


def packed_int4(key, weight):
    codes, scale, zeros, values = int4(weight)
    parts = {"packed": words(codes), "scale": scale, "zero_point": words(zeros.T).T, "shape": torch.tensor(codes.shape)}
    return {f"{key}_{name}": tensor for name, tensor in parts.items()}, values


def compressed_tensors(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "transform_config": {}}


# How to store one matrix, and the `quantization_config` that says so.
LAYOUTS = {
    "block-fp8": (block_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}),
    "tensor-fp8": (tensor_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "channel-fp8": (channel_fp8, compressed_tensors("float-quantized", type="float", num_bits=8, strategy="channel")),
    "transposed-channel-fp8": (transposed_channel_fp8, {"quant_method": "fp8"}),
    "mxfp4": (gpt_oss, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}),
    "packed-int4": (packed_int4, compressed_tensors("pack-quantized", type="int", num_bits=4, group_size=GROUP)),
}


def is_matrix(key, weight):
    words = ("_proj", "experts.", "_linear", "attn.w")
    return weight.ndim > 1 and any(word in key for word in words) and "bias" not in key and "vision" not in key


def write_checkpoint(root, family, layout):
    """Gives the folder of a checkpoint in two shards, and the folder of its twin."""
    save_tiny_model(root / "twin", family, **sizes(family))
    return quantize_folder(root, *LAYOUTS[layout])


def quantize_folder(root, store, settings, is_matrix=is_matrix):
    """Does the same for the float model in `root / "twin"`, whose weights it rounds."""
    folder, twin = root / "quantized", root / "twin"
    shutil.copytree(twin, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    floats, tensors = read_shards(twin), {}
    torch.manual_seed(0)
    for key, weight in floats.items():
        parts = {key: weight}
        if is_matrix(key, weight):
            parts, floats[key] = store(key, weight)
        tensors.update(parts)
    save_file({key: tensor.contiguous() for key, tensor in floats.items()}, twin / "model.safetensors")
    write_shards(folder, tensors)
    edit_config(folder, quantization_config=settings)
    return folder, twin


@contextmanager
def fused_projections(model, folder):
    """Saves a Qwen3-MoE, and for the while has transformers read its attention as it does some other families'.

    Queries, keys and values are one matrix, with the first two in another order. The output's rows lie in two.
    """
    needs_the_pinned_transformers()
    steps = core_model_loading
    rules = [
        *conversion_mapping.get_checkpoint_conversion_mapping("qwen3_moe"),
        steps.WeightConverter(
            "qkv_proj.weight",
            ["q_proj.weight", "k_proj.weight", "v_proj.weight"],
            [steps.Split(0), steps.PermuteForRope(permute_layer_names=["q_proj", "k_proj"])],
        ),
        steps.WeightConverter(["top_proj.weight", "bottom_proj.weight"], "o_proj.weight", [steps.Concatenate(0)]),
    ]
    model.save_pretrained(folder)
    tensors = read_shards(folder)
    for stem in [key.removesuffix("o_proj.weight") for key in tensors if key.endswith("o_proj.weight")]:
        tensors[f"{stem}qkv_proj.weight"] = torch.cat([tensors.pop(f"{stem}{each}_proj.weight") for each in "qkv"])
        for name, half in zip(("top", "bottom"), tensors.pop(f"{stem}o_proj.weight").chunk(2), strict=True):
            tensors[f"{stem}{name}_proj.weight"] = half.clone()
    save_file(tensors, folder / "model.safetensors")
    with mock.patch.dict(conversion_mapping._checkpoint_conversion_mapping_cache, qwen3_moe=rules):
        yield


def write_shards(folder, tensors):
    """Parts each matrix's codes from its scales, as the edge of a real shard may."""
    places = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({key: tensors[key].contiguous() for key in places if places[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def read_shards(folder):
    return {key: tensor.clone() for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def edit_config(folder, file="config.json", **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
