"""Tables with a header row: finding the header, and refusing rows that could be read in two ways."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

from kvsplice.beds.items.pool import COLUMNS
from kvsplice.interventions.errors import KvspliceError

DELIMITERS = ("\t", ";", ",", "|")
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 20
COLUMNS_NAMED = 10
_QUESTIONS = ("question", "edited_question", "donor_question", "paraphrase")
# Typed by hand, a tab-separated cell may open with a quotation. Only a cell that is quoted whole is unquoted.
# Inside it, a tab can only indent a line.
_TAB_CELL = re.compile(r"""(?: *"((?:[^"\t]|""|(?<=[\n\t])\t)*)" *|([^\t\n]*))(\t|\n|\Z)""")

Rows = Iterator[tuple[str, dict[str, Any]]]


class Line(NamedTuple):
    place: str
    cells: list[str]


class UnknownText(str):
    """In place of a cell whose text cannot be known, the reason. It matters only if its column is used."""


def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip('\ufeff" \t\xa0').casefold()).removesuffix("s")


def delimited_rows(text: str, path: Path, remarks: list[str], question: str | None) -> Rows:
    """The delimiter is the one under which one of the first lines names the most columns."""
    first = list(islice((line for line in text.split("\n") if line.strip(" ,;\t")), _HEADER_WITHIN))
    candidates = [(line, delimiter) for line in first or [""] for delimiter in (_NO_DELIMITER, *DELIMITERS)]
    header, delimiter = max(candidates, key=lambda own: _fullness(_renamed(own[0].split(own[1]), question)))
    if not any(_fullness(_renamed(header.split(delimiter), question))):
        # No line is a header, so the delimiter is the one that every line has most of.
        delimiter = max(DELIMITERS, key=lambda own: min((line.count(own) for line in first), default=0))
    lines = _tab_lines(text) if delimiter == "\t" else _csv_lines(text, delimiter, path)
    # Under a header with no space after its delimiters, such a space marks the punctuation of a sentence.
    as_typed = {} if f"{delimiter} " in header else {f"line {n}": line for n, line in enumerate(text.split("\n"), 1)}
    for place, row in rows_under_header(lines, path, remarks, question):
        if delimiter in ",;" and (cut := _cut_question(row, as_typed.get(place, ""), delimiter)):
            raise KvspliceError(
                f"{path}, {place}: {cut[-40:]!r} seems to go on after a {delimiter!r}. Put quotes round the cell."
            )
        yield place, row


def rows_under_header(lines: Iterable[Line], path: Path, remarks: list[str], question: str | None) -> Rows:
    """`question` is the heading of the questions' column, or its number in a table that has no header."""
    filled = (line for line in lines if _any_text(line.cells))
    first = list(islice(filled, _HEADER_WITHIN))
    if question and question.isdecimal():
        yield from _numbered_column(chain(first, filled), path, int(question))
        return
    # A title may be "Questions" too, so the fullest candidate is the header.
    fullness = [_fullness(_renamed(line.cells, question)) for line in first]
    start = max(range(len(first)), key=fullness.__getitem__, default=0)
    if not first or not any(fullness[start]):
        widest = max(first, key=lambda line: len(line.cells), default=Line("", []))
        raise no_question_column(path, question, widest.cells, table=True)
    for title in first[:start]:
        if any(cell.rstrip().endswith("?") for cell in title.cells):
            raise KvspliceError(f"{path}, {title.place}: a question stands above the header, in {first[start].place}.")
        remarks.append(f"{title.place} stands above the header, and is not read")
    headings = _renamed(first[start].cells, question)
    names = _column_names(headings)
    if repeated := [column for column in COLUMNS if names.count(column) > 1]:
        raise KvspliceError(f'{path} has more than one "{repeated[0]}" column.')
    for place, cells in chain(first[start + 1 :], filled):
        if _column_names(_renamed(cells, question)) == names:
            continue
        if _fullness(cells)[0] > 1 and _fullness(cells)[0] == _fullness(cells)[1]:
            raise KvspliceError(f"{path}, {place}: a second header names other columns than the first.")
        if _any_text(cells[len(names) :]):
            raise KvspliceError(f"{path}, {place}: more cells than columns. Put quotes round text with a comma in it.")
        yield place, dict(zip(headings, cells, strict=False))


def _numbered_column(lines: Iterable[Line], path: Path, number: int) -> Rows:
    width = None
    for place, cells in lines:
        width = width or len(cells)
        if not 1 <= number <= len(cells):
            raise KvspliceError(f"{path}, {place}, has no column {number}: its columns are 1 to {len(cells)}.")
        if len(cells) != width:
            raise KvspliceError(
                f"{path}, {place}, has {len(cells)} cells, and the first row {width}. Put quotes round text with a "
                "comma in it."
            )
        yield place, {"question": cells[number - 1]}


def no_question_column(path: Path, wanted: str | None, found: Iterable[str], *, table: bool) -> KvspliceError:
    """`found` are the names that the file has in its place."""
    names = ", ".join(repr(shorten(name, 40, placeholder="…")) for name in islice(found, COLUMNS_NAMED))
    if not names:
        return KvspliceError(f"{path} holds no questions.")
    without_header = ", or its number, such as 1, if that row is no header" if table else ""
    return KvspliceError(
        f'{path} has no "{wanted or "question"}" column. Its first row has {names}. To choose the questions\' column, '
        f"give --question-column its name{without_header}."
    )


def question_heading(heading: str, question: str | None) -> str:
    """What a column is read as, where the user has named the one that holds the `question`."""
    if question is None:
        return heading
    if column_name(heading) == column_name(question):
        return "question"
    return "unused_question" if column_name(heading) == "question" else heading


def _renamed(cells: list[str], question: str | None) -> list[str]:
    return [question_heading(cell, question) for cell in cells]


def _column_names(cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _fullness(cells: list[str]) -> tuple[int, int]:
    """How many known columns and how many in all these cells name, if they name the question."""
    names = [column_name(cell) for cell in cells]
    return (len({*names} & {*COLUMNS}), sum(map(bool, names))) if "question" in names else (0, 0)


def _cut_question(row: dict[str, str], typed: str, delimiter: str) -> str | None:
    """An unfinished question that the next cell ends, or that the `typed` line shows before a delimiter and a space."""
    cells = [(column_name(heading), cell.strip()) for heading, cell in row.items()]
    for (column, cell), (next_column, following) in pairwise(cells):
        if column in _QUESTIONS and following and cell[-1:].isalnum():
            ended_there = following.endswith("?") and next_column not in _QUESTIONS
            if ended_there or f"{cell}{delimiter} {following}" in typed:
                return cell
    return None


def _csv_lines(text: str, delimiter: str, path: Path) -> Iterator[Line]:
    body = io.StringIO(re.sub(r'(?<=") +$', "", text.replace("\ufeff", ""), flags=re.MULTILINE))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield Line(f"line {number}", cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise KvspliceError(f"{path}, line {number}: a quote is unbalanced ({error}).") from None


def _tab_lines(text: str) -> Iterator[Line]:
    number, breaks, cells = 1, 0, []
    for match in _TAB_CELL.finditer(text):
        quoted, plain, end = match.groups()
        cells.append(plain if quoted is None else quoted.replace('""', '"'))
        breaks += match[0].count("\n")
        if end != "\t":
            yield Line(f"line {number}", cells)
            number, cells = breaks + 1, []


def _any_text(cells: Iterable[str]) -> bool:
    return any(cell.strip().strip(",;") for cell in cells)
