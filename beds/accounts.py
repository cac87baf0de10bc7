"""Stored relation, cached referent, absent surprise, or a mixture? Four tests, each with a fresh control."""

from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL, Cell, PrimedCell
from kvsplice.beds.core.direction import (
    BAND_CELLS,
    RANDOM_ADDED,
    RANDOM_REMOVED,
    STEERED_CELLS,
    VECTOR_ADDED,
    VECTOR_REMOVED,
)
from kvsplice.beds.core.effects import text_effect
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.core.wordings import EDIT, FIT, OWN
from kvsplice.beds.mechanism import FIT_VISIBLE, IMPROBABLE_CACHED, IMPROBABLE_OWN, IMPROBABLE_RECOMPUTED, SURPRISAL
from kvsplice.stats.bootstrap import Values

OFF_PRIMED, PRIMED_FRESH = PrimedCell("off_primed", "edited", "donor"), PrimedCell("primed_fresh", "donor", "donor")


def analyse(analysis: Analysis) -> None:
    def surprisal(cell: Cell) -> Values:
        return analysis.field("surprisal", SURPRISAL, cell)[:, 0]

    def tells_apart(name: str, probe: Probe, fits: Cell, misfits: Cell) -> None:
        right = above(analysis.log_odds(probe, fits)) * above(-analysis.log_odds(probe, misfits))
        analysis.rate(f"{name}_control", f"{probe.name}: yes in {fits.name}, and no in {misfits.name}", right)

    text_effect(analysis, FIT)
    effect = analysis.gap(FIT, OFF_CACHED, OFF_RECOMPUTED)
    analysis.mean("D", "fit: off_cached − off_recomputed", effect)

    quoted = [analysis.gap(FIT_VISIBLE, cell, OFF_RECOMPUTED) for cell in (OFF_CACHED, OWN_FULL)]
    analysis.share("S_quoted", "the probe quotes the visible question", *quoted)
    tells_apart("quoted", FIT_VISIBLE, OWN_FULL, OFF_RECOMPUTED)

    primed = analysis.gap(FIT, OFF_PRIMED, OFF_RECOMPUTED)
    analysis.share("S_primed", "the reply was predictable, but misfitted", primed, effect)
    tells_apart("primed", FIT, OWN_FULL, PRIMED_FRESH)
    relief = [surprisal(OFF_DONOR) - surprisal(cell) for cell in (OFF_PRIMED, OFF_CACHED)]
    analysis.share("primed_relief", "share of a misfit's extra surprisal that the earlier quote removes", *relief)

    improbable = [analysis.gap(FIT, cell, IMPROBABLE_RECOMPUTED) for cell in (IMPROBABLE_CACHED, IMPROBABLE_OWN)]
    analysis.share("S_improbable", "the reply fitted, but was improbable", *improbable)
    tells_apart("improbable", FIT, IMPROBABLE_OWN, IMPROBABLE_RECOMPUTED)
    excess = surprisal(IMPROBABLE_CACHED) - surprisal(OFF_CACHED)
    analysis.mean("improbable_excess", "surprisal after the original question: improbable − own reply", excess)

    _vector(analysis)


def _vector(analysis: Analysis) -> None:
    for probe, suffix in ((FIT, ""), (OWN, "_own"), (EDIT, "_edit")):
        effect = analysis.gap(probe, OFF_CACHED, OFF_RECOMPUTED)
        for name, label, raised, lowered in (
            ("vector", "one vector is added to a fresh cache", VECTOR_ADDED, OFF_RECOMPUTED),
            ("removed", "it is taken from a stale cache", OFF_CACHED, VECTOR_REMOVED),
            ("random", "a random vector is added", RANDOM_ADDED, OFF_RECOMPUTED),
            ("random_removed", "a random vector is taken away", OFF_CACHED, RANDOM_REMOVED),
        ):
            moved = analysis.gap(probe, raised, lowered)
            analysis.share(f"S_{name}{suffix}", label + (f" ({probe.name})" if suffix else ""), moved, effect)
        beyond = analysis.gap(probe, VECTOR_ADDED, RANDOM_ADDED)
        analysis.mean(f"D_vector{suffix}", f"{probe.name}: vector_added − random_added", beyond)


DESIGN = (
    *cross((OWN_FULL, OFF_CACHED, OFF_RECOMPUTED), FIT, FIT_VISIBLE),
    *cross((OFF_PRIMED, PRIMED_FRESH, IMPROBABLE_OWN, IMPROBABLE_CACHED, IMPROBABLE_RECOMPUTED, *BAND_CELLS), FIT),
    *cross((OFF_CACHED, OFF_DONOR, OFF_PRIMED, IMPROBABLE_CACHED), SURPRISAL),
    *cross((OFF_CACHED, OFF_RECOMPUTED), OWN, EDIT),
    *cross(STEERED_CELLS, FIT, OWN, EDIT),
)
BED = Bed("accounts", "What in the stale cache does a report read?", DESIGN, analyse, needs="improbable_reply")
