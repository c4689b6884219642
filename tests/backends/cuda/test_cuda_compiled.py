"""Compiles what host code would launch on each card, through Triton's own launcher, and reads the result."""

import dataclasses
import os
import re
import traceback
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

import triton
from cuda_targets import (
    BF16,
    CARDS,
    FP16,
    FP32,
    Recorder,
    assembler_log,
    blank,
    blank_weight,
    compile_for,
    every_kernel,
    every_tiling,
    ints,
    resources,
    run_experts,
    shape_of,
    variant_of,
)
from triton.compiler.errors import CompilationError

from moe_hal import Activation, Groups
from moe_hal.backend import ExpertWeights, RouteOptions, SortedRoutes, Weight
from moe_hal_cuda.target import MOST_ROWS

DECODE, PREFILL = 1, 8192
# The tokens for which Qwen3-30B-A3B gets each height of tile, with no split.
TOKENS_FOR = {16: 64, 32: 256, 64: 512, 128: PREFILL}
TENSOR_MEMORY_COLUMNS = 512
# For each generation of card: for 16-bit operands, and for FP8.
MATRIX_INSTRUCTIONS = {
    8: (r"mma\.sync", r"mma\.sync\S*e4m3\.e4m3"),
    9: (r"wgmma\.mma_async", r"wgmma\.mma_async\S*e4m3\.e4m3"),
    10: (r"tcgen05\.mma", r"tcgen05\.mma\S*f8f6f4"),
}
CHECKS_INDICES = {"sort_kernel", "combine_kernel", "schedule_kernel", "check_offsets_kernel"}


def weight_grad(kernels, height=1536, width=2048, dtype=BF16, runs=128, rows=65536):
    operands = blank(rows, height, dtype=dtype), blank(rows, width, dtype=dtype)
    kernels.grouped_weight_grad(*operands, ints(runs), blank(runs, height, width, dtype=dtype))


def untransposed(kernels, tokens, form):
    weight = blank_weight(form, 128, 2048, 768)
    kernels.grouped_gemm(blank(8 * tokens, 2048), weight, ints(128), None, True, blank(8 * tokens, 768))


def router(kernels, tokens, dtype=BF16):
    weight = Weight("dense", blank(1, 128, 2048, dtype=dtype))
    kernels.grouped_gemm(blank(tokens, 2048, dtype=dtype), weight, None, None, False, blank(tokens, 128, dtype=FP32))


def route(kernels, tokens, experts=128, score="softmax", groups=None, extras=False):
    given = blank(experts, dtype=FP32), blank(tokens, dtype=torch.bool), blank(tokens, 8, dtype=torch.int64)
    options = RouteOptions(score, True, 1.0, groups, *(given if extras else (None,) * 3))
    kernels.fused_route(blank(tokens, experts, dtype=FP32), options, blank(tokens, 8, dtype=FP32), ints(tokens, 8))


def sorted_routes(tokens, aligned=False):
    routes = SortedRoutes(ints(8 * tokens), ints(128), ints(tokens, 8))
    return routes._replace(block_experts=ints(tokens), length=ints(1)) if aligned else routes


def permute(kernels, tokens):
    kernels.fused_permute(blank(tokens, 2048), ints(tokens, 8), None, sorted_routes(tokens), blank(8 * tokens, 2048))


def activation_grad(kernels, activation, rows=65536):
    inputs = blank(rows, activation.projections * 768), blank(rows, 768), blank(rows, dtype=FP32)
    kernels.fused_activation_grad(*inputs, activation, *inputs)


def aux_loss(kernels, tokens):
    kernels.aux_loss(blank(tokens, 128, dtype=FP32), blank(128, dtype=torch.int64), 1.0, blank(dtype=FP32))


def routing(kernels):
    router(kernels, DECODE)
    route(kernels, DECODE)
    route(kernels, DECODE, 256, "sqrtsoftplus", Groups(8, 4), extras=True)
    kernels.select_topk(blank(3, 4096, dtype=FP32), ints(3, 64))


def layout(kernels):
    kernels.sort_routes(blank(64, 8, dtype=torch.int64), ints(256), 16, sorted_routes(64, aligned=True))
    permute(kernels, DECODE)
    permute(kernels, PREFILL)


def backward_steps(kernels):
    weight_grad(kernels, height=1)
    weight_grad(kernels, height=1, runs=65536)
    activation_grad(kernels, Activation())
    aux_loss(kernels, PREFILL)


def experts_at(tokens, *arguments, **options):
    return lambda kernels: run_experts(kernels, tokens, *arguments, **options)


