"""A plan's contrasts and verdict for a table of measurements that kvsplice did not make."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsplice.beds.catalogue import BEDS, PlanText, Registered, custom_bed
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.classify import PoolIndex
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.core.probes import FreeText, Probe
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.custom import CustomEntry, with_python_cells
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.text import PLACEHOLDER
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.coverage import Coverage
from kvsplice.study.results import ReadoutResult
from kvsplice.study.verdicts import Standing, readout_result

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]
"""A row of the frame, without its empty values."""

_NAMES = ("item", "cell", "probe")
_CLUSTERS = ("cluster", "triad")
_QUESTIONS = ("question", "edited_question", "donor_question", "paraphrase")
# By placeholder, the column that fills it.
_COLUMNS = {
    **{"original": "question", "edited": "edited_question", "donor": "donor_question", "reply": "reply"},
    **{"original_answer": "answer", "edited_answer": "edited_answer", "donor_answer": "donor_answer"},
}
_MOST_ORDERS = 100
_UNREGISTERED = "no run recorded this plan before these data were measured"


def frame_result(
    frame: pd.DataFrame, plan: str | Path | PlanText, readout: str | None
) -> tuple[Registered, str, ReadoutResult]:
    """The plan, the readout that was analysed, and its result."""
    if plan in BEDS:
        raise KvspliceError(f"The bed {plan} reads more than a table holds. Give a plan of your own, or use `verdict`.")
    rows = _rows(frame)
    registered = custom_bed(plan, partial(_completed, rows))
    entry = registered.entry
    assert isinstance(entry, CustomEntry)
    readout = registered.bed.readouts(readout or _readout_of(rows, registered))[0]
    design = registered.bed.design_for(readout)
    wanted = {name: (cell, probe) for cell, probe in design for name in _names_of(given_name(cell.name), probe, rows)}
    used = [row for row in rows if (row["cell"], row["probe"]) in wanted]
    _require_measured(
        entry,
        {row["cell"] for row in rows},
        {(given_name(wanted[r["cell"], r["probe"]][0].name), _base(r["probe"])) for r in used},
    )

    items, measurements = _items(used, entry), dict[Key, Measurement]()
    for row in used:
        cell, probe = wanted[row["cell"], row["probe"]]
        keys = probe.keys(items[row["item"]], cell)
        key = next((key for key in keys if (key.order or 0) == row.get("order", 0)), None)
        if key is None or key in measurements:
            raise KvspliceError(
                f"The frame has {'more than one row' if key else 'a row that the plan has no place for'}: item "
                f"{row['item']}, cell {row['cell']}, probe {row['probe']}, order {row.get('order', 0)}."
            )
        measurements[key] = _measurement(key, row if "mass" in frame else {**row, "mass": 1}, probe)

    pool = PoolIndex(row[name] for row in used for name in _QUESTIONS if name in row)
    analysis, has_mass = Analysis(list(items.values()), measurements, readout, pool), "mass" in frame
    _require_every_order(analysis, registered, measurements)
    standing = Standing(True, None, Coverage(entry.bed, len(items), len(items), None), [_UNREGISTERED])
    result = readout_result(analysis, registered, standing, has_mass=has_mass)
    return (
        registered,
        readout,
        result.model_copy(update={"notes": [*result.notes, *_notes(frame, analysis, registered)]}),
    )


def _rows(frame: pd.DataFrame) -> list[Row]:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise KvspliceError(f"analyse takes a pandas DataFrame, and this is a {type(frame).__name__}.")
    if frame.columns.nlevels > 1:
        raise KvspliceError("The frame's columns have several levels. Give each column one name.")
    if lacking := [name for name in _NAMES if name not in frame]:
        advice = " It is in the index, so call reset_index()." if lacking[0] in frame.index.names else ""
        raise KvspliceError(
            f"The frame needs a row for each item, cell and probe, and has no column {lacking[0]}.{advice}"
        )
    if frame.empty or not {"log_odds", "text"} & {*frame}:
        raise KvspliceError("The frame has no answers. Put them in a column that is called log_odds, or text.")
    if "order" in frame and not frame["order"].dropna().isin(range(_MOST_ORDERS)).all():
        raise KvspliceError(
            f"The frame's order must be a whole number from 0 to {_MOST_ORDERS - 1}, where it is given."
        )
    if frame.columns.has_duplicates:
        raise KvspliceError(f"The frame has two columns called {frame.columns[frame.columns.duplicated()][0]}.")
    for name in (name for name in (*_NAMES, *_CLUSTERS) if name in frame and frame[name].isna().any()):
        raise KvspliceError(f"The frame's column {name} has empty values.")
    present = frame.astype(object).where(frame.notna(), None).astype(dict.fromkeys(_NAMES, str))
    return [{str(k): value for k, value in row.items() if value is not None} for row in present.to_dict("records")]


def _completed(rows: Sequence[Row], table: dict[str, Any]) -> dict[str, Any]:
    """The plan, with the cells and probes that its contrasts name and that it leaves to the frame."""
    amendments = table.get("amendments")
    plans = [plan for plan in (table, *(amendments if isinstance(amendments, list) else ())) if isinstance(plan, dict)]

    def section(name: str) -> dict[str, Any]:
        return {key: value for plan in plans if isinstance(plan.get(name), dict) for key, value in plan[name].items()}

    named: dict[str, list[str]] = {"cell": [], "minus": [], "probe": []}
    for contrast in (contrast for contrast in section("contrasts").values() if isinstance(contrast, dict)):
        for key, names in named.items():
            given = contrast.get(key, [])
            names += map(str, given if isinstance(given, list) else [given])
    if isinstance(probes := table.setdefault("probes", {}), dict):
        probes |= {name: _probe_like(name, rows) for name in named["probe"] if name not in section("probes")}
    whole = {
        name
        for name, cell in section("cells").items()
        if isinstance(cell, dict) and cell.keys() >= {"visible", "cache"}
    }
    left = [name for name in (*section("cells"), *named["cell"], *named["minus"]) if name not in whole]
    return with_python_cells(table, dict.fromkeys(left, "frame"))


def _probe_like(name: str, rows: Sequence[Row]) -> dict[str, Any]:
    own = [row for row in rows if _base(row["probe"]) == name]
    orders = 1 + max((int(row.get("order", 0)) for row in own), default=0)
    if own and not any("log_odds" in row for row in own):
        return {"kind": "text", "text": name} | ({"temperature": 1.0, "seeds": orders} if orders > 1 else {})
    return {"kind": "choice" if orders > 1 or any(r["probe"] != name for r in own) else "answers", "text": name}


def _readout_of(rows: Sequence[Row], registered: Registered) -> str:
    """The plan's own, if the frame has it. A choice with one row for each item is read as words are."""
    choices = {given_name(probe.name) for _, probe in registered.bed.design if len(probe.orders) == 2}
    has_letters = any(row["probe"] in choices and row.get("order") == 1 for row in rows)
    has_words = any(row["probe"] in {f"{name}_words" for name in choices} for row in rows)
    return "letters" if has_letters and not (has_words and registered.entry.settings.readout == "words") else "words"


