"""A run as a tidy table, and files of it that are safe to open in a spreadsheet."""

from __future__ import annotations

import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from kvsplice.beds.core.stored_names import given_name
from kvsplice.interventions.conversation import ALONE
from kvsplice.interventions.errors import KvspliceError
from kvsplice.render.formats import printable
from kvsplice.store.run import Run

if TYPE_CHECKING:
    import pandas as pd

_MEASURED = (
    "item",
    "cell",
    "probe",
    "order",
    "log_odds",
    "mass",
    "surprisal",
    "text",
    "truncated",
    "prompt",
    "token_ids",
)
_SHEET_ROWS, _CELL_CHARACTERS = 2**20, 32_767
# What XML cannot hold, and an underscore that a spreadsheet would take for the start of such an escape.
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_OF_THE_ITEM = ("triad", "question", "edited_question", "donor_question", "reply")


def measurements_frame(run: Run) -> pd.DataFrame:
    """One row per item, cell, probe and order."""
    import pandas as pd

    frame = pd.DataFrame([row.as_stored() for row in run.rows.values()], columns=list(_MEASURED))
    frame = frame.astype(
        {"order": "Int64", "truncated": "boolean", "log_odds": float, "mass": float, "surprisal": float}
    )
    for name in _OF_THE_ITEM:
        frame[name] = frame["item"].map({key: getattr(item, name) for key, item in run.items.items()})
    # Surroundings get columns only where some item has them.
    if any(item.around != ALONE for item in run.items.values()):
        for name in ("system", "before", "after"):
            frame[name] = frame["item"].map(
                {key: to_jsonable_python(item.around)[name] for key, item in run.items.items()}
            )
    frame["model"] = run.manifest.model
    for column in ("cell", "probe"):
        names = _given_names(frame[column].unique())
        if any(stored != name for stored, name in names.items()):
            frame[f"stored_{column}"], frame[column] = frame[column], frame[column].map(names)
    return frame


def _given_names(stored: Iterable[str]) -> dict[str, str]:
    """Where one name has had two meanings, each keeps its digest, so that their rows are never taken together."""
    given = {name: given_name(name) for name in stored}
    uses = Counter(given.values())
    return {name: short if uses[short] == 1 else name for name, short in given.items()}


def as_csv(frame: pd.DataFrame, separator: str = ",") -> str:
    return frame.astype(object).map(_inert).to_csv(index=False, sep=separator, lineterminator="\r\n")


def print_csv(frame: pd.DataFrame) -> None:
    """A terminal gets control characters spelled out, and a pipe or a file gets them as they are."""
    if sys.stdout.isatty():
        frame = frame.astype(object).map(lambda value: printable(value) if isinstance(value, str) else value)
    sys.stdout.buffer.write(as_csv(frame).encode())


def as_workbook(frame: pd.DataFrame) -> bytes:
    """An .xlsx file, in which every text is typed as text, so that none is taken for a formula."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    if len(frame) >= _SHEET_ROWS:
        raise KvspliceError(f"A sheet holds {_SHEET_ROWS:,} rows, and this run has {len(frame):,}. Export it as .csv.")
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("measurements")

    def cell(value: object) -> object:
        if not isinstance(value, str | list):
            return value
        text = value if isinstance(value, str) else json.dumps(value)
        text = _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
        if len(text) > _CELL_CHARACTERS:
            raise KvspliceError(
                f"A sheet's cell holds {_CELL_CHARACTERS:,} characters, and a text is longer. Export it as .csv."
            )
        typed = WriteOnlyCell(sheet, text)
        typed.data_type = "s"
        return typed

    sheet.append(list(frame.columns))
    for row in frame.astype(object).where(frame.notna(), None).itertuples(index=False):
        sheet.append([cell(value) for value in row])
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def _inert(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value
