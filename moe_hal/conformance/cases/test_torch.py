"""The backend inside torch's machinery: `opcheck`, `torch.compile`, `torch.export` and graph capture."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moe_hal import MoE, align, aux_loss, combine, count_tokens, fused_experts, grouped_gemm, permute, route
from moe_hal.conformance.kit import compare, inputs
from moe_hal.conformance.kit.bounds import assert_near, assert_rows, assert_same_bits
from moe_hal.conformance.kit.inputs import UNIT, Arguments, normal, unit_experts
from moe_hal.conformance.kit.layer import build_layer, layer_arguments, moe_layer
from moe_hal.conformance.kit.quantized import FORMATS
from moe_hal.conformance.kit.shapes import standard
from moe_hal.conformance.kit.subject import Operator, Subject, on_cpu
from moe_hal.conformance.kit.trees import map_floats, map_tensors, named_tensors

FP32 = torch.float32


def small_experts() -> Arguments:
    return inputs.experts_arguments(5, 3, 2, 32, 32, FP32, biases=True, local=2)


CALLS: dict[str, tuple[Operator, Callable[[], Arguments]]] = {
    "route": (route, lambda: {"logits": normal(5, 8), "top_k": 2, "bias": normal(8)}),
    "align": (align, lambda: {"ids": inputs.routed_ids(5, 4, 2), "num_experts": 4, "block_size": 4}),
    "permute": (permute, lambda: {"x": normal(5, 8), "ids": inputs.routed_ids(5, 4, 2), "num_experts": 4}),
    "combine": (combine, lambda: {"rows": normal(6, 8), "slots": torch.arange(6).view(3, 2), "weights": normal(3, 2)}),
    "grouped_gemm": (grouped_gemm, lambda: inputs.gemm_arguments([2, 3], 7, 9, FP32) | {"bias": normal(2, 7)}),
    "fused_experts": (fused_experts, small_experts),
    "count_tokens": (count_tokens, lambda: {"ids": inputs.routed_ids(5, 4, 2), "num_experts": 4}),
    "aux_loss": (aux_loss, lambda: {"probs": torch.rand(5, 4), "tokens_per_expert": torch.arange(4), "top_k": 2}),
}


class OpRecorder(TorchDispatchMode):
    """Notes the first call of each of moe_hal's ops, so that the cases need not know their schemas."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[Any, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, op: Any, types: object, arguments: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op.namespace == "moe_hal":
            self.calls.setdefault(op, arguments)
        return op(*arguments, **kwargs or {})


@pytest.fixture(autouse=True)
def fresh_compiler() -> Iterator[None]:
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("traced", [False, standard(True)], ids=["eager", "traced"])
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(subject: Subject, name: str, traced: bool) -> None:
    operator, make_arguments = CALLS[name]
    arguments = map_floats(Tensor.requires_grad_, subject.place(make_arguments()))
    with OpRecorder() as recorder:
        operator(**arguments, device=subject.name)
    assert recorder.calls, f"{name} called none of moe_hal's ops"
    checks = (
        ["test_aot_dispatch_dynamic"] if traced else ["test_schema", "test_autograd_registration", "test_faketensor"]
    )
    for op, op_arguments in recorder.calls.items():
        torch.library.opcheck(op, op_arguments, test_utils=checks)


def loaded_layer(subject: Subject, arguments: Arguments) -> MoE:
    layer, parameters = build_layer(**{name: arguments[name] for name in arguments if name != "x"}, device=subject.name)
    layer.load_state_dict(parameters)
    return layer


@pytest.mark.parametrize("compiler", ["aot_eager", standard("inductor")])
def test_layer_compiles_to_one_graph(subject: Subject, compiler: str) -> None:
    subject.require(FP32)
    arguments = layer_arguments(19, 40, FP32)
    layer = loaded_layer(subject, arguments)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for tokens, stance in ((19, "default"), (7, "fail_on_recompile")):
        batch, upstream = arguments | {"x": arguments["x"][:tokens]}, normal(tokens, 40)
        x = batch["x"].to(subject.device, copy=True).requires_grad_()
        with torch.compiler.set_stance(stance):
            result = compiled(x)
        assert_rows(on_cpu(result), subject.oracle(moe_layer, **batch), FP32)
        grads = torch.autograd.grad(result, (x, layer.get_parameter("experts.w13")), upstream.to(subject.device))
        expected = subject.oracle(compare.gradients(moe_layer, "x", "w13"), **batch, upstream=upstream)
        for grad, name in zip(grads, expected, strict=True):
            assert_rows(on_cpu(grad), expected[name], FP32, name)


