"""moe_hal installed from its wheel, away from the checkout, with the plugin that docs/writing-a-backend.md builds."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from tiny_models import save_tiny_model

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "plugin"
PAGE = (ROOT / "docs" / "writing-a-backend.md").read_text(encoding="utf-8")
PAGE_FILES = dict(re.findall(r"^`([^`\n]+)`:\n\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
PAGE_COMMANDS = re.findall(r"^\$ (.+)", PAGE, re.MULTILINE)

# A vendor's folder has a pytest set-up of its own, which must not reach the suite.
VENDOR_FILES = {
    "pytest.ini": "[pytest]\naddopts = --collect-only\npython_files = check_*.py\n",
    "conftest.py": "raise RuntimeError('this conftest is not for the suite')\n",
}
# Pip reads the second as the value of "build isolation".
VARIABLES = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTEST_ADDOPTS": "-k nothing", "HF_HUB_OFFLINE": "1"}


class Scratch:
    """It borrows torch and the other libraries from the current environment, but not its editable moe_hal."""

    def __init__(self, root):
        self.environment, self.folder = root / "environment", root / "vendor"
        self.folder.mkdir()
        venv.create(self.environment, symlinks=True)
        (site_packages,) = self.environment.glob("lib/python*/site-packages")
        (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

        # Building writes into the source tree, so it gets a copy.
        source = root / "source"
        for name in ("moe_hal", "moe_hal_vllm", "backends"):
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        self.run("pip", "install", "--no-deps", "--ignore-installed", source)

    def run(self, program, *arguments):
        command = ["python", "-m", "pip"] if program == "pip" else [program]
        finished = subprocess.run(
            [self.environment / "bin" / command[0], *command[1:], *arguments],
            cwd=self.folder,
            env=os.environ | VARIABLES,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert finished.returncode == 0, finished.stdout
        return finished.stdout

    def files(self):
        return {*self.environment.rglob("*"), *self.folder.rglob("*")}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """With the page's files written, and its first command, which installs them, run."""
    scratch = Scratch(tmp_path_factory.mktemp("scratch"))
    for name, text in (PAGE_FILES | VENDOR_FILES).items():
        (scratch.folder / name).parent.mkdir(exist_ok=True)
        (scratch.folder / name).write_text(text, encoding="utf-8")
    scratch.run(*shlex.split(PAGE_COMMANDS[0]))
    return scratch


def test_the_page_shows_the_example_package_and_it_is_short():
    for name in ("pyproject.toml", "moe_hal_example.py"):
        assert PAGE_FILES[f"my-backend/{name}"] == (EXAMPLE / name).read_text(encoding="utf-8")
    assert len(PAGE_FILES["my-backend/moe_hal_example.py"].splitlines()) < 60


def test_the_pages_commands_work_and_leave_no_files(scratch):
    before = scratch.files()
    info, conform, script = (scratch.run(*shlex.split(command)) for command in PAGE_COMMANDS[1:])
    assert re.search(r"(?s)example \(from moe-hal-example\): available.*own kernels +combine_rows", info)
    assert re.search(r"combine_rows( +pass \d+){3}", conform)
    assert re.search(r"grouped_gemm( +stand-in){3}", conform)
    assert "torch.Size([8, 64, 32])" in script
    assert scratch.files() == before


def test_the_name_works_in_operators_and_transformers(scratch, tmp_path):
    save_tiny_model(tmp_path)
    script = """
import sys, torch, moe_hal
from transformers import AutoModelForCausalLM
from moe_hal.integrations.transformers import register

assert moe_hal.__file__.startswith(sys.prefix)
assert moe_hal.combine(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 1]]), device="example").item() == 3
register(device="example")
model, tokens = AutoModelForCausalLM.from_pretrained(sys.argv[1], experts_implementation="eager"), torch.arange(9)[None]
expected, own = model(tokens).logits, set()
model.set_experts_implementation("moe_hal")
with moe_hal.get_backend("example").dispatcher.observed_by(lambda name, _, taken: taken and own.add(name)):
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
print(*own)
"""
    assert scratch.run("python", "-c", script, tmp_path).splitlines()[-1] == "combine_rows"


def test_the_name_works_in_generate(scratch, tmp_path):
    save_tiny_model(tmp_path)
    options = ["--model", tmp_path, "--prompt", "Hi", "--max-new-tokens", "2"]
    assert "example (embedding_bag; the reference stood in" in scratch.run(
        "moe-hal", "generate", "--device", "example", *options
    )


def test_the_name_works_in_bench(scratch):
    options = ["--preset", "32,16,4,2", "--tokens", "2", "--seconds", "0"]
    assert "example (embedding_bag" in scratch.run("moe-hal", "bench", "--device", "example", *options)


def test_the_wheel_holds_every_backend_s_sources(scratch):
    (site_packages,) = scratch.environment.glob("lib/python*/site-packages")
    for package in (ROOT / "moe_hal", *ROOT.glob("backends/*/moe_hal_*")):
        files = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        assert [path for path in files if not (site_packages / path.relative_to(package.parent)).exists()] == []


def test_the_cpu_backend_works_from_the_wheel(scratch, tmp_path):
    save_tiny_model(tmp_path)
    assert "backend: cpu" in scratch.run(
        "moe-hal", "generate", "--model", tmp_path, "--prompt", "Hi", "--max-new-tokens", "2"
    )
    assert "PASS" in scratch.run("moe-hal", "conform", "--device", "cpu", "--size", "small", "-k", "test_experts")
