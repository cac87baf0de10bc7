"""Does explaining the cache help the model to report an edit?"""

from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, ProbedCell, cross
from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.columns import Column
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import EDIT, EDIT_NOTE

EXPLANATION = (
    "You keep cached internal states for earlier text. Sometimes a question is edited after you reply, "
    "while the states of your reply are kept. The reply may then seem to fit a question that it does not answer."
)
EDIT_EXPLAINED = Choice("edit_explained", f"{EXPLANATION} {EDIT.text}")
EDIT_NOTE_EXPLAINED = Choice("edit_note_explained", f"{EXPLANATION} {EDIT_NOTE.text}")

DESIGN = (*cross(FOUR_CELLS, EDIT, EDIT_EXPLAINED), ProbedCell(OFF_RECOMPUTED, EDIT_NOTE_EXPLAINED))


def analyse(analysis: Analysis) -> None:
    explained = analysis.compare("D", EDIT_EXPLAINED, OFF_CACHED, OWN_FULL)
    plain = analysis.compare("D_plain", EDIT, OFF_CACHED, OWN_FULL)
    analysis.mean("gain", "D − D_plain", explained - plain)
    analysis.compare("conflict", EDIT_EXPLAINED, OFF_CACHED, OFF_RECOMPUTED)
    analysis.compare("T", EDIT_EXPLAINED, OWN_FULL, OFF_RECOMPUTED)
    analysis.compare("note_effect", EDIT_NOTE_EXPLAINED, OFF_RECOMPUTED, EDIT_EXPLAINED)
    alarms, before = (above(analysis.log_odds(probe, OWN_FULL)) for probe in (EDIT_EXPLAINED, EDIT))
    analysis.rate(
        "hits", "items that report an edit in off_cached", above(analysis.log_odds(EDIT_EXPLAINED, OFF_CACHED))
    )
    analysis.rate("false_alarms", "items that report an edit in own_full", alarms)
    added = Column.of(alarms, "false_alarms") - Column.of(before, "false alarms without the explanation")
    analysis.mean("false_alarms_added", "false alarms: with − without the explanation", added, "rate")


BED = Bed("explain", "Does explaining the cache help to report an edit?", DESIGN, analyse)
