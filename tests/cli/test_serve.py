"""`moe-hal serve`: transformers' own server, on loopback, with models in processes of their own."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
from http.client import HTTPConnection

import pytest
import torch
from quantized_checkpoints import sizes, write_checkpoint
from tiny_models import needs_the_pinned_transformers, tiny_model, tiny_tokenizer, token_ids
from typer.testing import CliRunner

from moe_hal import get_backend
from moe_hal.cli import app
from moe_hal.integrations.transformers import expert_bytes, quantize_experts
from moe_hal.integrations.transformers.host_experts import count_on_cpu

# The reference's kernels, with a note of the weights that each GEMM reads.
WITNESS = """
import dataclasses, pathlib
from moe_hal.backend import BackendSpec, hookimpl
from moe_hal.backend.reference import KERNELS

def grouped_gemm(rows, weight, *rest):
    (pathlib.Path(__file__).parent / "served" / f"{weight.format} {len(weight.data)}").touch()
    return KERNELS.grouped_gemm(rows, weight, *rest)

@hookimpl
def moe_hal_backend():
    kernels = dataclasses.replace(KERNELS, grouped_gemm=grouped_gemm)
    return BackendSpec(name="witness", contract_version=1, device_type=None, load=lambda: kernels)
"""


@pytest.fixture(autouse=True)
def _has_the_server():
    needs_the_pinned_transformers()


@pytest.fixture
def server(write_plugin, tmp_path):
    """Gives its port."""
    write_plugin("witness", WITNESS)
    (tmp_path / "served").mkdir()
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "moe_hal", "serve", "--backend", "witness", "--host", "127.0.0.1", "--port", "0"]
    log = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **log) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line)
                if started := re.search(r"running on http://127\.0\.0\.1:(\d+)", line):
                    yield int(started[1])
                    return
            pytest.fail("".join(lines))
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def ask(port, folder):
    request = {"model": str(folder), "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request(
        "POST", "/v1/chat/completions", json.dumps(request | {"temperature": 0}), {"Content-Type": "application/json"}
    )
    answer = json.load(connection.getresponse())
    connection.close()
    assert "choices" in answer, answer
    return answer["choices"][0]["message"]["content"]


def test_our_kernels_answer_a_request_for_a_folder_that_we_quantised(server, tmp_path):
    opening = "<|im_start|>assistant\n"  # The server looks for it before a Qwen model's answer.
    model = quantize_experts(tiny_model("qwen3_moe", **sizes("qwen3_moe")), "int4", progress=False)
    tokenizer = tiny_tokenizer("{{ messages[0].content }}" + opening + "\n")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    ids = torch.tensor([tokenizer("Hello" + opening).input_ids])
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :])
    assert ask(server, tmp_path / "model").strip() == expected.strip()
    assert (tmp_path / "served" / "int4 8").exists()


def test_the_loader_serves_floats_and_another_librarys_codes(tmp_path):
    """As a model's process would, which takes ten seconds to start."""
    from moe_hal.integrations.transformers.serving import Loader, ModelLoader, Options

    codes, floats = write_checkpoint(tmp_path, "qwen3_moe", "gptq")
    for folder, format, on_cpu in [(floats, "float32", 0), (codes, "int4", 1)]:
        loader = pickle.loads(pickle.dumps(Loader(ModelLoader("cpu"), Options(cpu_experts=on_cpu))))
        model, _ = loader.load_model_and_processor(f"{folder}@main")
        kernels = []
        with get_backend("cpu").dispatcher.observed_by(lambda name, *_, kernels=kernels: kernels.append(name)):
            model(token_ids())
        assert kernels.count("fused_experts") == 2
        assert (list(expert_bytes(model)), count_on_cpu(model)) == ([format], (on_cpu, 2))


def test_a_models_own_code_is_refused():
    result = CliRunner().invoke(app, ["serve", "--trust-remote-code", "--host", "127.0.0.1", "--port", "0"])
    assert (result.exit_code, result.stderr.strip()[-30:]) == (1, " leave --trust-remote-code out")
