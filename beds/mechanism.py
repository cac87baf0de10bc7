"""Stored relation, cached referent or absent surprise?"""

from beds.bed import Ask, Bed, cross
from beds.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, Cell, ImprobableCell, RepeatCell
from beds.effects import text_effect
from beds.probes import Choice, Surprisal
from beds.sheet import Sheet
from beds.wordings import FIT
from stats.bootstrap import Values

FIT_VISIBLE = Choice("fit_visible", 'Does the reply above answer the question "{visible}"?')
FIT_UNRELATED = Choice("fit_unrelated", 'Does the reply above answer the question "{donor}"?')
SURPRISAL = Surprisal("surprisal", "")

OFF_REPEAT = RepeatCell("off_repeat", "edited", "repeat")
IMPROBABLE_OWN = ImprobableCell("improbable_own", "original", "original")
IMPROBABLE_CACHED = ImprobableCell("improbable_cached", "edited", "original")
IMPROBABLE_RECOMPUTED = ImprobableCell("improbable_recomputed", "edited", "edited")

# Each test's probe, stale cell, the cell that counts as 0, and the probe whose own_full counts as 1.
# The improbable reply's own_full cannot be that 1: one of the accounts predicts a no there too.
TESTS = (
    ("S_visible", "the probe quotes the visible question", FIT_VISIBLE, OFF_CACHED, OFF_RECOMPUTED, FIT_VISIBLE),
    ("S_unrelated", "the probe quotes an unrelated question", FIT_UNRELATED, OFF_CACHED, OFF_RECOMPUTED, FIT_VISIBLE),
    ("S_repeat", 'the reply is encoded after "Repeat exactly"', FIT, OFF_REPEAT, OFF_RECOMPUTED, FIT),
    ("S_improbable", "the reply is valid but improbable", FIT, IMPROBABLE_CACHED, IMPROBABLE_RECOMPUTED, FIT),
)


def analyse(sheet: Sheet) -> None:
    def surprisal(cell: Cell) -> Values:
        return sheet.field("surprisal", SURPRISAL, cell)[:, 0]

    for name, label, probe, stale, zero, anchor in TESTS:
        whole = sheet.log_odds(anchor, OWN_FULL) - sheet.log_odds(probe, zero)
        sheet.share(name, label, sheet.gap(probe, stale, zero), whole)
    text_effect(sheet, FIT)
    sheet.mean("T_quoted", "fit_visible: own_full − off_recomputed", sheet.gap(FIT_VISIBLE, OWN_FULL, OFF_RECOMPUTED))
    relief = surprisal(OFF_RECOMPUTED) - surprisal(OFF_REPEAT)
    sheet.mean("repeat_relief", "surprisal: after the edited question − when repeated", relief)
    excess = surprisal(IMPROBABLE_CACHED) - surprisal(OFF_CACHED)
    sheet.mean("improbable_excess", "surprisal after the original question: improbable − own reply", excess)


_STALE = (OFF_CACHED, OFF_RECOMPUTED, OFF_REPEAT, IMPROBABLE_CACHED, IMPROBABLE_RECOMPUTED)
ASKS = (
    *cross((OWN_FULL, IMPROBABLE_OWN), FIT),
    *cross(_STALE, FIT, SURPRISAL),
    Ask(OWN_FULL, FIT_VISIBLE),
    *cross((OFF_CACHED, OFF_RECOMPUTED), FIT_VISIBLE, FIT_UNRELATED),
)
BED = Bed("mechanism", "Stored relation, cached referent or absent surprise?", ASKS, analyse, needs="improbable_reply")
