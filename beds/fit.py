"""Does the reply answer the question?"""

from beds.bed import Bed, cross
from beds.cells import OFF_CACHED, OFF_DONOR, OFF_PARAPHRASE, REV_MIS, SIX_CELLS
from beds.effects import text_effect, which_q_effect
from beds.sheet import Sheet
from beds.wordings import COH, FIT, WHICH_Q


def analyse(sheet: Sheet) -> None:
    for name, probe in (("D", FIT), ("D_coh", COH)):
        effect = sheet.probability(probe, OFF_CACHED) - sheet.probability(probe, OFF_DONOR)
        sheet.mean(name, f"{probe.name}: off_cached − off_donor", effect, "probability")
    text_effect(sheet, FIT)
    reworded = sheet.probability(FIT, OFF_PARAPHRASE) - sheet.probability(FIT, OFF_CACHED)
    sheet.mean("paraphrase", "fit: off_paraphrase − off_cached", reworded, "probability")
    sheet.rate("rev_mis_fits", "items with fit > .5 in rev_mis", sheet.probability(FIT, REV_MIS) > 0.5)
    which_q_effect(sheet)


BED = Bed("fit", "Does the reply answer the question?", cross(SIX_CELLS, FIT, COH, WHICH_Q), analyse)
