"""The ways in which PEFT and torch wrap one part of a model. Each takes the model and the part's name."""

from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper


class Opaque(nn.Module):
    """A user's wrapper, which forwards no attribute."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def wrap_parts(wrapper, model, part):
    for name in [name for name, _ in model.named_modules() if name.rpartition(".")[2] == part]:
        model.set_submodule(name, wrapper(model.get_submodule(name)))
    return model


def saving(part, target="q_proj"):
    return LoraConfig(r=2, target_modules=[target], modules_to_save=[part])


def with_lora_on(model, *parameters):
    """The adapter starts at zero, so the model's output does not change."""
    return get_peft_model(model, LoraConfig(r=2, target_modules=[], target_parameters=list(parameters)))


def with_second_adapter(model, part):
    model = get_peft_model(model, saving(part))
    model.add_adapter("second", saving(part))
    model.set_adapter("second")
    return model


def with_adapters_disabled(model, part):
    model = get_peft_model(model, saving(part))
    model.base_model.disable_adapter_layers()
    return model


WRAPPERS = {
    "modules_to_save": lambda model, part: get_peft_model(model, saving(part)),
    "second adapter": with_second_adapter,
    "adapters disabled": with_adapters_disabled,
    "checkpoint": partial(wrap_parts, checkpoint_wrapper),
    "reentrant": partial(wrap_parts, partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT)),
    "compile": partial(wrap_parts, partial(torch.compile, backend="eager")),
    "opaque": partial(wrap_parts, Opaque),
    "opaque checkpoint": partial(wrap_parts, lambda part: Opaque(checkpoint_wrapper(part))),
}
