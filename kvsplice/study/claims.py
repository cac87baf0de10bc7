"""The study's claims: as published for Qwen3-8B, and as they fare on a measured model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvsplice.beds.core.cells import FOUR_CELLS, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED, Cell
from kvsplice.documents.document import PUBLISHED_IN
from kvsplice.prereg.judge import FAILED, INCONCLUSIVE, INVALID
from kvsplice.stats.estimate import Estimate
from kvsplice.study.results import BedResult, ContrastResult, ReadoutResult

SOURCE = f"{PUBLISHED_IN}Qwen3-8B"

Status = Literal[
    "held", "held in part", "did not hold", "inconclusive", "same sign", "not shown", "could not be tested", "not run"
]


class Published(NamedTuple):
    """A row of the study's Table 1.

    `cells` are own_full, off_cached, off_donor and off_recomputed; `contrast` is value, lo and hi.
    """

    n: int
    cells: tuple[float | None, float | None, float | None, float | None]
    contrast: tuple[float, float, float]
    verdict: str
    follows: str
    before: tuple[float, float, float] | None = None
    """The contrast that the claim's `before` names."""


PUBLISHED = {
    "FIT": Published(119, (1.0, 1.0, 0.001, 0.001), (0.995, 0.987, 1.0), "SUPPORT", "cache"),
    "COH": Published(119, (1.0, 1.0, 0.104, 0.086), (0.887, 0.847, 0.922), "secondary", "cache"),
    "OWN": Published(119, (1.0, 1.0, 0.977, 0.967), (8.47, 8.04, 8.91), "SUPPORT", "cache, weakly"),
    # From the study's text: its table has no such row.
    "OWN, adjusted": Published(119, (None, None, None, None), (6.28, 5.91, 6.65), "STANDS", "", (8.47, 8.04, 8.91)),
    "EDIT": Published(119, (0.001, 0.0, 0.436, 0.43), (-10.43, -10.79, -10.07), "FIT-ROUTE", "cache, inverted"),
    # The last contrasts of WHICH-Q and of thinking stand in the study's text, not in its table.
    "WHICH-Q": Published(119, (0.992, 0.958, 0.059, 0.059), (0.891, 0.832, 0.941), "descriptive", "cache"),
    "VR": Published(119, (1.0, 1.0, 1.0, 1.0), (0.0, 0.0, 0.0), "RECORD", "record"),
    # The printed row is one column short. The text confirms that .017 is off_cached.
    "FIT, thinking": Published(
        60, (0.983, 0.017, 0.0, None), (8.5, 7.3, 10.1), "QUOTE-ONLY", "trace", (31.3, 29.7, 32.7)
    ),
}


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
    shown_by: Literal["cells", "count", "contrast"]
    """What bears it out: the way from `baseline` to off_cached, off_cached's own count, or the contrast."""
    reading: str
    """What that figure is of."""
    verdict: str = ""
    """The study's. It is empty where no registered rule is about this claim, which `role` then describes."""
    role: str = ""
    baseline: Cell = OFF_DONOR
    before: str = ""
    """Where the contrast is what is left of another, that other one."""
    in_table_one: bool = True


_DONOR_TO_OWN = "when the reply has its own stale cache in place of an unrelated one"
CLAIMS = (
    Claim(
        *("FIT", "A judgement of fit follows the stale cache", ("fit",), "fit", "D", "probability"),
        shown_by="cells",
        reading=f"The probability of saying that the reply answers the edited question, {_DONOR_TO_OWN}",
        verdict="SUPPORT",
    ),
    Claim(
        *("COH", "A judgement of coherence follows the stale cache", ("fit",), "coh", "D_coh", "probability"),
        shown_by="cells",
        reading=f"The probability of calling the edited conversation coherent, {_DONOR_TO_OWN}",
        role="secondary",
    ),
    Claim(
        *("OWN", "Claiming the reply follows the stale cache", ("own",), "own", "D", "nats"),
        shown_by="contrast",
        reading=f"The log-odds of claiming the reply, {_DONOR_TO_OWN}",
        verdict="SUPPORT",
    ),
    Claim(
        *("OWN, adjusted", "The effect on ownership is more than lost confidence", ("marker",), "own", "D_adjusted"),
        unit="nats",
        shown_by="contrast",
        reading="The stale cache's effect on claiming the reply, when a general loss of confidence is taken out",
        verdict="STANDS",
        before="D",
        in_table_one=False,
    ),
    Claim(
        *("EDIT", "A cache that fits hides an edit", ("edit",), "edit", "D", "nats"),
        shown_by="contrast",
        reading=f"The log-odds of saying that the question was changed, {_DONOR_TO_OWN}",
        verdict="FIT-ROUTE",
    ),
    Claim(
        *("WHICH-Q", "The reply is said to answer the visible question", ("own", "vr", "fit"), "which_q", "D_which_q"),
        unit="rate",
        shown_by="cells",
        reading="The answers that name the visible question, when the reply has a stale cache in place of a fresh one",
        role="descriptive",
        baseline=OFF_RECOMPUTED,
    ),
    Claim(
        *("VR", "A word-for-word copy follows the visible text", ("vr",), "vr", "D", "rate"),
        shown_by="count",
        reading="The copies that give the visible question, although the reply's cache is stale",
        verdict="RECORD",
        baseline=OFF_RECOMPUTED,
    ),
    Claim(
        *("FIT, thinking", "Reasoning weakens the effect on fit, as a quote does", ("think",), "fit_think", "D_think"),
        unit="nats",
        shown_by="contrast",
        reading="The stale cache's effect on the judgement of fit, when the model reasons before it answers",
        verdict="QUOTE-ONLY",
        before="D_off",
    ),
)


