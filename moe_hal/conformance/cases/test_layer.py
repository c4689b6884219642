"""The `MoE` layer on the backend."""

import pytest
import torch

from moe_hal import MoE
from moe_hal.conformance.kit import compare
from moe_hal.conformance.kit.bounds import assert_near, assert_rows
from moe_hal.conformance.kit.inputs import UNIT, UNIT_WIDTH, normal, unit_experts
from moe_hal.conformance.kit.layer import layer_arguments, moe_layer
from moe_hal.conformance.kit.subject import Subject, on_cpu
from moe_hal.ops.router_logits import router_logits


@pytest.mark.parametrize(
    ("tokens", "experts", "hidden"), [(1, 40, 528), (19, 3, 67), (530, 70, 80)], ids=["decode", "odd", "prefill"]
)
def test_router_logits(subject: Subject, dtype: torch.dtype, tokens: int, experts: int, hidden: int) -> None:
    rows, weight = normal(tokens, hidden, dtype=dtype), normal(experts, hidden, dtype=dtype)
    compare.as_sums(subject, router_logits, rows=rows, weight=weight)


def test_layer_with_padding(subject: Subject, dtype: torch.dtype) -> None:
    compare.by_rows(
        subject, moe_layer, **layer_arguments(11, 40, dtype), mask=torch.arange(11) % 4 > 0, score="sigmoid"
    )


def test_layer_gradient(subject: Subject, dtype: torch.dtype) -> None:
    operator = compare.gradients(moe_layer, "x", "router", "w13", "w2", "shared_w13", "shared_w2")
    compare.by_rows(subject, operator, **layer_arguments(11, 40, dtype), upstream=normal(11, 40, dtype=dtype))


@pytest.mark.parametrize(("shared", "factor"), [(False, 2.5), (True, 3.5)], ids=["routed", "shared"])
def test_layer_scales_only_the_routed_experts(subject: Subject, shared: bool, factor: float) -> None:
    experts = unit_experts(2, 1, torch.float32)
    extra = {f"shared_{name}": experts[name][:1] if shared else None for name in ("w13", "w2")}
    router = torch.zeros(2, UNIT_WIDTH)
    result = subject.run(moe_layer, **experts, **extra, router=router, top_k=1, renormalize=True, scale=2.5)
    assert_near(result, factor * UNIT)


def test_casting_a_layer_does_not_round_its_bias(subject: Subject) -> None:
    """Expert 1 must win, and it gives twice what expert 0 does."""
    subject.require(torch.bfloat16)
    layer = MoE(UNIT_WIDTH, UNIT_WIDTH, 4, 1, renormalize=True, router_bias=True, device=subject.name)
    experts, bias = unit_experts(4, 1, torch.bfloat16), torch.tensor([7.0, 7.01, 0, 0])
    router = {"router.weight": torch.zeros(4, UNIT_WIDTH), "router.bias": bias}
    layer.load_state_dict(router | {"experts.w13": experts["w13"], "experts.w2": experts["w2"]})
    result = layer.to(torch.bfloat16)(experts["x"].to(subject.device))
    assert_near(on_cpu(result), 2 * UNIT, torch.bfloat16)


def test_layer_under_autocast(subject: Subject) -> None:
    subject.require(torch.bfloat16)
    # Values that bf16 holds exactly, so that the cast cannot change a token's experts.
    arguments = layer_arguments(11, 40, torch.bfloat16)
    widened = {name: value.float() if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}
    with torch.autocast(subject.device.type, torch.bfloat16):
        result = subject.run(moe_layer, **widened)
    assert result.dtype == torch.bfloat16
    assert_rows(result, subject.oracle(moe_layer, **arguments), torch.bfloat16)
