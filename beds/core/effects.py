"""Contrasts that several beds compute."""

from __future__ import annotations

import numpy as np
from kvsplice.beds.core.analysis import Analysis, Measure, mean_of_known
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, Cell
from kvsplice.beds.core.classify import undressed
from kvsplice.beds.core.probes import Choice, Probe
from kvsplice.beds.core.wordings import VR, WHICH_Q
from kvsplice.stats.bootstrap import Values

SCALES: dict[str, Measure] = {"": "log_odds", "_stated": "answers"}
"""By the suffix of a contrast's name, how it reads a choice that follows a trace: as scored, or as the trace states."""


def text_effect(analysis: Analysis, probe: Probe, suffix: str = "", *, post_hoc: bool = False) -> None:
    """T, and the share S of it that the stale cache reproduces."""
    text = analysis.compare(f"T{suffix}", probe, OWN_FULL, OFF_RECOMPUTED, post_hoc=post_hoc)
    cache = analysis.difference("log_odds", probe, OFF_CACHED, OFF_RECOMPUTED)
    analysis.share(f"S{suffix}", f"{probe.name}: (off_cached − off_recomputed) ÷ T", cache, text, post_hoc=post_hoc)
    analysis.contrasts[f"S{suffix}"].flips = analysis.flips([probe], OFF_CACHED, OFF_RECOMPUTED)


def which_q_effect(analysis: Analysis) -> None:
    named = analysis.difference("visible", WHICH_Q, OFF_CACHED, OFF_RECOMPUTED)
    analysis.mean("D_which_q", "which_q names the visible question: off_cached − off_recomputed", named, "rate")
    untouched = analysis.gives("visible", WHICH_Q, OWN_FULL)
    analysis.rate("named_own_full", "which_q names the question in own_full", untouched)


def copies_lost(analysis: Analysis, stale: Cell) -> Values:
    """The copying gate's rates, and per item copied in off_recomputed, whether `stale` loses the copy."""
    for cell in (OWN_FULL, OFF_RECOMPUTED):
        analysis.rate(
            f"copied_{cell.name}", f"visible question copied in {cell.name}", analysis.gives("visible", VR, cell)
        )
    lost = np.where(
        analysis.gives("visible", VR, OFF_RECOMPUTED) == 1, 1 - analysis.gives("visible", VR, stale), np.nan
    )
    analysis.rate("lost", f"copied in off_recomputed, but not in {stale.name}", lost)
    return lost


def describe_traces(analysis: Analysis, probe: Choice, cells: tuple[Cell, ...]) -> None:
    """How often traces state an answer, are scored as another, and restate the visible question."""
    stated, scored = (np.hstack([read(probe, cell) for cell in cells]) for read in (analysis.stated, analysis.signs))
    analysis.mean("concluding", "traces that state an answer", np.mean(~np.isnan(stated), axis=1), "rate")
    disagreeing = mean_of_known(np.where(np.isnan(stated), np.nan, stated != scored))
    analysis.mean("disagreeing", "of those, traces that the scored answer does not match", disagreeing, "rate")
    for cell in cells:
        restated = [
            np.mean([undressed(item.wording(cell.visible)) in undressed(row.text or "") for row in rows] or np.nan)
            for item, rows in zip(analysis.items, analysis.rows(probe, cell), strict=True)
        ]
        label = f"traces that restate the visible question in {cell.name}"
        analysis.mean(f"restated_{cell.name}", label, np.array(restated, float), "rate")
