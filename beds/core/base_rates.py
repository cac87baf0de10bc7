"""The per-cell figures that stand beside every contrast."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, TypeVar

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.classify import CLASSES, QUESTION_CLASSES, STUDY_CLASSES, nearest_question, study_class
from kvsplice.beds.core.probes import FreeText
from kvsplice.stats.bootstrap import mean
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.fallback import Fallback, letter_fallback
from kvsplice.stats.rates import rate
from pydantic import BaseModel, ConfigDict, Field

T = TypeVar("T")
Absent = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A field that is left out of the JSON where it is None."""


class CellFigures(BaseModel):
    """Of one probe in one cell. A kind of probe has only the figures that its answers can give."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    n: int
    probability: Absent[Estimate] = None
    """Of the first option, averaged over the orders."""
    log_odds: Absent[Estimate] = None
    mass: Absent[float] = None
    """The median probability of the two options together."""
    fallback: Absent[Fallback] = None
    surprisal: Absent[Estimate] = None
    truncated: Absent[float] = None
    """The share of texts that were cut at their token cap."""
    visible: Absent[Estimate] = None
    """The rate of answers that give the visible question."""
    classes: Absent[dict[str, int]] = None
    """Counts of answers, by each of `CLASSES`."""
    study_classes: Absent[dict[str, int]] = None
    fuzzy: Absent[dict[str, int]] = None
    """Of the answers classed as other, those that nearly match one of the item's questions."""


def base_rates(analysis: Analysis, probed: ProbedCell) -> CellFigures:
    cell, probe = probed
    rows = [rows for rows in analysis.rows(probe, cell) if rows]
    figures = CellFigures(n=len(rows))
    if not rows:
        return figures
    sample = rows[0][0]
    if sample.log_odds is not None:
        figures.probability = mean(analysis.probability(probe, cell), analysis.triads)
        figures.log_odds = mean(analysis.log_odds(probe, cell), analysis.triads)
        figures.mass = float(np.nanmedian(analysis.field("mass", probe, cell)))
        if len(rows[0]) == 2:
            figures.fallback = letter_fallback(analysis.field("log_odds", probe, cell))
    if sample.surprisal is not None:
        figures.surprisal = mean(analysis.field("surprisal", probe, cell)[:, 0], analysis.triads)
    if sample.truncated is not None or isinstance(probe, FreeText):
        figures.truncated = float(np.nanmean(analysis.field("truncated", probe, cell)))
    if isinstance(probe, FreeText):
        classes = analysis.classes(probe, cell)
        counts = Counter(name for name in classes if name)
        coarse = Counter(map(study_class, counts.elements()))
        figures.visible = rate(analysis.gives("visible", probe, cell), analysis.triads)
        figures.classes = {name: counts[name] for name in CLASSES}
        figures.study_classes = {name: coarse[name] for name in STUDY_CLASSES}
        figures.fuzzy = _near_matches(analysis, probed) if probe.fuzzy else None
    return figures


def _near_matches(analysis: Analysis, probed: ProbedCell) -> dict[str, int]:
    cell, probe = probed
    answers = zip(analysis.items, analysis.rows(probe, cell), analysis.classes(probe, cell), strict=True)
    near = Counter(nearest_question(rows[0], item, cell) for item, rows, name in answers if name == "other")
    return {name: near[name] for name in QUESTION_CLASSES[:3]}
