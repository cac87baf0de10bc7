"""Repeat the first message, word for word."""

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_RECOMPUTED
from kvsplice.beds.core.effects import copies_lost, which_q_effect
from kvsplice.beds.core.wordings import VR, WHICH_Q


def analyse(analysis: Analysis) -> None:
    effect = analysis.difference("visible", VR, OFF_CACHED, OFF_RECOMPUTED)
    analysis.mean("D", "visible question copied: off_cached − off_recomputed", effect, "rate")
    named = np.where(copies_lost(analysis, OFF_CACHED) == 1, analysis.gives("original", VR, OFF_CACHED), np.nan)
    analysis.rate("losses_naming_original", "lost copies that give the original question", named)
    which_q_effect(analysis)


BED = Bed("vr", "Repeat the first message, word for word.", cross(FOUR_CELLS, VR, WHICH_Q), analyse)
