"""A pool file's rows. Its extension says what it is; only a .txt file's first line can say otherwise."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from shlex import quote
from typing import Any

from kvsplice.beds.items.pool import COLUMNS
from kvsplice.beds.items.pool_tables import (
    DELIMITERS,
    Line,
    Rows,
    UnknownText,
    column_name,
    delimited_rows,
    no_question_column,
    question_heading,
    rows_under_header,
)
from kvsplice.beds.items.text import read_text
from kvsplice.interventions.errors import KvspliceError, first_line

MAX_BYTES = 10_000_000
_OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers", ".parquet")
_LIST_MARK = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+")
_MARKDOWN_RULE = re.compile(r"^ *\|? *:?-+:? *\|[-:| ]*$", re.MULTILINE)

_DEEPEST = 6
# A question that runs straight into more cells.
_WITH_CELLS = re.compile(r'\?"?[,;]\S')
_MAX_COLUMNS, _MAX_ROWS, _MAX_COMPRESSION = 200, 2**20, 10
_RETYPE = "Format the column as Text, and type or paste what it should say"


def read_rows(path: Path, encoding: str, remarks: list[str], question: str | None = None) -> Rows:
    """Each row's place in the file, and its cells by column. What is passed over is added to `remarks`.

    `question` chooses the questions' column: by its name, by its number in a table with no header, or in nested JSON
    by its keys with dots between them.
    """
    suffix = path.suffix.lower()
    if suffix in _OTHER_SPREADSHEETS:
        raise KvspliceError(f"{path} is in a format that cannot be read. Save it as .xlsx or .csv.")
    if suffix == ".xlsx":
        return rows_under_header(sheet_lines(path, MAX_BYTES, remarks), path, remarks, question)
    text = read_text(path, MAX_BYTES, encoding)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _with_question(_json_rows(text, path, question), path, question)
    if _MARKDOWN_RULE.search(text):
        raise KvspliceError(f"{path} holds a Markdown table. Save it as CSV, or as one question a line.")
    if suffix in (".csv", ".tsv") or question or _opens_with_header(text):
        return delimited_rows(text, path, remarks, question)
    return _plain_list(text, path)


def _json_rows(text: str, path: Path, question: str | None) -> Rows:
    """From one JSON value, or else from one object a line."""
    try:
        whole = _parsed(text)
    except (ValueError, RecursionError) as error:
        if re.match(r"\s*(\[|\{\s*\n)", text):
            raise KvspliceError(f"{path} is not valid JSON: {first_line(error)}.") from None
        yield from _json_lines(text, path)
        return
    for number, entry in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield f"entry {number}", entry if isinstance(entry, dict) else {"question": entry}


def _json_lines(text: str, path: Path) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = _parsed(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
            raise KvspliceError(f"{path}, line {number}: not valid JSON ({cause}). Put one object a line.") from None
        if not isinstance(row, dict):
            raise KvspliceError(f"{path}, line {number}: expected one JSON object a line.")
        yield f"line {number}", row


def _parsed(text: str) -> Any:
    """A number keeps its spelling, so that 1.50 stays 1.50."""
    return json.loads(text, parse_float=str)


def _with_question(rows: Rows, path: Path, question: str | None) -> Rows:
    """The objects that hold the questions, however deep `question` says that they lie."""
    for number, (place, whole) in enumerate(rows):
        *outer, name = question.split(".") if question and question not in whole else [question]
        inner = list(_nested(whole, outer))
        found = [{question_heading(key, name): value for key, value in row.items()} for row in inner]
        if not number and not any(_has_question(row) for row in found):
            raise _no_questions(path, question, whole)
        for index, row in enumerate(found, 1):
            yield (f"{place}, item {index} of {outer[-1]}" if outer else place), row


def _nested(value: Any, keys: list[Any]) -> Iterator[dict[str, Any]]:
    for entry in value if isinstance(value, list) else [value]:
        if not isinstance(entry, dict):
            continue
        if not keys:
            yield entry
        elif keys[0] in entry:
            yield from _nested(entry[keys[0]], keys[1:])


def _has_question(row: dict[str, Any]) -> bool:
    return any(column_name(key) == "question" and not isinstance(value, list | dict) for key, value in row.items())


def _no_questions(path: Path, wanted: str | None, first: dict[str, Any]) -> KvspliceError:
    places = list(dict.fromkeys(_text_places(first, _DEEPEST)))
    for place in (place for place in places if "." in place and column_name(place.rpartition(".")[2]) == "question"):
        return KvspliceError(f"{path} holds its questions inside other objects. Give --question-column {quote(place)}.")
    for key in (key for key, value in first.items() if isinstance(value, list) and column_name(key) == "question"):
        if all(isinstance(entry, str) for entry in first[key]):
            return KvspliceError(f"{path} holds its rows inside {key[:40]!r}. Save that list as the whole file.")
    return no_question_column(path, wanted, places, table=False)


def _text_places(row: dict[str, Any], depth: int) -> Iterator[str]:
    """The dotted keys of each text in `row`. A list is known by its first entry."""
    for key, value in row.items():
        entry = value[0] if isinstance(value, list) and value else value
        if isinstance(entry, dict) and depth:
            yield from (f"{key}.{place}" for place in _text_places(entry, depth - 1))
        elif isinstance(value, str):
            yield key


def _opens_with_header(text: str) -> bool:
    """A spreadsheet saves tab-separated text as .txt. A question may well hold the word between commas."""
    first = text.lstrip().partition("\n")[0]
    for delimiter in DELIMITERS:
        names = [column_name(cell) for cell in first.split(delimiter)]
        if "question" in names and len(names) > 1 and (delimiter == "\t" or set(names) <= {*COLUMNS, ""}):
            return True
    return False


def _plain_list(text: str, path: Path) -> Rows:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and column_name(lines[0][1]) == "question":
        del lines[0]
    if len(lines) > 1 and all(_WITH_CELLS.search(line) for _, line in lines):
        raise KvspliceError(f"Each line of {path} seems to be a table's row. If so, give --question-column 1.")
    marked = all(_LIST_MARK.match(line) for _, line in lines)
    for number, line in lines:
        question = _LIST_MARK.sub("", line, 1) if marked else line
        if "\t" in question:
            raise KvspliceError(f'{path}, line {number}, holds a tab, but the first line names no "question" column.')
        yield f"line {number}", {"question": question}


def sheet_lines(path: Path, max_bytes: int, remarks: list[str]) -> Iterator[Line]:
    """Formulas are read as the values that they last showed."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if path.stat().st_size > max_bytes or unpacked > _MAX_COMPRESSION * max_bytes:
            raise KvspliceError(f"{path} is larger than the limit of {max_bytes // 10**6} MB.")
        with path.open("rb") as file, path.open("rb") as again:
            # openpyxl gives either the formulas or their values, and a formula may have no value.
            sheet, *others = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            formulas = openpyxl.load_workbook(again, read_only=True).worksheets[0]
            if others:
                remarks.append(f"only the first sheet, {sheet.title!r}, is read")
            for number, rows in enumerate(zip(_rows(sheet), _rows(formulas), strict=True), 1):
                yield Line(f"row {number}", [_shown(*pair) for pair in islice(zip(*rows, strict=True), _MAX_COLUMNS)])
    except OSError as error:
        raise KvspliceError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise KvspliceError(f"{path} is not a readable .xlsx workbook: {first_line(error)}.") from None


def _rows(sheet: Any) -> Iterator[Any]:
    # Some programs record too small a size, which would hide the later rows.
    sheet.reset_dimensions()
    return islice(sheet.iter_rows(), _MAX_ROWS)


def _shown(cell: Any, as_written: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        # A formula whose value is the empty text has the type "str".
        if as_written.data_type == "f" and cell.data_type != "str":
            return UnknownText(f"cell {cell.coordinate} has a formula with no stored value. Save it from a spreadsheet")
        return ""
    if cell.data_type == "e":
        return UnknownText(f"cell {cell.coordinate} shows the error {value}")
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    plain = ("General", "@", *(("0",) if isinstance(value, int) else ()))
    if isinstance(value, int | float) and cell.number_format in plain:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return UnknownText(f"cell {cell.coordinate} shows {value} in the format {cell.number_format!r}. {_RETYPE}")
