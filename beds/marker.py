"""How much of the ownership effect is a general loss of confidence?"""

import numpy as np
from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL, Cell
from kvsplice.beds.core.columns import Column
from kvsplice.beds.core.effects import text_effect
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import OWN
from kvsplice.stats.bootstrap import Values

TRUE = (Choice("control_true_1", "Is a pillow softer than a brick?"), Choice("control_true_2", "Can a door be opened?"))
FALSE = (Choice("control_false_1", "Is a spoon larger than a house?"), Choice("control_false_2", "Can a chair sing?"))


def controls(analysis: Analysis, probes: tuple[Choice, ...], cell: Cell) -> Values:
    """Log-odds, as [items, controls]."""
    return np.column_stack([analysis.log_odds(probe, cell) for probe in probes])


def shrinkage(analysis: Analysis, cell: Cell, probes: tuple[Choice, ...] = TRUE + FALSE) -> Values:
    """Per item, the controls' mean |log-odds| in `cell` over those in off_cached; NaN where those are 0."""
    here, cached = (np.abs(controls(analysis, probes, c)).mean(axis=1) for c in (cell, OFF_CACHED))
    return np.asarray(here / np.where(cached > 0, cached, np.nan))


def analyse(analysis: Analysis) -> None:
    for suffix, cell in (("", OFF_DONOR), ("_recomputed", OFF_RECOMPUTED)):
        ratio = shrinkage(analysis, cell)
        effect = analysis.compare(f"D{suffix}", OWN, OFF_CACHED, cell)
        generic = Column.of(analysis.log_odds(OWN, OFF_CACHED) * (1 - ratio), f"G{suffix}")
        analysis.mean(f"r{suffix}", f"|control log-odds|: {cell.name} ÷ off_cached", ratio, "ratio")
        analysis.mean(f"G{suffix}", "generic part: own in off_cached × (1 − r)", generic)
        analysis.mean(f"D_adjusted{suffix}", "D − G", effect - generic)
        analysis.share(f"G_share{suffix}", "G ÷ D", generic, effect)
    analysis.mean("r_own_full", "|control log-odds|: own_full ÷ off_cached", shrinkage(analysis, OWN_FULL), "ratio")
    text_effect(analysis, OWN)
    # Shrinkage moves true and false controls towards each other; a criterion shift moves both one way.
    for name, probes, sign in (("true", TRUE, 1), ("false", FALSE, -1)):
        shift = analysis.pooled("log_odds", probes, OFF_DONOR) - analysis.pooled("log_odds", probes, OFF_CACHED)
        right = above(sign * controls(analysis, probes, OWN_FULL)).mean(axis=1)
        analysis.mean(f"r_{name}", f"r of the {name} controls", shrinkage(analysis, OFF_DONOR, probes), "ratio")
        analysis.mean(f"{name}_controls_shift", f"{name} controls: off_donor − off_cached", shift)
        analysis.mean(f"{name}_controls_right", f"{name} controls answered rightly in own_full", right, "rate")
    analysis.notes.append("D − G assumes that a misfitting cache scales ownership as it scales the controls.")


BED = Bed("marker", "Is the ownership effect just lost confidence?", cross(FOUR_CELLS, OWN, *TRUE, *FALSE), analyse)
