"""The manual's snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from tiny_models import save_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def snippets_of(name, language):
    page = (ROOT / name).read_text(encoding="utf-8")
    snippets = re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert snippets
    return "\n".join(snippets)


@pytest.mark.parametrize(
    "name", ["README.md", "docs/operators.md", "docs/backends.md", "docs/training.md", "docs/migrating.md"]
)
def test_snippets_run(name):
    exec(snippets_of(name, "python"), {})


def test_the_readme_runs_a_pretrained_model(tmp_path):
    """Its block is marked `py`, since as it stands it would download one."""
    from moe_hal.integrations.transformers import dense_bytes, expert_bytes

    save_tiny_model(tmp_path, moe_intermediate_size=32, tie_word_embeddings=True)
    snippet, count = re.subn(r"(?m)^name = .+", "", snippets_of("README.md", "py"))
    assert count == 1
    exec(snippet, names := {"name": tmp_path})
    assert set(expert_bytes(names["model"])) == {"int4"}
    assert "int8" in dense_bytes(names["model"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
