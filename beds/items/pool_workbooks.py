"""The first sheet of an .xlsx workbook, as the text that its cells show."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from kvsplice.beds.items.pool_tables import Line, UnknownText
from kvsplice.interventions.errors import KvspliceError, first_line

_MAX_COLUMNS, _MAX_ROWS, _MAX_COMPRESSION = 200, 2**20, 10
_RETYPE = "Format the column as Text, and type or paste what it should say"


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
    plain = ("General", "@", *("0",) * isinstance(value, int))
    if isinstance(value, int | float) and cell.number_format in plain:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return UnknownText(f"cell {cell.coordinate} shows {value} in the format {cell.number_format!r}. {_RETYPE}")
