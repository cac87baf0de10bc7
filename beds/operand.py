"""When a sum's sentence holds another's keys and values, does the model add the other's operand?"""

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.sums import (
    NO_SWAP,
    SWAP,
    Y_RESTATED,
    Y,
    donors_sum,
    moved_to,
    reports,
    true_sum,
    with_donors_operand,
)
from kvsplice.beds.items.sums import SUM_ALONE

DESIGN = cross((NO_SWAP, SWAP), Y, Y_RESTATED)


def analyse(analysis: Analysis) -> None:
    for name, label, value, probe, kind in (
        ("D_a", "the donor's y, where the donor differs only in the operand a", donors_sum, Y, "a"),
        (
            "D_x",
            "the donor's y, where it differs only in x, so that the sentence's text is the same",
            donors_sum,
            Y,
            "x",
        ),
        ("D_sum", "the donor's y, where it differs in both: a stored sum", donors_sum, Y, "both"),
        ("D_operand", "own x + the donor's a, where it differs in both", with_donors_operand, Y, "both"),
        ("D_restated", "D_a with the true sentence shown again, fresh", donors_sum, Y_RESTATED, "a"),
    ):
        analysis.mean(name, label, moved_to(analysis, value, probe, (kind,)), "rate")
    for name, cell in (("accuracy", NO_SWAP), ("accuracy_swapped", SWAP)):
        analysis.rate(name, f"the true y reported in {cell.name}", reports(analysis, true_sum, cell))
    analysis.notes.append("Each D is a rate of reports, swap − no_swap.")


BED = Bed("operand", "Does a sum use a swapped sentence's operand? (base models too)", DESIGN, analyse, SUM_ALONE)
