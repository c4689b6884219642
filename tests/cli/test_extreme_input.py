"""Texts in other encodings, and absurd numbers. Each gives the answer or one line."""

import re

import pytest
from tiny_models import save_tiny_model
from typer.testing import CliRunner

from moe_hal.cli import app
from moe_hal.cli.evaluate import _read

WESTERN = "Le café était très naïve — “déjà vu”, €5, señor, Größe.\nA second line.\n"
ONE_QUOTE = "It\u2019s a long plain text about prisms and light. " * 20
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
HUGE = 10**30
TINY = "--preset", "32,32,4,2", "--peers", ""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    (folder / "text.txt").write_text(WESTERN, encoding="utf-16-be")
    return folder


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("prose", "encodings"),
    [
        (WESTERN, [*UNICODE, "cp1252"]),
        (ONE_QUOTE, [*UNICODE, "cp1252"]),
        ("Plain words, which are valid UTF-8 in any of these.\n", UNICODE),
        ("太阳光是由折射率不同的光线组成的。\n" * 3, UNICODE),
        ("café", ["utf-8", "cp1252"]),
        ("# coding: cp1252\n{[<|>]}$$\x1b[0m ±§¶•≠ ‰„ÅÍ" * 5, ["utf-8"]),
    ],
    ids=range(6),
)
def test_a_text_reads_the_same_in_every_encoding(prose, encodings, tmp_path):
    for encoding in encodings:
        (tmp_path / "text").write_bytes(prose.replace("\n", "\r\n").encode(encoding))
        assert _read(tmp_path / "text", None)[0] == prose, encoding


def test_another_encoding_must_be_named(folder, tmp_path):
    prose = "太陽の光はさまざまな色の光線からできています。" * 3
    (text := tmp_path / "text").write_bytes(prose.encode("shift_jis"))
    assert _read(text, "shift_jis") == (prose, "shift_jis")
    for options, message in [((), "--encoding"), (("--encoding", "zip"), "as zip"), (("--encoding", "ascii"), "ascii")]:
        assert re.fullmatch(
            f"error: .*{message}.*\n", run("evaluate", "--model", folder, "--text", text, *options).stderr
        )


def test_the_report_says_that_a_code_page_was_guessed(folder, tmp_path):
    (text := tmp_path / "text").write_bytes(
        "G\u00fcne\u015f do\u011fudan do\u011far ve renkler belirir.\n".encode("cp1254") * 9
    )
    report = run("evaluate", "--model", folder, "--text", text, "--format", "original", "--tokens", 8).stdout
    assert re.search("read as cp1252 .* a guess.* --encoding", report)


def test_evaluate_scores_all_of_a_text_that_is_shorter_than_asked(folder):
    options = "--format", "original", "--tokens", HUGE, "--context", HUGE
    result = run("evaluate", "--model", folder, "--text", folder / "text.txt", *options)
    assert f"{len(WESTERN.encode())} tokens of text.txt" in result.stdout
    assert "read as utf_16_be\n" in result.stdout


def test_every_finite_temperature_gives_an_answer(folder):
    def answer(temperature):
        result = run(
            "generate", "--model", folder, "--prompt", "Hi", "--max-new-tokens", 4, "--temperature", temperature
        )
        assert result.exit_code == 0
        return result.stdout.partition("prefill:")[0]

    assert answer(0) == answer(1e-45) == answer(1e-30) != answer(1e300)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("bench", "--tokens", 10**10), "--tokens must be at most"),
        (("bench", "--tokens", "9" * 5000), "--tokens must be at most"),
        (("bench", "--tokens", 2 * 10**9), "need at least"),
        (("bench", "--memory", "--tokens", 2 * 10**9), "need at least"),
        (("bench", "--operators", "--preset", f"{HUGE},32,4,2"), "need at least"),
        (("bench", *TINY[:2], "--lora", 10**15), "too large"),
        (("bench", *TINY[:2], "--lora", HUGE), "too large"),
        (("bench", *TINY, "--formats", "int4", "--group-size", "9" * 5000), "--group-size"),
        (("bench", *TINY, "--seconds", "inf"), "--seconds must be a finite"),
        (("generate", "--prompt", "Hi", "--temperature", "inf"), "--temperature must be a finite"),
        (("gpu-check", "--emulate", "--tokens", 10**10), "--tokens must be at most"),
        (("gpu-check", "--emulate", "--job-seconds", "inf"), "--job-seconds must be a finite"),
    ],
    ids=lambda value: " ".join(str(part)[:12] for part in value) if isinstance(value, tuple) else "",
)
def test_an_absurd_number_gives_one_line(command, message):
    result = run(*command)
    assert result.exit_code == 1
    assert re.fullmatch(f"error: .*{message}.*", result.stderr.splitlines()[-1])
