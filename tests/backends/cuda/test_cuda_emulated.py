"""What the conformance suite's small cases leave out: every card's tilings, the long sort, and counts of launches."""

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from cuda_targets import BF16, CARDS, FP16, FP32, Recorder, every_tiling
from tiny_models import tiny_model, token_ids
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from moe_hal import Activation, Fp8Weight, MoE, align, combine, fused_experts, get_backend, grouped_gemm, permute
from moe_hal.backend import BackendSpec
from moe_hal.backend.selection import temporary_backend
from moe_hal.conformance.kit import compare, inputs, kernel_calls
from moe_hal.conformance.kit.quantized import FORMATS
from moe_hal.conformance.kit.subject import Subject
from moe_hal.errors import BackendUnavailableError
from moe_hal.integrations.transformers import register
from moe_hal_cuda import interpreter, tilings
from moe_hal_cuda.kernels.sorting import ONE_LAUNCH_ROUTES

DECODE, PREFILL = 5, 70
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


FORMS = {
    "dense": lambda weight: weight,
    "transposed": lambda weight: weight.mT.contiguous().mT,
    "sliced": lambda weight: torch.cat((weight, weight), 2)[:, :, : weight.shape[2]],
}


def test_every_tiling_of_every_card_gives_right_results(subject, recorder):
    check_experts(subject, DECODE, "dense", hidden=160, width=96)
    check_experts(subject, DECODE, "fp8", FP16, hidden=160, width=96)
    for tokens in (DECODE, PREFILL):
        check_experts(subject, tokens, "int4", FP32, hidden=96, width=32)
    for name in ("sm_80", "sm_90"):
        recorder.card = CARDS[name]
        check_experts(subject, PREFILL, "fp8", FP16, hidden=160, width=160)
    check_experts(subject, PREFILL, "dense")
    check_experts(subject, PREFILL, "dense", FP32, hidden=48, width=32)

    def shapes(found):
        return {tiling._replace(stages=0) for tiling in found if tiling}  # The interpreter has no pipeline.

    chosen = [tiling for card in CARDS.values() for tiling in every_tiling(card)]
    assert shapes(launch.tiling for launch in recorder.launches) == shapes(chosen)


@pytest.mark.parametrize(
    ("form", "activation", "read_as"),
    [
        ("dense", "relu2", "tma"),
        ("transposed", "gelu", "tma_transposed"),
        ("transposed", "gpt_oss", "tma_transposed"),
        ("sliced", "gelu_interleaved", "strided"),
        ("int4", "silu", "int4"),
        ("mxfp4", "gpt_oss", "mxfp4"),
    ],
)
def test_prefill_in_every_form(subject, recorder, form, activation, read_as):
    check_experts(subject, PREFILL, form, activation=activation, operator=kernel_calls.fused_experts)
    gemms = [launch for launch in recorder.launches if launch.tiling]
    assert {(launch.options["FORM"], launch.tiling.rows) for launch in gemms} == {(read_as, tilings.PREFILL_ROWS)}


@pytest.mark.parametrize("form", ["dense", *FORMATS])
def test_backward_at_prefill_sizes(subject, form):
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


def test_the_interpreter_refuses_a_grid_that_a_gpu_would(recorder):
    with pytest.raises(RuntimeError, match="refuse the grid"):
        recorder.runner.launch(interpreter._arithmetic_kernel, (1, 65_536))
