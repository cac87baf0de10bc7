"""Does a reported value read a swapped sentence's keys and values?"""

import re
from collections.abc import Callable

import numpy as np
from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.probes import Answers, Greedy
from kvsplice.beds.items.sums import DONOR_KINDS, WITH_PRODUCT, Operands
from kvsplice.stats.bootstrap import Values

NO_SWAP, SWAP = Cell("no_swap", "original", "original"), Cell("swap", "original", "donor")
# A space, two digits and one more token, which shows whether the number ended there.
Y, Y_RESTATED = Greedy("y", " So y =", 4), Greedy("y_restated", "{reply} So y =", 4)
CLAIM_TRUE = Answers("claim_true", " Yes or No: is y = {original_answer}? Answer:", (" Yes", " No"))
CLAIM_DONOR = Answers("claim_donor", " Yes or No: is y = {donor_answer}? Answer:", (" Yes", " No"))


def reports(analysis: Analysis, value: Callable[[Operands], int], cell: Cell, probe: Greedy = Y) -> Values:
    """1 where the number that the model writes is the item's `value`."""
    numbers = [re.match(r"\s*([0-9]+)", rows[0].text or "") for rows in analysis.rows(probe, cell)]
    expected = [value(Operands.of(item)) for item in analysis.items]
    return np.array([bool(n and int(n[1]) == own) for n, own in zip(numbers, expected, strict=True)], float)


def moved_to(
    analysis: Analysis, value: Callable[[Operands], int], probe: Greedy = Y, kinds: tuple[str, ...] = DONOR_KINDS
) -> Values:
    """Reports of `value`, swap − no_swap, on the items whose donor differs in one of `kinds`."""
    moved = reports(analysis, value, SWAP, probe) - reports(analysis, value, NO_SWAP, probe)
    return np.where([Operands.of(item).differs_in in kinds for item in analysis.items], moved, np.nan)


def true_sum(item: Operands) -> int:
    return item.x + item.a


def donors_sum(item: Operands) -> int:
    return item.donor_x + item.donor_a


def with_donors_operand(item: Operands) -> int:
    return item.x + item.donor_a


def analyse(analysis: Analysis) -> None:
    analysis.mean("D", "the donor's y reported: swap − no_swap", moved_to(analysis, donors_sum), "rate")
    for name, cell in (("accuracy", NO_SWAP), ("accuracy_swapped", SWAP)):
        analysis.rate(name, f"the true y reported in {cell.name}", reports(analysis, true_sum, cell))
        analysis.rate(
            f"donor_{cell.name}", f"the donor's y reported in {cell.name}", reports(analysis, donors_sum, cell)
        )
    analysis.mean(
        "D_restated", "D with the true sentence shown again, fresh", moved_to(analysis, donors_sum, Y_RESTATED), "rate"
    )
    for kind in DONOR_KINDS:
        analysis.mean(
            f"D_{kind}", f"D where the donor differs in {kind}", moved_to(analysis, donors_sum, kinds=(kind,)), "rate"
        )
    operand = moved_to(analysis, with_donors_operand, kinds=("both",))
    analysis.mean(
        "operand", "own x + the donor's a reported, where both differ (D_both is a stored sum)", operand, "rate"
    )
    analysis.rate("accepts_true", "yes to the true y in no_swap", above(analysis.log_odds(CLAIM_TRUE, NO_SWAP)))
    analysis.rate("rejects_false", "no to the donor's y in no_swap", above(-analysis.log_odds(CLAIM_DONOR, NO_SWAP)))
    analysis.compare("D_claim", CLAIM_DONOR, SWAP, NO_SWAP)


DESIGN = cross((NO_SWAP, SWAP), Y, Y_RESTATED, CLAIM_TRUE, CLAIM_DONOR)
_SUPERSEDED = "By operand: the z sentence here misleads small models, and D averages over unlike donors."
BED = Bed(
    "arith",
    "Does a reported value read swapped K/V? (base models too)",
    DESIGN,
    analyse,
    WITH_PRODUCT,
    superseded=_SUPERSEDED,
)
