"""The table of kernels that the core gets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton

from moe_hal.backend import Kernels, Weight
from moe_hal_cuda import tilings
from moe_hal_cuda.kernels import activation_grad, aux_loss, experts, gemm, linear, routing, rows, sorting, weight_grad
from moe_hal_cuda.plans import PlannedFunction
from moe_hal_cuda.target import Runner, Target

_FORMATS = ("dense", "fp8", "int4", "mxfp4", "int8", "nvfp4")
_ACTIVATIONS = (
    *("silu", "gelu", "gelu_tanh", "gpt_oss", "gpt_oss_alpha_beta"),
    *("relu", "relu2", "gelu_ungated", "silu_ungated"),
)


def kernels(runner_for: Callable[[torch.device], Runner], detail: str) -> Kernels:
    """`runner_for` gives the runner for tensors on a device."""
    on_target = partial(PlannedFunction, runner_for=runner_for)
    return Kernels(
        select_topk=on_target(routing.select_topk),
        sort_routes=on_target(sorting.sort_routes),
        gather_rows=on_target(rows.gather_rows),
        combine_rows=on_target(rows.combine_rows),
        grouped_gemm=on_target(_grouped_gemm),
        grouped_weight_grad=on_target(weight_grad.grouped_weight_grad),
        aux_loss=on_target(aux_loss.aux_loss),
        fused_route=on_target(routing.fused_route),
        fused_permute=on_target(sorting.fused_permute),
        fused_experts=on_target(experts.fused_experts),
        fused_activation_grad=on_target(activation_grad.fused_activation_grad),
        formats=_FORMATS,
        quantizes_activations=("fp8",),
        activations=_ACTIVATIONS,
        infers_one_run=True,
        tilings=tilings,
        detail=f"Triton {triton.__version__} on {detail}",
    )


def _grouped_gemm(target: Target, rows: torch.Tensor, weight: Weight, offsets: Any, *others: Any) -> object:
    if offsets is not None:
        return gemm.grouped_gemm(target, rows, weight, offsets, *others)
    linear.linear(target, rows, weight.data[0], out=others[-1])
    return None
