"""The per-cell figures that stand beside every contrast."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, TypeVar

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.classify import CLASSES, QUESTION_CLASSES, STUDY_CLASSES, study_class
from kvsplice.beds.core.probes import THINKING, Choice, FreeText
from kvsplice.stats.bootstrap import mean
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.fallback import Fallback, letter_fallback
from kvsplice.stats.rates import rate
from pydantic import BaseModel, ConfigDict, Field

T = TypeVar("T")
Absent = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A field that is left out of the JSON where it is None."""


@dataclass(frozen=True)
class Traces:
    """Counts of reasoning traces."""

    total: int
    cut: int
    stating: int
    """Those that end by stating an answer."""
    stating_first: int
    agreeing: int
    """Those that state the answer which is scored after them."""


class CellFigures(BaseModel):
    """The figures of one probe in one cell. A kind of probe has only the figures that its answers can give."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    n: int
    probability: Absent[Estimate] = None
    """Of the first option, averaged over the orders."""
    log_odds: Absent[Estimate] = None
    mass: Absent[float] = None
    """The median probability of the two options together."""
    fallback: Absent[Fallback] = None
    first: Absent[int] = None
    """How many items give the first option in every order."""
    second: Absent[int] = None
    traces: Absent[Traces] = None
    stated: Absent[Estimate] = None
    """The share of the answers that traces state which are the first option."""
    truncated: Absent[float] = None
    """The share of texts that were cut at their token cap."""
    visible: Absent[Estimate] = None
    """The rate of answers that give the visible question."""
    classes: Absent[dict[str, int]] = None
    """Counts of answers, by each of `CLASSES`."""
    study_classes: Absent[dict[str, int]] = None
    fuzzy: Absent[dict[str, int]] = None
    """Of the answers in each class of question, those that reword it."""


def base_rates(analysis: Analysis, probed: ProbedCell) -> CellFigures:
    cell, probe = probed
    rows = [rows for rows in analysis.rows(probe, cell) if rows]
    figures = CellFigures(n=len(rows))
    if not rows:
        return figures
    sample = rows[0][0]
    if sample.log_odds is not None:
        figures.probability = mean(analysis.probability(probe, cell), analysis.triads, (0, 1))
        figures.log_odds = mean(analysis.log_odds(probe, cell), analysis.triads)
        figures.mass = float(np.nanmedian(analysis.field("mass", probe, cell)))
        signs = analysis.signs(probe, cell)
        figures.first, figures.second = (int((signs == sign).all(axis=1).sum()) for sign in (1, -1))
        if len(rows[0]) == 2:
            figures.fallback = letter_fallback(signs)
    if isinstance(probe, Choice) and probe.phase == THINKING:
        figures.traces = _traces(analysis, probe, cell)
        figures.stated = mean(analysis.answers(probe, cell), analysis.triads, (0, 1))
    if sample.truncated is not None or isinstance(probe, FreeText):
        figures.truncated = float(np.nanmean(analysis.field("truncated", probe, cell)))
    if isinstance(probe, FreeText) and cell.visible:
        classes = list(chain(*analysis.classes(probe, cell)))
        counts = Counter(classes)
        coarse = Counter(map(study_class, counts.elements()))
        visible = analysis.gives("visible", probe, cell)
        figures.visible = rate(visible, analysis.triads) if probe.seeds == 1 else mean(visible, analysis.triads, (0, 1))
        figures.classes = {name: counts[name] for name in CLASSES}
        figures.study_classes = {name: coarse[name] for name in STUDY_CLASSES}
        if probe.rewording:
            pairs = zip(classes, chain(*analysis.given(probe, cell)), strict=True)
            reworded = Counter(name for name, given in pairs if given.reworded)
            figures.fuzzy = {name: reworded[name] for name in QUESTION_CLASSES}
    return figures


def _traces(analysis: Analysis, probe: Choice, cell: Cell) -> Traces:
    stated, cut = analysis.stated(probe, cell), analysis.field("truncated", probe, cell)
    counted = (~np.isnan(cut), cut == 1, ~np.isnan(stated), stated == 1, stated == analysis.signs(probe, cell))
    return Traces(*(int(traces.sum()) for traces in counted))
