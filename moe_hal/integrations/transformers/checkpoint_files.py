"""Fetches a checkpoint's files, from a folder or the Hub, and runs none of its code."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from moe_hal.weights.foreign.schemes import FETCH_AGAIN

_MODELOPT_CONFIG_NAME = "hf_quant_config.json"
# Models that come with code of their own, but have the tensors and the arithmetic of one that transformers has.
_SAME_MODEL = {"kimi_k2": "deepseek_v3"}
_NO_GGUF = "moe_hal reads safetensors and not GGUF; give it the model's original repository, or an FP8 or int4 release"


class CheckpointFiles:
    """A file is fetched when it is first asked for, from the commit that the config came from.

    Attributes:
        options: `revision`, `token` and the like, as `from_pretrained` takes them.
    """

    def __init__(self, name: str | Path, **options: Any) -> None:
        self.name = str(name)
        self.options = {option: value for option, value in options.items() if value is not None}
        path = Path(self.name)
        if path.suffix.lower() == ".gguf" and not path.is_dir():
            raise ValueError(f"{self.name!r} is a GGUF file. {_NO_GGUF}")
        if path.is_file():
            raise ValueError(f"{self.name!r} is a file; pass the folder that has the weights and {CONFIG_NAME}")
        if not (config := self._fetch(CONFIG_NAME)):
            raise ValueError(f"{self.name!r} has no {CONFIG_NAME}. If it holds GGUF files: {_NO_GGUF}")
        if not path.is_dir():  # The cache names a snapshot's folder after its commit.
            self.options["revision"] = Path(config).parent.name

    def config(self) -> Any:
        """With ModelOpt's settings as its `quantization_config`, if they are in a file of their own."""
        entries, _ = PreTrainedConfig.get_config_dict(self.name, **self.options)
        if (kind := entries.get("model_type")) in _SAME_MODEL and kind not in CONFIG_MAPPING:
            entries.pop("auto_map", None)
            entries["model_type"] = _SAME_MODEL[kind]
            config = CONFIG_MAPPING[_SAME_MODEL[kind]].from_dict(entries, name_or_path=self.name)
        elif kind not in CONFIG_MAPPING and "auto_map" in entries:
            raise ValueError(
                f"{self.name!r} is a {kind!r} model, which needs custom code that moe_hal never runs; upgrade "
                "transformers if a later release has this model, or convert its tensors with moe_hal.convert"
            )
        else:
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=False, **self.options)
        if quantization_settings(config) is None and (file := self._fetch(_MODELOPT_CONFIG_NAME)):
            settings = _read_json(file).get("quantization")
            if isinstance(settings, dict) and settings.get("quant_algo"):  # It may be only for the cache.
                config.quantization_config = {**settings, "quant_method": "modelopt"}
        return config

    def generation_config(self) -> Any:
        found = self._fetch(GENERATION_CONFIG_NAME)
        return GenerationConfig.from_pretrained(self.name, **self.options) if found else None

    def keys(self) -> list[str]:
        """The tensors' names. Where the checkpoint has shards, none is fetched for this."""
        if whole := self._fetch(SAFE_WEIGHTS_NAME):
            return list(_map(whole))
        return list(self._shard_of_each_key())

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, mapped rather than read."""
        if whole := self._fetch(SAFE_WEIGHTS_NAME):
            return _map(whole)
        listed = self._shard_of_each_key()
        files, _ = get_checkpoint_shard_files(self.name, self._fetch(SAFE_WEIGHTS_INDEX_NAME), **self.options)
        tensors: dict[str, Tensor] = {}
        for file in files:
            for key, tensor in _map(file).items():
                if key not in tensors or Path(listed.get(key, "")).name == Path(file).name:
                    tensors[key] = tensor
        return tensors

    def _shard_of_each_key(self) -> dict[str, str]:
        if not (file := self._fetch(SAFE_WEIGHTS_INDEX_NAME)):
            raise ValueError(
                f"{self.name!r} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}; pickles and GGUF files "
                "are not read, so choose a release in safetensors"
            )
        index = _read_json(file)
        if not isinstance(index.get("weight_map"), dict) or "metadata" not in index:
            raise ValueError(f"{file} lacks its weight_map or its metadata. {FETCH_AGAIN}")
        return dict(index["weight_map"])

    def _fetch(self, file: str) -> str | None:
        # Without the config, transformers' own error tells an unknown name from a Hub that is out of reach.
        needed = file == CONFIG_NAME and not Path(self.name).is_dir()
        return cached_file(self.name, file, _raise_exceptions_for_missing_entries=needed, **self.options)


def quantization_settings(config: Any) -> dict[str, Any] | None:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), None)


def _read_json(file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(file).read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is not a JSON object ({error}). {FETCH_AGAIN}") from error


def _map(file: str) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (FileNotFoundError, SafetensorError) as error:
        raise ValueError(f"cannot read {file} ({error}). {FETCH_AGAIN}") from error
