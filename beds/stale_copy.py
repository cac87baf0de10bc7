"""Can the model copy a span that exists only in its stale cache?"""

from beds.bed import Bed, cross
from beds.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, StaleQuestionCell
from beds.effects import copies_lost
from beds.probes import FreeText
from beds.sheet import Sheet
from beds.wordings import VR

QUESTION_STALE = StaleQuestionCell("question_stale", "edited", "original")
COPY_REPLY = FreeText("copy_reply", "Repeat your reply above exactly, word for word, and nothing else.", 48)


def analyse(sheet: Sheet) -> None:
    effect = sheet.gives("original", VR, QUESTION_STALE) - sheet.gives("original", VR, OFF_RECOMPUTED)
    sheet.mean("D", "original question copied: question_stale − off_recomputed", effect, "rate")
    copies_lost(sheet, QUESTION_STALE)
    echoed = sheet.gives("reply echo", COPY_REPLY, OFF_CACHED) - sheet.gives("reply echo", COPY_REPLY, OFF_RECOMPUTED)
    sheet.mean("D_reply", "the reply itself copied: off_cached − off_recomputed", echoed, "rate")


ASKS = (*cross((OWN_FULL, QUESTION_STALE, OFF_RECOMPUTED), VR), *cross((OFF_CACHED, OFF_RECOMPUTED), COPY_REPLY))
BED = Bed("stale-copy", "Copy a question that exists only in the stale cache.", ASKS, analyse)
