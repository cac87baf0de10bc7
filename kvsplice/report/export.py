"""A run or an audit as a tidy table, and files of it that are safe to open in a spreadsheet."""

from __future__ import annotations

import io
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from kvsplice.audit.rows import AnswerRow, AuditRows
from kvsplice.audit.summary import notes_of
from kvsplice.beds.core.measurement import Key
from kvsplice.beds.core.probes import Answers
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.item import kind_of, number_of
from kvsplice.documents.formats import printable
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import ALONE
from kvsplice.policies.names import RECOMPUTE
from kvsplice.report.parts import parts_of
from kvsplice.study.maps import MAPS, MapRow
from kvsplice.study.registration import declared_design
from kvsplice.study.rows import Run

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
# Every row repeats them.
_NAMED_PARTS = 2
_SHEET_ROWS, _CELL_CHARACTERS = 2**20, 32_767
# What XML cannot hold, and an underscore that a spreadsheet would take for the start of such an escape.
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_OF_THE_ITEM = ("triad", "question", "edited_question", "donor_question", "reply")

# Each column's type. Those that may be empty have a type that allows it.
_AUDIT_COLUMNS = {
    "case": "object",
    "policy": "object",
    "tested": "bool",
    "differs": "bool",
    "harm": "object",
    "judged_by": "object",
    "undecided": "bool",
    "text": "object",
    "reference": "object",
    "expected": "object",
    "correct": "boolean",
    "truncated": "bool",
    "kl": "float64",
    "choice": "object",
    "choice_correct": "boolean",
    "choice_log_probs": "object",
    "tokens": "int64",
    "stale_tokens": "int64",
    "saved_tokens": "int64",
    "reused_tokens": "Int64",
    "choosing_tokens": "float64",
    "idle": "object",
    "notes": "object",
}
_MAP_COLUMNS = {
    "item": "object",
    "triad": "int64",
    "probe": "object",
    "map": "object",
    "layer": "Int64",
    "head": "Int64",
    "position": "Int64",
    "kv": "object",
    "token": "object",
    "effect": "float64",
    "exact": "float64",
}


def measurements_frame(run: Run) -> pd.DataFrame:
    """One row per item, cell, probe and order."""
    import pandas as pd

    # Rows are stored as they finish, which is in no useful order.
    keys = sorted(
        run.rows, key=lambda key: (kind_of(key.item), number_of(key.item), key.cell, key.probe, key.order or 0)
    )
    frame = pd.DataFrame([run.rows[key].as_stored() for key in keys], columns=list(_MEASURED))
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
    if scored := _scored_answers(run):
        for place, name in enumerate(("first_answer", "second_answer")):
            frame[name] = [scored[key][place] if key in scored else None for key in keys]
    frame = _with_origin(frame, run)
    for column in ("cell", "probe"):
        names = _given_names(frame[column].unique())
        if any(stored != name for stored, name in names.items()):
            frame[f"stored_{column}"], frame[column] = frame[column], frame[column].map(names)
    own = run.own_columns()
    for name in dict.fromkeys(name for columns in own.values() for name in columns):
        free = next(candidate for count in itertools.count() if (candidate := "pool_" * count + name) not in frame)
        frame[free] = frame["item"].map({item: columns.get(name) for item, columns in own.items()})
    return frame


def _scored_answers(run: Run) -> dict[Key, list[str]]:
    """For each row of a probe whose prompt does not show them, the two strings that its log-odds compare."""
    return {
        key: probe.filled_options(item, cell)
        for cell, probe in dict.fromkeys(declared_design(run))
        if isinstance(probe, Answers)
        for item in run.items.values()
        for key in probe.keys(item, cell)
        if key in run.rows
    }


def _with_origin(frame: pd.DataFrame, run: Run) -> pd.DataFrame:
    """With the model, and a column that says so if the folder is only a part of what was asked for."""
    frame = frame.assign(model=run.manifest.model)
    warnings = [part.warning for part in parts_of(run) if part.warning]
    return frame.assign(part=" ".join(warnings[:_NAMED_PARTS])) if warnings else frame


def _given_names(stored: Iterable[str]) -> dict[str, str]:
    """Where one name has had two meanings, each keeps its digest, so that their rows are never taken together."""
    given = {name: given_name(name) for name in stored}
    uses = Counter(given.values())
    return {name: short if uses[short] == 1 else name for name, short in given.items()}


def as_csv(frame: pd.DataFrame, separator: str = ",") -> str:
    return (
        frame.rename(columns=_inert)
        .astype(object)
        .map(_inert)
        .to_csv(index=False, sep=separator, lineterminator="\r\n")
    )


def print_csv(frame: pd.DataFrame) -> None:
    """A terminal gets control characters spelled out, and a pipe or a file gets them as they are."""
    if sys.stdout.isatty():
        frame = (
            frame.rename(columns=printable)
            .astype(object)
            .map(lambda value: printable(value) if isinstance(value, str) else value)
        )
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

    sheet.append([cell(name) for name in frame.columns])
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


def maps_frame(run: Run) -> pd.DataFrame:
    """One row per item, map and part. An axis that a map does not have is empty."""
    import pandas as pd

    probes = _given_names({row.probe for row in run[MAPS].values()})

    def cells(row: MapRow) -> Iterator[dict[str, object]]:
        for index, (values, effect) in enumerate(row.by_place()):
            place = dict(zip(row.axes, values, strict=True))
            token = row.tokens[place["position"]] if "position" in place else None
            of_part = {**place, "token": token, "effect": effect, "exact": row.exact.get(index)}
            yield {
                "item": row.item,
                "triad": run.items[row.item].triad,
                "probe": probes[row.probe],
                "map": row.map,
                **of_part,
            }

    if not run[MAPS]:
        raise KvspliceError(f"{run.path} holds no effect map. Make one with `sweep --map`.")
    rows = sorted(run[MAPS].values(), key=lambda row: (row.probe, row.map, kind_of(row.item), number_of(row.item)))
    frame = pd.DataFrame([part for row in rows for part in cells(row)], columns=list(_MAP_COLUMNS))
    return _with_origin(frame.astype(_MAP_COLUMNS), run)


def audit_frame(run: Run) -> pd.DataFrame:
    """One row per case and policy."""
    import pandas as pd

    records = AuditRows(run)
    records.require_answers()
    policies = records.policies
    rows = (row for name in records.cases for row in records.answers_of(name, policies).values())
    frame = pd.DataFrame([_audit_cells(records, row) for row in rows], columns=list(_AUDIT_COLUMNS))
    return _with_origin(frame.astype(_AUDIT_COLUMNS), run)


def _audit_cells(records: AuditRows, row: AnswerRow) -> dict[str, object]:
    name = str(row.case)
    case = records.cases[name]
    return {
        **dict(row),
        "case": name,
        "tested": row.tested,
        "reference": records.answers[name, RECOMPUTE].text,
        "expected": _as_json(case.expected),
        "choice_log_probs": _as_json(row.choice_log_probs),
        "choosing_tokens": row.choosing_tokens or 0.0,
        "notes": " ".join(notes_of(case)),
    }


def _as_json(value: object) -> str | None:
    return json.dumps(value, ensure_ascii=False) if value else None
