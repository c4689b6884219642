"""A way forward for users of intel-extension-for-pytorch (IPEX), which Intel has archived. It is never imported."""

from collections.abc import Callable
from importlib import metadata

import torch
from torch import Tensor, nn
from torch.nn import functional

from moe_hal.backend.selection import Device
from moe_hal.ops import checks
from moe_hal.ops.combine import combine
from moe_hal.ops.fused_experts import fused_experts
from moe_hal.ops.grouped_gemm import grouped_gemm
from moe_hal.ops.permute import permute
from moe_hal.ops.route import Routing, route
from moe_hal.options import Groups

__all__ = ["GatedMLPMOE", "describe_installed"]

_DISTRIBUTION = "intel-extension-for-pytorch"
_SCORES = ("softmax", "sigmoid")


class GatedMLPMOE(nn.Module):
    """Takes the place of `ipex.llm.modules.GatedMLPMOE`, with the same arguments, on any backend.

    The weights are read in place. Parameters stay the same objects. Other tensors follow `.to()` but, as in IPEX,
    stay out of the state dict. docs/ipex.md says which way it goes where IPEX's CPU and XPU layers disagree.

    Args:
        W13: [E, 2I, H] with the gate rows first, or only the gate's [E, I, H] if `W3` is given.
        W2: [E, H, I].
        W3: [E, I, H], the up projection.
        use_prepack: Has no effect, since no backend needs its weights repacked.
        device: The backend. Left out, it follows the tensors.
    """

    W13: Tensor
    W2: Tensor
    W3: Tensor | None

    def __init__(
        self, W13: Tensor, W2: Tensor, W3: Tensor | None = None, use_prepack: bool = True, *, device: Device = None
    ) -> None:
        super().__init__()
        checks.check_floats("W2", W2, "[E, H, I]", (None, None, None))
        experts, hidden, width = W2.shape
        if W3 is None:
            checks.check_floats("W13", W13, "[E, 2I, H]", (experts, 2 * width, hidden))
        else:
            checks.check_floats("W13", W13, "[E, I, H]", (experts, width, hidden))
            checks.check_floats("W3", W3, "[E, I, H]", (experts, width, hidden))
        for name, weight in (("W13", W13), ("W2", W2), ("W3", W3)):
            if isinstance(weight, nn.Parameter):
                self.register_parameter(name, weight)
            else:
                self.register_buffer(name, weight, persistent=False)
        self.use_prepack = use_prepack
        self.backend = checks.device_name(device) or None

    def forward(
        self,
        hidden_states: Tensor,
        use_grouped_topk: bool,
        top_k: int,
        router_logits: Tensor,
        renormalize: bool,
        topk_group: int | None = None,
        num_expert_group: int | None = None,
        custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None = None,
        scoring_func: str = "softmax",
        e_score_correction_bias: Tensor | None = None,
    ) -> Tensor:
        """Routes `hidden_states` [T, H] by `router_logits` [T, E], and gives the weighted sum of the experts."""
        experts, hidden, _ = self.W2.shape
        checks.check_floats("hidden_states", hidden_states, "[T, H]", (None, hidden))
        if custom_routing_function is not None:
            weights, ids = custom_routing_function(
                hidden_states=hidden_states, gating_output=router_logits, topk=top_k, renormalize=renormalize
            )
            return self._apply_experts(hidden_states, Routing(weights, ids))

        checks.check_floats("router_logits", router_logits, "[T, E]", (hidden_states.shape[0], experts))
        checks.check_choice("scoring_func", scoring_func, _SCORES)
        bias = e_score_correction_bias
        groups = _groups(experts, num_expert_group, topk_group, bias is not None) if use_grouped_topk else None
        routing = route(
            router_logits,
            top_k,
            score=scoring_func,
            renormalize=renormalize,
            bias=bias,
            groups=groups,
            device=self.backend,
        )
        return self._apply_experts(hidden_states, routing)

    def _apply_experts(self, x: Tensor, routing: Routing) -> Tensor:
        if self.W3 is None:
            return fused_experts(x, self.W13, self.W2, *routing, device=self.backend)
        # Joining gate and up would copy them, and the copy would miss an update in place.
        rows, offsets, slots = permute(x, routing.ids, self.W2.shape[0], device=self.backend)
        gate, up = (grouped_gemm(rows, weight, offsets, device=self.backend) for weight in (self.W13, self.W3))
        rows = grouped_gemm(functional.silu(gate) * up, self.W2, offsets, device=self.backend)
        return combine(rows, slots, routing.weights, device=self.backend)


def _groups(experts: int, count: int | None, keep: int | None, biased: bool) -> Groups:
    """As in IPEX's XPU kernel, a group counts its best expert, or with a bias its best two."""
    if count is None or keep is None:
        raise ValueError("use_grouped_topk needs both num_expert_group and topk_group")
    return Groups(count, keep, best=2 if biased and experts > count else 1)


def describe_installed() -> str:
    """One line on whether IPEX is installed, and matches torch. Importing one that does not would raise."""
    try:
        version = metadata.version(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return "IPEX: not installed, and not needed"
    if (needed := _minor_release(version)) == _minor_release(torch.__version__):
        return f"IPEX: {version} matches this torch; moe_hal works beside it, and does not need it"
    return f"IPEX: {version} needs torch {needed}, so importing it will fail; moe_hal does not need it"


def _minor_release(version: str) -> str:
    return ".".join(version.split(".")[:2])
