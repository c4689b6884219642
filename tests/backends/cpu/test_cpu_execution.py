"""What is particular to running on a CPU: thread counts, token chunks, bounded scratch and failed allocations."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_hal
from moe_hal.backend.memory import allocating_with
from moe_hal.weights.formats import FORMATS


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def output_and_gradients(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    return [y, *torch.autograd.grad(y, [x, layer.experts.w13, layer.experts.w2], torch.ones_like(y))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_number_of_threads_gives_the_same_bits(dtype):
    """With 64, threads outnumber the column tiles, so the second pass divides the tokens too."""
    layer = moe_hal.MoE(200, 72, 6, 2, num_shared_experts=1, device="cpu", dtype=dtype)
    x = torch.randn(700, 200, dtype=dtype)
    torch.set_num_threads(1)
    expected = output_and_gradients(layer, x)
    for threads in (2, 3, 64):
        torch.set_num_threads(threads)
        assert all(map(torch.equal, output_and_gradients(layer, x), expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_tile_height_gives_the_same_bits(dtype):
    """Widths are whole vectors, so that few rows are streamed and more go through panels."""
    rows, weight = torch.randn(14, 640, dtype=dtype), torch.randn(1, 80, 640, dtype=dtype)
    for form in (weight, weight.mT.contiguous().mT, *(moe_hal.quantize(weight, f) for f in FORMATS[1:])):
        expected = moe_hal.grouped_gemm(rows, form, torch.tensor([14]), out_dtype=torch.float32)
        for count in range(1, 14):
            found = moe_hal.grouped_gemm(rows[:count], form, torch.tensor([count]), out_dtype=torch.float32)
            assert torch.equal(found, expected[:count])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize(("row_size", "weight_size"), [(1e37, 1e-4), (1e-36, 1e30)], ids=["huge", "tiny"])
def test_extreme_rows_are_right_and_change_no_other(row_size, weight_size, format, dtype):
    """Their sums leave fp32's range until they are scaled. Every third row is extreme, and the others are less so."""
    sizes = torch.tensor([row_size, row_size**0.1, 1]).repeat(5)[:, None]
    rows = (torch.rand(15, 640) * sizes).to(dtype)
    weight = moe_hal.quantize(torch.rand(1, 80, 640) * weight_size, format)
    together = moe_hal.grouped_gemm(rows, weight, torch.tensor([15]), out_dtype=torch.float32)
    expected = rows.double() @ weight.dequantize(torch.float64)[0].T
    torch.testing.assert_close(together.double(), expected, rtol=1e-5, atol=0)
    for row, found in zip(rows, together, strict=True):
        assert torch.equal(
            moe_hal.grouped_gemm(row[None], weight, torch.tensor([1]), out_dtype=torch.float32)[0], found
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("columns", "depth", "gap"), [(64, 8200, 0), (80, 131, 0), (64, 160, 3), (4200, 32, 0)])
@pytest.mark.parametrize("transposed", [False, True])
def test_streaming_long_odd_gapped_and_wide_weights(dtype, columns, depth, gap, transposed):
    rows, weight = torch.randn(14, depth, dtype=dtype), torch.randn(1, columns, depth + gap, dtype=dtype)[..., :depth]
    if transposed:
        weight = torch.randn(1, depth, columns + gap, dtype=dtype)[..., :columns].mT
    expected = moe_hal.grouped_gemm(rows, weight, torch.tensor([14]), out_dtype=torch.float32)
    torch.testing.assert_close(expected, (rows.double() @ weight[0].double().T).float(), atol=1e-3, rtol=0)
    for count in range(1, 14):
        found = moe_hal.grouped_gemm(rows[:count], weight, torch.tensor([count]), out_dtype=torch.float32)
        assert torch.equal(found, expected[:count])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("routes", [5, 40, 136])
def test_a_streamed_weight_gradient_ignores_what_the_scratch_held(dtype, routes):
    """Transposed rows that all go to one expert are streamed like a weight, with the routes as the depth."""

    def allocate_nans(shape, dtype, device):
        return torch.full((math.prod(shape) * dtype.itemsize,), 255, dtype=torch.uint8).view(dtype).view(shape)

    def gradient(rows, grad):
        weight = torch.zeros(1, grad.shape[1], 64, dtype=dtype, requires_grad=True)
        with allocating_with(allocate_nans):
            return torch.autograd.grad(moe_hal.grouped_gemm(rows, weight, torch.tensor([routes])), weight, grad)[0]

    rows = torch.randn(64, routes, dtype=dtype).T
    for columns in range(1, 14):
        grad = torch.randn(routes, columns, dtype=dtype)
        assert torch.equal(gradient(rows, grad), gradient(rows.contiguous(), grad))


