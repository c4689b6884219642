"""Plans, through Triton's real launcher, as a driver that executes nothing hears them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def ask():
    """Runs a function of stub_scenarios.py in the one process that loads the stub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[3] / "backends/cuda/stub")
        import stub_scenarios

        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), stub_scenarios.start) as process:
            yield lambda name, *arguments: process.submit(getattr(stub_scenarios, name), *arguments).result()


@pytest.mark.parametrize(
    ("tokens", "form", "training"), [(1, "dense", False), (8192, "dense", True), (8192, "fp8_by_fp8", False)]
)
def test_a_plan_hands_the_driver_the_same_bytes_as_triton_would(ask, tokens, form, training):
    replayed, usual = ask("experts_replayed_and_by_triton", tokens, form, training)
    assert len(usual) >= 4
    assert replayed == usual
    if training:
        assert any(len(parameter) == 128 for launch in usual for parameter in launch.parameters), "no TMA descriptor"


def test_a_decoding_step_is_six_launches_with_no_search_for_a_kernel(ask):
    names = [launch.name.removesuffix("_kernel") for launch in ask("a_second_decoding_step")]
    assert names == ["linear", "route", "sort", "gemm", "gemm", "combine"]


def test_each_call_takes_the_stream_that_is_current(ask):
    """This is also what lets a graph capture a call that was planned before."""
    assert [launch.stream for launch in ask("on_streams", [7, 9, 0])] == [7, 9, 0]


def test_kernels_load_and_launch_with_the_tensors_device_current(ask):
    launches, afterwards = ask("on_another_device")
    assert [(launch.loaded_on, launch.launched_on) for launch in launches] == [(1, 1), (1, 1)]
    assert afterwards == 0


def test_a_second_thread_waits_for_a_kernel_that_is_being_loaded(ask):
    first, second = ask("from_a_thread_that_arrives_while_the_kernel_loads")
    assert first.function == second.function


def test_a_profiler_hears_of_a_call_that_was_planned_before_it_listened(ask):
    before, hooked, names = ask("with_a_profilers_hook")
    assert names == ["linear_kernel"]
    assert hooked[:-1] == before[:-1]
    assert len(hooked.parameters) == len(before.parameters)
