"""Serves `moe-hal quantize`: writes a checkpoint again in moe_hal's form, with all else that is needed to use it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_hal.integrations.transformers.checkpoint_files import CheckpointFiles, quantization_settings
from moe_hal.integrations.transformers.checkpoints import whole_model_class
from moe_hal.integrations.transformers.command_line import Recipe, check_recipes, explaining, load_weights, resolve
from moe_hal.integrations.transformers.folders import filling
from moe_hal.integrations.transformers.model_config import names_moe_hal


def write_quantized(
    name: str,
    folder: Path,
    recipe: Recipe | None,
    dense: Recipe | None,
    dtype: torch.dtype | None,
    revision: str | None,
    shard_bytes: int,
) -> Any:
    """Returns the model, which has every part that the checkpoint's own class has, such as a vision tower.

    Args:
        folder: It must be new or empty.
        recipe, dense: The arguments of `quantize_experts` and `replace_linears`. Another library's codes need neither.
    """
    name = resolve(name)
    with filling(folder) as staged:
        with explaining(f"cannot load model {name!r}"):
            files = CheckpointFiles(name, revision=revision)
            config = files.config()
            model_class = whole_model_class(config)
        _check_has_work(name, quantization_settings(config), bool(recipe or dense))
        check_recipes(name, config, [recipe] if recipe else [], dense, model_class)
        with explaining(f"cannot copy the tokenizer of {name!r}"):
            companions = files.companions()
        model = load_weights(files, config, dtype, recipe, dense, model_class)
        with explaining(f"cannot write {folder}"):
            _save(model, companions, staged, shard_bytes)
    return model


def _check_has_work(name: str, settings: Any, has_format: bool) -> None:
    if settings is None and not has_format:
        raise ValueError(f"model {name!r} has floats; say how to round them, such as --format int4")
    if names_moe_hal(settings) and not has_format:
        raise ValueError(f"model {name!r} is in moe_hal's form already, so there is nothing to convert")


def _save(model: Any, companions: Mapping[str, Path], folder: Path, shard_bytes: int) -> None:
    vars(model.config).pop("auto_map", None)  # The code that it names would not know these tensors.
    if GENERATION_CONFIG_NAME in companions:  # It is copied. transformers loads some that it refuses to save.
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder, max_shard_size=shard_bytes)
    for file in folder.glob("*.safetensors"):  # safetensors lets only their owner read them, whatever the umask.
        shutil.copymode(folder / CONFIG_NAME, file)
    for path, file in companions.items():
        (folder / path).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / path)
