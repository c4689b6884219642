"""The step between the GEMMs of backward. A program walks a few whole rows, so each dot product has one owner."""

import triton
import triton.language as tl
from torch import Tensor

from moe_hal.backend import Activation
from moe_hal_cuda.kernels.activations import Settings, curve, gated_with_slopes, settings_of
from moe_hal_cuda.kernels.strided import Strided, addresses, strided
from moe_hal_cuda.target import Target, ceil_div

_ROWS = tl.constexpr(4)
_COLUMNS = tl.constexpr(256)


def fused_activation_grad(
    target: Target,
    preactivation: Tensor,
    grad_hidden: Tensor,
    weights: Tensor,
    activation: Activation,
    grad_preactivation: Tensor,
    weighted_hidden: Tensor,
    grad_weights: Tensor,
) -> None:
    num_rows, width = grad_hidden.shape
    inputs = strided(preactivation), strided(grad_hidden), weights
    outputs = strided(grad_preactivation), strided(weighted_hidden), grad_weights
    target.launch(
        activation_grad_kernel,
        (ceil_div(num_rows, _ROWS.value),),
        *inputs,
        *outputs,
        num_rows,
        width,
        settings_of(activation),
        KIND=activation.kind,
        GATED=activation.gated,
        INTERLEAVED=activation.interleaved,
    )


@triton.jit(do_not_specialize=["num_rows"])
def activation_grad_kernel(
    preactivation: Strided,
    grad_hidden: Strided,
    weights: tl.tensor,
    grad_preactivation: Strided,
    weighted_hidden: Strided,
    grad_weights: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    settings: Settings,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    real = rows < num_rows
    weight = tl.load(weights + rows, real, 0.0)[:, None]
    products = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for first in range(0, width, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)
        inside = real[:, None] & (columns < width)[None, :]
        grad = tl.load(addresses(grad_hidden, rows, columns), inside, 0.0).to(tl.float32)
        if not GATED:
            x = tl.load(addresses(preactivation, rows, columns), inside, 0.0).to(tl.float32)
            hidden, slope = curve(x, settings, KIND)
            tl.store(addresses(grad_preactivation, rows, columns), slope * (grad * weight), inside)
        else:
            if INTERLEAVED:
                pairs = 2 * first + tl.arange(0, 2 * _COLUMNS)
                pairs_inside = real[:, None] & (pairs < 2 * width)[None, :]
                both = tl.load(addresses(preactivation, rows, pairs), pairs_inside, 0.0).to(tl.float32)
                gate, up = tl.split(tl.reshape(both, (_ROWS, _COLUMNS, 2)))
            else:
                gate = tl.load(addresses(preactivation, rows, columns), inside, 0.0).to(tl.float32)
                up = tl.load(addresses(preactivation, rows, width + columns), inside, 0.0).to(tl.float32)
            hidden, gate_slope, up_slope = gated_with_slopes(gate, up, settings, KIND)
            grad_gate, grad_up = gate_slope * (grad * weight), up_slope * (grad * weight)
            if settings.limit is not None:
                grad_gate = tl.where(gate > settings.limit, 0.0, grad_gate)
                grad_up = tl.where(tl.abs(up) > settings.limit, 0.0, grad_up)
            if INTERLEAVED:
                tl.store(addresses(grad_preactivation, rows, pairs), tl.interleave(grad_gate, grad_up), pairs_inside)
            else:
                tl.store(addresses(grad_preactivation, rows, columns), grad_gate, inside)
                tl.store(addresses(grad_preactivation, rows, width + columns), grad_up, inside)
        tl.store(addresses(weighted_hidden, rows, columns), hidden * weight, inside)
        products += hidden * grad
    tl.store(grad_weights + rows, tl.sum(products, 1), real)
