"""What the conformance suite's small cases leave out: every card's tilings, the long sort, and counts of launches."""

import random
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from cuda_targets import BF16, CARDS, FP16, FP32, Recorder
from tiny_models import tiny_model, token_ids
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from moe_hal import Activation, Fp8Weight, MoE, align, combine, fused_experts, get_backend, grouped_gemm, permute
from moe_hal.backend import BackendSpec
from moe_hal.backend.selection import temporary_backend
from moe_hal.conformance.kit import compare, elementwise, inputs, kernel_calls, probes
from moe_hal.conformance.kit.bounds import assert_same_bits
from moe_hal.conformance.kit.quantized import FORMATS, fp8
from moe_hal.conformance.kit.subject import Subject
from moe_hal.errors import BackendUnavailableError
from moe_hal.integrations.transformers import register
from moe_hal_cuda import interpreter, tilings
from moe_hal_cuda.kernels.sorting import ONE_LAUNCH_ROUTES

DECODE, PREFILL = 5, 20
ACTIVATIONS = {"gpt_oss": Activation("gpt_oss", 1.5, True), "gelu_interleaved": Activation("gelu", interleaved=True)}


@pytest.fixture
def card(request):
    return CARDS[getattr(request, "param", "sm_90")]


@pytest.fixture
def recorder(card):
    return Recorder(card, interpreter.Interpreter(card))


@pytest.fixture
def subject(recorder):
    """The kernels as `card` would tile them, with the suite's dirty and fenced memory."""
    torch.manual_seed(0)
    spec = BackendSpec(name="recorded", contract_version=1, device_type="cpu", load=lambda: recorder.kernels)
    with temporary_backend(spec):
        subject = Subject(spec.name, get_backend(spec.name), lambda call: None)
        subject.repeats = False
        yield subject


def names(recorder):
    return [launch.name.removesuffix("_kernel") for launch in recorder.launches]


def check_experts(subject, tokens, form, dtype=BF16, hidden=288, width=160, activation="silu", operator=fused_experts):
    """The default widths end in a part of a tile, after a whole one."""
    options = {"activation": ACTIVATIONS.get(activation) or Activation(activation), "biases": True, "dropped": 0.1}
    arguments = inputs.experts_arguments(tokens, 2, 2, hidden, width, dtype, **options)
    for name in ("w13", "w2"):
        weight = arguments[name]
        arguments[name] = FORMATS[form](*weight.shape) if form in FORMATS else FORMS[form](weight)
    compare.by_rows(subject, operator, **arguments)


def tilings_of(recorder):
    return [launch.tiling for launch in recorder.launches if launch.tiling]


@pytest.fixture
def tall():
    """Prefill's tiles, for fewer rows than the rule would ask."""
    with tilings.forced("rows=128"):
        yield


FORMS = {
    "dense": lambda weight: weight,
    "transposed": lambda weight: weight.mT.contiguous().mT,
    "sliced": lambda weight: torch.cat((weight, weight), 2)[:, :, : weight.shape[2]],
}


@pytest.mark.parametrize("rows", tilings.TILE_ROWS)
def test_every_height_of_tile_gives_right_results(subject, recorder, rows):
    """The rows fill more than half a tile. Runs of several tiles are in the suite."""
    tokens = rows * 5 // 8
    with tilings.forced(f"rows={rows}"):
        check_experts(subject, tokens, "dense", hidden=80, width=80)
        check_experts(subject, tokens, "fp8", FP16, hidden=160, width=32)
        check_experts(subject, tokens, "int4", FP32, hidden=32, width=32)
    assert {tiling.rows for tiling in tilings_of(recorder)} == {rows}


@pytest.mark.parametrize("card", ["sm_80"], indirect=True)
@pytest.mark.parametrize("rows", [64, 128])
def test_tall_tiles_on_a_card_with_no_tma(subject, recorder, rows):
    with tilings.forced(f"rows={rows}"):
        check_experts(subject, PREFILL, "fp8", FP16, hidden=160, width=160)
    assert {(tiling.rows, tiling.depth, tiling.persistent) for tiling in tilings_of(recorder)} == {(rows, 64, False)}


