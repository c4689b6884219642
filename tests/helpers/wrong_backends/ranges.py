"""Each float input of each kernel, spoiled in one part of its range: a sign, a zero, or one end."""

import itertools
from typing import NamedTuple

import torch

from wrong_backends.registry import BEYOND_ROUNDING, RIGHT, wrong


def in_fp16_range(values):
    """Leaves alone all that fp16 holds in full, so that only its range shows."""
    return torch.where(values.abs() < 2**-14, values.half().double(), values.clamp(-65504, 65504))


FAULTS = {
    "made_positive": torch.abs,
    "saturated": lambda values: values.clamp(-1e30, 1e30),
    "zero_taken_for_one": lambda values: values.masked_fill(values == 0, 1),
    "dropped_if_tiny": lambda values: values.masked_fill(values.abs() < 1e-30, 0),
    "in_fp16_range": in_fp16_range,
}


class Input(NamedTuple):
    """`path` is the argument's place, and then the fields that lead to the floats. `when` sees all the arguments."""

    kernel: str
    path: tuple
    caught_by: str
    message: str = BEYOND_ROUNDING
    when: object = lambda *arguments: True


def gemm_inputs(name, untransposed, cases):
    def of(format):
        return lambda rows, weight, offsets, bias, turned, out: (weight.format, turned) == (format, untransposed)

    found = {}
    for format, field in (("dense", "data"), ("fp8", "scale"), ("int4", "scale")):
        for what, path in (("rows", (0,)), (field, (1, field))):
            found[f"{name}_{format}_{what}"] = Input("grouped_gemm", path, f"{cases} and {format}", when=of(format))
    return found


def experts_inputs():
    def of(format):
        return lambda x, experts, *rest: experts.w13.format == format

    found = {}
    for format, field in (("dense", "data"), ("fp8", "scale"), ("int4", "scale")):
        for what, path in (("x", (0,)), (f"w13_{field}", (1, "w13", field)), (f"w2_{field}", (1, "w2", field))):
            cases = f"test_hostile_experts[ and {format}"
            found[f"experts_{format}_{what}"] = Input("fused_experts", path, cases, when=of(format))
    return found


ROUTES = f"result.ids differs|result.weights {BEYOND_ROUNDING}"
COPIES = "different bits in a row and its copy"
INPUTS = {
    **gemm_inputs("gemm", False, "test_hostile_gemm["),
    **gemm_inputs("untransposed", True, "test_hostile_untransposed_gemm"),
    **experts_inputs(),
    "gemm_bias": Input("grouped_gemm", (3,), "test_hostile_gemm["),
    "weight_grad_grad": Input("grouped_weight_grad", (0,), "test_hostile_weight_grad"),
    "weight_grad_rows": Input("grouped_weight_grad", (1,), "test_hostile_weight_grad"),
    "experts_b13": Input("fused_experts", (1, "b13"), "test_hostile_first_bias"),
    "experts_b2": Input("fused_experts", (1, "b2"), "test_hostile_experts["),
    "experts_routing_weights": Input("fused_experts", (2,), "test_hostile_routing_weights["),
    "backward_preactivation": Input("fused_activation_grad", (0,), "test_hostile_activation_grad"),
    "backward_grad": Input("fused_activation_grad", (1,), "test_hostile_activation_grad"),
    "backward_routing_weights": Input("fused_activation_grad", (2,), "test_hostile_activation_grad"),
    "combine_rows": Input("combine_rows", (0,), "test_hostile_combine["),
    "combine_weights": Input("combine_rows", (2,), "test_hostile_combine["),
    "gathered_rows": Input("gather_rows", (0,), "test_hostile_rows", COPIES),
    "permuted_rows": Input("fused_permute", (0,), "test_hostile_rows", COPIES),
    "ranked_values": Input("select_topk", (0,), "test_hostile_select_topk", "result differs"),
    "logits": Input("fused_route", (0,), "test_hostile_logits", ROUTES),
    "routing_bias": Input("fused_route", (1, "bias"), "test_hostile_routing_bias", ROUTES),
    "routing_scale": Input("fused_route", (1, "scale"), "test_hostile_routing_scale["),
    "probs": Input("aux_loss", (0,), "test_hostile_aux_loss"),
    "counts": Input("aux_loss", (1,), "test_hostile_aux_loss"),
    "coeff": Input("aux_loss", (2,), "test_hostile_aux_loss"),
}


def spoiled(value, path, fault):
    if path:
        return value._replace(**{path[0]: spoiled(getattr(value, path[0]), path[1:], fault)})
    if isinstance(value, float):
        return fault(torch.tensor(value, dtype=torch.float64)).item()
    return fault(value.double()).to(value.dtype) if value is not None and value.is_floating_point() else value


def spoiling(input, fault):
    def kernel(*arguments):
        place, *fields = input.path
        if input.when(*arguments):
            arguments = (*arguments[:place], spoiled(arguments[place], fields, fault), *arguments[place + 1 :])
        getattr(RIGHT, input.kernel)(*arguments)

    return kernel


# Every pair would take minutes, so the inputs take the faults in turn.
for (name, input), fault in zip(INPUTS.items(), itertools.cycle(FAULTS)):
    kernel = spoiling(input, FAULTS[fault])
    kernel.__name__ = f"{name}_{fault}"
    wrong(input.kernel, caught_by=input.caught_by, message=input.message)(kernel)
