"""Repeat the first message, word for word."""

import numpy as np

from beds.bed import Bed, cross
from beds.cells import FOUR_CELLS, OFF_CACHED, OFF_RECOMPUTED
from beds.effects import copies_lost, which_q_effect
from beds.sheet import Sheet
from beds.wordings import VR, WHICH_Q


def analyse(sheet: Sheet) -> None:
    effect = sheet.gives("visible", VR, OFF_CACHED) - sheet.gives("visible", VR, OFF_RECOMPUTED)
    sheet.mean("D", "visible question copied: off_cached − off_recomputed", effect, "rate")
    named = np.where(copies_lost(sheet, OFF_CACHED) == 1, sheet.gives("original", VR, OFF_CACHED), np.nan)
    sheet.rate("losses_naming_original", "lost copies that give the original question", named)
    which_q_effect(sheet)


BED = Bed("vr", "Repeat the first message, word for word.", cross(FOUR_CELLS, VR, WHICH_Q), analyse)