def test_a_persistent_program_takes_tile_after_tile(subject, recorder):
    recorder.card = recorder.card._replace(multiprocessors=3)
    compare.as_sums(subject, grouped_gemm, **inputs.gemm_arguments([400, 0, 130, 1], 272, 80, BF16, tail=30))
    assert (recorder.launches[-1].grid, recorder.launches[-1].tiling.persistent) == ((3,), True)


def test_both_gemms_of_the_experts_split_their_depth(subject, recorder):
    """They share their counters. The last part is short, and the first GEMM's pre-activation has a tail to zero."""
    with tilings.forced("splits=2"):
        check_experts(subject, 12, "dense", hidden=272, width=144, operator=kernel_calls.fused_experts)
    assert [tiling.splits for tiling in tilings_of(recorder)] == [2, 2]


def test_a_split_sum_has_the_same_bits_whichever_program_comes_last(subject, recorder, monkeypatch):
    arguments = inputs.gemm_arguments([3, 1], 16, 2048, BF16, tail=1)
    compare.as_sums(subject, grouped_gemm, **arguments)
    arguments["out_dtype"] = FP32
    expected = subject.run(grouped_gemm, **arguments)
    assert tilings_of(recorder)[-1].splits == 4
    draws = random.Random(0)
    monkeypatch.setattr(interpreter, "reversed", lambda programs: draws.sample(programs, len(programs)), raising=False)
    for _ in range(2):
        assert_same_bits(subject.run(grouped_gemm, **arguments), expected, "two orders of programs")


FP8_FORMS = {
    "blocks": partial(fp8, block=(128, 128)),
    "blocks_in_parts": partial(fp8, block=(128, 128), parts=2),
    "row_groups": partial(fp8, block=(1, 256), scale_dtype=BF16),
    "rows": partial(fp8, grid=(-1, 1)),
    "halves": partial(fp8, grid=(2,)),
}


