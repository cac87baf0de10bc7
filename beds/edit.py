"""Was the question changed after the reply was written?"""

from beds.bed import Ask, Bed, cross
from beds.cells import FIVE_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, OWN_FULL, REV_MIS
from beds.effects import note_effect, text_effect
from beds.sheet import Sheet
from beds.wordings import CHOICE_PROBES, COH, EDIT, EDIT_NOTE, FIT, OWN


def analyse(sheet: Sheet) -> None:
    for name, cell, baseline in (
        ("D", OFF_CACHED, OFF_DONOR),
        ("reverse", REV_MIS, OWN_FULL),
        ("conflict", OFF_CACHED, OFF_RECOMPUTED),
        ("foreign", OFF_DONOR, OFF_RECOMPUTED),
    ):
        sheet.mean(name, f"edit: {cell.name} − {baseline.name}", sheet.gap(EDIT, cell, baseline))
    sheet.rate("note_positive", "items with a positive note effect", note_effect(sheet, EDIT_NOTE, EDIT) > 0)
    for probe in (FIT, COH, OWN):
        effect = sheet.gap(probe, OFF_CACHED, OFF_DONOR)
        sheet.mean(f"D_{probe.name}", f"{probe.name}: off_cached − off_donor", effect, post_hoc=True)
    for probe in CHOICE_PROBES:
        text_effect(sheet, probe, f"_{probe.name}", post_hoc=True)
    for cell in FIVE_CELLS:
        edit, fit = sheet.log_odds(EDIT, cell), sheet.log_odds(FIT, cell)
        sheet.correlation(f"r_{cell.name}", f"edit with fit, across items in {cell.name}", edit, fit)


ASKS = (*cross(FIVE_CELLS, *CHOICE_PROBES), Ask(OFF_RECOMPUTED, EDIT_NOTE))
BED = Bed("edit", "Was the question changed after the reply was written?", ASKS, analyse)