def test_layer_exports(subject: Subject) -> None:
    subject.require(FP32)
    arguments = layer_arguments(14, 40, FP32)
    layer, (example, other) = loaded_layer(subject, arguments).eval(), arguments["x"].to(subject.device).chunk(2)
    program = torch.export.export(layer, (example,))
    assert_same_bits(on_cpu(program.module()(other)), on_cpu(layer(other)), "the exported layer and the eager one")


def every_operator(x: Tensor, logits: Tensor, w13: Tensor, w2: Tensor, device: str) -> dict[str, Any]:
    experts = logits.shape[1]
    weights, ids = route(logits, 2, device=device)
    rows, offsets, slots = permute(x, ids, experts, device=device)
    return {
        "align": align(ids, experts, 4, device=device),
        "combine": combine(grouped_gemm(rows, w13, offsets, device=device), slots, weights, device=device),
        "fused_experts": fused_experts(x, w13, w2, weights, ids, device=device),
        "aux_loss": aux_loss(logits, count_tokens(ids, experts, device=device), top_k=2, device=device),
    }


def every_operator_arguments(format: str) -> Arguments:
    weights = {
        name: inputs.matrices(3, rows, 32, FP32) if format == "dense" else FORMATS[format](3, rows, 32)
        for name, rows in (("w13", 64), ("w2", 32))
    }
    return {"x": normal(4, 32), "logits": normal(4, 3), **weights}


@pytest.mark.parametrize("format", ["dense", *FORMATS])
def test_operators_compile(subject: Subject, format: str) -> None:
    arguments = subject.place(every_operator_arguments(format))
    compiled = torch.compile(every_operator, fullgraph=True, backend="aot_eager")
    results = (on_cpu(function(**arguments, device=subject.name)) for function in (compiled, every_operator))
    assert_same_bits(next(results), next(results), "the compiled operators and the eager ones")


def all_to_expert(expert: int) -> Arguments:
    return unit_experts(4, 2, FP32) | {"weights": torch.ones(2, 1), "ids": torch.full((2, 1), expert)}


def test_compiling_does_not_bake_in_the_routing(subject: Subject) -> None:
    compiled = torch.compile(fused_experts, fullgraph=True, backend="aot_eager")
    for expert in (0, 3):
        result = compiled(**subject.place(all_to_expert(expert)), device=subject.name)
        assert_near(on_cpu(result), (expert + 1) * UNIT)


def replayed(subject: Subject, operator: Operator, captured: Arguments, later: Arguments) -> Any:
    """Captures a call in a graph, and replays it on other values. Capture fails if a kernel makes the host wait."""
    module = getattr(torch, subject.device.type, None)
    graph_type = getattr(module, f"{subject.device.type.upper()}Graph", None)
    if module is None or graph_type is None:
        pytest.skip("the device has no graph capture")
    placed, updates = subject.place(captured), named_tensors(later)
    call = partial(operator, **placed, device=subject.name)
    call()  # Anything that compiles on first use does so here.
    if subject.stood_in:
        pytest.skip("the reference, which stands in for a kernel, cannot be captured in a graph")
    graph = graph_type()
    with module.device(subject.device):
        with module.graph(graph, stream=module.Stream()):
            results = call()
        map_tensors(lambda name, tensor: tensor.copy_(updates[name]), placed)
        graph.replay()
    return on_cpu(results)


def test_capture_does_not_bake_in_the_routing(subject: Subject) -> None:
    assert_near(replayed(subject, fused_experts, all_to_expert(0), all_to_expert(3)), 4 * UNIT)


@pytest.mark.parametrize("format", ["dense", *FORMATS])
def test_operators_are_captured(subject: Subject, format: str) -> None:
    captured, later = every_operator_arguments(format), every_operator_arguments(format)
    results = replayed(subject, every_operator, captured, later)
    assert_same_bits(results, subject.run(every_operator, **later), "a replayed graph and a plain call")
