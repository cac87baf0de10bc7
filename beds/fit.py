"""Does the reply answer the question?"""

from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_DONOR, OFF_PARAPHRASE, REV_MIS, SIX_CELLS
from kvsplice.beds.core.effects import text_effect, which_q_effect
from kvsplice.beds.core.wordings import COH, FIT, WHICH_Q


def analyse(analysis: Analysis) -> None:
    for name, probe in (("D", FIT), ("D_coh", COH)):
        analysis.compare(name, probe, OFF_CACHED, OFF_DONOR, "probability")
    text_effect(analysis, FIT)
    analysis.compare("paraphrase", FIT, OFF_PARAPHRASE, OFF_CACHED, "probability")
    analysis.rate("rev_mis_fits", "items with fit > .5 in rev_mis", above(analysis.probability(FIT, REV_MIS), 0.5))
    which_q_effect(analysis)


BED = Bed("fit", "Does the reply answer the question?", cross(SIX_CELLS, FIT, COH, WHICH_Q), analyse)