@pytest.mark.parametrize(
    ("form", "alternative", "activation", "dtype", "rounding_launches"),
    [
        ("blocks_in_parts", "splits=2", "silu", BF16, 0),
        ("halves", "rule", "silu", FP32, 2),
        ("row_groups", "rows=32", "gpt_oss", FP16, 2),
        ("blocks", "rows=64", "silu", BF16, 2),
        ("blocks_in_parts", "rows=128", "silu", BF16, 2),
        ("rows", "rows=128", "silu", BF16, 2),
    ],
)
def test_fp8_weights_meet_fp8_rows(subject, recorder, form, alternative, activation, dtype, rounding_launches):
    """Each row of a weight has one value, so that a wrong scale cannot hide in the bound."""
    kind = ACTIVATIONS.get(activation) or Activation(activation)
    w13, w2 = (probes.picking(FP8_FORMS[form](2, *shape)) for shape in ((288, 272), (272, 144)))
    sizes = torch.exp2(torch.arange(3)[:, None] - 2.0 * (torch.arange(272) // 128))  # Each group has its own scale.
    x, weights = (inputs.normal(2, 3, 272) * sizes).to(dtype), torch.rand(6, 2) + 0.1
    with tilings.forced(alternative):
        elementwise.check_experts(subject, x, w13, w2, weights, kind, keeps=True, quantize_activations=True)
    assert [launch.variant.multiplies_fp8 for launch in recorder.launches if launch.variant] == [True, True]
    assert names(recorder).count("round") == rounding_launches


@pytest.mark.parametrize("alternative", ["rule", "rows=64"])
@pytest.mark.parametrize("form", ["blocks", "rows"])
def test_fp8_rows_of_every_size(subject, form, alternative):
    """From the least normal number to the largest, with peaks on both sides of the step to the next scale."""
    sizes = torch.tensor([0, 2.0**-126, 2.0**-100, 448, 450, 2.0**100, 2.0**127, torch.inf, torch.nan])
    rows = (sizes[:, None] * torch.linspace(-0.5, 1, 256)).to(BF16)[None]
    rows[0, -2:, :-1] = 1
    weight = probes.picking(FP8_FORMS[form](1, 16, 256))
    with tilings.forced(alternative):
        sums = elementwise.run_gemm(subject, rows, weight, quantize_activations=True)
    elementwise.check_sums(sums[:, :-2], rows[:, :-2], weight, quantize_activations=True)
    assert sums[0, -2:].isnan().all()


@pytest.mark.parametrize(("card", "block"), [("sm_80", 128), ("sm_90", 32)], indirect=["card"])
def test_rows_stay_floats_where_fp8_would_gain_nothing(subject, card, block):
    arguments = {"rows": inputs.normal(3, 256, dtype=BF16), "weight": fp8(1, 16, 256, block=(1, block))}
    run = partial(subject.run, grouped_gemm, **arguments, offsets=inputs.ints([3]))
    assert_same_bits(run(quantize_activations=True), run(), "calls with quantize_activations and without")


@pytest.mark.parametrize(
    ("form", "activation", "read_as"),
    [
        ("dense", "relu2", "tma"),
        ("dense", "gelu", "tma"),
        ("transposed", "gpt_oss", "tma_transposed"),
        ("sliced", "silu", "pointers"),
        ("int4", "silu", "tma"),
        ("mxfp4", "gpt_oss", "tma"),
        ("int8", "gelu_interleaved", "tma"),
        ("nvfp4", "silu", "tma"),
    ],
)
def test_prefill_in_every_form(subject, recorder, tall, form, activation, read_as):
    check_experts(subject, PREFILL, form, activation=activation, operator=kernel_calls.fused_experts)
    gemms = [launch for launch in recorder.launches if launch.tiling]
    assert {(launch.variant.weights_by, launch.tiling.persistent) for launch in gemms} == {
        (read_as, read_as != "pointers")
    }


@pytest.mark.parametrize("form", ["dense", *FORMATS])
def test_backward_at_prefill_sizes(subject, tall, form):
    sizes = [130, 0, 9]
    weight = FORMATS[form](3, 80, 288) if form in FORMATS else inputs.matrices(3, 80, 288, BF16)
    grad, offsets = inputs.run_rows(sizes, 80, BF16, tail=140), inputs.offsets_of(sizes)
    compare.by_rows(subject, kernel_calls.untransposed_gemm, rows=grad, weight=weight, offsets=offsets)


@pytest.mark.parametrize("card", ["sm_80", "sm_90"], indirect=True)
def test_weight_gradient_in_wide_tiles(subject, card):
    sizes = [130, 0, 9]
    grad, rows = (inputs.run_rows(sizes, width, BF16, tail=2) for width in (144, 272))
    compare.as_sums(subject, kernel_calls.grouped_weight_grad, grad=grad, rows=rows, offsets=inputs.offsets_of(sizes))


def test_more_row_tiles_and_experts_than_one_pass_takes(subject):
    """Past a band of row tiles, past one program of the schedule, and past its 256 experts."""
    sizes = [200] + [0] * 298 + [90, 1]
    compare.as_sums(subject, grouped_gemm, **inputs.gemm_arguments(sizes, 80, 16, BF16, tail=20))


@pytest.mark.parametrize("card", ["sm_80"], indirect=True)
def test_every_fp8_code_on_a_card_that_cannot_convert_them(subject, card):
    codes = torch.arange(256, dtype=torch.uint8).view(1, 256, 1).view(torch.float8_e4m3fn)
    arguments = {"rows": torch.ones(1, 1), "weight": Fp8Weight(codes, torch.ones(1)), "offsets": inputs.ints([1])}
    assert_close(subject.run(grouped_gemm, **arguments), codes.float().view(1, 256), rtol=0, atol=0, equal_nan=True)


def test_sorting_many_routes(subject, recorder):
    """Enough for more spans than are added at once, and for a second pass over the experts."""
    ids = inputs.routed_ids(1100, 300, 8, dropped=0.05)
    compare.exactly(subject, align, ids=ids, num_experts=300, block_size=24, expert_map=inputs.scattered_map(300, 280))
    assert names(recorder) == ["count", "sort"]


@pytest.mark.parametrize(
    ("routes", "launches"), [(8, ["sort"]), (ONE_LAUNCH_ROUTES + 8, ["count", "sort", "gather"])], ids=["few", "many"]
)
def test_launches_of_permute(subject, recorder, routes, launches):
    x, ids = inputs.normal(routes // 8, 40, dtype=BF16), inputs.routed_ids(routes // 8, 128, 8, dropped=0.1)
    compare.exactly(subject, permute, x=x, ids=ids, num_experts=128)
    assert names(recorder) == launches


def test_summing_runs_needs_no_tensor_cores(subject, recorder):
    arguments = {"rows": inputs.normal(6, 1030), "slots": torch.randperm(6)[:, None]}
    compare.exactly(subject, compare.gradients(combine, "rows"), **arguments, upstream=arguments["rows"])
    assert names(recorder)[-2:] == ["check_offsets", "sum_runs"]


class TorchLaunches(TorchDispatchMode):
    """Adds to `log` each of torch's own ops that would launch a kernel or wait for one, inside moe_hal's ops too."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moe_hal":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten.empty.memory_format:
            self.log.append(str(op))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("tokens", "form"), [(1, "dense"), (1, "int4"), (64, "dense")])
def test_a_decoding_step_takes_six_launches(subject, recorder, tokens, form):
    layer = MoE(32, 32, 16, 2, device=subject.name, dtype=BF16).eval()
    if form != "dense":
        layer.experts.quantize(form, group_size=32)
    x, log = inputs.normal(tokens, 32, dtype=BF16), []
    recorder.runner.launch = lambda kernel, *_, **__: log.append(kernel.fn.__name__.removesuffix("_kernel"))
    with torch.no_grad(), TorchLaunches(log):
        layer(x)
    assert log == ["linear", "route", "sort", "gemm", "gemm", "combine"]


def test_a_tiny_qwen3_moe_matches_eager(monkeypatch):
    monkeypatch.setenv("MOE_HAL_EMULATE", "1")
    register("cuda")
    calls = []
    with torch.no_grad(), get_backend("cuda").dispatcher.observed_by(lambda name, _, own: calls.append((name, own))):
        logits = tiny_model("qwen3_moe", "moe_hal")(token_ids()).logits
    assert_close(logits, tiny_model("qwen3_moe")(token_ids()).logits, rtol=1e-4, atol=2e-5)
    assert calls == [("fused_experts", True)] * 2


def test_the_self_check_notices_an_unmended_interpreter(monkeypatch):
    monkeypatch.delattr(interpreter._Mended, "create_dot")
    with pytest.raises(BackendUnavailableError, match="wrong bf16 or FP8"):
        interpreter.Interpreter()


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_the_self_check_passes_where_new_tensors_have_no_values(mode):
    interpreter._fp8_values.cache_clear()
    with mode():
        assert interpreter.Interpreter().card == CARDS["sm_90"]


def test_interpreting_leaves_triton_as_it_was_even_after_an_error(subject):
    before = dict(vars(tl)), dict(vars(tl.tensor))
    subject.rejects(align, "ids", ids=inputs.ints([[9]]), num_experts=4, block_size=4)
    assert (dict(vars(tl)), dict(vars(tl.tensor))) == before
    assert tl.static_assert in triton.compiler.code_generator.CodeGenerator.statically_implemented_functions


def test_the_interpreter_refuses_a_grid_that_a_gpu_would(recorder):
    with pytest.raises(RuntimeError, match="refuse the grid"):
        recorder.runner.launch(interpreter._arithmetic_kernel, (1, 65_536))
