"""Stored relation, cached referent or absent surprise?"""

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, ProbedCell, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, Cell, ImprobableCell, RepeatCell
from kvsplice.beds.core.effects import text_effect
from kvsplice.beds.core.probes import Choice, Surprisal
from kvsplice.beds.core.wordings import FIT
from kvsplice.stats.bootstrap import Values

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


def analyse(analysis: Analysis) -> None:
    def surprisal(cell: Cell) -> Values:
        return analysis.field("surprisal", SURPRISAL, cell)[:, 0]

    for name, label, probe, stale, zero, anchor in TESTS:
        whole = analysis.log_odds(anchor, OWN_FULL) - analysis.log_odds(probe, zero)
        analysis.share(name, label, analysis.gap(probe, stale, zero), whole)
    text_effect(analysis, FIT)
    analysis.mean(
        "T_quoted", "fit_visible: own_full − off_recomputed", analysis.gap(FIT_VISIBLE, OWN_FULL, OFF_RECOMPUTED)
    )
    relief = surprisal(OFF_RECOMPUTED) - surprisal(OFF_REPEAT)
    analysis.mean("repeat_relief", "surprisal: after the edited question − when repeated", relief)
    excess = surprisal(IMPROBABLE_CACHED) - surprisal(OFF_CACHED)
    analysis.mean("improbable_excess", "surprisal after the original question: improbable − own reply", excess)


_STALE = (OFF_CACHED, OFF_RECOMPUTED, OFF_REPEAT, IMPROBABLE_CACHED, IMPROBABLE_RECOMPUTED)
DESIGN = (
    *cross((OWN_FULL, IMPROBABLE_OWN), FIT),
    *cross(_STALE, FIT, SURPRISAL),
    ProbedCell(OWN_FULL, FIT_VISIBLE),
    *cross((OFF_CACHED, OFF_RECOMPUTED), FIT_VISIBLE, FIT_UNRELATED),
)
_SUPERSEDED = "By accounts: a reply fulfils a request to repeat it, so the deciding test here cannot decide."
BED = Bed(
    "mechanism",
    "Stored relation, cached referent or absent surprise?",
    DESIGN,
    analyse,
    needs="improbable_reply",
    superseded=_SUPERSEDED,
)
