"""The report's first screen: what was found, in sentences and in a grid of claims by model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlencode

from kvsplice.analysis.study import CLAIMS, PUBLISHED, Claim, ClaimOutcome, Status, outcome_of, supplying_bed
from kvsplice.views.formats import number
from kvsplice.views.plain import unit_words
from kvsplice.views.report.contents import Contents
from kvsplice.views.verdicts import marks_of

STUDY = "Relational self-reports follow a stale cache, verbatim copies follow the record"

# For each claim that a rule decides, the question to which the study answers yes.
_QUESTIONS = {
    "FIT": "Asked if its reply fits the question, does the model follow the stale cache?",
    "OWN": "Does its claim to have written the reply follow the stale cache?",
    "OWN, adjusted": "Is the effect on its claim of authorship more than lost confidence?",
    "EDIT": "Does a cache that fits make it less likely to report an edit?",
    "VR": "Does a word-for-word copy follow the visible text?",
    "FIT, thinking": "Does reasoning weaken the cache's effect, as quoting the question does?",
}
_ANSWERS: dict[Status, str] = {"held": "Yes", "held in part": "In part", "did not hold": "No"}
MEANINGS: dict[Status, str] = {
    "held": "the rule fixed in advance gave the study's verdict",
    "held in part": "it gave a weaker or neighbouring verdict",
    "did not hold": "it gave a verdict against the claim",
    "same sign": "no rule was fixed, and the 95% interval lies on the study's side of zero",
    "not shown": "the effect was not told apart from none",
    "inconclusive": "no rule was met, so there is no finding either way",
    "could not be tested": "a control failed or items were too few, so there is no evidence",
    "not run": "the folder holds no finished item of that experiment",
}


@dataclass(frozen=True)
class GridCell:
    run: str
    bed: str
    """The bed that supplies it. It is empty if there is none."""
    query: str
    """Selects the claim's readout and probe on the bed's page."""
    status: Status
    effect: str
    """Empty where the figure is no evidence."""
    marks: list[str]


@dataclass(frozen=True)
class GridRow:
    claim: Claim
    published: str
    cells: list[GridCell]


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
    grid = [GridRow(claim, _published(claim), [_grid_cell(claim, run) for run in runs]) for claim in CLAIMS]
    used = {cell.status for row in grid for cell in row.cells}
    legend = {status: meaning for status, meaning in MEANINGS.items() if status in used}
    return Opening(_findings(grid), _caveats(runs), grid, legend)


def _grid_cell(claim: Claim, run: Contents) -> GridCell:
    outcome, bed = outcome_of(claim, run.beds), supplying_bed(claim, run.beds)
    if bed is None:
        return GridCell(run.label, "", "", outcome.status, "", [])
    supplied = outcome.result or bed.readouts[bed.primary_readout]
    marks = marks_of(supplied, secondary=outcome.secondary, has_figure=_has_figure(outcome))
    effect = _effect(outcome.effect.value, outcome.effect.unit) if outcome.effect and _has_figure(outcome) else ""
    readout = next(name for name, figures in bed.readouts.items() if figures is supplied)
    query = urlencode({"readout": readout, "probe": claim.probe})
    return GridCell(run.label, bed.name, query, outcome.status, effect, marks)


def _has_figure(outcome: ClaimOutcome) -> bool:
    return outcome.status not in ("could not be tested", "not run")


def _published(claim: Claim) -> str:
    published = PUBLISHED.get(claim.name)
    # No digit is added to those that the study gives.
    return f"{published.contrast[0]:g}{' nats' * (claim.unit == 'nats')}" if published else ""


def _effect(value: float | None, unit: str) -> str:
    return "" if value is None else number(value, unit) + (unit_words(unit) if unit == "nats" else "")


def _findings(grid: Sequence[GridRow]) -> list[Answered]:
    findings, several = [], len(grid[0].cells) > 1
    for row in grid:
        answers = [
            f"{answer}, on {'every model' if several and len(models) == len(row.cells) else _listed(models)}."
            for status, answer in _ANSWERS.items()
            if (models := [cell.run for cell in row.cells if cell.status == status])
        ]
        if answers:
            findings.append(Answered(_QUESTIONS[row.claim.name], " ".join(answers)))
    if not findings:
        findings.append(Answered("", "None of the study's claims was confirmed or refuted here."))
    counts = Counter(cell.status for row in grid for cell in row.cells)
    if untested := counts["could not be tested"]:
        what = "pairs of claim and model" if several else "claims"
        findings.append(Answered(f"Of the {counts.total()} {what}, {untested} could not be tested.", ""))
    return findings


def _caveats(runs: Sequence[Contents]) -> list[str]:
    """Each is said once for all the models that it applies to."""
    models: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        outcomes = [outcome for claim in CLAIMS if _has_figure(outcome := outcome_of(claim, run.beds))]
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
        f"On {'every model' if 1 < len(runs) == len(labels) else _listed(labels)}, {caveat}."
        for caveat, labels in models.items()
    ]


def _listed(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last