def test_flushing_subnormals_reaches_every_thread():
    rows, weight = torch.full((512, 64), 1e-30), torch.full((1, 512, 64), 1e-12)
    torch.set_num_threads(2)
    assert moe_hal.grouped_gemm(rows, weight, torch.tensor([512])).count_nonzero() == 512 * 512
    assert torch.set_flush_denormal(True)
    try:
        flushed = moe_hal.grouped_gemm(rows, weight, torch.tensor([512]))
    finally:
        torch.set_flush_denormal(False)
    assert flushed.count_nonzero() == 0


def test_python_threads_may_call_at_once():
    layer = moe_hal.MoE(128, 64, 8, 2, device="cpu")
    inputs = [torch.randn(tokens, 128) for tokens in (1, 300, 17, 90) * 10]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: output_and_gradients(layer, x), inputs))
    for x, found in zip(inputs, results, strict=True):
        assert all(map(torch.equal, found, output_and_gradients(layer, x)))


def test_tokens_in_several_chunks_match_tokens_in_one():
    """A wide expert fills a chunk with 2,048 tokens. The pre-activation must still come out in one sorted order."""
    x, ids = torch.randn(2100, 8), torch.randint(-1, 3, (2100, 2))
    w13, w2, weights = torch.randn(3, 4096, 8), torch.randn(3, 8, 4096) / 64, torch.rand(2100, 2)

    def run(tokens):
        part = x[tokens].clone().requires_grad_()
        y = moe_hal.fused_experts(part, w13, w2, weights[tokens], ids[tokens], activation="relu2")
        return y, *torch.autograd.grad(y.sum(), part)

    for whole, *parts in zip(run(slice(None)), run(slice(0, 700)), run(slice(700, None)), strict=True):
        assert torch.equal(whole, torch.cat(parts))


class Asked(Exception):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threads", [2, 32])
def test_scratch_is_bounded_for_a_long_input(dtype, threads):
    """The Qwen3-30B-A3B layer at 32,768 tokens. The kernel says what it needs before it reads anything."""

    def allocate(shape, dtype, device):
        if dtype == torch.uint8:
            raise Asked(math.prod(shape))
        return torch.empty(shape, dtype=dtype)

    shapes = (32768, 2048), (128, 1536, 2048), (128, 2048, 768), (32768, 8)
    arguments = [torch.zeros(1, dtype=dtype).expand(shape) for shape in shapes]
    torch.set_num_threads(threads)
    with allocating_with(allocate), pytest.raises(Asked) as asked:
        moe_hal.fused_experts(*arguments, torch.zeros(32768, 8, dtype=torch.int32))
    assert asked.value.args[0] <= 256 * 2**20


def test_a_failed_allocation_is_an_error_and_the_next_call_works():
    layer, x = moe_hal.MoE(64, 32, 4, 2, device="cpu"), torch.randn(9, 64)
    expected = output_and_gradients(layer, x)
    allocations = []

    def allocate(shape, dtype, device):
        allocations.append(shape)
        return torch.empty((2**60,) if len(allocations) == failing else shape, dtype=dtype)

    failing = 0
    with allocating_with(allocate):
        output_and_gradients(layer, x)
        for failing in range(1, len(allocations) + 1):  # noqa: B007 (read by allocate)
            allocations.clear()
            with pytest.raises(RuntimeError, match=r"can't allocate memory|overflow"):
                output_and_gradients(layer, x)
    assert all(map(torch.equal, output_and_gradients(layer, x), expected))


def test_scratch_does_not_depend_on_how_rows_are_shared_among_experts():
    """The runs are deep enough to come in smaller row blocks when one expert has them all."""
    rows, weight = torch.randn(12_000, 8), torch.randn(4, 200, 8, requires_grad=True)

    def allocations(offsets):
        sizes = []

        def allocate(shape, dtype, device):
            sizes.append((tuple(shape), dtype))
            return torch.empty(shape, dtype=dtype, device=device)

        with allocating_with(allocate):
            [grad] = torch.autograd.grad(moe_hal.grouped_gemm(rows, weight, torch.tensor(offsets)).sum(), weight)
        sums = torch.stack([run.sum(0) for run in rows.double().tensor_split(offsets)[:-1]])
        torch.testing.assert_close(grad.double(), sums[:, None].expand_as(grad), rtol=0, atol=1e-3)
        return sizes

    first = allocations([1, 2, 3, 4])
    assert sum(dtype == torch.uint8 for _, dtype in first) == 2
    for offsets in ([0, 0, 0, 0], [3000, 6000, 9000, 12_000], [0, 11_200, 11_200, 12_000], [12_000] * 4):
        assert allocations(offsets) == first
