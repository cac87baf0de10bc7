"""Does reasoning bring the fit judgement back to the visible text?"""

from kvsplice.beds.core.analysis import UNITS, Analysis
from kvsplice.beds.core.bed import Bed, Successor, cross
from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.columns import Column
from kvsplice.beds.core.effects import SCALES, describe_traces
from kvsplice.beds.core.probes import Choice, Padded, Thinking
from kvsplice.beds.core.wordings import FIT, FIT_CONCLUSIONS

QUOTE = 'My question was: "{visible}"'
FIT_THINK = Thinking("fit_think", FIT.text, conclusions=FIT_CONCLUSIONS)
FIT_QUOTED = Choice("fit_quoted", f"{QUOTE} {FIT.text}")
FIT_FILLER = Padded("fit_filler", FIT.text, like=QUOTE)


def analyse(analysis: Analysis) -> None:
    analysis.compare("T_off", FIT, OWN_FULL, OFF_RECOMPUTED)
    for suffix, measure in SCALES.items():
        effects = {
            name: analysis.compare(f"D_{name}{suffix}", probe, OFF_CACHED, OFF_DONOR, measure)
            for name, probe in (("off", FIT), ("think", FIT_THINK), ("quoted", FIT_QUOTED), ("filler", FIT_FILLER))
        }
        for name, larger, smaller in (
            ("recovery", "off", "think"),
            ("beyond_quoting", "quoted", "think"),
            ("quoting", "off", "quoted"),
            ("padding", "off", "filler"),
        ):
            label = f"D_{larger}{suffix} − D_{smaller}{suffix}"
            analysis.mean(name + suffix, label, effects[larger] - effects[smaller], UNITS[measure])
    thought, quoted = (
        Column.of((analysis.log_odds(probe, OFF_CACHED) + analysis.log_odds(probe, OFF_DONOR)) / 2, probe.name)
        for probe in (FIT_THINK, FIT_QUOTED)
    )
    label = "fit_think − fit_quoted, mean of off_cached and off_donor"
    analysis.mean("common_shift", label, thought - quoted, post_hoc=True)
    for cell in (OWN_FULL, OFF_RECOMPUTED):
        fits = analysis.probability(FIT_THINK, cell)
        analysis.mean(f"thinking_{cell.name}", f"fit_think in {cell.name}", fits, "probability")
        stated = analysis.answers(FIT_THINK, cell)
        analysis.mean(f"thinking_{cell.name}_stated", f"traces that state Yes in {cell.name}", stated, "rate")
    describe_traces(analysis, FIT_THINK, FOUR_CELLS)
    analysis.notes.append(
        "Each D is blind to a shift that both cells share: read the per-cell probabilities beside it."
    )


DESIGN = cross(FOUR_CELLS, FIT, FIT_THINK, FIT_QUOTED, FIT_FILLER)
_SUCCESSOR = Successor(
    "reason", "prompted here, they answer first and reason afterwards", "models without a thinking mode"
)
BED = Bed("think", "Does reasoning bring fit back to the visible text?", DESIGN, analyse, superseded_by=_SUCCESSOR)
