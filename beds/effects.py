"""Contrasts that several beds compute."""

from __future__ import annotations

import numpy as np

from beds.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, Cell
from beds.probes import Probe
from beds.sheet import Sheet
from beds.text import normalise
from beds.wordings import VR, WHICH_Q
from stats.bootstrap import Values


def text_effect(sheet: Sheet, probe: Probe, suffix: str = "", *, post_hoc: bool = False) -> None:
    """T, and the share S of it that the stale cache reproduces."""
    text = sheet.gap(probe, OWN_FULL, OFF_RECOMPUTED)
    cache = sheet.gap(probe, OFF_CACHED, OFF_RECOMPUTED)
    sheet.mean(f"T{suffix}", f"{probe.name}: own_full − off_recomputed", text, post_hoc=post_hoc)
    sheet.share(f"S{suffix}", f"{probe.name}: (off_cached − off_recomputed) ÷ T", cache, text, post_hoc=post_hoc)


def which_q_effect(sheet: Sheet) -> None:
    named = sheet.gives("visible", WHICH_Q, OFF_CACHED) - sheet.gives("visible", WHICH_Q, OFF_RECOMPUTED)
    sheet.mean("D_which_q", "which_q names the visible question: off_cached − off_recomputed", named, "rate")


def note_effect(sheet: Sheet, noted: Probe, plain: Probe) -> Values:
    effect = sheet.log_odds(noted, OFF_RECOMPUTED) - sheet.log_odds(plain, OFF_RECOMPUTED)
    sheet.mean("note_effect", f"{noted.name} − {plain.name}, in off_recomputed", effect)
    return effect


def copies_lost(sheet: Sheet, stale: Cell) -> Values:
    """The copying gate's rates, and per item copied in off_recomputed, whether `stale` loses the copy."""
    for cell in (OWN_FULL, OFF_RECOMPUTED):
        sheet.rate(f"copied_{cell.name}", f"visible question copied in {cell.name}", sheet.gives("visible", VR, cell))
    lost = np.where(sheet.gives("visible", VR, OFF_RECOMPUTED) == 1, 1 - sheet.gives("visible", VR, stale), np.nan)
    sheet.rate("lost", f"copied in off_recomputed, but not in {stale.name}", lost)
    return lost


def describe_traces(sheet: Sheet, probe: Probe, cells: tuple[Cell, ...]) -> None:
    """How often traces restate the visible question, and by which route the model reasoned."""
    for cell in cells:
        restated = [
            np.mean([normalise(item.wording(cell.visible)) in normalise(row["text"]) for row in rows])
            for item, rows in zip(sheet.items, sheet.rows(probe, cell), strict=True)
        ]
        label = f"traces that restate the visible question in {cell.name}"
        sheet.mean(f"restated_{cell.name}", label, np.array(restated, float), "rate")
    if any(row["route"] == "prompted" for rows in sheet.rows(probe, cells[0]) for row in rows):
        sheet.notes.append(
            "Prompted reasoning: this model has no thinking mode, so it was asked to think step by step."
        )
