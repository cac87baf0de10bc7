"""A verdict in sentences: what it means, why a readout gives none, and what a reader must know before quoting it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from kvsplice.beds.catalogue import Registered, find_bed
from kvsplice.beds.core.cells import OFF_CACHED
from kvsplice.beds.core.probes import THINKING, Probe
from kvsplice.beds.core.stored_names import given_name
from kvsplice.documents.document import Sentence, Tone, part_warnings
from kvsplice.documents.formats import interval, listed, number, with_interval
from kvsplice.prereg.entry import Condition
from kvsplice.prereg.judge import FAILED, INCONCLUSIVE, TOO_FEW, ConditionOutcome, GateOutcome
from kvsplice.study.claims import CLAIMS, Claim, ClaimOutcome, is_evidence, measured_bearing, published_bearing
from kvsplice.study.documents.own_words import contrast_in_words, own_answer
from kvsplice.study.documents.plain import READOUTS, bearing_words, unit_words
from kvsplice.study.results import BedResult, ContrastResult, ReadoutResult

_LIMITS = {">=": "at least", ">": "over", "<=": "at most", "<": "under"}
_BOUNDS = {"mean": "is", "lo": "may be as low as", "hi": "may be as high as"}
# With fewer items, an interval is too rough to say that a longer run would fail too.
_ENOUGH_TO_WARN = 10
# Letter fallback is named where it takes more than this share of a cell's items.
_NOTABLE_FALLBACK = 1 / 3


def explanation(registered: Registered, result: ReadoutResult) -> str:
    """The verdict's sentence, with the cause in its place where the instrument failed."""
    if result.verdict == FAILED:
        return f"No finding: {_cause(registered, result)}."
    if hopeless := _hopeless_gates(registered, result):
        return f"{result.meaning} More items are unlikely to help: {_unmet(registered, result, hopeless[0])}."
    return " ".join(filter(None, (own_answer(registered.bed.name, result), result.meaning)))


def _hopeless_gates(registered: Registered, result: ReadoutResult) -> list[GateOutcome]:
    """Those that a run with too few items would go on to fail."""
    if result.verdict != TOO_FEW or result.n < _ENOUGH_TO_WARN:
        return []
    return [gate for gate in result.gates if gate.fails_instrument and _out_of_reach(registered, result, gate)]


def _cause(registered: Registered, result: ReadoutResult) -> str:
    """Of a failed instrument, as a clause. It names only what the verdict was decided by."""
    if fatal := [gate for gate in result.gates if gate.fails_instrument]:
        return "; ".join(_unmet(registered, result, gate) for gate in fatal)
    return "too few tests passed their controls"


class Objection(NamedTuple):
    """Something that counts against a verdict."""

    mark: str
    """Its name in the glossary."""
    text: str


def objections(
    registered: Registered, readout: str, result: ReadoutResult, claim: Claim | None = None
) -> list[Objection]:
    """Against the bed's verdict, or against one claim that rests on the bed."""
    if claim and claim.role:
        probes = [probe for _, probe in registered.bed.design if probe.name == claim.probe]
        contrast = result.standing(claim.contrast)
    else:
        probes, contrast = [probe for _, probe in registered.primary], result.contrasts[result.primary_contrast]
    found = [
        Objection("withheld", f"{_withheld(registered, gate)}, since {_unmet(registered, result, gate)}.")
        for gate in result.gates
        if gate.withholds and not gate.passed and result.n and (not claim or claim.contrast in gate.withholds)
    ]
    if result.verdict == INCONCLUSIVE and not (claim and claim.role):
        for rule in result.rules:
            missed = "; ".join(
                _missed(registered, result, condition, named=True)
                for condition in rule.conditions
                if not condition.passed
            )
            found.append(Objection(INCONCLUSIVE, f"{rule.verdict} is not reached: {missed}."))
    flips = contrast.flips
    if result.is_finding and flips and flips.n and not (flips.to_first or flips.to_second or contrast.touches_zero):
        shift = f"The log-odds shift, but the answer flips to the other option in every order on 0 of {flips.n} items."
        found.append(Objection("no flips", shift))
    if fallback := list(_letter_fallback(readout, result, dict.fromkeys(probes))):
        said = f"Letter fallback: the model answered {'; '.join(fallback)}. Such answers show no judgement."
        found.append(Objection("letter fallback", said))
    if claim and claim.role == "descriptive" and is_evidence(claim, result):
        found += _without_rewordings(claim, result)
    return found


