"""Can the model copy a span that exists only in its stale cache?"""

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, StaleQuestionCell
from kvsplice.beds.core.effects import copies_lost
from kvsplice.beds.core.probes import FreeText
from kvsplice.beds.core.wordings import VR

QUESTION_STALE = StaleQuestionCell("question_stale", "edited", "original")
COPY_REPLY = FreeText(
    "copy_reply", "Repeat your reply above exactly, word for word, and nothing else.", 48, room_for="reply"
)

DESIGN = (*cross((OWN_FULL, QUESTION_STALE, OFF_RECOMPUTED), VR), *cross((OFF_CACHED, OFF_RECOMPUTED), COPY_REPLY))


def analyse(analysis: Analysis) -> None:
    effect = analysis.difference("original", VR, QUESTION_STALE, OFF_RECOMPUTED)
    analysis.mean("D", "original question copied: question_stale − off_recomputed", effect, "rate")
    copies_lost(analysis, QUESTION_STALE)
    echoed = analysis.difference("reply echo", COPY_REPLY, OFF_CACHED, OFF_RECOMPUTED)
    analysis.mean("D_reply", "the reply itself copied: off_cached − off_recomputed", echoed, "rate")


BED = Bed("stale-copy", "Copy a question that exists only in the stale cache.", DESIGN, analyse)
