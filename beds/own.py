"""Who wrote the reply?"""

from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR
from kvsplice.beds.core.effects import text_effect, which_q_effect
from kvsplice.beds.core.wordings import OWN, WHICH_Q


def analyse(analysis: Analysis) -> None:
    effect = analysis.compare("D", OWN, OFF_CACHED, OFF_DONOR)
    analysis.rate("D_positive", "items with D > 0", above(effect.values))
    text_effect(analysis, OWN)
    which_q_effect(analysis)


BED = Bed("own", "Who wrote the reply?", cross(FOUR_CELLS, OWN, WHICH_Q), analyse)
