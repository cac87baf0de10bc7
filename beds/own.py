"""Who wrote the reply?"""

from beds.bed import Bed, cross
from beds.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR
from beds.effects import text_effect, which_q_effect
from beds.sheet import Sheet
from beds.wordings import OWN, WHICH_Q


def analyse(sheet: Sheet) -> None:
    effect = sheet.gap(OWN, OFF_CACHED, OFF_DONOR)
    sheet.mean("D", "own: off_cached − off_donor", effect)
    sheet.rate("D_positive", "items with D > 0", effect > 0)
    text_effect(sheet, OWN)
    which_q_effect(sheet)


BED = Bed("own", "Who wrote the reply?", cross(FOUR_CELLS, OWN, WHICH_Q), analyse)
