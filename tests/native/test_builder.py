"""The native builder: its cache, its lock, and what happens when things go wrong."""

import ctypes
import dataclasses
import os
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from moe_hal import BackendUnavailableError
from moe_hal.native import Recipe, build, builder

SOURCE = '#include "answer.h"\nextern "C" int answer() { return ANSWER + EXTRA; }\n'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_HAL_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def recipe(tmp_path, cache):
    directory = tmp_path / "source; $HOME"
    directory.mkdir()
    (directory / "answer.cpp").write_text(SOURCE)
    (directory / "answer.h").write_text("#define ANSWER 40\n")
    return Recipe(name="toy", directory=directory, compiler=("c++",), flags=("-fPIC", "-DEXTRA=2"), remedy="get one")


def answer(path):
    return ctypes.CDLL(str(path)).answer()


def wrapped_compiler(tmp_path, recipe, before):
    """The real compiler behind a script, which first runs `before` whenever it is asked to compile."""
    script = tmp_path / "wrapped-c++"
    script.write_text(f'#!/bin/sh\ncase " $* " in *" -c "*) {before};; esac\nexec c++ "$@"\n')
    script.chmod(0o755)
    return dataclasses.replace(recipe, compiler=(str(script),))


def build_in_process(recipe):
    program = f"from pathlib import PosixPath; from moe_hal.native import *; print(build({recipe!r}))"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_builds_once_and_says_so(recipe, capsys):
    library = build(recipe)
    assert answer(library) == 42
    assert "compiling the toy kernels" in capsys.readouterr().err
    assert build(recipe) == library
    assert capsys.readouterr().err == ""


def test_a_changed_header_or_flag_builds_again(recipe):
    build(recipe)
    assert answer(build(dataclasses.replace(recipe, flags=("-fPIC", "-DEXTRA=3")))) == 43
    (recipe.directory / "answer.h").write_text("#define ANSWER 50\n")
    assert answer(build(recipe)) == 52


def test_only_the_shared_headers_that_it_reaches_count(recipe, tmp_path, monkeypatch):
    shared = tmp_path / "include/moe_hal"
    shared.mkdir(parents=True)
    monkeypatch.setattr(builder, "INCLUDE_DIRECTORY", shared.parent)
    (recipe.directory / "answer.h").write_text('#include "moe_hal/outer.h"\n')
    (shared / "outer.h").write_text('#include "moe_hal/inner.h"\n')
    (shared / "inner.h").write_text("#define ANSWER 40\n")
    library = build(recipe)
    (shared / "unused.h").write_text("#error\n")
    assert build(recipe) == library
    (shared / "inner.h").write_text("#define ANSWER 50\n")
    assert answer(build(recipe)) == 52


def test_flags_in_the_compiler_command_count(recipe):
    recipe = dataclasses.replace(recipe, flags=("-fPIC",))
    assert [answer(build(dataclasses.replace(recipe, compiler=("c++", f"-DEXTRA={n}")))) for n in (1, 2)] == [41, 42]


@pytest.mark.parametrize("name, other", [("machine", "riscv64"), ("libc_ver", ("glibc", "9.9"))])
def test_another_platform_never_gets_this_one_s_library(recipe, monkeypatch, name, other):
    build(recipe)
    monkeypatch.setattr(platform, name, lambda: other)
    with pytest.raises(BackendUnavailableError, match="was not found"):
        build(dataclasses.replace(recipe, compiler=("no-such-compiler",)))


def test_a_built_library_needs_no_compiler(recipe):
    missing = dataclasses.replace(recipe, compiler=("no-such-compiler",))
    with pytest.raises(BackendUnavailableError, match="'no-such-compiler' was not found; get one"):
        build(missing)
    assert build(recipe) == build(missing)


def test_a_failed_build_shows_the_compiler_s_words_and_leaves_nothing(recipe, cache):
    (recipe.directory / "answer.h").write_text("#error out of cheese\n")
    with pytest.raises(BackendUnavailableError, match=r"(?s)get one.*out of cheese"):
        build(recipe)
    assert {path.name for path in cache.glob("*/*")} <= {"lock"}


@pytest.mark.parametrize("keep", [0, 1000])
def test_a_damaged_library_is_built_again(recipe, keep):
    library = build(recipe)
    library.write_bytes(library.read_bytes()[:keep])
    assert answer(build(recipe)) == 42


def test_a_cache_that_cannot_be_written_is_bypassed(recipe, cache, capsys):
    cache.write_text("a file, since permissions would not stop root")
    assert answer(build(recipe)) == 42
    assert "set MOE_HAL_CACHE" in capsys.readouterr().err


def test_a_read_only_cache_serves_what_it_holds(recipe, cache, capsys):
    """Permissions would not stop root, so this also checks that nothing was written."""
    library = build(recipe)
    (library.parent / "lock").unlink()
    written = {path: path.stat().st_mtime_ns for path in cache.rglob("*")}
    for path in (cache, *written):
        path.chmod(0o555)
    capsys.readouterr()
    assert build(recipe) == library
    assert capsys.readouterr().err == ""
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*")} == written


def test_processes_that_build_together_compile_once(recipe, tmp_path):
    log = tmp_path / "log"
    slow = wrapped_compiler(tmp_path, recipe, f"echo compiled >> '{log}'; sleep 1")
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(build_in_process, [slow] * 3))
    assert {run.stdout for run in runs} == {f"{build(slow)}\n"}
    assert log.read_text() == "compiled\n"


def test_a_killed_build_does_not_block_or_litter_the_next(recipe, tmp_path, cache):
    killed = build_in_process(wrapped_compiler(tmp_path, recipe, "kill -9 $PPID; exit 1"))
    assert killed.returncode == -signal.SIGKILL
    assert list(cache.glob("*/building-*"))
    assert answer(build(recipe)) == 42
    assert not list(cache.glob("*/building-*"))


def test_with_no_compiler_one_warning_names_the_remedy_and_the_reference_runs(cache):
    program = """
import torch, moe_hal
for _ in range(2):
    print(moe_hal.route(torch.tensor([[0.0, 2.0, 1.0]]), 2).ids.tolist(), moe_hal.MoE(8, 8, 4, 2)(torch.ones(8)).shape)
moe_hal.get_backend("cpu")
"""
    environment = {**os.environ, "CXX": "no-such-compiler"}
    run = subprocess.run(
        [sys.executable, "-W", "always", "-c", program], env=environment, capture_output=True, text=True
    )
    assert run.stdout == "[[1, 2]] torch.Size([8])\n" * 2
    (warning,) = [line for line in run.stderr.splitlines() if "RuntimeWarning: moe_hal" in line]
    assert "reference" in warning and "install g++" in warning
    assert "BackendUnavailableError: backend 'cpu' is unavailable" in run.stderr.splitlines()[-1]
