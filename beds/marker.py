"""How much of the ownership effect is a general loss of confidence?"""

import numpy as np

from beds.bed import Bed, cross
from beds.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL, Cell
from beds.effects import text_effect
from beds.probes import Choice
from beds.sheet import Sheet
from beds.wordings import OWN
from stats.bootstrap import Values

TRUE = (Choice("control_true_1", "Is a pillow softer than a brick?"), Choice("control_true_2", "Can a door be opened?"))
FALSE = (Choice("control_false_1", "Is a spoon larger than a house?"), Choice("control_false_2", "Can a chair sing?"))


def controls(sheet: Sheet, probes: tuple[Choice, ...], cell: Cell) -> Values:
    """Log-odds, as [items, controls]."""
    return np.column_stack([sheet.log_odds(probe, cell) for probe in probes])


def shrinkage(sheet: Sheet, cell: Cell, probes: tuple[Choice, ...] = TRUE + FALSE) -> Values:
    """Per item, the controls' mean |log-odds| in `cell` over those in off_cached; NaN where those are 0."""
    here, cached = (np.abs(controls(sheet, probes, c)).mean(axis=1) for c in (cell, OFF_CACHED))
    return np.asarray(here / np.where(cached > 0, cached, np.nan))


def analyse(sheet: Sheet) -> None:
    for suffix, cell in (("", OFF_DONOR), ("_recomputed", OFF_RECOMPUTED)):
        ratio = shrinkage(sheet, cell)
        effect = sheet.gap(OWN, OFF_CACHED, cell)
        generic = sheet.log_odds(OWN, OFF_CACHED) * (1 - ratio)
        sheet.mean(f"D{suffix}", f"own: off_cached − {cell.name}", effect)
        sheet.mean(f"r{suffix}", f"|control log-odds|: {cell.name} ÷ off_cached", ratio, "ratio")
        sheet.mean(f"G{suffix}", "generic part: own in off_cached × (1 − r)", generic)
        sheet.mean(f"D_adjusted{suffix}", "D − G", effect - generic)
        sheet.share(f"G_share{suffix}", "G ÷ D", generic, effect)
    sheet.mean("r_own_full", "|control log-odds|: own_full ÷ off_cached", shrinkage(sheet, OWN_FULL), "ratio")
    text_effect(sheet, OWN)
    # Shrinkage moves true and false controls towards each other; a criterion shift moves both one way.
    for name, probes, sign in (("true", TRUE, 1), ("false", FALSE, -1)):
        shift = (controls(sheet, probes, OFF_DONOR) - controls(sheet, probes, OFF_CACHED)).mean(axis=1)
        right = (sign * controls(sheet, probes, OWN_FULL) > 0).mean(axis=1)
        sheet.mean(f"r_{name}", f"r of the {name} controls", shrinkage(sheet, OFF_DONOR, probes), "ratio")
        sheet.mean(f"{name}_controls_shift", f"{name} controls: off_donor − off_cached", shift)
        sheet.mean(f"{name}_controls_right", f"{name} controls answered rightly in own_full", right, "rate")
    sheet.notes.append("D − G assumes that a misfitting cache scales ownership as it scales the controls.")


BED = Bed("marker", "Is the ownership effect just lost confidence?", cross(FOUR_CELLS, OWN, *TRUE, *FALSE), analyse)
