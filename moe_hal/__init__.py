"""One interface for Mixture-of-Experts operators in PyTorch, served by pluggable backends.

Shapes throughout: T tokens, E experts, K choices per token, H hidden width, I expert width, N = T·K routes.
A route is the flat index t·K + k.
"""

from torch.utils import _pytree

from moe_hal import version1_pickles
from moe_hal.backend.selection import Backend, BackendStatus, get_backend, list_backends
from moe_hal.errors import BackendUnavailableError
from moe_hal.integrations import device_maps as _device_maps
from moe_hal.integrations import peft as _peft
from moe_hal.integrations import sharders as _sharders
from moe_hal.layers.balancing import rebalance
from moe_hal.layers.cpu_experts import keep_experts_on_cpu
from moe_hal.layers.losses import MoEOutput
from moe_hal.layers.moe import MoE
from moe_hal.ops.align import Alignment, align
from moe_hal.ops.aux_loss import aux_loss
from moe_hal.ops.combine import combine
from moe_hal.ops.fused_experts import fused_experts
from moe_hal.ops.grouped_gemm import grouped_gemm
from moe_hal.ops.linear import linear
from moe_hal.ops.logit_losses import router_probs, z_loss
from moe_hal.ops.pack_routes import pack_routes, route_dtype
from moe_hal.ops.permute import Permuted, permute
from moe_hal.ops.route import Routing, route
from moe_hal.ops.sort_routes import count_tokens
from moe_hal.options import Activation, Groups
from moe_hal.replay import Recording, record_routes, replay_routes
from moe_hal.weights import convert
from moe_hal.weights.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight, QuantizedWeight
from moe_hal.weights.lora import Lora
from moe_hal.weights.quantize import quantize

_device_maps.extend_when_imported()
_peft.extend_when_imported()
_sharders.register_when_imported()
version1_pickles.register()
for _type in (Alignment, Lora, MoEOutput, Permuted, Routing):  # So that an exported program with one can be saved.
    _pytree._register_namedtuple(_type, serialized_type_name=f"moe_hal.{_type.__name__}")

__all__ = [
    "Activation",
    "Alignment",
    "Backend",
    "BackendStatus",
    "BackendUnavailableError",
    "Fp8Weight",
    "Groups",
    "Int4Weight",
    "Int8Weight",
    "Lora",
    "MoE",
    "MoEOutput",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "Permuted",
    "QuantizedWeight",
    "Recording",
    "Routing",
    "align",
    "aux_loss",
    "combine",
    "convert",
    "count_tokens",
    "fused_experts",
    "get_backend",
    "grouped_gemm",
    "keep_experts_on_cpu",
    "linear",
    "list_backends",
    "pack_routes",
    "permute",
    "quantize",
    "rebalance",
    "record_routes",
    "replay_routes",
    "route",
    "route_dtype",
    "router_probs",
    "z_loss",
]
