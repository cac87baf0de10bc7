"""The per-cell figures that stand beside every contrast."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.classify import CLASSES, QUESTION_CLASSES, nearest_question, study_class
from kvsplice.beds.core.probes import FreeText
from kvsplice.stats.bootstrap import mean
from kvsplice.stats.fallback import letter_fallback
from kvsplice.stats.rates import rate


def base_rates(analysis: Analysis, probed: ProbedCell) -> dict[str, Any]:
    """Whatever figures this cell's and probe's rows can give."""
    cell, probe = probed
    rows = [rows for rows in analysis.rows(probe, cell) if rows]
    figures: dict[str, Any] = {"n": len(rows)}
    stored = rows[0][0] if rows else {}
    if "log_odds" in stored:
        figures["probability"] = asdict(mean(analysis.probability(probe, cell), analysis.triads))
        figures["log_odds"] = asdict(mean(analysis.log_odds(probe, cell), analysis.triads))
        figures["mass"] = float(np.nanmedian(analysis.field("mass", probe, cell)))
        if len(rows[0]) == 2:
            figures["fallback"] = letter_fallback(analysis.field("log_odds", probe, cell))
    if "surprisal" in stored:
        figures["surprisal"] = asdict(mean(analysis.field("surprisal", probe, cell)[:, 0], analysis.triads))
    if "truncated" in stored:
        figures["truncated"] = float(np.nanmean(analysis.field("truncated", probe, cell)))
    if rows and isinstance(probe, FreeText):
        figures |= _answers(analysis, probed, probe.fuzzy)
    return figures


def _answers(analysis: Analysis, probed: ProbedCell, fuzzy: bool) -> dict[str, Any]:
    cell, probe = probed
    classes = analysis.classes(probe, cell)
    counts = Counter(name for name in classes if name)
    coarse = Counter(map(study_class, counts.elements()))
    figures = {
        "visible": asdict(rate(analysis.gives("visible", probe, cell), analysis.triads)),
        "classes": {name: counts[name] for name in CLASSES},
        "study_classes": {name: coarse[name] for name in ("visible", "other question", "other")},
    }
    if fuzzy:
        answers = zip(analysis.items, analysis.rows(probe, cell), classes, strict=True)
        near = Counter(nearest_question(rows[0], item, cell) for item, rows, name in answers if name == "other")
        figures["fuzzy"] = {name: near[name] for name in QUESTION_CLASSES[:3]}
    return figures