# Between them these launch every kernel, and each way of dealing out tiles and of multiplying them.
CALLS = {
    "routing": routing,
    "layout": layout,
    "backward_steps": backward_steps,
    "dense_decode": experts_at(DECODE),
    "dense_64_rows": experts_at(TOKENS_FOR[64]),
    "dense_prefill": experts_at(PREFILL, training=True),
    "fp8_prefill": experts_at(PREFILL, "fp8"),
    "fp8_by_fp8_decode": experts_at(DECODE, "fp8_by_fp8"),
    "fp8_by_fp8_prefill": experts_at(PREFILL, "fp8_by_fp8"),
    "int4_decode": experts_at(DECODE, "int4", FP16),
    "nvfp4_32_rows": experts_at(TOKENS_FOR[32], "nvfp4"),
    "mxfp4_untransposed": lambda kernels: untransposed(kernels, PREFILL, "mxfp4"),
    "fp32_decode": experts_at(DECODE, dtype=FP32),
    "unaligned_fp8_prefill": experts_at(PREFILL, "fp8", BF16, 2047, 767),
    "weight_grad": weight_grad,
}
# sm_90 compiles them all, and the other cards those in which they differ most from it.
QUICK_CALLS = {
    "sm_80": ["layout", "dense_prefill", "fp8_prefill", "int4_decode", "mxfp4_untransposed", "weight_grad"],
    "sm_89": ["dense_decode", "dense_prefill", "fp8_by_fp8_prefill"],
    "sm_90": list(CALLS),
    "sm_100": ["dense_prefill", "fp8_prefill", "fp8_by_fp8_prefill", "int4_decode", "weight_grad"],
}
# The other mixtures of tiling, format and option, which take some minutes more.
MORE_CALLS = {
    **{
        f"{form}_{tokens}_tokens": experts_at(tokens, form)
        for form in ("dense", "fp8", "fp8_by_fp8", "fp8_rows_by_fp8", "int4", "mxfp4", "int8", "nvfp4")
        for tokens in (DECODE, *TOKENS_FOR.values())
    },
    **{
        f"unaligned_{form}_{tokens}_tokens": experts_at(tokens, form, BF16, 2047, 767)
        for form in ("dense", "fp8")
        for tokens in (DECODE, *TOKENS_FOR.values())
    },
    "deep_decode": lambda kernels: [
        run_experts(kernels, DECODE, form, BF16, hidden, 2048)
        for form in ("dense", "fp8", "fp8_by_fp8")
        for hidden in (1024, 1023)
    ],
    "transposed_prefill": experts_at(PREFILL, "transposed"),
    "int4_training": experts_at(PREFILL, "int4", training=True),
    "fp8_by_fp8_training": experts_at(PREFILL, "fp8_by_fp8", training=True),
    "fp8_row_groups_by_fp8": experts_at(PREFILL, "fp8_row_groups_by_fp8"),
    "gpt_oss_decode": experts_at(DECODE, "transposed", BF16, 2880, 2880, "gpt_oss"),
    "gpt_oss_prefill": experts_at(PREFILL, "transposed", BF16, 2880, 2880, "gpt_oss", True),
    "gelu_prefill": experts_at(PREFILL, dtype=FP16, activation="gelu"),
    "relu2_prefill": experts_at(PREFILL, activation="relu2"),
    "mxfp4_gpt_oss": experts_at(PREFILL, "mxfp4", BF16, 2880, 2880, "gpt_oss"),
    "untransposed": lambda kernels: [
        untransposed(kernels, tokens, form) for tokens in (DECODE, PREFILL) for form in ("dense", "fp8", "int4")
    ],
    "router": lambda kernels: [
        router(kernels, tokens, dtype) for tokens in (DECODE, PREFILL) for dtype in (BF16, FP32)
    ],
    "fp32_prefill": experts_at(PREFILL, dtype=FP32),
    "fp32_quantized": lambda kernels: [run_experts(kernels, tokens, "int4", FP32) for tokens in (DECODE, PREFILL)],
    "narrow_weight_grads": lambda kernels: [weight_grad(kernels, dtype=FP32), weight_grad(kernels, 1535, 2047)],
    "activation_grads": lambda kernels: [
        activation_grad(kernels, Activation(*form))
        for form in (["gelu"], ["gelu_tanh"], ["relu2"], ["relu"], ["gelu_ungated"], ["gpt_oss", 7, True])
    ],
    "sizes_of_one": lambda kernels: [
        run_experts(kernels, DECODE, hidden=1, width=1),
        route(kernels, DECODE, 8, "sigmoid", Groups(8, 8, 1)),
        kernels.gather_rows(blank(1, 1), ints(1), 1, blank(1, 1)),
    ],
}


