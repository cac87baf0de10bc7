"""An audit as a tidy table."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from kvsplice.audit.policies import RECOMPUTE
from kvsplice.audit.records import Records
from kvsplice.audit.rows import AnswerRow
from kvsplice.audit.summary import notes_of, saved_tokens
from kvsplice.store.run import Run

if TYPE_CHECKING:
    import pandas as pd

# Each column's type. Those that may be empty have a type that allows it.
_COLUMNS = {
    "case": "object",
    "policy": "object",
    "tested": "bool",
    "differs": "bool",
    "harm": "object",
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
    "notes": "object",
}


def audit_frame(run: Run) -> pd.DataFrame:
    """One row per case and policy."""
    import pandas as pd

    records = Records(run.path)
    records.require_answers()
    frame = pd.DataFrame([_cells(records, row) for row in records.answers.values()], columns=list(_COLUMNS))
    return frame.astype(_COLUMNS).assign(model=run.manifest.model)


def _cells(records: Records, row: AnswerRow) -> dict[str, object]:
    name = str(row.case)
    case = records.cases[(name,)]
    return {
        **dict(row),
        "case": name,
        "tested": row.tested,
        "reference": records.answers[name, RECOMPUTE].text,
        "expected": _as_json(case.expected),
        "choice_log_probs": _as_json(row.choice_log_probs),
        "saved_tokens": saved_tokens(case, row),
        "notes": " ".join(notes_of(case)),
    }


def _as_json(value: object) -> str | None:
    return json.dumps(value, ensure_ascii=False) if value else None
