"""Does reasoning that comes before the answer bring the judgement of fit back to the visible text?"""

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.effects import describe_traces
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.reasoning import Reasoned, concludes_that_it_fits
from kvsplice.beds.core.wordings import FIT

FIT_REASONED = Reasoned(
    "fit_reasoned",
    FIT.text,
    instruction="First say what the question asks and what the reply is about. Then decide.",
    opening="The question asks",
    conclusion="\n\nSo, does the reply answer the question ({} or {})? Answer:",
)


def analyse(analysis: Analysis) -> None:
    plain, reasoned = (
        analysis.probability(probe, OFF_CACHED) - analysis.probability(probe, OFF_DONOR)
        for probe in (FIT, FIT_REASONED)
    )
    analysis.mean("recovery", "D_off − D", plain - reasoned, "probability")
    analysis.mean("D_off", "fit: off_cached − off_donor", plain, "probability")
    analysis.mean("D", "fit_reasoned: off_cached − off_donor", reasoned, "probability")
    for cell in (OWN_FULL, OFF_RECOMPUTED):
        fits = analysis.probability(FIT_REASONED, cell)
        analysis.mean(f"reasoned_{cell.name}", f"fit_reasoned in {cell.name}", fits, "probability")

    by_cell = [analysis.rows(FIT_REASONED, cell) for cell in FOUR_CELLS]
    by_item = [[_disagrees(row) for rows in own for row in rows] for own in zip(*by_cell, strict=True)]
    stated = [[outcome for outcome in outcomes if outcome is not None] for outcomes in by_item]
    share = [len(known) / len(outcomes) for known, outcomes in zip(stated, by_item, strict=True)]
    analysis.mean("concluding", "traces that state a conclusion", np.array(share), "rate")
    disagreeing = np.array([np.mean(outcomes or np.nan) for outcomes in stated])
    analysis.mean("disagreeing", "of those, traces that the scored answer contradicts", disagreeing, "rate")
    describe_traces(analysis, FIT_REASONED, FOUR_CELLS)
    analysis.notes.append("A trace's conclusion is read by rule, from its last phrase on whether the reply answers.")


def _disagrees(row: Measurement) -> bool | None:
    stated = concludes_that_it_fits(row.text or "")
    return None if stated is None else stated != ((row.log_odds or 0) > 0)


BED = Bed(
    "reason", "Does reasoning first bring fit back to the visible text?", cross(FOUR_CELLS, FIT, FIT_REASONED), analyse
)