def _names_of(cell: str, probe: Probe, rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """What the frame may call a probed cell. Only a frame that `load_run` gave has the suffixes."""
    name = given_name(probe.name)
    is_unsuffixed = name.endswith("_words") and not any(row["probe"] == name for row in rows)
    yield cell, name.removesuffix("_words") if is_unsuffixed else name
    yield cell, f"{name}_ended"


def _base(probe: str) -> str:
    return probe.removesuffix("_ended").removesuffix("_words")


def _require_measured(entry: CustomEntry, cells: set[str], measured: set[tuple[str, str]]) -> None:
    for name, contrast in entry.contrasts.items():
        for cell, probe in (
            (cell, probe) for cell in (contrast.cell, contrast.minus) for probe in contrast.probe if cell
        ):
            if (cell, _base(probe)) not in measured:
                raise KvspliceError(
                    f"contrasts.{name}: the frame has no row of the probe {probe} in the cell {cell}. "
                    f"Its cells are {', '.join(sorted(cells)[:16])}."
                )


def _items(rows: Sequence[Row], entry: CustomEntry) -> dict[str, Item]:
    """By name, with numbers in their order, so that the order of the rows changes no interval."""
    given = {name for row in rows for name in row}
    cluster, texts = next((name for name in _CLUSTERS if name in given), "item"), _texts_read(entry, given)
    first: dict[str, Row] = {}
    for row in rows:
        for name in (cluster, *texts):
            if first.setdefault(row["item"], row).get(name) != row.get(name):
                what = "in two clusters" if name == cluster else f"with two values of {name}"
                raise KvspliceError(f"The frame has the item {row['item']} {what}. All its rows must agree in that.")
    names = sorted(first, key=lambda name: [(len(p), p) if p.isdecimal() else (0, p) for p in re.split(r"(\d+)", name)])
    clusters = {value: number for number, value in enumerate(dict.fromkeys(first[name][cluster] for name in names))}

    def item(name: str, row: Row) -> Item:
        # Whether a probe applies to an item is shown by its rows, so a text that nothing reads gets a stand-in.
        fields = (*_QUESTIONS, *_COLUMNS.values())
        own: dict[str, Any] = {field: str(row.get(field, "")) if field in texts else f"⟨{field}⟩" for field in fields}
        return Item(name, clusters[row[cluster]], **own, reply_ids=(0,))

    return {name: item(name, first[name]) for name in names}


def _texts_read(entry: CustomEntry, given: set[str]) -> list[str]:
    """The columns of an item's own texts that the plan reads. Refuses one that a contrast needs and is not `given`."""
    is_classed = any(probe.kind == "text" for probe in entry.probes.values()) and any(
        cell.visible for cell in entry.all_cells.values()
    )
    read = [name for name in (*_QUESTIONS, "reply") if name in given and is_classed]
    for name, contrast in entry.contrasts.items():
        roles = [entry.all_cells[cell].visible for cell in (contrast.cell, contrast.minus) if cell]
        placeholders = [
            p.replace("visible", role) for p in PLACEHOLDER.findall(contrast.mentions or "") for role in roles
        ]
        if contrast.probe and entry.probes[contrast.probe[0]].kind == "text" and not contrast.mentions:
            placeholders = ["original", *roles]
        for column in (_COLUMNS.get(placeholder, placeholder) for placeholder in placeholders):
            if column not in given:
                raise KvspliceError(
                    f"contrasts.{name}: this reads each item's {column}, and the frame has no such column."
                )
            read.append(column)
    return read


def _measurement(key: Key, row: Row, probe: Probe) -> Measurement:
    where = f"item {row['item']}, cell {row['cell']}, probe {row['probe']}"
    named = partial(Measurement, **key._asdict(), prompt=str(row.get("prompt", probe.text)))
    if isinstance(probe, FreeText):
        if "text" not in row:
            raise KvspliceError(
                f'The frame has no text in {where}. Give "" for an answer that was empty, and drop a row that has none.'
            )
        return named(text=str(row["text"]), truncated=bool(row.get("truncated")))
    try:
        measurement = named(log_odds=float(row["log_odds"]), mass=float(row["mass"]))
    except (KeyError, TypeError, ValueError):
        raise KvspliceError(
            f"The frame's log_odds or mass is not a finite number in {where}. Mend that row, or drop it."
        ) from None
    if not 0 <= round(float(row["mass"]), 2) <= 1:
        raise KvspliceError(f"A mass is a probability, and the frame has {row['mass']} in {where}.")
    return measurement


def _require_every_order(analysis: Analysis, registered: Registered, measurements: Mapping[Key, Measurement]) -> None:
    for probed in registered.bed.design_for(analysis.readout):
        for keys in map(probed.keys, analysis.items):
            if 0 < sum(key in measurements for key in keys) < len(keys):
                item, cell, probe, _ = keys[0]
                raise KvspliceError(
                    f"The frame lacks some of the {len(keys)} orders of item {item}, cell {given_name(cell)}, probe "
                    f"{given_name(probe)}."
                )


def _notes(frame: pd.DataFrame, analysis: Analysis, registered: Registered) -> list[str]:
    lacking = {
        item.item
        for cell, probe in registered.bed.design
        for item, rows in zip(analysis.items, analysis.rows(probe, cell), strict=True)
        if not rows
    }
    notes = {
        f"{len(lacking)} of {len(analysis.items)} items lack some cell, and are left out of what needs it.": lacking,
        "Texts are classed against the frame's own questions, and not against a whole pool.": any(
            isinstance(probe, FreeText) and cell.visible for cell, probe in registered.bed.design
        ),
        "The frame has no cluster column, so its items count as independent.": not {*_CLUSTERS} & {*frame},
        "The frame has no mass column, so nothing shows that the model gave one of the two answers.": (
            "log_odds" in frame and "mass" not in frame
        ),
    }
    return [note for note, applies in notes.items() if applies]
