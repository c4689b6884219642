"""PEFT adapters on experts, and what shows whether moe_hal or PEFT applied them."""

import zlib
from contextlib import contextmanager

import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MATRICES = ["experts.gate_up_proj", "experts.down_proj"]


def lora_config(targets=MATRICES, **options):
    return LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": [], "target_parameters": list(targets), **options})


def randomized(model):
    """PEFT starts B at zero, which would hide any fault. A factor's values follow from its name."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                generator = torch.Generator().manual_seed(zlib.crc32(name.removeprefix("base_model.model.").encode()))
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def adapted(model, targets=MATRICES, **options):
    return randomized(get_peft_model(model, lora_config(targets, **options)))


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@contextmanager
def no_new_tensor_of(*shapes):
    """Fails if an op makes floats of an experts' weight's shape: a merged weight, or its gradient."""
    banned = {tuple(sorted(shape)) for shape in shapes}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            for tensor in [] if op.is_view else filter(torch.is_tensor, tree_leaves(result)):
                assert tuple(sorted(tensor.shape)) not in banned, f"{op} made a whole weight"
            return result

    with Watch():
        yield
