"""The check that a call must pass before it is timed."""

import dataclasses
import sys

import pytest

from moe_hal.backend import BackendSpec, reference
from moe_hal.backend.selection import temporary_backend
from moe_hal.bench.presets import Layer
from moe_hal.gpu_check.benchmark import CHECKS
from moe_hal.gpu_check.cells import Cell, Trial
from moe_hal.gpu_check.settings import Settings

SOUND = reference.KERNELS


def skipping_a_token(rows, slots, weights, out):
    before = out[1].clone()
    SOUND.combine_rows(rows, slots, weights, out)
    out[1] = before


def spoiling_a_token(rows, slots, weights, out):
    SOUND.combine_rows(rows, slots, weights, out)
    out[1] *= 2


def spoiling_an_expert(grad, rows, offsets, out):
    SOUND.grouped_weight_grad(grad, rows, offsets, out)
    out[1] *= 2


def check(cell, **own):
    kernels = dataclasses.replace(SOUND, **own)
    with temporary_backend(BackendSpec(name="card", contract_version=1, device_type="cpu", load=lambda: kernels)):
        Trial(Settings("card", None, Layer(32, 32, 4, 2), [cell.tokens]), cell).check()


def test_a_token_that_is_never_written_shows_even_outside_the_sample():
    check(Cell(1024))
    with pytest.raises(ValueError, match="not finite"):
        check(Cell(1024), combine_rows=skipping_a_token)


def test_every_token_of_a_small_batch_is_compared():
    with pytest.raises(ValueError, match="differ in the output"):
        check(Cell(64), combine_rows=spoiling_a_token)


def test_backward_is_held_to_the_gradients_of_the_weights():
    check(Cell(1024, backward=True))
    with pytest.raises(ValueError, match="differ in the gradient of w"):
        check(Cell(1024, backward=True), grouped_weight_grad=spoiling_an_expert)


def test_an_old_transformers_on_the_machine_does_not_fail_the_check(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setitem(sys.modules, "transformers.models.gpt_oss.modeling_gpt_oss", None)
    jobs = {}
    CHECKS.offer(Settings("reference", None, Layer(32, 32, 4, 2), [1], [], ["transformers"]), jobs.update)
    assert jobs["T=1 dense transformers"]()["outcome"] == "skipped"
