"""One of the study's claims on every model: its figure, its evidence, and what counts against it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.cells import FOUR_CELLS
from kvsplice.documents.document import (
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
from kvsplice.documents.formats import listed, number
from kvsplice.prereg.entry import Condition
from kvsplice.stats.estimate import Estimate
from kvsplice.study.claims import (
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
from kvsplice.study.documents.plain import READOUTS, bearing_words, describe_cell, describe_probe, measure_of
from kvsplice.study.documents.study import effect_words
from kvsplice.study.documents.verdicts import Objection, caveats, explanation, marks_of, objections, tone_of
from kvsplice.study.results import BedResult, ReadoutResult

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
        readout = next((name for name, result in bed.readouts.items() if result is outcome.result), bed.primary_readout)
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
        *(
            (on_model.model, on_model.outcome.status, on_model.figure, *_contrast(on_model), ", ".join(on_model.marks))
            for on_model in models
        ),
        (
            *(SOURCE, "", bearing_words(published_bearing(claim))),
            *(effect_words(Estimate(0, *published.contrast), claim.unit, published=True), published.n, ""),
        ),
    ]
    parts = (
        f"{on_model.model}: {on_model.support.result.part}"
        for on_model in models
        if on_model.support and on_model.support.result.part
    )
    blocks: list[Block] = [
        *part_warnings(parts),
        Sentence(f"The figure: {claim.reading[0].lower()}{claim.reading[1:]}."),
    ]
    blocks.append(text_table(("model", "outcome", "figure", "contrast", "n", "limits"), figures))
    if on := next((on_model.support for on_model in models if on_model.support), None):
        contrast = on.result.contrasts[claim.contrast]
        note = f"The contrast is {claim.contrast} ({contrast.label}), with its 95% interval over items."
        blocks += [Sentence(f"{note} The published figures were not measured here.", "note")]
        blocks += [block for on_model in models for block in _evidence(on_model)]
        blocks += _cells(claim, models, on.registered)
    return Document(blocks, claim.sentence, f"the study's claim {claim.name}")


def _contrast(on_model: ModelClaim) -> tuple[object, ...]:
    effect = on_model.outcome.effect
    return (effect_words(effect, effect.unit), effect.n) if effect and on_model.figure else ("", "")


def _evidence(on_model: ModelClaim) -> Iterator[Block]:
    claim, status, on = on_model.outcome.claim, on_model.outcome.status, on_model.support
    if on is None or status == "not run":
        return
    result, readout = on.result, READOUTS[on_model.outcome.readout]
    if not claim.role:
        reason = f"Its verdict is {result.verdict}. {explanation(on.registered, result)}"
    elif on_model.figure:
        reason = f"{MEANINGS[status].capitalize()}."
    else:
        # A gate that withholds the claim's own contrast is among the objections.
        reason = (
            "" if claim.role == "descriptive" and on_model.outcome.failed_gates else explanation(on.registered, result)
        )
    lines = [
        Sentence(f"{on_model.model}: {status}{(f', {on_model.figure}' if on_model.figure else '')}.", "answer"),
        Sentence(f"This is from the bed {on.bed.name}, whose answers are {readout}. {reason}"),
        *sentences([_deciding(result)] if claim.verdict and on_model.figure else ()),
        *sentences((objection.text for objection in on_model.against), "against"),
        *sentences(
            caveats(on.registered, on.bed, on.readout, of_verdict=not claim.role) if on_model.figure else (), "caution"
        ),
    ]
    yield Finding(("finding" if claim.role else tone_of(result)) if on_model.figure else "no-finding", lines)
    path = ("run", on_model.model, "bed", on.bed.name, "items")
    yield Link(f"The items of {on_model.model}", path, (("readout", on.readout), ("probe", claim.probe)))


def _deciding(result: ReadoutResult) -> str:
    """The figures that the rules read, up to the one that gives the verdict."""
    last = next((index for index, rule in enumerate(result.rules) if rule.passed), len(result.rules))
    read = [condition for rule in result.rules[: last + 1] for condition in rule.conditions]
    contrasts = {
        name: result.contrasts[name] for condition in read if (name := Condition.parse(condition.condition).contrast)
    }
    figures = (
        f"{name} = {effect_words(contrast, contrast.unit)} ({contrast.label})" for name, contrast in contrasts.items()
    )
    return f"Its rules read {listed(figures)}." if contrasts else ""


def _cells(claim: Claim, models: Sequence[ModelClaim], registered: Registered) -> list[Block]:
    def cell(estimate: Estimate) -> str:
        return number(estimate.value, "probability") if estimate.count is None else f"{estimate.count} of {estimate.n}"

    probe = next(probe for _, probe in registered.bed.design if probe.name == claim.probe)
    columns = {
        on_model.model + (", as stated" if on_model.support.result.by_stated_answers else ""): list(
            map(cell, cell_figures(claim, on_model.support.result).values())
        )
        for on_model in models
        if on_model.support and on_model.figure
    }
    columns[SOURCE] = ["" if value is None else number(value, "probability") for value in PUBLISHED[claim.name].cells]
    rows = (
        (on_model.name, describe_cell(on_model), *row)
        for on_model, *row in zip(FOUR_CELLS, *columns.values(), strict=True)
    )
    table = text_table(("cell", "what the model is given", *columns), rows)
    return headed(f"In each cell: {measure_of(probe)}", table, Sentence(f"Asked: {describe_probe(probe)}", "note"))
