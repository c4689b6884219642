"""vLLM's CPU op, from its AVX2 library, on weights that it has packed ahead of time."""

from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from moe_hal.bench.contenders import Contender
from moe_hal.bench.inputs import Batch, Experts
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage

PACKAGES = ("vllm",)
HAS_BACKWARD = False

_SIZE_UNIT = 32


def contenders(layer: Layer, storage: Storage, experts: Experts, dtype: torch.dtype) -> list[Contender]:
    spec = find_spec("vllm")
    library = Path(spec.origin).with_name("_C_AVX2.abi3.so") if spec and spec.origin else None
    # Beside our AVX-512 kernels it would be no fair peer. ATEN_CPU_CAPABILITY=avx2 levels the field.
    if library is None or not library.exists() or torch.backends.cpu.get_cpu_capability() != "AVX2":
        return []
    w13, w2 = experts[:2]
    if not (isinstance(w13, Tensor) and isinstance(w2, Tensor) and w13.is_cpu):
        return []
    if layer.gpt_oss or layer.hidden % _SIZE_UNIT or layer.width % _SIZE_UNIT:
        return []

    torch.ops.load_library(str(library))  # The op alone: the Python package is never imported.
    packed = (torch.empty_like(w13), torch.empty_like(w2))
    torch.ops._C.prepack_moe_weight(w13, packed[0], "vec")
    torch.ops._C.prepack_moe_weight(w2, packed[1], "vec")

    def forward(batch: Batch) -> Tensor:
        out = torch.empty_like(batch.x)
        torch.ops._C.cpu_fused_moe(out, batch.x, *packed, None, None, batch.weights, batch.ids, False, "silu", "vec")
        return out

    return [Contender("vllm", storage, experts, forward, prepare=Batch.as_routed)]
