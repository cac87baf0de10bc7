"""One of the study's claims on every model: its figure, its evidence, and what counts against it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvsplice.analysis.results import BedResult, ReadoutResult
from kvsplice.analysis.study import (
    PUBLISHED,
    SOURCE,
    Claim,
    ClaimOutcome,
    Status,
    cell_figures,
    outcome_of,
    published_bearing,
    supplying_bed,
)
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.cells import FOUR_CELLS
from kvsplice.prereg.entry import Condition
from kvsplice.stats.estimate import Estimate
from kvsplice.views.document import (
    Block,
    Document,
    Finding,
    Link,
    Sentence,
    headed,
    part_warnings,
    sentences,
    text_table,
)
from kvsplice.views.formats import bearing_words, listed, number
from kvsplice.views.plain import READOUTS, describe_cell, describe_probe, measure_of
from kvsplice.views.study import effect_words
from kvsplice.views.verdicts import Objection, caveats, explanation, marks_of, objections, tone_of

MEANINGS: dict[Status, str] = {
    "held": "the rule fixed in advance gave the study's verdict",
    "held in part": "the rule gave a weaker or neighbouring verdict",
    "did not hold": "the rule gave a verdict against the claim",
    "same sign": "no rule was fixed, and the 95% interval lies on the study's side of zero",
    "not shown": "the effect was not told apart from none",
    "inconclusive": "no rule was met, so there is no finding either way",
    "could not be tested": "a control failed or items were too few, so there is no evidence",
    "not run": "the folder holds no finished item of that experiment",
}


@dataclass(frozen=True)
class Support:
    """The bed and the readout that a claim rests on."""

    bed: BedResult
    registered: Registered
    readout: str

    @property
    def result(self) -> ReadoutResult:
        return self.bed.readouts[self.readout]


@dataclass(frozen=True)
class ModelClaim:
    """How a claim fares on one model."""

    model: str
    outcome: ClaimOutcome
    support: Support | None

    @classmethod
    def of(
        cls, claim: Claim, model: str, beds: Mapping[str, BedResult], registered: Mapping[str, Registered]
    ) -> ModelClaim:
        outcome, bed = outcome_of(claim, beds), supplying_bed(claim, beds)
        if bed is None:
            return cls(model, outcome, None)
        readout = next((name for name, own in bed.readouts.items() if own is outcome.result), bed.primary_readout)
        return cls(model, outcome, Support(bed, registered[bed.name], readout))

    @property
    def figure(self) -> str:
        """Empty where there is no evidence."""
        return bearing_words(bearing) if (bearing := self.outcome.bearing) else ""

    @property
    def against(self) -> list[Objection]:
        on = self.support
        return objections(on.registered, on.readout, on.result, self.outcome.claim) if on else []

    @property
    def marks(self) -> list[str]:
        if self.support is None:
            return []
        return marks_of(
            self.support.result, self.against, secondary=self.outcome.secondary, has_figure=bool(self.figure)
        )


def claim_document(claim: Claim, models: Sequence[ModelClaim]) -> Document:
    published = PUBLISHED[claim.name]
    figures = [
        *((own.model, own.outcome.status, own.figure, *_contrast(own), ", ".join(own.marks)) for own in models),
        (
            *(SOURCE, "", bearing_words(published_bearing(claim))),
            *(effect_words(Estimate(0, *published.contrast), claim.unit, published=True), published.n, ""),
        ),
    ]
    parts = (f"{own.model}: {own.support.result.part}" for own in models if own.support and own.support.result.part)
    blocks: list[Block] = [
        *part_warnings(parts),
        Sentence(f"The figure: {claim.reading[0].lower()}{claim.reading[1:]}."),
    ]
    blocks.append(text_table(("model", "outcome", "figure", "contrast", "n", "limits"), figures))
    if on := next((own.support for own in models if own.support), None):
        contrast = on.result.contrasts[claim.contrast]
        note = f"The contrast is {claim.contrast} ({contrast.label}), with its 95% interval over items."
        blocks += [Sentence(f"{note} The published figures were not measured here.", "note")]
        blocks += [block for own in models for block in _evidence(own)]
        blocks += _cells(claim, models, on.registered)
    return Document(blocks, claim.sentence, f"the study's claim {claim.name}")


def _contrast(own: ModelClaim) -> tuple[object, ...]:
    effect = own.outcome.effect
    return (effect_words(effect, effect.unit), effect.n) if effect and own.figure else ("", "")


def _evidence(own: ModelClaim) -> Iterator[Block]:
    claim, status, on = own.outcome.claim, own.outcome.status, own.support
    if on is None or status == "not run":
        return
    result, readout = on.result, READOUTS[own.outcome.readout]
    if not claim.role:
        reason = f"Its verdict is {result.verdict}. {explanation(on.registered, result)}"
    elif own.figure:
        reason = f"{MEANINGS[status].capitalize()}."
    else:
        # A gate that withholds the claim's own contrast is among the objections.
        reason = "" if claim.role == "descriptive" and own.outcome.failed_gates else explanation(on.registered, result)
    lines = [
        Sentence(f"{own.model}: {status}{f', {own.figure}' * bool(own.figure)}.", "answer"),
        Sentence(f"This is from the bed {on.bed.name}, whose answers are {readout}. {reason}"),
        *sentences([_deciding(result)] if claim.verdict and own.figure else ()),
        *sentences((objection.text for objection in own.against), "against"),
        *sentences(
            caveats(on.registered, on.bed, on.readout, of_verdict=not claim.role) if own.figure else (), "caution"
        ),
    ]
    yield Finding(("finding" if claim.role else tone_of(result)) if own.figure else "no-finding", lines)
    path = ("run", own.model, "bed", on.bed.name, "items")
    yield Link(f"The items of {own.model}", path, (("readout", on.readout), ("probe", claim.probe)))


def _deciding(result: ReadoutResult) -> str:
    """The figures that the rules read, up to the one that gives the verdict."""
    last = next((index for index, rule in enumerate(result.rules) if rule.passed), len(result.rules))
    read = [own for rule in result.rules[: last + 1] for own in rule.conditions]
    contrasts = {name: result.contrasts[name] for own in read if (name := Condition.parse(own.condition).contrast)}
    figures = (f"{name} = {effect_words(own, own.unit)} ({own.label})" for name, own in contrasts.items())
    return f"Its rules read {listed(figures)}." if contrasts else ""


def _cells(claim: Claim, models: Sequence[ModelClaim], registered: Registered) -> list[Block]:
    def cell(estimate: Estimate) -> str:
        return number(estimate.value, "probability") if estimate.count is None else f"{estimate.count} of {estimate.n}"

    probe = next(probe for _, probe in registered.bed.design if probe.name == claim.probe)
    columns = {
        own.model + ", as stated" * own.support.result.by_stated_answers: list(
            map(cell, cell_figures(claim, own.support.result).values())
        )
        for own in models
        if own.support and own.figure
    }
    columns[SOURCE] = ["" if value is None else number(value, "probability") for value in PUBLISHED[claim.name].cells]
    rows = ((own.name, describe_cell(own), *row) for own, *row in zip(FOUR_CELLS, *columns.values(), strict=True))
    table = text_table(("cell", "what the model is given", *columns), rows)
    return headed(f"In each cell: {measure_of(probe)}", table, Sentence(f"Asked: {describe_probe(probe)}", "note"))
