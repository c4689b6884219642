"""Reads each library's `quantization_config`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from moe_hal.weights.convert.floats import MX_BLOCK
from moe_hal.weights.convert.integers import AUTO_ROUND_PACKINGS
from moe_hal.weights.convert.words import BIT_WIDTHS
from moe_hal.weights.foreign.schemes import Scheme, Settings
from moe_hal.weights.formats import WHOLE_ROW

Config = Mapping[str, Any]

_USUAL_BLOCK = (128, 128)
_COMPRESSED_FORMATS = {
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
}
# The others rescale their inputs, add a low-rank term, or have layouts of their own.
_MODELOPT_SCHEMES = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), Scheme()),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Scheme()),
    "MXFP8": Scheme(block=MX_BLOCK),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), Scheme(block=_USUAL_BLOCK)),
    "W8A16": Scheme(bits=8, group_size=WHOLE_ROW),
}
# What makes a key of auto-round's `extra_config` a pattern.
_AUTO_ROUND_PATTERN = re.compile(r"\.\*|[$^|()\[\]?+]")


def read_settings(config: Config) -> Settings:
    """From a `quantization_config`, or the whole of ModelOpt's `hf_quant_config.json`. Call `check` on the result."""
    try:
        config = config.get("quantization") or config
        method = config.get("quant_method") or ("modelopt" if config.get("quant_algo") else None)
        name = str(method).lower().replace("_", "-")
        read = _modelopt if name.startswith("modelopt") else _METHODS.get(name)
        if read is None:
            return Settings([Scheme(unreadable=f"quant_method {method!r}")])
        return read(config)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError, re.error) as error:
        raise ValueError(
            f"the checkpoint's quantization_config is malformed ({type(error).__name__}: {error}); download its config "
            "again, or correct it"
        ) from error


def _fp8(config: Config) -> Settings:
    block = _block(config.get("weight_block_size"))
    defaults = [Scheme(block=block)] if block else [Scheme(), Scheme(block=_USUAL_BLOCK)]
    if re.search("e5m2|fnuz", str(config.get("fmt"))):
        defaults = [Scheme(unreadable=f"FP8 with fmt {config['fmt']!r}")]
    return Settings(defaults, _modelopt_layers(config))  # ModelOpt adds its own to a model that was FP8 already.


def _modelopt(config: Config) -> Settings:
    if config.get("quant_algo") == "MIXED_PRECISION":
        return Settings([Scheme(), Scheme(block=_USUAL_BLOCK)], _modelopt_layers(config))
    return Settings([_modelopt_scheme(config)])


def _modelopt_layers(config: Config) -> dict[str, Scheme]:
    return {name: _modelopt_scheme(layer) for name, layer in (config.get("quantized_layers") or {}).items()}


def _modelopt_scheme(config: Config) -> Scheme:
    algorithm, size = str(config.get("quant_algo")).upper(), _optional_int(config.get("group_size"))
    if "NVFP4" in algorithm and size not in (None, 16):
        return Scheme(unreadable=f"ModelOpt's {algorithm} in groups of {size}")
    if algorithm == "FP8_PB_WO" and size:
        return Scheme(block=_block((size, size)))
    return _MODELOPT_SCHEMES.get(algorithm) or Scheme(unreadable=f"ModelOpt's {algorithm}")


def _gptq(config: Config) -> Settings:
    stored_as = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if stored_as not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        return Settings([Scheme(unreadable=f"GPTQ with checkpoint_format {stored_as!r}")])
    return _with_dynamic(config, stored_as)


def _awq(config: Config) -> Settings:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm":
        return Settings([Scheme(unreadable=f"AWQ with version {version!r}")])
    return _with_dynamic(config, "awq")


def _with_dynamic(config: Config, packing: str) -> Settings:
    """GPTQModel's overrides. One that starts with "-:" leaves its modules in floats, as their tensors show."""
    default = _packed_words(config, packing)
    by_pattern = [
        (re.compile(key[2:]), default)
        if key.startswith("-:")
        else (re.compile(key.removeprefix("+:")), _packed_words({**config, **changes}, packing))
        for key, changes in (config.get("dynamic") or {}).items()
    ]
    return Settings([default], by_pattern=by_pattern)


def _packed_words(config: Config, packing: str) -> Scheme:
    bits, size = int(config["bits"]), _optional_int(config.get("group_size"))
    if bits not in ((4,) if packing == "awq" else BIT_WIDTHS):
        return Scheme(unreadable=f"{packing.upper()} with bits {bits}")
    scattered = bool(config.get("desc_act")) and not config.get("static_groups") and size != WHOLE_ROW
    return Scheme(bits, size, symmetric=config.get("sym"), act_order=scattered, packing=packing)


