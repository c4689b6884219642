"""Fetches a checkpoint's files, from a folder or the Hub, and runs none of its code."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from moe_hal.integrations.transformers.rounding_config import take_recipe
from moe_hal.weights.foreign.schemes import FETCH_AGAIN

_MODELOPT_CONFIG_NAME = "hf_quant_config.json"
# Models that come with code of their own, but have the tensors and the arithmetic of one that transformers has.
_SAME_MODEL = {"kimi_k2": "deepseek_v3"}
_COMPANIONS = (
    *("tokeniz*", "*.model", "*.tiktoken", "vocab*", "merges.txt", "tekken.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("*processor_config.json", "audio_tokenizer_config.json", "*processing_*.py"),
    *(GENERATION_CONFIG_NAME, "LICEN[CS]E*", "NOTICE*", "USE_POLICY*", "USAGE_POLICY*"),
)
# Any other may be a repository of code on the Hub, or fall back on one.
_ATTENTION_IN_TORCH = (None, "eager", "sdpa", "flex_attention")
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
        if (path / ADAPTER_CONFIG_NAME).is_file() and not (path / CONFIG_NAME).is_file():
            raise ValueError(
                f"{self.name!r} is an adapter; name its base model, and add the adapter with --adapter or PEFT"
            )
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
        _forget_fetched_attention(config)
        take_recipe(config)
        if quantization_settings(config) is None and (settings := modelopt_settings(self.name, **self.options)):
            config.quantization_config = settings
        return config

    def generation_config(self) -> Any:
        found = self._fetch(GENERATION_CONFIG_NAME)
        return GenerationConfig.from_pretrained(self.name, **self.options) if found else None

    def companions(self) -> dict[str, Path]:
        """The tokenizer's and processor's files, the generation config and the licence, by path within the folder."""
        folder = Path(self.name)
        if not folder.is_dir():
            try:
                folder = Path(snapshot_download(self.name, allow_patterns=list(_COMPANIONS), **self.options))
            except LocalEntryNotFoundError:  # The Hub is out of reach, and the cache has what earlier loads needed.
                folder = Path(self._fetch(CONFIG_NAME) or "").parent
        files = (file for pattern in _COMPANIONS for file in folder.glob(pattern) if file.is_file())
        return {file.relative_to(folder).as_posix(): file for file in files}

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


def _forget_fetched_attention(config: Any) -> None:
    if config._attn_implementation not in _ATTENTION_IN_TORCH:
        config._attn_implementation_internal = None
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _forget_fetched_attention(part)


def quantization_settings(config: Any) -> dict[str, Any] | None:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), None)


def modelopt_settings(name: str, **options: Any) -> dict[str, Any] | None:
    """ModelOpt may have them in a file of their own, and none in the config."""
    file = cached_file(name, _MODELOPT_CONFIG_NAME, _raise_exceptions_for_missing_entries=False, **options)
    settings = _read_json(file).get("quantization") if file else None
    if isinstance(settings, dict) and settings.get("quant_algo"):  # It may be only for the cache.
        return {**settings, "quant_method": "modelopt"}
    return None


def check_has_floats(name: object, config: Any, other_settings: object = None) -> None:
    if quantization_settings(config) or other_settings:
        raise ValueError(
            f"{'the model' if name is None else f'model {str(name)!r}'} is quantised already, and rounding it again "
            "would add error; use it as it is, by leaving the format out or with load_quantized"
        )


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
