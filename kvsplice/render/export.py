"""A run as a tidy table, and CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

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
_OF_THE_ITEM = ("triad", "question", "edited_question", "donor_question", "reply")


def measurements_frame(run: Run) -> pd.DataFrame:
    """One row per item, cell, probe and order."""
    import pandas as pd

    frame = pd.DataFrame(list(run.rows.values()), columns=list(_MEASURED))
    frame = frame.astype(
        {"order": "Int64", "truncated": "boolean", "log_odds": float, "mass": float, "surprisal": float}
    )
    for name in _OF_THE_ITEM:
        frame[name] = frame["item"].map({key: getattr(item, name) for key, item in run.items.items()})
    return frame.assign(model=run.manifest.model)


def as_csv(frame: pd.DataFrame) -> str:
    return frame.astype(object).map(_inert).to_csv(index=False, lineterminator="\r\n")


def _inert(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value
