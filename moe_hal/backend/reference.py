"""The reference as a backend. It alone also takes float64."""

import torch

from moe_hal.backend.contract import BackendSpec, Kernels, hookimpl
from moe_hal.reference import kernels
from moe_hal.weights.formats import FORMATS

KERNELS = Kernels(
    select_topk=kernels.select_topk,
    sort_routes=kernels.sort_routes,
    gather_rows=kernels.gather_rows,
    combine_rows=kernels.combine_rows,
    grouped_gemm=kernels.grouped_gemm,
    grouped_weight_grad=kernels.grouped_weight_grad,
    aux_loss=kernels.aux_loss,
    formats=FORMATS,
    quantizes_activations=tuple(format for format in FORMATS if format != "dense"),
    dtypes=(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    detail="plain PyTorch",
)


@hookimpl
def moe_hal_backend() -> BackendSpec:
    return BackendSpec(name="reference", contract_version=1, device_type=None, load=lambda: KERNELS)