def _auto_round(config: Config) -> Settings:
    by_name, by_pattern = {}, []
    for key, changes in (config.get("extra_config") or {}).items():
        if int(changes.get("bits") or config["bits"]) > max(BIT_WIDTHS):  # It is left in floats.
            continue
        scheme = _auto_round_scheme({**config, **{name: each for name, each in changes.items() if each is not None}})
        if _AUTO_ROUND_PATTERN.search(key):
            by_pattern.append((re.compile(f".*(?:{key})"), scheme))
        else:
            by_name[key] = scheme
    in_floats = int(config["bits"]) > max(BIT_WIDTHS)
    return Settings([] if in_floats else [_auto_round_scheme(config)], by_name, by_pattern)


def _auto_round_scheme(config: Config) -> Scheme:
    kind, size = str(config.get("data_type") or "int"), config.get("group_size")
    if any(config.get(key) for key in ("rotation_config", "spinquant_config", "hadamard_config")):
        return Scheme(unreadable="auto-round with rotated weights")
    if kind.startswith(("mx_fp", "nv_fp", "fp")) and "e5m2" not in kind and int(config["bits"]) in (4, 8):
        block = _block(size) if isinstance(size, (list, tuple)) else None
        return Scheme(block=MX_BLOCK if kind.startswith("mx_fp") else block)
    if kind not in ("int", "int_sym", "int_asym"):
        return Scheme(unreadable=f"auto-round with data_type {kind!r} and bits {config['bits']}")
    # Before `packing_format`, `backend` held it, and might end in the name of a kernel.
    packing = config.get("packing_format") or ":".join(str(config.get("backend") or "auto").split(":")[:2])
    layout = "gptq" if packing == "auto" else AUTO_ROUND_PACKINGS.get(packing)
    if layout is None:
        return Scheme(unreadable=f"auto-round's integers with packing_format {packing!r}")
    if packing == "auto_round" and int(config.get("act_bits") or 16) <= 8:
        return Scheme(unreadable="auto-round's packing for integer weights with 8-bit activations")
    return _packed_words(config, layout)


def _compressed_tensors(config: Config) -> Settings:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if config.get("transform_config") or sparsity != "dense":
        form = "a transform_config" if sparsity == "dense" else f"sparsity format {sparsity!r}"
        return Settings([Scheme(unreadable=f"compressed-tensors with {form}")])
    defaults, by_name, patterns = [], {}, {}
    for group in (config.get("config_groups") or {}).values():
        if not group.get("weights"):
            continue
        scheme = _compressed_scheme(group["weights"], group.get("format") or config.get("format"))
        for target in group.get("targets") or ["Linear"]:
            if target.startswith("re:"):
                patterns[target.removeprefix("re:")] = scheme
            elif "." not in target and target[0].isupper():  # A class, which tensors do not show.
                defaults.append(scheme)
            else:
                by_name[target] = scheme
    # Its own loader tries patterns in alphabetical order.
    return Settings(defaults, by_name, [(re.compile(pattern), patterns[pattern]) for pattern in sorted(patterns)])


def _compressed_scheme(weights: Config, stored_as: str | None) -> Scheme:
    kind, bits, size = weights.get("type", "int"), int(weights["num_bits"]), _optional_int(weights.get("group_size"))
    block = _block(weights.get("block_structure"))
    if stored_as not in _COMPRESSED_FORMATS:
        return Scheme(unreadable=f"compressed-tensors with format {stored_as!r}")
    if kind == "float" and (bits == 8 or (bits == 4 and size in (16, 32))):
        return Scheme(block=block or ((1, size) if bits == 8 and size and size > 0 else None))
    if kind != "int" or bits not in BIT_WIDTHS:
        return Scheme(unreadable=f"compressed-tensors' {kind}{bits} with group_size {size}")
    scattered = weights.get("actorder") in (True, "group", "dynamic")
    if weights.get("strategy") in ("channel", "tensor"):
        size = WHOLE_ROW
    return Scheme(bits, block[1] if block else size, block, weights.get("symmetric"), scattered)


def _block(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block of {rows} by {columns}")
    return rows, columns


def _optional_int(value: Any) -> int | None:
    return None if value is None else int(value)


_METHODS: dict[str, Callable[[Config], Settings]] = {
    **dict.fromkeys(("fp8", "mxfp4"), _fp8),
    "fbgemm-fp8": lambda config: Settings([Scheme(by_output=True)]),
    "mxfp8": lambda config: _fp8({**config, "weight_block_size": MX_BLOCK}),
    **dict.fromkeys(("auto-round", "intel/auto-round"), _auto_round),
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}