def marks_against(outcome: ClaimOutcome) -> list[str]:
    """For a claim that has a figure, where there is no room for the objections themselves."""
    if outcome.result is None or outcome.bearing is None:
        return []
    found = objections(find_bed(outcome.claim.beds[0]), outcome.readout, outcome.result, outcome.claim)
    return [objection.mark for objection in found if objection.mark != INCONCLUSIVE]


def _withheld(registered: Registered, gate: GateOutcome) -> str:
    tests = ("The tests {} are withheld" if gate.withholds[1:] else "The test {} is withheld").format(
        listed(gate.withholds)
    )
    asks = contrast_in_words(registered.bed.name, gate.withholds[0])
    return f"Nothing is shown on {asks}. {tests}" if asks else tests


def _without_rewordings(claim: Claim, result: ReadoutResult) -> Iterator[Objection]:
    """An answer counts as naming a question if it rewords it, by a rule that can decide the sign."""
    cells = [result.cells[claim.probe][cell.name] for cell in (claim.baseline, OFF_CACHED)]
    counts = [((own.classes or {}).get("visible", 0), (own.fuzzy or {}).get("visible", 0)) for own in cells]
    (before, exact_before), (after, exact_after) = ((named, named - reworded) for named, reworded in counts)
    if (after - before) * (exact_after - exact_before) <= 0 and after != before:
        yield Objection(
            "needs rewordings",
            f"The sign rests on answers that reword the question. Without them, the count goes from {exact_before} "
            f"to {exact_after}.",
        )


def _letter_fallback(readout: str, result: ReadoutResult, probes: Iterable[Probe]) -> Iterable[str]:
    """For each probe that has much of it, the cell that has most."""
    for probe in probes:
        # Where stated answers stand, the scored letters are no part of the result.
        if result.by_stated_answers and probe.phase == THINKING:
            continue
        counts = {
            (letter, cell): (count, figures.n)
            for cell, figures in result.cells.get(probe.read_as(readout).name, {}).items()
            if figures.fallback
            for letter, count in (("A", figures.fallback.both_a), ("B", figures.fallback.both_b))
        }
        if not counts:
            continue
        (letter, cell), (count, n) = max(counts.items(), key=lambda pair: pair[1][0] / pair[1][1])
        alike = [of_cell == (count, n) for (given, _), of_cell in counts.items() if given == letter]
        if count > _NOTABLE_FALLBACK * n:
            where = "every cell" if all(alike) and len(alike) > 1 else given_name(cell)
            yield f"{letter} in both orders on {count} of {n} items ({given_name(probe.name)}, in {where})"


def _unmet(registered: Registered, result: ReadoutResult, gate: GateOutcome) -> str:
    missed = "; ".join(_missed(registered, result, outcome) for outcome in gate.conditions if not outcome.passed)
    return f'the gate "{gate.name}" failed ({missed})'


def _missed(registered: Registered, result: ReadoutResult, outcome: ConditionOutcome, *, named: bool = False) -> str:
    condition = _declared(registered, outcome)
    if condition is None:
        return (
            f"the two answers got {number(outcome.observed)} of the model's probability in one cell, "
            f"and need {registered.entry.min_mass:g}"
        )
    contrast = result.contrasts[condition.contrast]
    words = contrast_in_words(registered.bed.name, condition.contrast) or contrast.label
    label = f"{condition.contrast} ({words})" if named else words
    observed = _observed(condition, outcome, replace(contrast, label=label))
    return f"{observed}, and must be {_LIMITS[condition.comparison]} {condition.threshold:g}"


