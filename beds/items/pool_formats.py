"""A pool file's rows. Its extension says what it is; only a .txt file's first line can say otherwise."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from kvsplice.beds.items.files import json_objects, read_text
from kvsplice.beds.items.pool import COLUMNS
from kvsplice.beds.items.pool_tables import DELIMITERS, Line, Rows, column_name, delimited_rows, rows_under_header
from kvsplice.interventions.errors import KvspliceError, first_line

MAX_BYTES = 10_000_000
_MAX_UNPACKED_BYTES = 10 * MAX_BYTES
_MAX_COLUMNS, _MAX_SHEET_ROWS = 200, 2**20
_OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers", ".parquet")
_LIST_MARK = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+")
_MARKDOWN_RULE = re.compile(r"^ *\|? *:?-+:? *\|[-:| ]*$", re.MULTILINE)


def read_rows(path: Path, encoding: str, remarks: list[str]) -> Rows:
    """Each row's place in the file, and its cells by column. What is passed over is added to `remarks`."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_SPREADSHEETS:
        raise KvspliceError(f"{path} is in a format that cannot be read. Save it as .xlsx or .csv.")
    if suffix == ".xlsx":
        return rows_under_header(_sheet_lines(path, remarks), path, remarks)
    text = read_text(path, MAX_BYTES, encoding)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_rows(text, path)
    if _MARKDOWN_RULE.search(text):
        raise KvspliceError(f"{path} holds a Markdown table. Save it as CSV, or as one question a line.")
    if suffix in (".csv", ".tsv") or _opens_with_header(text):
        return delimited_rows(text, path, remarks)
    return _plain_list(text, path)


def _json_rows(text: str, path: Path) -> Rows:
    if not text.lstrip().startswith("["):
        yield from ((f"line {number}", row) for number, row in json_objects(text, path))
        return
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KvspliceError(f"{path} is not valid JSON: {first_line(error)}.") from None
    for number, entry in enumerate(entries, 1):
        yield f"entry {number}", entry if isinstance(entry, dict) else {"question": entry}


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
    marked = all(_LIST_MARK.match(line) for _, line in lines)
    for number, line in lines:
        question = _LIST_MARK.sub("", line, 1) if marked else line
        if "\t" in question:
            raise KvspliceError(f'{path}, line {number}, holds a tab, but the first line names no "question" column.')
        yield f"line {number}", {"question": question}


def _sheet_lines(path: Path, remarks: list[str]) -> Iterator[Line]:
    """The first sheet's rows, with formulas as the values that they last showed."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if path.stat().st_size > MAX_BYTES or unpacked > _MAX_UNPACKED_BYTES:
            raise KvspliceError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
        with path.open("rb") as file:
            sheet, *others = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            if others:
                remarks.append(f"only the first sheet, {sheet.title!r}, is read")
            # Some programs record too small a size, which would hide the later rows.
            sheet.reset_dimensions()
            for number, cells in enumerate(islice(sheet.iter_rows(values_only=True), _MAX_SHEET_ROWS), 1):
                yield Line(f"row {number}", ["" if cell is None else str(cell) for cell in cells[:_MAX_COLUMNS]])
    except OSError as error:
        raise KvspliceError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise KvspliceError(f"{path} is not a readable .xlsx workbook: {first_line(error)}.") from None
