"""Shapes on both sides of each rule by which the host picks a kernel's path, where the small cases take only one."""

import ctypes

import pytest
import torch
from gpu_launches import launching
from tiny_models import tiny_model, token_ids
from torch.testing import assert_close

import moe_hal
from moe_hal import Activation, Groups, Int4Weight, align, aux_loss, fused_experts, grouped_gemm, permute
from moe_hal.conformance.kit import compare, inputs, kernel_calls, quantized
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, LAYOUTS, normal
from moe_hal.conformance.kit.subject import Subject
from moe_hal.integrations.transformers import register
from moe_hal.native import build, simt
from moe_hal_metax.dialect import DIALECT

GEMMS = {
    "streamed": "StreamingGemm",
    "vector": "VectorUnits",
    "matrix": "MatrixUnits",
    "sliced": "AddSlices",
    "run_sums": "RunSums",
}


@pytest.fixture
def metax(monkeypatch):
    monkeypatch.setenv("MOE_HAL_EMULATE", "1")
    torch.manual_seed(0)
    return Subject("metax", moe_hal.get_backend("metax"), lambda call: None)


@pytest.fixture(scope="module")
def only():
    library = ctypes.CDLL(str(build(DIALECT.emulator_recipe(simt.chosen_options()))))
    return lambda *gemms: launching(library, GEMMS, gemms)


@pytest.mark.parametrize("routes", [1024, 1025, 40_000], ids=["one_launch", "two_launches", "several_tiles_a_chunk"])
@pytest.mark.parametrize("experts", [3, 4096, 4097], ids=["few", "cursors_shared", "cursors_in_scratch"])
def test_block_alignment(metax, routes, experts):
    ids = torch.randint(-1, experts, (routes, 1))
    for expert_map in (None, inputs.scattered_map(experts, experts - 1)):
        compare.exactly(metax, align, ids=ids, num_experts=experts, block_size=12, expert_map=expert_map)


@pytest.mark.parametrize(("tokens", "top_k"), [(64, 8), (1, 512), (57, 9)])
def test_permute_at_the_limit_of_one_launch(metax, tokens, top_k):
    ids = torch.randint(-1, 700, (tokens, top_k))
    compare.exactly(metax, permute, x=normal(tokens, 1029), ids=ids, num_experts=700)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(3, 2048, 8), (515, 2052, 2), (2, 900, 300), (300, 4, 1)],
    ids=["keys_shared", "keys_in_scratch", "more_slots_than_threads", "smallest_teams"],
)
def test_routing(metax, tokens, experts, top_k):
    logits = normal(tokens, experts)
    compare.exactly(metax, kernel_calls.select_topk, values=logits.round(), top_k=top_k)
    compare.routing(metax, logits=logits, top_k=top_k, bias=normal(experts, scale=1e-3), groups=Groups(2, 1))


def in_form(form, experts, rows, columns, dtype):
    if form in quantized.FORMATS:
        return quantized.FORMATS[form](experts, rows, columns)
    return LAYOUTS.get(form, torch.Tensor.contiguous)(inputs.matrices(experts, rows, columns, dtype))


def kernel_for(gemm, dtype):
    return gemm if gemm != "tiled" else "vector" if dtype == torch.float32 else "matrix"


FORMS = ["dense", "transposed", *quantized.FORMATS]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("gemm", "sizes", "depth"),
    [("streamed", [5, 0, 1], 2112), ("streamed", [30, 0, 1], 288), ("tiled", [135, 0, 40], 96)],
    ids=["streamed_by_most_sharers", "streamed_for_want_of_tiles", "tiled"],
)
def test_gemm(metax, only, gemm, sizes, depth, form, dtype):
    arguments = inputs.gemm_arguments(sizes, 136, depth, dtype, tail=5)
    with only(kernel_for(gemm, dtype)):
        compare.by_rows(metax, grouped_gemm, **arguments | {"weight": in_form(form, 3, 136, depth, dtype)})


@pytest.mark.parametrize(("rows", "rule"), [(3, "streaming"), (40, "matrix")])
def test_a_benchmark_can_force_each_kernel_beside_the_rules(metax, only, rows, rule):
    tilings, arguments = metax.backend.kernels.tilings, inputs.gemm_arguments([rows, 1], 24, 64, torch.bfloat16)
    found = tilings.alternatives(lambda: grouped_gemm(**arguments, device="metax"))
    assert found == {"rule": (rule,)} | {name: (name,) for name in tilings.names if name != rule}
    for name, gemm in zip(tilings.names, ("streamed", "matrix", "vector"), strict=True):
        with tilings.forced(name), only(gemm):
            compare.by_rows(metax, grouped_gemm, **arguments)


HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@HALVES
@pytest.mark.parametrize("form", FORMS)
def test_backward_on_the_matrix_units(metax, only, form, dtype):
    sizes = [135, 0, 17]
    arguments = {"rows": inputs.run_rows(sizes, 139, dtype, tail=5), "offsets": inputs.offsets_of(sizes)}
    with only("matrix"):
        compare.by_rows(metax, kernel_calls.untransposed_gemm, **arguments, weight=in_form(form, 3, 139, 160, dtype))


@HALVES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_matrix_units_take_any_shape_and_strides(metax, only, layout, dtype):
    sizes, laid_out = [133, 0, 17], LAYOUTS[layout]
    grad, rows = (laid_out(inputs.run_rows(sizes, size, dtype, tail=3)) for size in (131, 141))
    weight, offsets = laid_out(inputs.matrices(3, 131, 141, dtype)), inputs.offsets_of(sizes)
    with only("matrix"):
        compare.as_sums(metax, grouped_gemm, rows=rows, weight=weight, offsets=offsets)
        compare.as_sums(metax, kernel_calls.untransposed_gemm, rows=grad, weight=weight, offsets=offsets)
        compare.as_sums(metax, kernel_calls.grouped_weight_grad, grad=grad, rows=rows, offsets=offsets)


def test_the_padding_of_a_ragged_row_adds_nothing(metax, only):
    """A code of 0 would be -8 times this scale, which is infinite in fp16."""
    weight = Int4Weight(torch.full((1, 5, 35), 0x88, dtype=torch.uint8), torch.full((1, 5, 1), 2e4))
    with only("matrix"):
        result = metax.run(grouped_gemm, rows=torch.ones(20, 70).half(), weight=weight, offsets=inputs.ints([20]))
    assert not result.any()


def test_scales_that_change_within_a_run_stay_on_the_vector_units(metax, only):
    arguments = inputs.gemm_arguments([40], 19, 37, torch.bfloat16) | {"weight": quantized.fp8(1, 19, 37, block=(5, 7))}
    with only("vector"):
        compare.by_rows(metax, grouped_gemm, **arguments)


@pytest.mark.parametrize(
    "activation", ["silu", Activation("gpt_oss", 1.5, True), "relu2"], ids=["halves", "by_turns", "ungated"]
)
@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(("gemm", "tokens"), [("streamed", 3), ("vector", 70), ("matrix", 70)])
def test_gates_meet_their_ups_across_spans(metax, only, gemm, tokens, form, activation):
    options = {"activation": activation, "biases": True, "dropped": 0.2}
    dtype = torch.float16 if gemm == "matrix" else torch.float32
    arguments = inputs.experts_arguments(tokens, 3, 2, 40, 136, dtype, **options)
    arguments["w13"] = in_form(form, *arguments["w13"].shape, dtype)
    compare.by_rows(metax, compare.gradients(fused_experts, "x"), **arguments, upstream=arguments["x"])
    with only(gemm):
        compare.by_rows(metax, fused_experts, **arguments)


@pytest.mark.parametrize(
    ("height", "width"), [(130, 9), (1, 70), (1, 3)], ids=["tiled_in_slices", "one_row", "one_narrow_row"]
)
def test_weight_gradient_of_long_runs(metax, only, height, width):
    sizes = [2400, 0, 2]
    grad, rows = (inputs.run_rows(sizes, size, torch.bfloat16, tail=3) for size in (height, width))
    with only("sliced", "matrix") if height > 1 else only("run_sums"):
        compare.as_sums(metax, kernel_calls.grouped_weight_grad, grad=grad, rows=rows, offsets=inputs.offsets_of(sizes))


def test_aux_loss_over_several_blocks(metax):
    probs, counts = normal(301, 300).softmax(1), torch.randint(0, 99, (300,))
    compare.as_sums(metax, aux_loss, probs=probs, tokens_per_expert=counts, top_k=2)


def test_qwen3_with_128_experts_matches_eager(metax):
    shape = {"num_experts": 128, "num_experts_per_tok": 8}
    register("metax")
    served = []
    with metax.backend.dispatcher.observed_by(lambda name, _, taken: served.append((name, taken))), torch.no_grad():
        logits = tiny_model("qwen3_moe", "moe_hal", **shape)(token_ids()).logits
    assert served == [("fused_experts", True)] * 2
    assert_close(logits, tiny_model("qwen3_moe", **shape)(token_ids()).logits, rtol=1e-4, atol=2e-5)
