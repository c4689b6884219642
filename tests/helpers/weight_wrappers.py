"""The ways in which torch and PEFT take hold of one parameter, and a record of a module that shows any change."""

import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def old_weight_norm(module, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        nn.utils.weight_norm(module, name)


PARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "old weight_norm": old_weight_norm,
    "parametrize": lambda module, name: parametrize.register_parametrization(module, name, Doubled()),
    "prune": lambda module, name: prune.l1_unstructured(module, name, 0.5),
}


def snapshot(module):
    return {key: tensor.clone() for key, tensor in module.state_dict().items()}


def assert_holds(module, state):
    torch.testing.assert_close(snapshot(module), dict(state), atol=0, rtol=0)
