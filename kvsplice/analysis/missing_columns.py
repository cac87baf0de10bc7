"""Which pool column an unmeasured contrast waits for.

A bed's contrasts are code, so this is found by analysing a stand-in item with and without each column.
Only whether a contrast has any item is taken from that trial, and no figure.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.measurement import Measurement, Reading
from kvsplice.beds.items.item import Item

_OPTIONAL_COLUMNS = ("donor_question", "paraphrase", "answer", "edited_answer", "donor_answer")
_ANY_READING: Reading = {"log_odds": 1, "mass": 1, "text": "", "truncated": False}


def missing_columns(analysis: Analysis, bed: Bed) -> dict[str, str]:
    """The column, by the name of each contrast that no item has for want of one."""
    empty = [name for name, contrast in analysis.contrasts.items() if not contrast.estimate.n]
    if not empty or not analysis.items:
        return {}
    lacking = [column for column in _OPTIONAL_COLUMNS if not any(getattr(item, column) for item in analysis.items)]

    def measurable_with(columns: Collection[str]) -> set[str]:
        filled: dict[str, Any] = {column: column for column in columns}
        trial = _stand_in(replace(analysis.items[0], **filled), bed, analysis.readout)
        return {name for name in empty if trial.contrasts[name].estimate.n}

    possible = measurable_with(lacking)
    needs: dict[str, str] = {}
    for column in lacking:
        lost = possible - measurable_with({*lacking} - {column})
        needs |= {name: column for name in empty if name in lost and name not in needs}
    return needs


def _stand_in(item: Item, bed: Bed, readout: str) -> Analysis:
    keys = (key for probed in bed.design_for(readout) for key in probed.keys(item))
    trial = Analysis([item], {key: Measurement(**key._asdict(), prompt="", **_ANY_READING) for key in keys}, readout)
    bed.analyse(trial)
    return trial
