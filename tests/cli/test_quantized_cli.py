"""`moe-hal generate` with quantised experts, and `moe-hal evaluate`."""

import copy
from unittest import mock

import pytest
import torch
from adapters import adapted
from quantized_checkpoints import sizes, write_checkpoint
from tiny_models import save_tiny_model, tiny_tokenizer
from typer.testing import CliRunner

from moe_hal import get_backend
from moe_hal.cli import app
from moe_hal.cli import evaluate as command
from moe_hal.integrations.transformers.perplexity import perplexity

PROSE = "The light of the sun is made of rays that bend unequally, and so a prism spreads it into colours. " * 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "prose.txt").write_text(PROSE)
    return folder, save_tiny_model(folder, **sizes("qwen3_moe"), hidden_size=64)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def generate(model, *options):
    return run("generate", "--model", model, "--prompt", "Hello", "--max-new-tokens", 8, *options)


def evaluate(folder, *options, text="prose.txt"):
    return run("evaluate", "--model", folder, "--text", folder / text, *options)


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ((), "float32, 1.1 MiB"),
        (("--quantize", "fp8"), "fp8, 0.3 MiB"),
        (("--quantize", "int4", "--group-size", -1, "--zero-points"), "int4, 0.2 MiB"),
        (("--quantize", "mxfp4"), "mxfp4, 0.1 MiB"),
    ],
)
def test_generate_quantizes(saved, options, line):
    result = generate(saved[0], *options)
    assert result.exit_code == 0
    assert f"experts: {line}" in result.stdout


@pytest.mark.parametrize(
    ("family", "layout", "format"), [("qwen3_moe", "block-fp8", "fp8"), ("gpt_oss", "mxfp4", "mxfp4")]
)
def test_generate_runs_a_quantized_checkpoint_as_it_is(family, layout, format, tmp_path):
    folder, twin = write_checkpoint(tmp_path, family, layout)
    answer, _, report = generate(folder).stdout.partition("prefill:")
    assert f"experts: {format}," in report
    assert answer == generate(twin).stdout.partition("prefill:")[0]
    assert "quantised already" in generate(folder, "--quantize", "int4").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--group-size", 64), "need --quantize"),
        (("--quantize-activations",), "applies to quantised experts; add --quantize"),
        (("--quantize", "int4", "--group-size", 64), "down_proj: group_size must be 32 or -1"),
        (("--quantize", "mxfp4", "--zero-points"), "only int4 has zero points"),
    ],
)
def test_generate_refuses_bad_options_before_reading_weights(saved, options, message, tmp_path):
    saved[1].config.save_pretrained(tmp_path)
    result = generate(tmp_path, *options)
    assert result.exit_code == 1
    assert message in result.stderr


def test_evaluate_reports_each_format(saved):
    folder, model = saved
    result = evaluate(folder, "--tokens", 100)
    rows = [line.split() for line in result.stdout.splitlines()[-6:]]
    assert [row[0] for row in rows] == ["float32", "fp8", "int8", "int4", "mxfp4", "nvfp4"]
    assert [row[-3] for row in rows] == ["1.1", "0.3", "0.3", "0.2", "0.1", "0.2"]
    ids = tiny_tokenizer()(PROSE, return_tensors="pt").input_ids[:, :100]
    original = model(ids, labels=ids).loss.exp().item()
    assert float(rows[0][1]) == pytest.approx(original, rel=1e-4)
    for row in rows[1:]:
        assert float(row[2].removesuffix("%")) == pytest.approx(100 * (float(row[1]) / original - 1), abs=0.02)


@pytest.mark.parametrize(("format", "line"), [("int4", "8 bits with int4"), ("fp8", "floats with fp8")])
def test_generate_says_what_the_backend_made_of_quantize_activations(saved, format, line):
    rounded = set()
    with get_backend("cpu").dispatcher.observed_by(
        lambda name, given, _: name == "fused_experts" and rounded.add(given[1].w13.quantize_activations)
    ):
        result = generate(saved[0], "--quantize", format, "--quantize-activations")
    assert f"activations: {line}\n" in result.stdout
    assert rounded == {format == "int4"}


def test_evaluate_quantizes_the_activations_of_quantised_experts(saved):
    options = "--tokens", 50, "--context", 16, "--device", "reference", "--format", "original"
    with mock.patch.object(command, "_rates", return_value=("1", "1")):
        rounded, exact = (
            evaluate(saved[0], *options, "--format", "int4", *more).stdout.splitlines()
            for more in (["--quantize-activations"], [])
        )
    assert "activations: 8 bits with int4; floats with float32" in rounded
    assert rounded[-2] == exact[-2] and rounded[-1] != exact[-1]
    assert "applies to quantised experts" in evaluate(saved[0], *options, "--quantize-activations").stderr


