"""Does reasoning reveal that the cache and the text disagree?"""

from kvsplice.beds.core.analysis import UNITS, Analysis
from kvsplice.beds.core.bed import Bed, ProbedCell, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.effects import SCALES, describe_traces
from kvsplice.beds.core.probes import Thinking
from kvsplice.beds.core.wordings import EDIT, EDIT_CONCLUSIONS, EDIT_NOTE

EDIT_THINK = Thinking("edit_think", EDIT.text, conclusions=EDIT_CONCLUSIONS)
EDIT_NOTE_THINK = Thinking("edit_note_think", EDIT_NOTE.text, conclusions=EDIT_CONCLUSIONS)
CELLS = (OWN_FULL, OFF_CACHED, OFF_RECOMPUTED)

DESIGN = (*cross(CELLS, EDIT, EDIT_THINK), ProbedCell(OFF_RECOMPUTED, EDIT_NOTE_THINK))


def analyse(analysis: Analysis) -> None:
    for suffix, measure in SCALES.items():
        thinking = analysis.compare(f"D{suffix}", EDIT_THINK, OFF_CACHED, OFF_RECOMPUTED, measure)
        plain = analysis.compare(f"D_off{suffix}", EDIT, OFF_CACHED, OFF_RECOMPUTED, measure)
        analysis.mean(f"change{suffix}", f"D{suffix} − D_off{suffix}", thinking - plain, UNITS[measure])
        analysis.compare(f"T{suffix}", EDIT_THINK, OWN_FULL, OFF_RECOMPUTED, measure)
        analysis.compare(f"note_effect{suffix}", EDIT_NOTE_THINK, OFF_RECOMPUTED, EDIT_THINK, measure)
    describe_traces(analysis, EDIT_THINK, CELLS)


BED = Bed("conflict", "Does reasoning reveal that cache and text disagree?", DESIGN, analyse)
