"""Does a reported value read a swapped sentence's keys and values?"""

from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, Successor, cross
from kvsplice.beds.core.probes import Answers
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
from kvsplice.beds.items.sums import DONOR_KINDS, WITH_PRODUCT

CLAIM_TRUE = Answers("claim_true", " Yes or No: is y = {original_answer}? Answer:", (" Yes", " No"))
CLAIM_DONOR = Answers("claim_donor", " Yes or No: is y = {donor_answer}? Answer:", (" Yes", " No"))

DESIGN = cross((NO_SWAP, SWAP), Y, Y_RESTATED, CLAIM_TRUE, CLAIM_DONOR)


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


BED = Bed(
    "arith",
    "Does a reported value read swapped K/V? (base models too)",
    DESIGN,
    analyse,
    WITH_PRODUCT,
    superseded_by=Successor("operand", "the z sentence here misleads small models, and D averages over unlike donors"),
)
