"""From the rows of a user's file to a pool, with every cell checked."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from kvsplice.beds.items.pool import COLUMNS, Pool, Question
from kvsplice.beds.items.pool_formats import read_rows
from kvsplice.beds.items.pool_tables import COLUMNS_NAMED, UnknownText, column_name
from kvsplice.beds.items.text import normalise
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Turn

MAX_QUESTIONS, MAX_CHARACTERS, MAX_PASSAGE_CHARACTERS, MAX_TURNS = 20_000, 2_000, 20_000, 100
_PASSAGES, _TURNS = ("reply", "system"), ("before", "after")
_ANSWERS = ("answer", "edited_answer", "donor_answer")
_NEEDS = {"donor_question": "edited_question", "edited_answer": "edited_question", "donor_answer": "donor_question"}
_FORBIDDEN = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufdd0-\ufdef]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(NULL|DIV/0|VALUE|REF|NUM|SPILL|CALC)!)")
ONLY_EXPORTED = "these columns are only exported"


@cache
def built_in_pool() -> Pool:
    return read_pool(Path(__file__).parents[1] / "data" / "pool.csv")


def choose_pool(
    path: Path | None, encoding: str = "utf-8", system: str | None = None, question_column: str | None = None
) -> Pool:
    """The file's pool or the built-in one, with `system` as the system prompt of the rows that have none."""
    if question_column and not path:
        raise KvspliceError("--question-column needs --pool.")
    pool = read_pool(path, encoding, question_column) if path else built_in_pool()
    try:
        return pool.with_system(_text(system, "system")) if system else pool
    except ValueError as error:
        raise KvspliceError(f"--system: {error}.") from None


def read_pool(path: Path, encoding: str = "utf-8", question_column: str | None = None) -> Pool:
    remarks: list[str] = []
    kept: dict[Question, Question] = {}
    differing_duplicate = ""
    unused: dict[str, None] = {}
    count = 0
    for count, (place, row) in enumerate(read_rows(path, encoding, remarks, question_column), 1):
        if count > MAX_QUESTIONS:
            raise KvspliceError(f"{path} has more than the limit of {MAX_QUESTIONS:,} questions.")
        try:
            question = _question(row)
        except ValueError as error:
            raise KvspliceError(f"{path}, {place}: {error}.") from None
        if kept.setdefault(_what_is_asked(question), question).others != question.others:
            differing_duplicate = differing_duplicate or f"{path}, {place}"
        unused.update((name, None) for name in row if column_name(name) not in COLUMNS and name.strip())
    if not kept:
        raise KvspliceError(f"{path} holds no questions.")
    if unused:
        named = ", ".join(repr(name[:40]) for name in list(unused)[:COLUMNS_NAMED])
        remarks.append(f"{ONLY_EXPORTED}: {named}{(' and more' if len(unused) > COLUMNS_NAMED else '')}")
    remarked = tuple(f"In {path}, {remark}." for remark in remarks)
    return Pool(tuple(kept.values()), count - len(kept), remarked, differing_duplicate=differing_duplicate)


def read_turns(value: object, name: str) -> tuple[Turn, ...]:
    """Whole exchanges, from a list of texts or of messages, or from the JSON of one. Raises `ValueError`."""
    shape = f'{name} must be a list of whole exchanges, user first, such as ["Hello.", "Hi!"]'
    try:
        turns = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(shape) from None
    if not isinstance(turns, list | tuple) or len(turns) % 2:
        raise ValueError(shape)
    if len(turns) > MAX_TURNS:
        raise ValueError(f"{name} has more than the limit of {MAX_TURNS} turns")
    read = []
    for index, turn in enumerate(turns):
        message = turn if isinstance(turn, dict) else {"content": turn}
        content = message.get("content")
        read.append(
            Turn("assistant" if index % 2 else "user", _text(content, name) if isinstance(content, str) else "")
        )
        if not read[-1].content or message.get("role", read[-1].role) != read[-1].role:
            raise ValueError(shape)
    return tuple(read)


def _question(row: dict[str, Any]) -> Question:
    values: dict[str, Any] = {}
    for name, value in row.items():
        column = column_name(name)
        if column not in COLUMNS or _is_empty(value):
            continue
        if column in values:
            raise ValueError(f"the {column} is given twice")
        if column in _ANSWERS and _is_empty(value := _first_answer(value)):
            continue
        values[column] = read_turns(value, column) if column in _TURNS else _text(value, column)
    others = {name.strip(): value for name, value in row.items() if column_name(name) not in COLUMNS and name.strip()}
    kept = {name: _as_exported(value, name) for name, value in others.items() if not _is_empty(value)}
    question = Question(**{"question": "", **values, "others": kept})
    if not normalise(question.question):
        raise ValueError("this row has no question")
    for column, needed in _NEEDS.items():
        if column in values and needed not in values:
            raise ValueError(f"this row has a {column} but no {needed}")
    wordings = [text for text in (question.question, question.edited_question, question.donor_question) if text]
    if len(set(wordings)) < len(wordings):
        raise ValueError("two of this row's questions are the same, so nothing would be stale")
    return question


def _first_answer(value: Any) -> Any:
    """Reading-comprehension sets give a list of answers, or objects with each answer's `text` and its place."""
    if isinstance(value, list) and value:
        return _first_answer(value[0])
    return _first_answer(value["text"]) if isinstance(value, dict) and "text" in value else value


def _as_exported(value: object, column: str) -> str | None:
    """A cell of one of the user's own columns, as text. A workbook's cell whose text is unknown is left empty."""
    if isinstance(value, UnknownText):
        return None
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value).strip()
    if len(text) > MAX_PASSAGE_CHARACTERS:
        raise ValueError(
            f"the column {column[:40]!r} is longer than the limit of {MAX_PASSAGE_CHARACTERS:,} characters"
        )
    return re.sub("\r\n?", "\n", text)


def _is_empty(value: object) -> bool:
    """pandas writes an empty cell as NaN."""
    blank = isinstance(value, str) and not value.strip()
    return value is None or value == [] or blank or (isinstance(value, float) and math.isnan(value))


def _text(value: object, column: str) -> str:
    """Line breaks, indentation and runs of spaces are kept, since in code they are what is asked about."""
    if isinstance(value, UnknownText):
        raise ValueError(str(value))
    if isinstance(value, list | dict):
        raise ValueError(f"the {column} must be text")
    is_passage = column in (*_PASSAGES, *_TURNS)
    text = re.sub("\r\n?", "\n", unicodedata.normalize("NFC", str(value)))
    # A first line's indentation means something only beside a second line.
    text = re.sub(r"\A\s*\n", "", text).rstrip() if "\n" in text.strip() else text.strip()
    text = text if is_passage else text.replace("\xa0", " ")
    if column.endswith("question") and _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"the {column} is the spreadsheet error {text}")
    if len(text) > (limit := MAX_PASSAGE_CHARACTERS if is_passage else MAX_CHARACTERS):
        raise ValueError(f"the {column} is longer than the limit of {limit:,} characters")
    if _FORBIDDEN.search(text):
        raise ValueError(f"the {column} holds a control character, a lone surrogate or a Unicode noncharacter")
    return text


def _what_is_asked(row: Question) -> Question:
    """Rows that agree in this are duplicates. A given pair may differ from another in as little as its case."""
    asked = replace(row, topic="", answer="", paraphrase="", improbable_reply="")
    return asked if row.edited_question else replace(asked, question=row.question.casefold().rstrip(" ?."))
