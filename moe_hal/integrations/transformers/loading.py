"""Loads a pretrained language model for the command line. It runs no code from it, and reads no pickle."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from moe_hal.integrations.transformers.experts import IMPLEMENTATION, experts_modules


def load_model(name: str, dtype: torch.dtype | None, device: torch.device) -> tuple[Any, Any]:
    """A model whose experts run on moe_hal, and its tokenizer. Call `register` first.

    Args:
        name: A folder, or a name on the Hugging Face Hub.
        dtype: None keeps the checkpoint's.

    Raises:
        ValueError: The model cannot be found or read, or has no experts that moe_hal can serve. All that can be known
            without the weights is checked before they are fetched.
    """
    if name.startswith(("/", ".", "~")):
        name = str(Path(name).expanduser().absolute())
        if not Path(name).is_dir():
            raise ValueError(f"cannot load model {name!r}: there is no such folder")
    with _explaining(f"cannot load model {name!r}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"model {name!r} is a {config.model_type} model, which is not a causal language model")
    with _explaining(f"cannot load model {name!r}"), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    _require_experts(name, skeleton)
    with _explaining(f"cannot load the tokenizer of {name!r}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    # Given a repository with only pickles, transformers would ask the Hub to open a pull request that converts them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with _explaining(f"cannot load the weights of {name!r}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype or "auto",
            experts_implementation=IMPLEMENTATION,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    # transformers fills missing weights with random numbers and carries on.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"the checkpoint of {name!r} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    _require_experts(name, model)  # A quantised checkpoint swaps modules as it loads.
    return model.to(device), tokenizer


def _require_experts(name: str, model: Any) -> None:
    if not experts_modules(model):
        raise ValueError(
            f"model {name!r} ({type(model).__name__}) has no experts that moe_hal can serve; choose a "
            "Mixture-of-Experts model that takes transformers' experts_implementation, such as Granite MoE or Qwen3-MoE"
        )


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    """A bad checkpoint can make transformers, the Hub client or safetensors raise nearly any type."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{failure}: {error}") from error
