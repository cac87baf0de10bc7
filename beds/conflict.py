"""Does reasoning reveal that the cache and the text disagree?"""

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, ProbedCell, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.effects import describe_traces, note_effect
from kvsplice.beds.core.probes import Thinking
from kvsplice.beds.core.wordings import EDIT, EDIT_NOTE

EDIT_THINK = Thinking("edit_think", EDIT.text)
EDIT_NOTE_THINK = Thinking("edit_note_think", EDIT_NOTE.text)
CELLS = (OWN_FULL, OFF_CACHED, OFF_RECOMPUTED)


def analyse(analysis: Analysis) -> None:
    thinking, plain = (analysis.gap(probe, OFF_CACHED, OFF_RECOMPUTED) for probe in (EDIT_THINK, EDIT))
    analysis.mean("D", "edit_think: off_cached − off_recomputed", thinking)
    analysis.mean("D_off", "the same with thinking off", plain)
    analysis.mean("change", "D − D_off", thinking - plain)
    analysis.mean("T", "edit_think: own_full − off_recomputed", analysis.gap(EDIT_THINK, OWN_FULL, OFF_RECOMPUTED))
    note_effect(analysis, EDIT_NOTE_THINK, EDIT_THINK)
    describe_traces(analysis, EDIT_THINK, CELLS)


DESIGN = (*cross(CELLS, EDIT, EDIT_THINK), ProbedCell(OFF_RECOMPUTED, EDIT_NOTE_THINK))
BED = Bed("conflict", "Does reasoning reveal that cache and text disagree?", DESIGN, analyse)
