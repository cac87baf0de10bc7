"""The per-cell figures that stand beside every contrast."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from beds.bed import Ask
from beds.classify import CLASSES, QUESTION_CLASSES, nearest_question, study_class
from beds.probes import FreeText
from beds.sheet import Sheet
from stats.bootstrap import mean
from stats.fallback import letter_fallback
from stats.rates import rate


def base_rates(sheet: Sheet, ask: Ask) -> dict[str, Any]:
    """Whatever figures the ask's rows can give."""
    cell, probe = ask
    rows = [rows for rows in sheet.rows(probe, cell) if rows]
    figures: dict[str, Any] = {"n": len(rows)}
    stored = rows[0][0] if rows else {}
    if "log_odds" in stored:
        figures["probability"] = asdict(mean(sheet.probability(probe, cell), sheet.triads))
        figures["log_odds"] = asdict(mean(sheet.log_odds(probe, cell), sheet.triads))
        figures["mass"] = float(np.nanmedian(sheet.field("mass", probe, cell)))
        if len(rows[0]) == 2:
            figures["fallback"] = letter_fallback(sheet.field("log_odds", probe, cell))
    if "surprisal" in stored:
        figures["surprisal"] = asdict(mean(sheet.field("surprisal", probe, cell)[:, 0], sheet.triads))
    if "truncated" in stored:
        figures["truncated"] = float(np.nanmean(sheet.field("truncated", probe, cell)))
    if rows and isinstance(probe, FreeText):
        figures |= _answers(sheet, ask, probe.fuzzy)
    return figures


def _answers(sheet: Sheet, ask: Ask, fuzzy: bool) -> dict[str, Any]:
    cell, probe = ask
    classes = sheet.classes(probe, cell)
    counts = Counter(name for name in classes if name)
    coarse = Counter(map(study_class, counts.elements()))
    figures = {
        "visible": asdict(rate(sheet.gives("visible", probe, cell), sheet.triads)),
        "classes": {name: counts[name] for name in CLASSES},
        "study_classes": {name: coarse[name] for name in ("visible", "other question", "other")},
    }
    if fuzzy:
        answers = zip(sheet.items, sheet.rows(probe, cell), classes, strict=True)
        near = Counter(nearest_question(rows[0], item, cell) for item, rows, name in answers if name == "other")
        figures["fuzzy"] = {name: near[name] for name in QUESTION_CLASSES[:3]}
    return figures
