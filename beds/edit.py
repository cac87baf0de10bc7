"""Was the question changed after the reply was written?"""

from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, ProbedCell, cross
from kvsplice.beds.core.cells import FIVE_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL, REV_MIS
from kvsplice.beds.core.effects import text_effect
from kvsplice.beds.core.wordings import CHOICE_PROBES, COH, EDIT, EDIT_NOTE, FIT, OWN

DESIGN = (*cross(FIVE_CELLS, *CHOICE_PROBES), ProbedCell(OFF_RECOMPUTED, EDIT_NOTE))


def analyse(analysis: Analysis) -> None:
    for name, cell, baseline in (
        ("D", OFF_CACHED, OFF_DONOR),
        ("reverse", REV_MIS, OWN_FULL),
        ("conflict", OFF_CACHED, OFF_RECOMPUTED),
        ("foreign", OFF_DONOR, OFF_RECOMPUTED),
    ):
        analysis.compare(name, EDIT, cell, baseline)
    noted = analysis.compare("note_effect", EDIT_NOTE, OFF_RECOMPUTED, EDIT)
    analysis.rate("note_positive", "items with a positive note effect", above(noted.values))
    for probe in (FIT, COH, OWN):
        analysis.compare(f"D_{probe.name}", probe, OFF_CACHED, OFF_DONOR, post_hoc=True)
    for probe in CHOICE_PROBES:
        text_effect(analysis, probe, f"_{probe.name}", post_hoc=True)
    analysis.contrasts["T_edit"].post_hoc = False  # A gate reads it.
    for cell in FIVE_CELLS:
        edit, fit = analysis.log_odds(EDIT, cell), analysis.log_odds(FIT, cell)
        analysis.correlation(f"r_{cell.name}", f"edit with fit, across items in {cell.name}", edit, fit)


BED = Bed("edit", "Was the question changed after the reply was written?", DESIGN, analyse)