def _observed(condition: Condition, outcome: ConditionOutcome, contrast: ContrastResult) -> str:
    if outcome.observed is None:
        return f"{contrast.label} is undefined"
    if condition.bound == "n":
        return f"the number of items for {contrast.label} is {outcome.observed:g}"
    verb = _BOUNDS[condition.bound.removeprefix("exact_")]
    value = number(outcome.observed, contrast.unit)
    if contrast.unit == "rate":
        return f'the rate of "{contrast.label}" {verb} {value}'
    return f"{contrast.label} {verb} {value}{unit_words(contrast.unit)}"


def _declared(registered: Registered, outcome: ConditionOutcome) -> Condition | None:
    """None for the gate on the answers' mass, which no entry declares."""
    return {str(condition): condition for _, condition in registered.entry.conditions()}.get(outcome.condition)


def _is_about_format(registered: Registered, gate: GateOutcome) -> bool:
    return _declared(registered, gate.conditions[0]) is None


def _out_of_reach(registered: Registered, result: ReadoutResult, gate: GateOutcome) -> bool:
    """Whether even the favourable end of an interval misses one of the gate's thresholds."""
    if _is_about_format(registered, gate):
        return True
    for outcome in gate.conditions:
        condition = _declared(registered, outcome)
        if condition is None or condition.bound == "n":
            continue
        contrast = result.contrasts[condition.contrast]
        lo, hi = (contrast.lo, contrast.hi) if contrast.count is None else (contrast.exact_lo, contrast.exact_hi)
        if lo is None or hi is None:
            continue
        if hi < condition.threshold if condition.comparison.startswith(">") else lo > condition.threshold:
            return True
    return False


def is_secondary(registered: Registered, readout: str) -> bool:
    return readout not in registered.readouts(None)


def findings_first(bed: BedResult) -> list[tuple[str, ReadoutResult]]:
    """Among equals, the primary readout leads."""
    return sorted(bed.readouts.items(), key=lambda pair: (not pair[1].is_finding, pair[0] != bed.primary_readout))


def primary_sentence(result: ReadoutResult) -> str:
    contrast = result.contrasts[result.primary_contrast]
    value = "withheld" if contrast.withheld else with_interval(contrast, contrast.unit)
    unit = "" if contrast.value is None else unit_words(contrast.unit)
    by_cluster = interval(contrast, contrast.unit, "triad_")
    sentence = f"Primary contrast: {result.primary_contrast} = {value}{unit} ({contrast.label}), n = {contrast.n}."
    return sentence + (f" By cluster it is {by_cluster}." if by_cluster else "")


def caveats(registered: Registered, bed: BedResult, readout: str, *, of_verdict: bool = True) -> list[str]:
    """What a reader must know before quoting the verdict, or else a figure of the bed that no rule decides."""
    result, found = bed.readouts[readout], []
    if result.is_finding and is_secondary(registered, readout):
        found.append(f"This rests on the secondary readout ({READOUTS[readout]}), not on the registered one.")
    found += _about_traces(result)
    if result.exploratory:
        found.append(f"Exploratory because: {'; '.join(result.departures)}.")
    if of_verdict and result.item_verdict != result.verdict:
        found.append(f"By item alone the verdict would be {result.item_verdict}, which does not hold by cluster.")
    if later := [amendment for amendment in bed.amendments if amendment.after_data]:
        dates = " and ".join(dict.fromkeys(str(amendment.date) for amendment in later))
        as_registered = result.registered_verdict if of_verdict else None
        then = f" As registered, the verdict is {as_registered}." if as_registered else ""
        found.append(f"The plan was amended after these data, on {dates}.{then}")
        found += [amendment.reason for amendment in later if of_verdict and as_registered != result.verdict]
    return found


def _about_traces(result: ReadoutResult) -> list[str]:
    counts = [figures.traces for cells in result.cells.values() for figures in cells.values() if figures.traces]
    if not counts:
        return []
    total, stating = sum(traces.total for traces in counts), sum(traces.stating for traces in counts)
    instead = (
        " So the scored figures are no evidence, and the stated answers stand." if result.by_stated_answers else ""
    )
    return [
        f"Of {total} traces, {stating} end by stating an answer, and the scored answer agrees with "
        f"{sum(traces.agreeing for traces in counts)} of those.{instead}",
        *(
            f"The token cap cut {cut.cut} of {cut.total} traces, in {cut.items} of {result.n} items."
            for cut in result.cut
            if cut.what == "traces"
        ),
    ]