def launches_of(card, *calls):
    recorder = Recorder(card)
    for call in calls:
        call(recorder.kernels)
    return recorder.launches


def check_compiled(card, call):
    for launch in launches_of(card, call):
        compiled = compile_for(card, launch)
        used, ptx, about = resources(compiled), compiled.asm["ptx"], f"{launch.name} {launch.options}"
        assert compiled.metadata.shared <= card.shared_bytes, about
        assert used["STACK"] == used["LOCAL"] == 0, f"{about} spills registers: {used}"
        assert (compiled.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, about
        replays = launch.name == "route_kernel" and launch.arguments[3] is not None
        assert ("__assertfail" in ptx) == (launch.name in CHECKS_INDICES or replays), about
        check_instructions(card, launch, ptx)
        if launch.variant and launch.variant.depth >= 64:
            waited_for = re.findall(r"tt\.load .*: tensor<\d\d+x\d\d+x!tt\.ptr<(?!f32)", compiled.asm["ttgir"])
            assert not waited_for, f"{about} reads an operand outside its pipeline"


def check_instructions(card, launch, ptx):
    variant = launch.variant
    rows, depth = (variant.rows, variant.depth) if variant else (launch.options.get(n, 0) for n in ("ROWS", "DEPTH"))
    in_fp8 = variant is not None and variant.multiplies_fp8
    if in_fp8 or (rows >= 64 and depth > 16):
        floats, codes = MATRIX_INSTRUCTIONS[card.capability // 10]
        assert re.search(codes if in_fp8 else floats, ptx), launch.options


@pytest.mark.parametrize(("card", "name"), [(card, name) for card, names in QUICK_CALLS.items() for name in names])
def test_kernels_compile_and_fit(card, name):
    check_compiled(CARDS[card], CALLS[name])


@pytest.mark.skipif(os.environ.get("MOE_HAL_CUDA_ALL_VARIANTS") != "1", reason="run by `make cuda-variants`")
@pytest.mark.parametrize("name", CALLS | MORE_CALLS)
@pytest.mark.parametrize("card", CARDS)
def test_other_variants_compile_and_fit(card, name):
    check_compiled(CARDS[card], (CALLS | MORE_CALLS)[name])


def test_the_calls_reach_every_kernel_and_tiling():
    card = CARDS["sm_90"]
    assert {launch.name for launch in launches_of(card, *CALLS.values())} == every_kernel()
    launches = launches_of(card, *MORE_CALLS.values())
    assert {shape_of(launch.tiling) for launch in launches if launch.tiling} >= every_tiling(card)


@pytest.mark.parametrize(("name", "card"), [("fp8_by_fp8_decode", "sm_90"), ("fp8_by_fp8_prefill", "sm_89")])
def test_both_gemms_multiply_fp8_when_allowed(name, card):
    launches = launches_of(CARDS[card], CALLS[name])
    assert [launch.variant.multiplies_fp8 for launch in launches if launch.variant] == [True, True]


@pytest.mark.parametrize("name", ["dense_prefill", "fp8_prefill", "fp8_by_fp8_prefill"])
def test_a_persistent_program_runs_all_its_tiles_through_one_pipeline(name):
    card = CARDS["sm_90"]
    gemms = [launch for launch in launches_of(card, CALLS[name]) if launch.variant]
    assert [launch.grid for launch in gemms] == [(card.multiprocessors,)] * 2
    for launch in gemms:
        # The last loop that multiplies also fetches weights by TMA and stores results, with no loop inside it.
        loops = compile_for(card, launch).asm["ttgir"].split("scf.for")
        loop = next(text for text in reversed(loops) if "warp_group_dot " in text)
        assert re.search(r"warp_group_dot .*async_tma_copy_global_to_local.*scf\.if.*tt\.store", loop, re.DOTALL)


def test_a_split_releases_its_part_and_reads_the_others_from_l2():
    card = CARDS["sm_90"]
    launch = next(launch for launch in launches_of(card, CALLS["dense_decode"]) if launch.variant)
    ptx = compile_for(card, launch).asm["ptx"]
    assert re.search(
        r"st\.global.*(bar|barrier)\.sync.*atom\.global\.gpu\.acq_rel\.add.*ld\.global\.cg", ptx, re.DOTALL
    )


@pytest.mark.parametrize("name", ["dense_prefill", "fp8_prefill"])
def test_hopper_prefill_loads_by_tma_and_overlaps_its_multiplies(name):
    if name == "fp8_prefill" and triton.__version__.startswith("3.6."):
        pytest.skip("under Triton 3.6, ptxas serialises the multiplies of decoded weights")
    card = CARDS["sm_90"]
    gemms = [launch for launch in launches_of(card, CALLS[name]) if launch.name == "gemm_kernel"]
    assert len(gemms) == 2
    for launch in gemms:
        compiled = compile_for(card, launch)
        ptx = compiled.asm["ptx"]
        assert "serialized" not in assembler_log(compiled)
        assert "cp.async.bulk.tensor" in ptx
        assert re.search(r"wgmma\.wait_group\.sync\.aligned [1-9]", ptx)


def test_the_checks_on_indices_are_in_the_machine_code():
    card = CARDS["sm_90"]
    launches = launches_of(card, layout, CALLS["dense_decode"], backward_steps)
    code = b"".join(compile_for(card, launch).asm["cubin"] for launch in launches if launch.name in CHECKS_INDICES)
    for words in (b"__assertfail", b"ids: an id must", b"expert_map: a local id", b"slots: a slot", b"offsets: they"):
        assert words in code


def test_a_new_token_count_compiles_nothing_new():
    def variants(*counts):
        calls = (router, route, run_experts, permute, aux_loss, lambda k, tokens: weight_grad(k, rows=tokens))
        recorder = Recorder(CARDS["sm_90"])
        for tokens in counts:
            for call in calls:
                call(recorder.kernels, tokens)
        return {variant_of(recorder.card, launch) for launch in recorder.launches}

    counts = *range(1, 18), 64, 127, 128, 129, 256, 257, 512, 513, 1000, 4096, 65_537
    assert variants(*counts) == variants(DECODE, *TOKENS_FOR.values())


def run_local_experts(kernels, tokens, top_k):
    """16 experts out of 128."""
    experts = ExpertWeights(*(blank_weight("dense", 16, rows, 64) for rows in (128, 64)), None, None, Activation())
    x, weights = blank(tokens, 64), blank(tokens, top_k, dtype=FP32)
    return kernels.fused_experts(x, experts, weights, ints(tokens, top_k), ints(128), x, None)


@pytest.mark.parametrize(
    ("tokens", "top_k", "rows"),
    [(128, 8, 16), (129, 8, 32), (129, 1, 32)],
    ids=["few_stay", "many_stay", "all_were_sent_here"],
)
def test_tiles_follow_the_routes_that_a_map_is_likely_to_keep(tokens, top_k, rows):
    launches = launches_of(CARDS["sm_90"], lambda kernels: run_local_experts(kernels, tokens, top_k))
    assert [launch.tiling.rows for launch in launches if launch.tiling] == [rows, rows]


@pytest.mark.parametrize(("option", "message"), [("kind", "no formula"), ("format", "no decoder")])
def test_a_new_activation_or_format_is_not_taken_for_an_old_one(option, message):
    card = CARDS["sm_90"]
    launch = next(launch for launch in launches_of(card, CALLS["int4_decode"]) if launch.tiling)
    launch.options["V"] = dataclasses.replace(launch.variant, **{option: "new"})
    with pytest.raises(CompilationError) as raised:
        compile_for(card, launch)
    assert message in "".join(traceback.format_exception(raised.value))


def test_more_rows_than_32_bit_loops_can_count_are_declined():
    recorder = Recorder(CARDS["sm_90"])
    kernels, tokens = recorder.kernels, MOST_ROWS // 8 + 1
    ids, routes, rows = ints(tokens, 8), sorted_routes(tokens), blank(8 * tokens, 16)
    answers = [
        kernels.sort_routes(ids, None, 1, routes),
        kernels.sort_routes(ints(1, 8), None, tokens, routes),
        kernels.fused_permute(blank(tokens, 16), ids, None, routes, rows),
        kernels.grouped_gemm(rows, blank_weight("dense", 1, 16, 16), ints(1), None, False, rows),
        kernels.grouped_weight_grad(rows, rows, ints(1), blank(1, 16, 16)),
        run_local_experts(kernels, tokens, 8),
    ]
    assert answers == [NotImplemented] * len(answers)
    assert recorder.launches == []


@pytest.mark.parametrize(("setting", "expected"), [("ieee", False), ("tf32", True)])
def test_fp32_uses_tf32_only_if_torch_does(request, setting, expected):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = setting
    card = CARDS["sm_90"]
    launch = launches_of(card, CALLS["fp32_decode"])[1]
    assert bool(re.search(r"mma\S*\.tf32", compile_for(card, launch).asm["ptx"])) == expected
