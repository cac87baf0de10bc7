"""A result as a document of sentences, tables and figures, and that document as Markdown or LaTeX."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvsplice.documents.formats import printable
from kvsplice.prereg.judge import NOT_FINDINGS

Style = Literal["heading", "answer", "plain", "against", "caution", "alarm", "note"]
Tone = Literal["finding", "inconclusive", "no-finding"]
PUBLISHED_IN = "published: "
"""Opens the cell that names where a row of figures was published."""


class Sentence(NamedTuple):
    text: str
    style: Style = "plain"


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: list[list[str]]
    marked: frozenset[int] = frozenset()
    """The rows that show something stale."""
    narrow: Sequence[TextTable] = ()
    """What stands in for it where there is little width, if it must not be parted just anywhere."""
    lists_cases: bool = False
    """Whether each row opens with the id of one of the audit's cases, to which a page can link."""

    @property
    def row_kinds(self) -> list[str]:
        """For each row: stale, fail, published, void where it is no evidence, or nothing."""
        return ["stale" if index in self.marked else _kind_of(row) for index, row in enumerate(self.rows)]


def _kind_of(row: list[str]) -> str:
    if row[0] == "FAIL":
        return "fail"
    if any(cell.startswith(PUBLISHED_IN) for cell in row):
        return "published"
    if any(verdict in cell for cell in row for verdict in NOT_FINDINGS):
        return "void"
    return ""


class Finding(NamedTuple):
    """A verdict or an answer, with all that a reader must know before quoting it."""

    tone: Tone
    sentences: list[Sentence]


class Details(NamedTuple):
    """What a page folds away, and a terminal prints with `--verbose`."""

    summary: str
    blocks: list[Block]


class Passage(NamedTuple):
    """A model's input, as stretches of text that are stale or not."""

    stretches: Sequence[tuple[str, bool]]


class Script(NamedTuple):
    """Commands for the reader to copy, which are never wrapped."""

    text: str


class Link(NamedTuple):
    """The way to another page of a report. Text has no other pages."""

    text: str
    path: Sequence[str]
    query: Sequence[tuple[str, str]] = ()


class Exhibit(NamedTuple):
    """Where a page puts the result's figures, or the list of its items or cases. Text has no room for them."""

    shows: Literal["figures", "items", "cases"]


Block = Sentence | TextTable | Finding | Details | Passage | Script | Link | Exhibit


@dataclass(frozen=True)
class Document:
    blocks: list[Block]
    title: str = ""
    subject: str = ""
    """What the result is of, such as a bed and a model."""

    @property
    def answer(self) -> str:
        """Its findings' leading sentences, for a summary of many documents."""
        findings = (block for block in self.blocks if isinstance(block, Finding))
        return " ".join(s.text for finding in findings for s in finding.sentences if s.style == "answer")


def sentences(texts: Iterable[str], style: Style = "plain") -> list[Sentence]:
    """Empty ones are left out."""
    return [Sentence(text, style) for text in texts if text]


def part_warnings(parts: Iterable[str | None]) -> list[Sentence]:
    """What a document opens with, given the `part` of each result that it shows."""
    return sentences(dict.fromkeys(filter(None, parts)), "alarm")


def headed(heading: str, table: TextTable, *after: Block) -> list[Block]:
    """Nothing, if the table has no rows."""
    return [Sentence(heading, "heading"), table, *after] if table.rows else []


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]], marked: Iterable[int] = ()) -> TextTable:
    """Columns that are empty throughout are left out."""
    cells = [[str(cell) for cell in row] for row in rows]
    used = [index for index in range(len(header)) if any(row[index] for row in cells)]
    return TextTable(
        [header[index] for index in used], [[row[index] for index in used] for row in cells], frozenset(marked)
    )


def as_markdown(*blocks: Block) -> str:
    parts = (_markdown_table(b) if isinstance(b, TextTable) else f"{_escaped(b.text)}\n" for b in _unfolded(blocks))
    return "\n".join(parts)


def as_latex(*blocks: Block) -> str:
    """The tables, to be put in a paper. Sentences come first, as comments."""
    from tabulate import tabulate

    parts = list(_unfolded(blocks))
    comments = [f"% {_one_line(part.text)}\n" for part in parts if isinstance(part, Sentence)]
    tables = [
        tabulate([[*map(_one_line, row)] for row in part.rows], part.header, "latex_booktabs", disable_numparse=True)
        + "\n"
        for part in parts
        if isinstance(part, TextTable)
    ]
    return "".join(comments + tables)


def _unfolded(blocks: Iterable[Block]) -> Iterator[Sentence | TextTable]:
    for block in blocks:
        if isinstance(block, Finding | Details):
            yield from _unfolded(block[1])
        elif isinstance(block, Passage):
            yield Sentence("".join(f"⟦{text}⟧" if stale else text for text, stale in block.stretches))
        elif isinstance(block, Script):
            yield from map(Sentence, block.text.splitlines())
        elif not isinstance(block, Link | Exhibit):
            yield block


def _markdown_table(table: TextTable) -> str:
    header, *rows = (f"| {' | '.join(map(_escaped, cells))} |\n" for cells in (table.header, *table.rows))
    return header + "|---" * len(table.header) + "|\n" + "".join(rows)


def _escaped(text: str) -> str:
    # An underscore inside a word, and brackets that no link follows, are plain text already.
    return re.sub(r"[\\`*|<>&~$]|(?<=\])\(|\b_|_\b", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
