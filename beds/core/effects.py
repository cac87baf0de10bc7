"""Contrasts that several beds compute."""

from __future__ import annotations

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, Cell
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.core.wordings import VR, WHICH_Q
from kvsplice.beds.items.text import normalise
from kvsplice.stats.bootstrap import Values


def text_effect(analysis: Analysis, probe: Probe, suffix: str = "", *, post_hoc: bool = False) -> None:
    """T, and the share S of it that the stale cache reproduces."""
    text = analysis.gap(probe, OWN_FULL, OFF_RECOMPUTED)
    cache = analysis.gap(probe, OFF_CACHED, OFF_RECOMPUTED)
    analysis.mean(f"T{suffix}", f"{probe.name}: own_full − off_recomputed", text, post_hoc=post_hoc)
    analysis.share(f"S{suffix}", f"{probe.name}: (off_cached − off_recomputed) ÷ T", cache, text, post_hoc=post_hoc)


def which_q_effect(analysis: Analysis) -> None:
    named = analysis.gives("visible", WHICH_Q, OFF_CACHED) - analysis.gives("visible", WHICH_Q, OFF_RECOMPUTED)
    analysis.mean("D_which_q", "which_q names the visible question: off_cached − off_recomputed", named, "rate")


def note_effect(analysis: Analysis, noted: Probe, plain: Probe) -> Values:
    effect = analysis.log_odds(noted, OFF_RECOMPUTED) - analysis.log_odds(plain, OFF_RECOMPUTED)
    analysis.mean("note_effect", f"{noted.name} − {plain.name}, in off_recomputed", effect)
    return effect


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


def describe_traces(analysis: Analysis, probe: Probe, cells: tuple[Cell, ...]) -> None:
    """How often traces restate the visible question."""
    for cell in cells:
        restated = [
            np.mean([normalise(item.wording(cell.visible)) in normalise(row.text or "") for row in rows] or np.nan)
            for item, rows in zip(analysis.items, analysis.rows(probe, cell), strict=True)
        ]
        label = f"traces that restate the visible question in {cell.name}"
        analysis.mean(f"restated_{cell.name}", label, np.array(restated, float), "rate")
