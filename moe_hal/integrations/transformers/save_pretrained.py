"""Makes `save_pretrained` write quantised weights, under a config that says what the folder holds."""

import copy
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import CONFIG_NAME

from moe_hal.integrations.transformers.folders import has_other_weights, move_checkpoint, staging_folder
from moe_hal.integrations.transformers.key_mapping import locator
from moe_hal.integrations.transformers.matrices import (
    all_matrices,
    expert_matrices,
    has_quantized_entries,
    has_quantized_weights,
)
from moe_hal.integrations.transformers.model_config import QUANT_METHOD, has_foreign_quantizer, names_moe_hal
from moe_hal.layers.weight_loading import read_quantized
from moe_hal.weights.stored_form import entries_of


def involves_moe_hal(model: Any, save_directory: Any, state_dict: Mapping[str, Any] | None) -> bool:
    """Whether the model, what it is given to save, or the folder has or had weights that moe_hal quantised."""
    if getattr(model, "_hf_peft_config_loaded", False) or Path(save_directory).is_file():  # No weights are written.
        return False
    return (
        getattr(model, "_experts_changed_form", False)
        or names_moe_hal(getattr(model.config, "quantization_config", None))
        or has_quantized_weights(model)
        or has_quantized_entries(state_dict or {})
        or _is_labelled(Path(save_directory))
    )


def save(write: Callable[..., None], model: Any, save_directory: Any, **options: Any) -> None:
    """Has `write`, transformers' own method, fill a folder inside `save_directory`, and then moves the files out."""
    given, folder = options.get("state_dict"), Path(save_directory)
    state_dict = {_uncompiled(key): value for key, value in (model.state_dict() if given is None else given).items()}
    quantized = _prepare_quantized(model, state_dict)
    if quantized and has_foreign_quantizer(model):
        raise ValueError(
            "both moe_hal and another library have quantised parts of this model, and a config can name only one; load "
            "it with load_quantized instead, or save it before replace_linears"
        )
    if options.get("distributed_checkpoint"):
        if quantized or _is_labelled(folder):
            raise ValueError("distributed_checkpoint=True cannot write or replace quantised weights; leave it out")
        write(model, save_directory, **options)
        return
    if quantized:  # The original format would cut our codes and scales into a tensor for each expert.
        options["save_original_format"] = False
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)
    labelled = quantized or (_is_labelled(folder) and has_other_weights(folder, options.get("variant")))

    with staging_folder(folder) as staged:
        settings = vars(model.config).get("quantization_config")
        try:
            if labelled or names_moe_hal(settings):
                _set_quantization_config(model.config, {"quant_method": QUANT_METHOD} if labelled else None)
            write(model, staged, **options | {"state_dict": dict(state_dict)})
        finally:
            _set_quantization_config(model.config, settings)
        if any(Path(staged).iterdir()):  # Only one rank writes.
            _check_loadable(model, state_dict)
            move_checkpoint(Path(staged), folder, options.get("variant"), config_first=labelled)
    if barrier := getattr(model, "barrier_after_gathered_checkpoint_save", None):
        barrier(getattr(model.config, "distributed_config", None))


def _prepare_quantized(model: Any, state_dict: dict[str, Any]) -> bool:
    """Checks the quantised weights, and puts an empty tensor under the name of each. It says whether there are any.

    Without moe_hal, transformers skips a method that it does not know, and fills missing weights with random numbers.
    The empty tensor's shape makes it stop instead.
    """
    matrices = {_uncompiled(key): matrix for key, matrix in all_matrices(model).items()}
    found = [key for key, matrix in matrices.items() if read_quantized(matrix, state_dict, key)]
    addresses: set[int] = set()
    repeats = _tied_repeats(model, state_dict, found)
    for key in found:
        for part, tensor in entries_of(state_dict, key).items():
            del state_dict[f"{key}.{part}"]
            if key not in repeats:
                state_dict[f"{key}.{part}"] = _untied(tensor, addresses)
        if key not in repeats:
            state_dict[key] = torch.empty(0)
    if has_quantized_entries(state_dict.keys() - {f"{key}.layout" for key in found}):
        raise ValueError(f"the state_dict has quantised weights under names that {type(model).__name__} does not have")
    return bool(found)


def _tied_repeats(model: Any, state_dict: Mapping[str, Any], found: Collection[str]) -> set[str]:
    """A head with its embedding's codes is left out, as it would be in floats, since loading ties the two again."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    dense = ((target, source) for target, source in ties if target.endswith(".weight") and {target, source} <= {*found})
    return {key for key, source in dense if _are_equal(entries_of(state_dict, key), entries_of(state_dict, source))}


def _are_equal(some: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    return some.keys() == others.keys() and all(torch.equal(some[part].cpu(), others[part].cpu()) for part in some)


def _check_loadable(model: Any, keys: Collection[str]) -> None:
    """The folder will be loaded into a model that is built from the config, with none of this one's wrappers."""
    try:
        with torch.device("meta"):
            fresh = type(model)(copy.deepcopy(model.config))
    except TypeError:  # A subclass takes other arguments.
        fresh = model
    locate = locator(fresh)
    needed = set(expert_matrices(fresh))
    if coded := [locate(key.removesuffix(".layout"))[0] for key in keys if key.endswith(".weight.layout")]:
        places = set(map(_uncompiled, all_matrices(fresh)))
        needed |= places - fresh.all_tied_weights_keys.keys()
        for key in (key for key in coded if key not in places and key in fresh.state_dict()):
            raise ValueError(f"{key} is quantised, but {type(model).__name__} needs it as floats; call dequantize()")
    if missing := sorted(set(map(_uncompiled, needed)) - {locate(key)[0] for key in keys}):
        raise ValueError(
            f"the checkpoint would lack {missing[0]}, and so could not be loaded; save every weight that the config "
            "describes, and first remove any wrapper that renames them"
        )


def _uncompiled(key: str) -> str:
    """`torch.compile` adds a step to the keys of a part, which the model that loads them will not have."""
    return ".".join(step for step in key.split(".") if step != "_orig_mod")


def _untied(tensor: Tensor, addresses: set[int]) -> Tensor:
    """safetensors takes no tensor twice."""
    repeated = tensor.data_ptr() in addresses
    addresses.add(tensor.data_ptr())
    return tensor.clone() if repeated else tensor


def _set_quantization_config(config: Any, settings: Any) -> None:
    vars(config).pop("quantization_config", None)
    if settings is not None:
        config.quantization_config = settings


def _is_labelled(folder: Path) -> bool:
    try:
        return names_moe_hal(json.loads((folder / CONFIG_NAME).read_bytes()).get("quantization_config"))
    except (OSError, ValueError, AttributeError):  # There is no config, or none that anything could load.
        return False
