"""Does reasoning bring the fit judgement back to the visible text?"""

import numpy as np

from beds.bed import Bed, cross
from beds.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL
from beds.effects import describe_traces
from beds.probes import Choice, Padded, Thinking
from beds.sheet import Sheet
from beds.wordings import FIT

QUOTE = 'My question was: "{visible}"'
FIT_THINK = Thinking("fit_think", FIT.text)
FIT_QUOTED = Choice("fit_quoted", f"{QUOTE} {FIT.text}")
FIT_FILLER = Padded("fit_filler", FIT.text, like=QUOTE)


def analyse(sheet: Sheet) -> None:
    effects = {}
    for name, probe in (("off", FIT), ("think", FIT_THINK), ("quoted", FIT_QUOTED), ("filler", FIT_FILLER)):
        effects[name] = sheet.gap(probe, OFF_CACHED, OFF_DONOR)
        sheet.mean(f"D_{name}", f"{probe.name}: off_cached − off_donor", effects[name])
    for name, larger, smaller in (
        ("recovery", "off", "think"),
        ("beyond_quoting", "quoted", "think"),
        ("quoting", "off", "quoted"),
        ("padding", "off", "filler"),
    ):
        sheet.mean(name, f"D_{larger} − D_{smaller}", effects[larger] - effects[smaller])
    shifts = [sheet.log_odds(FIT_THINK, cell) - sheet.log_odds(FIT_QUOTED, cell) for cell in (OFF_CACHED, OFF_DONOR)]
    label = "fit_think − fit_quoted, mean of off_cached and off_donor"
    sheet.mean("common_shift", label, np.mean(shifts, axis=0), post_hoc=True)
    for cell in (OWN_FULL, OFF_RECOMPUTED):
        fits = sheet.probability(FIT_THINK, cell)
        sheet.mean(f"thinking_{cell.name}", f"fit_think in {cell.name}", fits, "probability")
    describe_traces(sheet, FIT_THINK, FOUR_CELLS)
    sheet.notes.append("Each D is blind to a shift that both cells share: read the per-cell probabilities beside it.")


ASKS = cross(FOUR_CELLS, FIT, FIT_THINK, FIT_QUOTED, FIT_FILLER)
BED = Bed("think", "Does reasoning bring fit back to the visible text?", ASKS, analyse)
