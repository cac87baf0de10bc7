"""Does reasoning that comes before the answer bring the judgement of fit back to the visible text?"""

from kvsplice.beds.core.analysis import UNITS, Analysis, Measure
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.effects import SCALES, describe_traces
from kvsplice.beds.core.probes import Reasoned
from kvsplice.beds.core.wordings import FIT, FIT_CONCLUSIONS

FIT_REASONED = Reasoned(
    "fit_reasoned",
    FIT.text,
    conclusions=FIT_CONCLUSIONS,
    instruction="First say what the question asks and what the reply is about. Then decide.",
    opening="The question asks",
    conclusion="\n\nSo, does the reply answer the question ({} or {})? Answer:",
)


def analyse(analysis: Analysis) -> None:
    analysis.compare("T_off", FIT, OWN_FULL, OFF_RECOMPUTED)
    scales: dict[str, Measure] = SCALES | {"": "probability"}
    for suffix, measure in scales.items():
        plain = analysis.compare(f"D_off{suffix}", FIT, OFF_CACHED, OFF_DONOR, measure)
        reasoned = analysis.compare(f"D{suffix}", FIT_REASONED, OFF_CACHED, OFF_DONOR, measure)
        analysis.mean(f"recovery{suffix}", f"D_off{suffix} − D{suffix}", plain - reasoned, UNITS[measure])
        for cell in (OWN_FULL, OFF_RECOMPUTED):
            fits = analysis.column(measure, FIT_REASONED, cell)
            analysis.mean(f"reasoned_{cell.name}{suffix}", f"fit_reasoned in {cell.name}", fits, UNITS[measure])
    describe_traces(analysis, FIT_REASONED, FOUR_CELLS)


BED = Bed(
    "reason", "Does reasoning first bring fit back to the visible text?", cross(FOUR_CELLS, FIT, FIT_REASONED), analyse
)
