"""Every relative link in the Markdown files, and every page that the source names, is in the repository."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.cli import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *(ROOT / "results").rglob("*.md")])
SOURCE = ("beds", "benchmarks", "examples", "interventions", "kvsplice", "prereg", "stats")


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parsed(page)
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def faults(page, root):
    """The links that lead nowhere or out of `root`, and the paths in code that start outside it."""
    for token in (child for block in parsed(page) for child in block.children or [block]):
        if token.type in ("code_inline", "fence"):
            yield from re.findall(r"(?<![\w.])(?:\.\.|~)/\S*", token.content)
        link = token.attrs.get("href") or token.attrs.get("src")
        if not link or (parts := urlsplit(link)).scheme in ("http", "https"):
            continue
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        is_inside = target.is_relative_to(root) and target.exists()
        if not is_inside or (parts.fragment and parts.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_leads_only_to_what_the_repository_holds(page):
    assert list(faults(page, ROOT)) == []


def test_each_kind_of_fault_is_found(tmp_path):
    (root := tmp_path / "repository").mkdir()
    (tmp_path / "outside.md").touch()
    (page := root / "page.md").write_text(
        "# The study's `fit`\n\n```sh\n# comment\n```\n\n"
        "[Good](#the-studys-fit), [good\ntoo](page.md), [bad](#comment), ![bad](gone.png) and `../data`.\n\n"
        "| Table |\n|---|\n| [Bad](../outside.md), [bad](page.md#gone) |\n"
    )
    assert list(faults(page, root)) == ["#comment", "gone.png", "../data", "../outside.md", "page.md#gone"]


def test_the_pages_that_the_source_names_exist():
    texts = (path.read_text(encoding="utf-8") for folder in SOURCE for path in (ROOT / folder).rglob("*.py"))
    named = {name for text in texts for name in re.findall(r"\b(?:docs|results)/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
