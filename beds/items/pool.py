"""The question pool, read from CSV, TSV, JSONL or one question a line."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from kvsplice.beds.items.files import json_objects, read_text
from kvsplice.beds.items.text import normalise
from kvsplice.interventions.errors import KvspliceError

MAX_BYTES, MAX_QUESTIONS, MAX_CHARACTERS = 10_000_000, 20_000, 2_000
_HEADER_WITHIN = 20
_NO_DELIMITER = "\x1f"
_LIST_MARK = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+")

Rows = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True, order=True)
class Question:
    question: str
    topic: str = ""
    answer: str = ""
    paraphrase: str = ""
    improbable_reply: str = ""


_COLUMNS = [field.name for field in fields(Question)]


@dataclass(frozen=True)
class Pool:
    """`duplicates` counts the repeated questions that were dropped."""

    questions: tuple[Question, ...]
    duplicates: int = 0

    @cached_property
    def hash(self) -> str:
        """Of the content, so that neither the file's format nor its order matters."""
        return hashlib.sha256(json.dumps([astuple(q) for q in sorted(self.questions)]).encode()).hexdigest()


@cache
def built_in_pool() -> Pool:
    return read_pool(Path(__file__).parents[1] / "data" / "pool.csv")


def read_pool(path: Path) -> Pool:
    text = read_text(path, MAX_BYTES)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith('{"')
    kept: dict[str, Question] = {}
    count = 0
    for count, (line, row) in enumerate(json_objects(text, path) if is_json else _rows(text, path), 1):
        if count > MAX_QUESTIONS:
            raise KvspliceError(f"{path} has more than the limit of {MAX_QUESTIONS:,} questions.")
        question = _question(row, f"{path}, line {line}")
        kept.setdefault(normalise(question.question), question)
    if not kept:
        raise KvspliceError(f"{path} holds no questions.")
    return Pool(tuple(kept.values()), count - len(kept))


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().casefold()).removesuffix("s")


def _question(row: dict[str, Any], where: str) -> Question:
    values = {}
    for name, value in row.items():
        if (column := _column(name)) not in _COLUMNS or value is None:
            continue
        if not isinstance(value, str | int | float):
            raise KvspliceError(f"{where}: the {column} must be text.")
        values[column] = text = " ".join(unicodedata.normalize("NFC", str(value)).split())
        if len(text) > MAX_CHARACTERS:
            raise KvspliceError(f"{where}: the {column} is longer than the limit of {MAX_CHARACTERS:,} characters.")
        if re.search("[\x00-\x1f\ud800-\udfff\ufdd0-\ufdef]", text):
            raise KvspliceError(
                f"{where}: the {column} holds a control character, a lone surrogate or a Unicode noncharacter."
            )
    if not normalise(values.get("question", "")):
        raise KvspliceError(f"{where}: this row has no question.")
    return Question(**values)


def _rows(text: str, path: Path) -> Rows:
    lines = text.split("\n")
    headers = [
        (index, header, delimiter)
        for index, line in islice(((i, line) for i, line in enumerate(lines) if line.strip(" ,;\t")), _HEADER_WITHIN)
        for delimiter in (_NO_DELIMITER, "\t", ";", ",", "|")
        # In a plain list, a question may well contain the word between commas.
        if "question" in (header := [_column(cell) for cell in line.split(delimiter)]) and "?" not in line
    ]
    if headers:
        # A title may be "Questions" too, so the fullest candidate is the header.
        return _table(lines, *max(headers, key=lambda h: (len({*h[1]} & {*_COLUMNS}), sum(map(bool, h[1])))), path)
    if path.suffix.lower() in (".csv", ".tsv") or "\t" in "".join(line.strip() for line in lines):
        raise KvspliceError(f'{path} has no "question" column. Add a header row, or save a plain list as .txt.')
    return _plain_list([(number, line) for number, line in enumerate(lines, 1) if line.strip()])


def _plain_list(lines: list[tuple[int, str]]) -> Rows:
    marked = all(_LIST_MARK.match(line) for _, line in lines)
    return ((number, {"question": _LIST_MARK.sub("", line, 1) if marked else line}) for number, line in lines)


def _table(lines: list[str], header_index: int, header: list[str], delimiter: str, path: Path) -> Rows:
    if repeated := [column for column in _COLUMNS if header.count(column) > 1]:
        raise KvspliceError(f'{path} has more than one "{repeated[0]}" column.')
    body = io.StringIO("\n".join(line.rstrip(" ") for line in lines[header_index + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_index + 2
    try:
        for cells in reader:
            if _any_text(cells[len(header) :]):
                raise KvspliceError(
                    f"{path}, line {line}: more cells than columns. Put quotes round text that holds {delimiter!r}."
                )
            if _any_text(cells) and [_column(cell) for cell in cells] != header:
                yield line, dict(zip(header, cells, strict=False))
            line = header_index + 2 + reader.line_num
    except csv.Error as error:
        raise KvspliceError(f"{path}, line {line}: a quote is unbalanced ({error}).") from None


def _any_text(cells: Iterable[str]) -> bool:
    return any(cell.strip().strip(",;") for cell in cells)
