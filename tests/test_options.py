"""`Activation`'s own checks and names."""

import math

import pytest
import torch

from moe_hal import Activation
from moe_hal.backend import Kernels
from moe_hal.options import ACTIVATIONS


@pytest.mark.parametrize("setting", ["alpha", "beta"])
@pytest.mark.parametrize(
    ("kind", "value", "error", "message"),
    [
        ("gpt_oss", math.nan, ValueError, "must be finite"),
        ("gpt_oss", -math.inf, ValueError, "must be finite"),
        ("gpt_oss", 1e39, ValueError, "must be finite in fp32"),
        ("gpt_oss", "1", TypeError, "must be a number"),
        ("gpt_oss", torch.tensor(1.0), TypeError, "must be a number"),
        ("silu", 2.0, ValueError, "only 'gpt_oss' has alpha and beta"),
        ("relu", 0, ValueError, "only 'gpt_oss' has alpha and beta"),
    ],
)
def test_a_bad_alpha_or_beta_is_refused(setting, kind, value, error, message):
    with pytest.raises(error, match=message):
        Activation(kind, **{setting: value})


def test_names():
    assert [Activation(kind).name for kind in ACTIVATIONS] == list(ACTIVATIONS)
    assert Activation("gpt_oss", 7, True, alpha=1.702, beta=1).name == "gpt_oss"
    assert Activation("gpt_oss", alpha=1).name == Activation("gpt_oss", beta=0).name == "gpt_oss_alpha_beta"


def test_the_first_contracts_activations_keep_their_codes_and_are_the_default():
    assert ACTIVATIONS[:5] == Kernels().activations == ("silu", "gelu", "gelu_tanh", "gpt_oss", "relu2")
