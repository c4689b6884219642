"""The function that transformers calls in place of an experts module's own `forward`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from moe_hal.backend.selection import Device, get_backend
from moe_hal.integrations.transformers.activations import fusable_activation
from moe_hal.integrations.transformers.families.adoption import IMPLEMENTATION, adopt
from moe_hal.integrations.transformers.weights import Part, has_separate_matrices, read_matrix, read_weights
from moe_hal.layers.host import backend_on_host, is_on_host
from moe_hal.layers.linear import Linear
from moe_hal.ops.checks import autocasting, check_flag
from moe_hal.ops.combine import combine
from moe_hal.ops.experts_in_steps import experts_in_steps
from moe_hal.ops.fused_experts import fused_experts
from moe_hal.ops.grouped_gemm import grouped_gemm
from moe_hal.ops.lora import update_in_steps
from moe_hal.ops.permute import permute
from moe_hal.weights.lora import Lora

__all__ = ["IMPLEMENTATION", "ensure_registered", "experts_forward", "experts_modules", "register"]


def register(device: Device = None, *, quantize_activations: bool = False) -> None:
    """Makes `"moe_hal"` a valid `experts_implementation`. The last call's options hold for every model using it.

    They also hold for the layers of `replace_linears` that have none of their own.

    Args:
        device: The backend. Left out, it follows each model's tensors.
        quantize_activations: As for `fused_experts`. Weights that are not quantised ignore it.

    Raises:
        ValueError: No backend has that name.
        BackendUnavailableError: It cannot run here.
    """
    check_flag("quantize_activations", quantize_activations)
    if device is not None:
        get_backend(device)  # Better to fail now than after a model has loaded.
    forward = partial(experts_forward, device=device, quantize_activations=quantize_activations)
    ExpertsInterface.register(IMPLEMENTATION, forward)
    Linear.backend, Linear.quantize_activations = device, quantize_activations


def ensure_registered() -> None:
    if IMPLEMENTATION not in ALL_EXPERTS_FUNCTIONS:
        register()


def experts_modules(model: nn.Module) -> list[Any]:
    """The modules that hold experts' matrices and take `(hidden_states, ids, weights)`, and not their wrappers."""
    adopt(model)
    return [module for module in model.modules() if _is_experts_module(module)]


def _is_experts_module(module: nn.Module) -> bool:
    if type(module).__module__.startswith("transformers.integrations."):  # A quantiser's, with kernels of its own.
        return False
    return has_separate_matrices(module) or ("is_transposed" in vars(module) and hasattr(module, "_apply_gate"))


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    device: Device = None,
    quantize_activations: bool = False,
    lora13: Lora | None = None,
    lora2: Lora | None = None,
    loras: Mapping[str, Lora] | None = None,
    part: Part = None,
) -> Tensor:
    """The weighted sum of each token's experts, in the type of `hidden_states`.

    `loras` adapts separate matrices, by their names. `part` gives this rank's part of each sharded tensor.
    """
    if device is not None and is_on_host(module):
        device = backend_on_host(device)
    if has_separate_matrices(module):
        routes = top_k_index, top_k_weights
        y = _separate_matrices_forward(module, hidden_states, *routes, loras or {}, device, quantize_activations)
        return y.to(hidden_states.dtype)
    w13, w2, b13, b2 = read_weights(module, part)
    x, ids = _in_type_of(w13, hidden_states), top_k_index
    # Releases without this flag may send the ids of other ranks' experts to any module.
    if getattr(module, "_is_expert_parallel", True):
        ids = ids.masked_fill(ids >= w13.shape[0], -1)

    normalizes = module.__dict__.get("has_post_expert_norm")
    activation: Any = None if normalizes else fusable_activation(module)
    run: Callable[..., Tensor] = fused_experts
    if activation is None:
        activation = module._apply_gate if module.has_gate else module.act_fn
        run = partial(experts_in_steps, after=module._apply_post_expert_norm if normalizes else None)
    y = run(
        x,
        w13,
        w2,
        top_k_weights,
        ids,
        activation=activation,
        b13=b13,
        b2=b2,
        quantize_activations=quantize_activations,
        lora13=lora13,
        lora2=lora2,
        device=device,
    )
    return y if y.dtype is hidden_states.dtype else y.to(hidden_states.dtype)


def _separate_matrices_forward(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, loras: Mapping[str, Lora], device: Device, rounding: bool
) -> Tensor:
    """Each expert is one matrix, or a gate, an up and a down that share no tensor."""
    matrices = {name: read_matrix(module, name) for name in module.separate_matrices}
    first, *rest = matrices
    rows, offsets, slots = permute(_in_type_of(matrices[first], x), ids, matrices[first].shape[0], device=device)

    def gemm(rows: Tensor, name: str) -> Tensor:
        weight = matrices[name]
        result = grouped_gemm(rows, weight, offsets, quantize_activations=rounding, device=device)
        if name not in loras:
            return result
        return result + update_in_steps(name, rows, loras[name], weight.shape, offsets, device)

    result = gemm(rows, first)
    if rest:
        up, down = rest
        result = gemm(module.activation_fn(result) * gemm(rows, up), down)
    return combine(result, slots, weights, device=device)


def _in_type_of(weight: Any, x: Tensor) -> Tensor:
    """As transformers does, for models that keep some layers in fp32."""
    if isinstance(weight, Tensor) and weight.dtype is not x.dtype and not autocasting(x.device.type):
        return x.to(weight.dtype)
    return x
