"""Finds the quantised matrices in another library's checkpoint, by its `quantization_config` and its tensors' names."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_hal.weights import convert
from moe_hal.weights.formats import QuantizedWeight

Config = Mapping[str, Any]

# Activations stay in their float type, so their scales have no use.
_ACTIVATION_SCALES = (".input_scale", "activation_scale", ".input_zero_point", ".k_scale", ".v_scale", ".kv_scale")


class Layout(NamedTuple):
    """One way of storing a matrix, as tensors whose names share a stem.

    Attributes:
        converter: Takes the tensors in the order of `required` and then `optional`, which are their names' endings.
        plain: The ending that the matrix would have in a float checkpoint.
    """

    converter: Callable[..., QuantizedWeight]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    plain: str = ".weight"


class Checkpoint(NamedTuple):
    """Both by the names of a float checkpoint. A matrix is converted when it is called, so few need exist at once."""

    plain: dict[str, Tensor]
    quantized: dict[str, Callable[[], QuantizedWeight]]


def layouts_for(config: Config) -> list[Layout]:
    """The layouts that such a checkpoint may hold. It raises if the config alone shows that we cannot be exact."""
    method = config.get("quant_method")
    if method not in _METHODS:
        raise ValueError(f"quant_method {method!r} is not supported; only {', '.join(_METHODS)}")
    return _METHODS[method](config)


def split_checkpoint(tensors: Mapping[str, Tensor], layouts: list[Layout]) -> Checkpoint:
    plain = {key: tensor for key, tensor in tensors.items() if not key.endswith(_ACTIVATION_SCALES)}
    quantized: dict[str, Callable[[], QuantizedWeight]] = {}
    for converter, required, optional, ending in layouts:
        for stem in [key.removesuffix(required[-1]) for key in plain if key.endswith(required[-1])]:
            if all(stem + part in plain for part in required):
                parts = [plain.pop(stem + part, None) for part in (*required, *optional)]
                quantized[stem + ending] = partial(_convert, stem, converter, parts)
    for key, tensor in plain.items():
        # Left alone, these would be cast to floats and taken for the weights.
        if tensor.ndim > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool:
            raise ValueError(f"{key} holds {tensor.dtype} codes, but not with scales in a layout that is supported")
    return Checkpoint(plain, quantized)


def _convert(stem: str, converter: Callable[..., QuantizedWeight], parts: list[Tensor | None]) -> QuantizedWeight:
    try:
        return converter(*parts)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{stem}: {error}") from error


def _fp8(config: Config) -> list[Layout]:
    converter = partial(convert.from_fp8, block=config.get("weight_block_size"))
    return [Layout(converter, ("", ending), plain="") for ending in ("_scale_inv", "_scale")]


def _mxfp4(config: Config) -> list[Layout]:
    return [Layout(convert.from_gpt_oss, ("_blocks", "_scales"), plain="")]


def _gptq(config: Config) -> list[Layout]:
    _require("GPTQ", "bits", config.get("bits"), 4)
    stored_as = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require("GPTQ", "checkpoint_format", stored_as, "gptq", "gptq_v2")
    if config.get("desc_act") and not config.get("static_groups") and config.get("group_size") != -1:
        raise ValueError("GPTQ's act-order (desc_act) cannot be converted exactly; use a checkpoint made without it")
    # `dynamic` gives some matrices their own group size, which their shapes then tell.
    group_size = None if config.get("dynamic") else config.get("group_size")
    converter = partial(convert.from_gptq, group_size=group_size, checkpoint_format=stored_as)
    return [Layout(converter, (".qweight", ".scales", ".qzeros"), (".g_idx",))]


def _awq(config: Config) -> list[Layout]:
    _require("AWQ", "bits", config.get("bits"), 4)
    _require("AWQ", "version", str(config.get("version") or config.get("format") or "gemm").lower(), "gemm")
    converter = partial(convert.from_awq, group_size=config.get("group_size"))
    return [Layout(converter, (".qweight", ".scales", ".qzeros"))]


def _compressed_tensors(config: Config) -> list[Layout]:
    library = "compressed-tensors"
    _require(library, "format", config.get("format"), "pack-quantized", "float-quantized")
    _require(library, "transform_config", config.get("transform_config") or None, None)
    _require(library, "sparsity format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    schemes = [group["weights"] for group in config.get("config_groups", {}).values() if group.get("weights")]
    for scheme in schemes:
        _require(library, "weights", f"{scheme.get('type')}{scheme.get('num_bits')}", "int4", "float8")
        _require(library, "actorder", scheme.get("actorder") or None, None, "weight", "static")

    def shared(setting: str) -> Any:
        values = [scheme.get(setting) for scheme in schemes]
        return values[0] if values and values.count(values[0]) == len(values) else None

    if config["format"] == "float-quantized":
        return _fp8({"weight_block_size": shared("block_structure")})
    converter = partial(convert.from_compressed_tensors, group_size=shared("group_size"))

    def checked(packed: Tensor, scale: Tensor, shape: Tensor, zeros: Tensor | None, g_idx: Tensor | None) -> Any:
        if zeros is None and shared("symmetric") is False:
            raise ValueError("its zero points are missing, though the config says that the scheme is asymmetric")
        return converter(packed, scale, shape, zeros, g_idx)

    return [Layout(checked, ("_packed", "_scale", "_shape"), ("_zero_point", "_g_idx"), plain="")]


def _require(library: str, setting: str, found: object, *accepted: object) -> None:
    if found not in accepted:
        only = " or ".join(map(repr, accepted))
        raise ValueError(f"{library} with {setting} {found!r} cannot be converted exactly; it must be {only}")


_METHODS: dict[str, Callable[[Config], list[Layout]]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}
