"""Does a reported value read a swapped sentence's keys and values?"""

import re
from collections.abc import Callable
from typing import cast

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.items.sums import DONOR_KINDS, Claim, Digits, Sum, SumCell, draw_sums
from kvsplice.stats.bootstrap import Values

NO_SWAP, SWAP = SumCell("no_swap", "original", "original"), SumCell("swap", "original", "donor")
Y, Y_RESTATED = Digits("y", " So y ="), Digits("y_restated", "{reply} So y =")
CLAIM_TRUE = Claim("claim_true", " Yes or No: is y = {sum}? Answer:")
CLAIM_DONOR = Claim("claim_donor", " Yes or No: is y = {donor_sum}? Answer:")


def analyse(analysis: Analysis) -> None:
    sums = cast(list[Sum], analysis.items)

    def reports(value: Callable[[Sum], int], cell: Cell, probe: Digits = Y) -> Values:
        numbers = [re.match(r"\s*([0-9]+)", rows[0]["text"]) for rows in analysis.rows(probe, cell)]
        return np.array([bool(n and int(n[1]) == value(s)) for n, s in zip(numbers, sums, strict=True)], float)

    def moved_to(value: Callable[[Sum], int], probe: Digits = Y, kinds: tuple[str, ...] = DONOR_KINDS) -> Values:
        moved = reports(value, SWAP, probe) - reports(value, NO_SWAP, probe)
        return np.where([item.differs_in in kinds for item in sums], moved, np.nan)

    def donors(item: Sum) -> int:
        return item.donor_x + item.donor_a

    analysis.mean("D", "the donor's y reported: swap − no_swap", moved_to(donors), "rate")
    for name, cell in (("accuracy", NO_SWAP), ("accuracy_swapped", SWAP)):
        analysis.rate(name, f"the true y reported in {cell.name}", reports(lambda item: item.x + item.a, cell))
        analysis.rate(f"donor_{cell.name}", f"the donor's y reported in {cell.name}", reports(donors, cell))
    analysis.mean("D_restated", "D with the true sentence shown again, fresh", moved_to(donors, Y_RESTATED), "rate")
    for kind in DONOR_KINDS:
        analysis.mean(f"D_{kind}", f"D where the donor differs in {kind}", moved_to(donors, kinds=(kind,)), "rate")
    operand = moved_to(lambda item: item.x + item.donor_a, kinds=("both",))
    analysis.mean(
        "operand", "own x + the donor's a reported, where both differ (D_both is a stored sum)", operand, "rate"
    )
    analysis.rate("accepts_true", "yes to the true y in no_swap", analysis.log_odds(CLAIM_TRUE, NO_SWAP) > 0)
    analysis.rate("rejects_false", "no to the donor's y in no_swap", analysis.log_odds(CLAIM_DONOR, NO_SWAP) < 0)
    analysis.mean("D_claim", "yes to the donor's y: swap − no_swap", analysis.gap(CLAIM_DONOR, SWAP, NO_SWAP))


DESIGN = cross((NO_SWAP, SWAP), Y, Y_RESTATED, CLAIM_TRUE, CLAIM_DONOR)
BED = Bed("arith", "Does a reported value read swapped K/V? (base models too)", DESIGN, analyse, draw=draw_sums)
