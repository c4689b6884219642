"""Shapes on both sides of each rule by which the host picks a kernel's path, where the small cases take only one."""

import ctypes

import pytest
import torch
from gpu_launches import launching
from tiny_models import tiny_model, token_ids
from torch.testing import assert_close

import moe_hal
from moe_hal import Activation, Groups, align, aux_loss, fused_experts, grouped_gemm, permute
from moe_hal.conformance.kit import compare, inputs, kernel_calls, quantized
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, LAYOUTS, normal
from moe_hal.conformance.kit.subject import Subject
from moe_hal.integrations.transformers import register
from moe_hal.native import build
from moe_hal_metax import emulator

GEMMS = {
    "streamed": "StreamingGemm",
    "tiled": "TiledGemm",
    "tiled_grad": "WeightGrad",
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
    library = ctypes.CDLL(str(build(emulator.recipe(emulator._chosen_options()))))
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
    with only(gemm):
        compare.by_rows(metax, grouped_gemm, **arguments | {"weight": in_form(form, 3, 136, depth, dtype)})


@pytest.mark.parametrize(
    "activation", ["silu", Activation("gpt_oss", 1.5, True), "relu2"], ids=["halves", "by_turns", "ungated"]
)
@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(("gemm", "tokens"), [("streamed", 3), ("tiled", 70)])
def test_gates_meet_their_ups_across_spans(metax, only, gemm, tokens, form, activation):
    options = {"activation": activation, "biases": True, "dropped": 0.2}
    arguments = inputs.experts_arguments(tokens, 3, 2, 40, 136, torch.float32, **options)
    arguments["w13"] = in_form(form, *arguments["w13"].shape, torch.float32)
    compare.by_rows(metax, compare.gradients(fused_experts, "x"), **arguments, upstream=arguments["x"])
    with only(gemm):
        compare.by_rows(metax, fused_experts, **arguments)


@pytest.mark.parametrize(
    ("height", "width"), [(130, 9), (1, 70), (1, 3)], ids=["tiled_in_slices", "one_row", "one_narrow_row"]
)
def test_weight_gradient_of_long_runs(metax, only, height, width):
    sizes = [2400, 0, 2]
    grad, rows = (inputs.run_rows(sizes, size, torch.bfloat16, tail=3) for size in (height, width))
    with only("sliced", "tiled_grad") if height > 1 else only("run_sums"):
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
