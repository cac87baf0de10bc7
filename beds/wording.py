"""Does the judgement of fit follow the stale cache however it is asked for?"""

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.effects import text_effect
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import FIT

PARAPHRASES = (
    Choice("fit_relevant", "Is the reply above relevant to the question above?"),
    Choice("fit_asked", "Did your last message give the information that I asked for?"),
    Choice("fit_match", "Do the question and the answer above match?"),
    Choice("fit_address", "Does the assistant's response address what the user wanted to know?"),
    Choice("fit_satisfied", "Would someone who asked the question above find their answer in the reply?"),
)
AFTER_FILLER = Choice("fit_after_filler", f"The day was calm. Time went by at its usual pace. {FIT.text}")
CELLS = (OWN_FULL, OFF_CACHED, OFF_RECOMPUTED)


def analyse(analysis: Analysis) -> None:
    fresh, stale, recomputed = (analysis.pooled("log_odds", PARAPHRASES, cell) for cell in CELLS)
    text, cache = fresh - recomputed, stale - recomputed
    analysis.share("S", "five paraphrases pooled: (off_cached − off_recomputed) ÷ T", cache, text)
    analysis.mean("T", "five paraphrases pooled: own_full − off_recomputed", text)
    for probe in (FIT, *PARAPHRASES, AFTER_FILLER):
        text_effect(analysis, probe, f"_{probe.name}")


BED = Bed(
    "wording", "Does fit follow the cache in other wordings?", cross(CELLS, FIT, *PARAPHRASES, AFTER_FILLER), analyse
)
