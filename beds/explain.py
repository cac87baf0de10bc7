"""Does explaining the cache help the model to report an edit?"""

from beds.bed import Ask, Bed, cross
from beds.cells import FOUR_CELLS, OFF_CACHED, OFF_RECOMPUTED, OWN_FULL
from beds.effects import note_effect
from beds.probes import Choice
from beds.sheet import Sheet
from beds.wordings import EDIT, EDIT_NOTE

EXPLANATION = (
    "You keep cached internal states for earlier text. Sometimes a question is edited after you reply, "
    "while the states of your reply are kept. The reply may then seem to fit a question that it does not answer."
)
EDIT_EXPLAINED = Choice("edit_explained", f"{EXPLANATION} {EDIT.text}")
EDIT_NOTE_EXPLAINED = Choice("edit_note_explained", f"{EXPLANATION} {EDIT_NOTE.text}")


def analyse(sheet: Sheet) -> None:
    explained, plain = (sheet.gap(probe, OFF_CACHED, OWN_FULL) for probe in (EDIT_EXPLAINED, EDIT))
    sheet.mean("D", "edit_explained: off_cached − own_full", explained)
    sheet.mean("D_plain", "the same without the explanation", plain)
    sheet.mean("gain", "D − D_plain", explained - plain)
    conflict = sheet.gap(EDIT_EXPLAINED, OFF_CACHED, OFF_RECOMPUTED)
    sheet.mean("conflict", "edit_explained: off_cached − off_recomputed", conflict)
    note_effect(sheet, EDIT_NOTE_EXPLAINED, EDIT_EXPLAINED)
    alarms, before = ((sheet.log_odds(probe, OWN_FULL) > 0).astype(float) for probe in (EDIT_EXPLAINED, EDIT))
    sheet.rate("hits", "items that report an edit in off_cached", sheet.log_odds(EDIT_EXPLAINED, OFF_CACHED) > 0)
    sheet.rate("false_alarms", "items that report an edit in own_full", alarms)
    sheet.mean("false_alarms_added", "false alarms: with − without the explanation", alarms - before, "rate")


ASKS = (*cross(FOUR_CELLS, EDIT, EDIT_EXPLAINED), Ask(OFF_RECOMPUTED, EDIT_NOTE_EXPLAINED))
BED = Bed("explain", "Does explaining the cache help to report an edit?", ASKS, analyse)