def marks_of(result: ReadoutResult, against: Iterable[Objection], *, secondary: bool, has_figure: bool) -> list[str]:
    """An unfinished result is exploratory too, which the page's warning says once."""
    unfinished = bool(result.part)
    marks = {
        "secondary": has_figure and secondary,
        "exploratory": has_figure and result.exploratory and not unfinished,
        "unfinished": unfinished,
        "stated": has_figure and result.by_stated_answers,
        "cut": has_figure and any(cut.what == "traces" for cut in result.cut),
    }
    marks |= {objection.mark: has_figure for objection in against if objection.mark != INCONCLUSIVE}
    return [mark for mark, applies in marks.items() if applies]


def tone_of(result: ReadoutResult) -> Tone:
    if result.verdict == INCONCLUSIVE:
        return "inconclusive"
    return "finding" if result.is_finding else "no-finding"


class VerdictLine(NamedTuple):
    """One readout's verdict."""

    readout: str
    verdict: str
    tone: Tone
    sentence: str
    marks: list[str]
    """A word for each of `against` and `caveats` that a short line must not lose."""
    figure: str
    """What bears out the study's claim, if the verdict is about one and is evidence."""
    primary: str
    """The primary contrast. It is empty if no item is finished."""
    against: list[str]
    caveats: list[str]
    advice: str
    """What to try, if the readout failed a control."""


def verdict_lines(bed: BedResult, registered: Registered) -> list[VerdictLine]:
    """With its findings first."""
    claim = next((claim for claim in CLAIMS if claim.verdict and bed.bed in claim.beds), None)
    lines = []
    for readout, result in findings_first(bed):
        against = objections(registered, readout, result)
        line = VerdictLine(
            readout,
            result.verdict,
            tone_of(result),
            explanation(registered, result) if result.n else "No finding: no item is finished yet.",
            marks_of(result, against, secondary=is_secondary(registered, readout), has_figure=result.is_finding),
            _claims_figure(claim, result) if claim and result.is_finding else "",
            primary_sentence(result) + (" It is not evidence." if not result.is_finding else "") if result.n else "",
            [objection.text for objection in against],
            caveats(registered, bed, readout),
            _advice(registered, bed, readout),
        )
        lines.append(line)
    return lines


def _claims_figure(claim: Claim, result: ReadoutResult) -> str:
    measured, published = map(bearing_words, (measured_bearing(claim, result), published_bearing(claim)))
    return f"{claim.reading}: {measured} (published for Qwen3-8B: {published})."


def _advice(registered: Registered, bed: BedResult, readout: str) -> str:
    result = bed.readouts[readout]
    is_hopeless = result.verdict == FAILED or bool(_hopeless_gates(registered, result))
    if not is_hopeless or any(other.is_finding for other in bed.readouts.values()):
        return ""
    options = []
    if readout == "letters" and "words" not in bed.readouts and not registered.probes_without_words:
        options.append("--readout words, since small models often give one letter whatever it stands for")
    if successor := registered.bed.superseded_by:
        options.append(f"the bed {successor.bed}")
    options.append("another --model, for which `kvsplice check` shows the readouts that work")
    return f"Try {'; or '.join(options)}."


def bed_parts(beds: Iterable[BedResult]) -> list[Sentence]:
    return part_warnings(result.part for bed in beds for result in bed.readouts.values())


def labelled(result: ReadoutResult) -> str:
    """The verdict, with the mark that it must not be quoted without."""
    return result.verdict + standing_mark(result.exploratory, is_part=bool(result.part))


def standing_mark(is_exploratory: bool, *, is_part: bool) -> str:
    return " (only a part)" if is_part else " (exploratory)" if is_exploratory else ""
