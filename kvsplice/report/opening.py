"""The report's first screen: what was found, in sentences and in a grid of claims by model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvsplice.documents.document import Document
from kvsplice.documents.formats import listed
from kvsplice.report.contents import Contents
from kvsplice.study.claims import CLAIMS, Claim, Status, outcome_of, published_bearing, supplying_bed
from kvsplice.study.documents.claims import MEANINGS, ModelClaim, claim_document
from kvsplice.study.documents.plain import bearing_words

STUDY = "Relational self-reports follow a stale cache, verbatim copies follow the record"

# For each claim that a rule decides, the question to which the study answers yes.
_QUESTIONS = {
    "FIT": "Asked if its reply fits the question, does the model follow the stale cache?",
    "OWN": "Does its claim to have written the reply follow the stale cache?",
    "OWN, adjusted": "Is the effect on its claim of authorship more than lost confidence?",
    "EDIT": "Does a cache that fits make it less likely to say that there was an edit?",
    "VR": "Does a word-for-word copy follow the visible text?",
    "FIT, thinking": "Does reasoning weaken the cache's effect, as quoting the question does?",
}
_ANSWERS: dict[Status, str] = {"held": "Yes", "held in part": "In part", "did not hold": "No"}


@dataclass(frozen=True)
class GridRow:
    claim: Claim
    cells: list[ModelClaim]

    @property
    def published(self) -> str:
        return bearing_words(published_bearing(self.claim))

    @property
    def document(self) -> Document:
        return claim_document(self.claim, self.cells)


class Answered(NamedTuple):
    question: str
    answer: str


@dataclass(frozen=True)
class Opening:
    """The summary's findings and its grid of claims.

    All are empty if no run has a bed that is about one of the study's claims.
    """

    findings: list[Answered]
    caveats: list[str]
    grid: list[GridRow]
    legend: dict[Status, str]


def opening(all_runs: Sequence[Contents]) -> Opening:
    runs = [run for run in all_runs if any(supplying_bed(claim, run.beds) for claim in CLAIMS)]
    if not runs:
        return Opening([], [], [], {})
    grid = [
        GridRow(claim, [ModelClaim.of(claim, run.label, run.beds, run.registered) for run in runs]) for claim in CLAIMS
    ]
    used = {cell.outcome.status for row in grid for cell in row.cells}
    legend = {status: meaning for status, meaning in MEANINGS.items() if status in used}
    return Opening(_findings(grid), _caveats(runs), grid, legend)


def _findings(grid: Sequence[GridRow]) -> list[Answered]:
    findings, several = [], len(grid[0].cells) > 1
    for row in grid:
        answers = [
            f"{answer}, on {'every model' if several and len(models) == len(row.cells) else listed(models)}."
            for status, answer in _ANSWERS.items()
            if (models := [cell.model for cell in row.cells if cell.outcome.status == status])
        ]
        if answers:
            findings.append(Answered(_QUESTIONS[row.claim.name], " ".join(answers)))
    if not findings:
        findings.append(Answered("", "None of the study's claims was confirmed or refuted here."))
    counts = Counter(cell.outcome.status for row in grid for cell in row.cells)
    if untested := counts["could not be tested"]:
        what = "pairs of claim and model" if several else "claims"
        findings.append(Answered(f"Of the {counts.total()} {what}, {untested} could not be tested.", ""))
    return findings


def _caveats(runs: Sequence[Contents]) -> list[str]:
    """Each is said once for all the models that it applies to."""
    models: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        outcomes = [outcome for claim in CLAIMS if (outcome := outcome_of(claim, run.beds)).bearing]
        results = [outcome.result for outcome in outcomes if outcome.result]
        applies = {
            "the results marked secondary rest on the secondary readout, where the model answers Yes or No. "
            "The study's own, a choice of A or B, gave no finding there or was not run": any(
                o.secondary for o in outcomes
            ),
            "the results marked exploratory depart from the plan that was fixed in advance": any(
                result.exploratory and result.n == result.items_asked for result in results
            ),
        }
        for caveat in (caveat for caveat, applied in applies.items() if applied):
            models[caveat].append(run.label)
    return [
        f"On {'every model' if 1 < len(runs) == len(labels) else listed(labels)}, {caveat}."
        for caveat, labels in models.items()
    ]
