"""Lists of shapes and options that several topics share, and ways to give a variant a name or a size."""

from typing import Any

import pytest

from moe_hal.options import Activation


def standard(*values: Any) -> Any:
    """A variant that is too slow for an emulator."""
    return pytest.param(*values, marks=pytest.mark.standard)


def named(variants: dict[str, Any]) -> list[Any]:
    """Variants for `parametrize`, each a tuple of values or a `standard`, with their keys as their names."""
    params = {name: item if hasattr(item, "marks") else pytest.param(*item) for name, item in variants.items()}
    return [param._replace(id=name) for name, param in params.items()]


# The sizes of the runs, `out` and `in`. They straddle the usual vector widths and tile sizes.
GEMM_SHAPES = {
    "one_element": ([1], 1, 1),
    "decode": ([1, 0, 1, 2], 64, 128),
    "ragged": ([0, 3, 17, 0], 35, 67),
    "past_one_tile_of_rows": ([130, 5], 20, 24),
    "past_one_tile_of_columns": ([9], 261, 19),
    "deep": ([2, 7], 9, 531),
    "all_runs_empty": ([0, 0], 5, 8),
    "mostly_empty": ([0] * 33 + [2] + [0] * 35 + [1], 3, 5),
    "every_run_length": standard(list(range(36)), 50, 70),
    "whole_tiles": standard([128, 256, 64], 256, 256),
    "ragged_tiles": standard([257, 1, 0, 63, 520], 391, 1100),
    "very_deep": standard([1, 40], 33, 14_339),
    "very_long": standard([9001], 33, 40),
    "4096_experts": standard([index * 7 % 3 for index in range(4096)], 5, 9),
}

ACTIVATIONS = {
    "silu": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu2": Activation("relu2"),
    "gpt_oss": Activation("gpt_oss", clamp=1.5, interleaved=True),
    "gpt_oss_plain": Activation("gpt_oss"),
    "silu_clamped": Activation("silu", clamp=0.75),
    "gelu_interleaved": Activation("gelu", interleaved=True),
}
