"""Other libraries' quantised weights as ours. Codes are only moved, never rounded again, so every value is the same.

Each `from_` function takes one matrix as a checkpoint holds it, and gives a weight with E = 1; or it takes tensors that
have a leading expert axis. `join_gate_up` and `stack` then build the `w13` and `w2` of `fused_experts`, after
`common_form` if the matrices differ. What cannot be converted exactly raises a `ValueError` that names it.
"""

from moe_hal.weights.convert.common_form import common_form
from moe_hal.weights.convert.floats import (
    from_compressed_tensors_nvfp4,
    from_fp8,
    from_gpt_oss,
    from_modelopt_nvfp4,
    from_mxfp4,
    from_mxfp8,
)
from moe_hal.weights.convert.integers import (
    from_auto_round,
    from_awq,
    from_compressed_tensors,
    from_gptq,
    from_int8,
    from_sglang_int4,
)
from moe_hal.weights.convert.joining import join_gate_up, stack

__all__ = [
    "common_form",
    "from_auto_round",
    "from_awq",
    "from_compressed_tensors",
    "from_compressed_tensors_nvfp4",
    "from_fp8",
    "from_gpt_oss",
    "from_gptq",
    "from_int8",
    "from_modelopt_nvfp4",
    "from_mxfp4",
    "from_mxfp8",
    "from_sglang_int4",
    "join_gate_up",
    "stack",
]
