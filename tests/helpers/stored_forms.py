"""Ways to store one matrix, for `quantize_folder`. Each gives the checkpoint's tensors and the values that they hold.

They share no code with the converters, which test_convert.py holds to each library's own packing.
"""

import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(grid, size, columns):
    return grid.repeat_interleave(size, -1)[..., :columns]


def random_scales(weight, size):
    return 0.25 * 2 ** torch.rand(*weight.shape[:-1], -(-weight.shape[-1] // size))


def random_integers(weight, bits, size, symmetric):
    """Unsigned codes, their scales and zero points, and their values."""
    columns = weight.shape[-1]
    size = columns if size == -1 else size
    scale = (random_scales(weight, size) / 2**bits).half()
    zeros = torch.full(scale.shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, scale.shape)
    codes = torch.randint(2**bits, weight.shape)
    return codes, scale, zeros, (codes - spread(zeros, size, columns)) * spread(scale.float(), size, columns)


def words(codes, bits):
    """For a width that divides 32."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    return (padded.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def unchanged(key, weight):
    return {key: weight}, weight


def gptq(key, weight, bits=4, size=32, symmetric=True, less=1, g_idx=True):
    codes, scale, zeros, values = random_integers(weight, bits, size, symmetric)
    parts = {"qweight": words(codes, bits).T, "scales": scale.T, "qzeros": words(zeros.T - less, bits)}
    if g_idx:
        parts["g_idx"] = torch.arange(weight.shape[1]).int() // (weight.shape[1] if size == -1 else size)
    return {key.removesuffix("weight") + name: tensor for name, tensor in parts.items()}, values


def packed(key, weight, bits=4, size=32, symmetric=True, shape=True):
    codes, scale, zeros, values = random_integers(weight, bits, size, symmetric)
    parts = {"packed": words(codes, bits), "scale": scale} | ({"shape": torch.tensor(codes.shape)} if shape else {})
    parts |= {} if symmetric else {"zero_point": words(zeros.mT, bits).mT}
    return {f"{key}_{name}": tensor for name, tensor in parts.items()}, values


def int8(key, weight, size=-1):
    codes, scale, _, values = random_integers(weight, 8, size, symmetric=True)
    return {key: (codes - 128).to(torch.int8), f"{key}_scale": scale}, values


def fp8(key, weight, block=None, ending="_scale", exponents=False):
    rows, columns = weight.shape[-2:]
    height, width = block or (1, columns)
    scale = random_scales(weight[..., ::height, :], width) / 64
    scale = scale.to(torch.float8_e8m0fnu) if exponents else scale
    codes = (32 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
    values = codes.float() * spread(spread(scale.float(), width, columns).mT, height, rows).mT
    return {key: codes, key.removesuffix(".weight") + ending if ending == ".scale" else key + ending: scale}, values


def mxfp8(key, weight, ending="_scale"):
    parts, values = fp8(key, weight, (1, 32), ending, exponents=True)
    return parts | {key + ending: parts[key + ending].view(torch.uint8)}, values


def random_fp4(weight):
    codes = torch.randint(16, weight.shape)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), FP4[codes]


def mxfp4(key, weight, owner="compressed-tensors"):
    pairs, codes = random_fp4(weight)
    scale = (random_scales(weight, 32) / 8).to(torch.float8_e8m0fnu)
    parts = {f"{key}_packed": pairs, f"{key}_scale": scale.view(torch.uint8)}
    if owner == "deepseek":
        parts = {key: pairs.view(torch.int8), key.removesuffix("weight") + "scale": scale}
    return parts, codes * spread(scale.float(), 32, weight.shape[-1])


def nvfp4(key, weight, owner="compressed-tensors"):
    pairs, codes = random_fp4(weight)
    scale, divisor = (random_scales(weight, 16) * 400).to(torch.float8_e4m3fn), 2000 * (1 + torch.rand(1))
    module = key.removesuffix("weight") if key.endswith("weight") else f"{key}_"
    parts = {f"{key}_packed": pairs, f"{key}_scale": scale, f"{key}_global_scale": divisor}
    parts[f"{module}input_global_scale"] = torch.ones(1)
    if owner == "modelopt":
        parts = {key: pairs, f"{module}weight_scale": scale, f"{module}weight_scale_2": 1 / divisor[0]}
        parts[f"{module}input_scale"] = torch.ones(())
    return parts, codes * spread(scale.float(), 16, weight.shape[-1]) / divisor


def by_name(default, **forms):
    """The form of the first keyword that is in a key."""
    return lambda key, weight: next((form for word, form in forms.items() if word in key), default)(key, weight)


def by_expert(form):
    """Stores fused experts as quantisers do, with a module for each projection of each."""

    def store(key, weight):
        if weight.ndim == 2:
            return form(key, weight)
        module, _, name = key.rpartition(".")
        names, parts, values = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name], {}, []
        for expert, matrices in enumerate(weight):
            for projection, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                tensors, held = form(f"{module}.{expert}.{projection}.weight", matrix)
                parts.update(tensors)
                values.append(held)
        return parts, torch.cat(values).view(weight.shape)

    return store


def turned(form):
    """ModelOpt rounds experts that are [E, in, out] along their inputs, and turns codes and scales back."""

    def store(key, weight):
        if weight.ndim == 2:
            return form(key, weight)
        parts, values = form(key, weight.mT)
        return {name: tensor.mT if tensor.ndim == 3 else tensor for name, tensor in parts.items()}, values.mT

    return store


def group(targets, format=None, **weights):
    """One of compressed-tensors' `config_groups`."""
    return {"targets": targets, "format": format, "weights": {"type": "int", "symmetric": True, **weights}}


def config_groups(format, *groups):
    numbered = {f"group_{number}": each for number, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": numbered, "ignore": ["lm_head"]}