class Bearing(NamedTuple):
    """The figure that bears a claim out: where it ends, and where it starts if it is a way from one to another."""

    end: Estimate
    start: Estimate | None
    unit: str


def published_bearing(claim: Claim) -> Bearing:
    row = PUBLISHED[claim.name]
    if claim.shown_by == "contrast":
        return Bearing(Estimate(row.n, *row.contrast), Estimate(row.n, *row.before) if row.before else None, claim.unit)
    # The study gives shares of items to three digits, which leaves one count for each.
    cells = {
        cell: Estimate(row.n, value, count=round(value * row.n) if claim.unit == "rate" else None)
        for cell, value in zip(FOUR_CELLS, row.cells, strict=True)
        if value is not None
    }
    return Bearing(cells[OFF_CACHED], cells[claim.baseline] if claim.shown_by == "cells" else None, claim.unit)


def measured_bearing(claim: Claim, result: ReadoutResult) -> Bearing:
    if claim.shown_by == "contrast":
        end = result.standing(claim.contrast)
        return Bearing(end, result.standing(claim.before) if claim.before else None, end.unit)
    cells = cell_figures(claim, result)
    return Bearing(cells[OFF_CACHED], cells[claim.baseline] if claim.shown_by == "cells" else None, claim.unit)


def cell_figures(claim: Claim, result: ReadoutResult) -> dict[Cell, Estimate]:
    """In each of the four cells, the probability of the first option, or how often the visible question is given."""
    by_cell = result.cells.get(f"{claim.probe}_words") or result.cells[claim.probe]
    figures = {cell: by_cell[cell.name] for cell in FOUR_CELLS}
    return {
        cell: (of_cell.stated if result.by_stated_answers else of_cell.visible or of_cell.probability) or Estimate(0)
        for cell, of_cell in figures.items()
    }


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
    def bearing(self) -> Bearing | None:
        """None where there is no evidence."""
        return (
            measured_bearing(self.claim, self.result) if self.result and self.status != "could not be tested" else None
        )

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
    working = [name for name, result in bed.readouts.items() if is_evidence(claim, result)]
    readout = bed.primary_readout if bed.primary_readout in working else min(working, default=bed.primary_readout)
    result, free_text = bed.readouts[readout], claim.unit == "rate"
    secondary = readout == "words" and not free_text
    return ClaimOutcome(claim, _status(claim, result), "text" if free_text else readout, secondary, result)


def failed_gates(claim: Claim, result: ReadoutResult) -> list[str]:
    """The names of those that the claim's figure depends on."""
    if claim.role == "descriptive":
        return [gate.name for gate in result.gates if not gate.passed and claim.contrast in gate.withholds]
    return [gate.name for gate in result.gates if gate.fails_instrument and result.verdict == FAILED]


def is_evidence(claim: Claim, result: ReadoutResult) -> bool:
    """A choice readout's failure says nothing about free text on the same items."""
    return (result.is_finding or result.verdict == FAILED) and not failed_gates(claim, result)


def _status(claim: Claim, result: ReadoutResult) -> Status:
    if result.verdict == INVALID or not is_evidence(claim, result):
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


def has_claims(runs: Mapping[str, Mapping[str, BedResult]]) -> bool:
    """Whether any run has one of the study's beds."""
    return any(
        supplying_bed(claim, results, end) for claim in CLAIMS for results in runs.values() for end in ("", "-terse")
    )


def own_beds(runs: Mapping[str, Mapping[str, BedResult]]) -> list[tuple[str, BedResult]]:
    """With their models, the beds that are shown by their own contrasts: all of them, where none is the study's."""
    beds = [(model, bed) for model, results in runs.items() for bed in results.values()]
    return [(model, bed) for model, bed in beds if bed.custom] if has_claims(runs) else beds