def test_evaluate_tokenizes_only_the_start_of_a_corpus_and_not_its_byte_order_mark(saved):
    (saved[0] / "corpus.txt").write_text(PROSE * 1000, encoding="utf-8-sig")
    with mock.patch.object(command, "_encode", wraps=command._encode) as encode:
        result = evaluate(saved[0], "--tokens", 10, "--format", "original", text="corpus.txt")
    assert "10 tokens of corpus.txt" in result.stdout
    assert (PROSE * 5).startswith(encode.call_args.args[1])


@pytest.mark.parametrize(
    ("opening", "windows"), [([], [[0, 1, 2, 3], [4, 5, 6]]), ([9], [[9, 0, 1, 2], [9, 3, 4, 5], [9, 6]])]
)
def test_perplexity_weighs_every_predicted_token_alike(saved, opening, windows):
    model = saved[1]
    losses = [model(torch.tensor([ids]), labels=torch.tensor([ids])).loss * (len(ids) - 1) for ids in windows]
    expected = (sum(losses) / sum(len(ids) - 1 for ids in windows)).exp().item()
    assert perplexity(model, list(range(7)), 4, opening) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("content", "message"), [(b"", "nothing to predict"), (b"\x81\x8d\x90", "--encoding")])
def test_evaluate_refuses_a_text_that_it_cannot_score(saved, content, message):
    (saved[0] / "bad.txt").write_bytes(content)
    result = evaluate(saved[0], text="bad.txt")
    assert result.exit_code == 1
    assert message in result.stderr


def test_generate_takes_an_adapter(saved, tmp_path):
    model = adapted(copy.deepcopy(saved[1]), lora_alpha=30)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny_tokenizer().save_pretrained(tmp_path / "merged")

    def answer(*arguments):
        result = generate(*arguments)
        assert result.exit_code == 0
        return result.stdout.partition("prefill:")[0]

    with_adapter = saved[0], "--adapter", tmp_path / "adapter"
    assert answer(*with_adapter) == answer(tmp_path / "merged") != answer(saved[0])
    assert answer(*with_adapter, "--quantize", "int4") != answer(saved[0], "--quantize", "int4")

    (tmp_path / "adapter" / "adapter_model.safetensors").rename(tmp_path / "adapter" / "adapter_model.bin")
    for name, message in {"none": "no such folder", "merged": "no adapter_config", "adapter": "pickles"}.items():
        result = generate(saved[0], "--adapter", tmp_path / name)
        assert result.exit_code == 1
        assert message in result.stderr


def test_the_commands_quantize_dense_layers(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    save_tiny_model(tmp_path, "granite", hidden_size=64, tie_word_embeddings=True)
    assert "dense:   int8, 0.0 MiB; float32, 0.1 MiB\n" in generate(tmp_path, "--quantize-dense", "int8").stdout
    assert "dense:   int8, 0.0 MiB\n" in generate(tmp_path, "--quantize-dense", "int8", "--quantize-tied").stdout
    assert "--quantize-tied needs --quantize-dense" in generate(tmp_path, "--quantize-tied").stderr
    with mock.patch.object(command, "_NEW_TOKENS", 3):
        lines = evaluate(
            tmp_path, "--format", "original", "--quantize-dense", "int4", "--tokens", 32
        ).stdout.splitlines()
    stored, rounded = (line.split() for line in lines[-2:])
    assert rounded[:3] == ["float32", "+", "int4"]
    assert float(rounded[4][:-1]) == pytest.approx(100 * (float(rounded[3]) / float(stored[1]) - 1), abs=0.01)
    assert rounded[3] != stored[1]


def test_compiled_decoding_gives_the_same_answer_and_perplexity(saved, monkeypatch):
    def without_inductor(graph, inputs):
        programs.append(graph)
        return graph

    programs, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=without_inductor))
    plain, compiled = (generate(saved[0], "--temperature", 1, *more) for more in ((), ("--compile",)))
    assert plain.stdout.partition("prefill:")[0] == compiled.stdout.partition("prefill:")[0]
    assert "Compiling" in compiled.stderr
    options = ("--format", "int4", "--tokens", 41, "--context", 20)
    scores = [evaluate(saved[0], *options, *more).stdout.splitlines()[-1].split()[1] for more in ((), ("--compile",))]
    assert float(scores[1]) == pytest.approx(float(scores[0]), rel=1e-4)
    assert len(programs) == 2
