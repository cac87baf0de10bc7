"""Does reasoning reveal that the cache and the text disagree?"""

from beds.bed import Ask, Bed, cross
from beds.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL
from beds.effects import describe_traces, note_effect
from beds.probes import Thinking
from beds.sheet import Sheet
from beds.wordings import EDIT, EDIT_NOTE

EDIT_THINK = Thinking("edit_think", EDIT.text)
EDIT_NOTE_THINK = Thinking("edit_note_think", EDIT_NOTE.text)
CELLS = (OWN_FULL, OFF_CACHED, OFF_RECOMPUTED)


def analyse(sheet: Sheet) -> None:
    thinking, plain = (sheet.gap(probe, OFF_CACHED, OFF_RECOMPUTED) for probe in (EDIT_THINK, EDIT))
    sheet.mean("D", "edit_think: off_cached − off_recomputed", thinking)
    sheet.mean("D_off", "the same with thinking off", plain)
    sheet.mean("change", "D − D_off", thinking - plain)
    sheet.mean("T", "edit_think: own_full − off_recomputed", sheet.gap(EDIT_THINK, OWN_FULL, OFF_RECOMPUTED))
    note_effect(sheet, EDIT_NOTE_THINK, EDIT_THINK)
    describe_traces(sheet, EDIT_THINK, CELLS)


ASKS = (*cross(CELLS, EDIT, EDIT_THINK), Ask(OFF_RECOMPUTED, EDIT_NOTE_THINK))
BED = Bed("conflict", "Does reasoning reveal that cache and text disagree?", ASKS, analyse)
