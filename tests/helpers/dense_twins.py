"""Models with quantised dense layers, and the plain torch models that have the same values."""

import copy

import torch
from tiny_models import tiny_model, token_ids
from torch import nn

from moe_hal.integrations.transformers import replace_linears
from moe_hal.weights.stored_matrix import StoredMatrix


def rounded(family="granite", format="int8", *, tied=False, **options):
    """With `tied`, the head and the embedding share their codes."""
    model = tiny_model(family, tie_word_embeddings=tied, **options)
    return replace_linears(model, format, tied=tied, progress=False)


def coded(model):
    return {path for path, module in model.named_modules() if isinstance(module._modules.get("weight"), StoredMatrix)}


def twin_of(model):
    twin = copy.deepcopy(model)
    for module in map(twin.get_submodule, coded(twin)):
        module.weight = nn.Parameter(module.weight.unwrap().dequantize(module.weight.dtype)[0])
        module.__class__ = nn.Linear if isinstance(module, nn.Linear) else nn.Embedding
    return twin


@torch.no_grad()
def logits(model):
    return model(token_ids()).logits


def assert_same_logits(model, other):
    torch.testing.assert_close(logits(model), logits(other), rtol=1e-4, atol=1e-4)
