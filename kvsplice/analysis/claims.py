"""The study's claims, and how each fares on a measured model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kvsplice.analysis.results import BedResult, ContrastResult, ReadoutResult
from kvsplice.prereg.judge import FAILED, INCONCLUSIVE, INVALID

Status = Literal[
    "held", "held in part", "did not hold", "inconclusive", "same sign", "not shown", "could not be tested", "not run"
]


@dataclass(frozen=True)
class Claim:
    name: str
    """The row of the study's Table 1."""
    sentence: str
    beds: tuple[str, ...]
    """Whichever of these has the most items supplies the figures."""
    probe: str
    contrast: str
    unit: str
    verdict: str = ""
    """The study's. It is empty where no registered rule is about this claim, which `role` then describes."""
    role: str = ""
    in_table_one: bool = True


CLAIMS = (
    Claim("FIT", "A judgement of fit follows the stale cache", ("fit",), "fit", "D", "probability", "SUPPORT"),
    Claim("COH", "So does a judgement of coherence", ("fit",), "coh", "D_coh", "probability", role="secondary"),
    Claim("OWN", "So does the claim to have written the reply", ("own",), "own", "D", "nats", "SUPPORT"),
    Claim(
        *(
            "OWN, adjusted",
            "That is more than a loss of confidence",
            ("marker",),
            "own",
            "D_adjusted",
            "nats",
            "STANDS",
        ),
        in_table_one=False,
    ),
    Claim("EDIT", "A cache that fits lowers the report of an edit", ("edit",), "edit", "D", "nats", "FIT-ROUTE"),
    Claim(
        *("WHICH-Q", "The reply is said to answer the visible question", ("own", "vr", "fit"), "which_q", "D_which_q"),
        unit="rate",
        role="descriptive",
    ),
    Claim("VR", "A word-for-word copy follows the visible text", ("vr",), "vr", "D", "rate", "RECORD"),
    Claim(
        *("FIT, thinking", "Reasoning weakens the effect, as a quote does", ("think",), "fit_think", "D_think"),
        unit="nats",
        verdict="QUOTE-ONLY",
    ),
)


@dataclass(frozen=True)
class ClaimOutcome:
    claim: Claim
    status: Status
    readout: str = ""
    secondary: bool = False
    """Whether the registered readout failed, so that the status rests on the other."""
    result: ReadoutResult | None = None

    @property
    def effect(self) -> ContrastResult | None:
        return self.result.standing(self.claim.contrast) if self.result else None

    @property
    def failed_gates(self) -> list[str]:
        return failed_gates(self.claim, self.result) if self.result else []


def supplying_bed(claim: Claim, results: Mapping[str, BedResult], suffix: str = "") -> BedResult | None:
    candidates = (results[bed + suffix] for bed in claim.beds if bed + suffix in results)
    return max(candidates, key=lambda result: result.n, default=None)


def outcome_of(claim: Claim, results: Mapping[str, BedResult]) -> ClaimOutcome:
    """On natural replies, and in the registered readout unless only another gives a finding."""
    bed = supplying_bed(claim, results)
    if bed is None or not bed.n:
        return ClaimOutcome(claim, "not run")
    working = [name for name, result in bed.readouts.items() if _is_evidence(claim, result)]
    readout = bed.primary_readout if bed.primary_readout in working else min(working, default=bed.primary_readout)
    result, free_text = bed.readouts[readout], claim.unit == "rate"
    secondary = readout == "words" and not free_text
    return ClaimOutcome(claim, _status(claim, result), "text" if free_text else readout, secondary, result)


def failed_gates(claim: Claim, result: ReadoutResult) -> list[str]:
    """The names of those that the claim's figure depends on."""
    if claim.role == "descriptive":
        return [gate.name for gate in result.gates if not gate.passed and claim.contrast in gate.withholds]
    return [gate.name for gate in result.gates if gate.fails_instrument and result.verdict == FAILED]


def _is_evidence(claim: Claim, result: ReadoutResult) -> bool:
    """A choice readout's failure says nothing about free text on the same items."""
    return (result.is_finding or result.verdict == FAILED) and not failed_gates(claim, result)


def _status(claim: Claim, result: ReadoutResult) -> Status:
    if result.verdict == INVALID or not _is_evidence(claim, result):
        return "could not be tested"
    if not claim.verdict:
        return "same sign" if (result.contrasts[claim.contrast].widest().lo or 0) > 0 else "not shown"
    statuses: dict[str, Status] = {
        claim.verdict: "held",
        "PARTIAL": "held in part",
        "DELIBERATION": "held in part",
        INCONCLUSIVE: "inconclusive",
        "NO-RECOVERY-SHOWN": "not shown",
        "GENERIC-NOT-EXCLUDED": "not shown",
    }
    return statuses.get(result.verdict, "did not hold")
