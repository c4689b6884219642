"""The rounding that specifies `quantize_activations`."""

import pytest
import torch

from moe_hal.reference.rounding import round_rows

E4M3 = torch.float8_e4m3fn


def test_int8_has_a_scale_for_each_row_and_each_128_columns():
    rows = torch.zeros(2, 131)
    rows[0, [0, 1, 2, 127, 128, 129, 130]] = torch.tensor([-127, 0.4, 0.6, -99.7, 0.254, 0.0009, 0.0011])
    rows[1, :2] = torch.tensor([1270, 14])
    expected = torch.zeros(2, 131)
    expected[0, [0, 2, 127, 128, 130]] = torch.tensor([-127, 1, -100, 0.254, 0.002])
    expected[1, :2] = torch.tensor([1270, 10])
    torch.testing.assert_close(round_rows(rows, torch.int8), expected, atol=0, rtol=1e-6)


def test_e4m3_keeps_four_bits_down_to_its_subnormals():
    rows, expected = torch.tensor([[448, 17.1, -0.33, 0.0029, 0.0009], [448, 18, -0.34375, 2**-9, 0]])[:, None] * 3
    torch.testing.assert_close(round_rows(rows, E4M3), expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize("code_type", [torch.int8, E4M3])
@pytest.mark.parametrize("value", [0.0, 1e-45, 1e-38, torch.finfo().max, torch.inf, torch.nan])
def test_a_peak_of_any_size_survives(code_type, value):
    rows = torch.tensor([[value, 0, -value]])
    torch.testing.assert_close(round_rows(rows, code_type), rows, atol=0, rtol=0, equal_nan=True)
