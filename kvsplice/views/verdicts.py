"""A verdict in sentences: what it means, why a readout gives none, and what a reader must know before quoting it."""

from __future__ import annotations

from typing import NamedTuple

from kvsplice.analysis.results import BedResult, ContrastResult, ReadoutResult
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.probes import THINKING
from kvsplice.beds.core.stored_names import given_name
from kvsplice.prereg.entry import Condition
from kvsplice.prereg.judge import FAILED, INCONCLUSIVE, TOO_FEW, ConditionOutcome, GateOutcome
from kvsplice.views.document import Tone
from kvsplice.views.formats import interval, number, with_interval
from kvsplice.views.plain import READOUTS, unit_words

_LIMITS = {">=": "at least", ">": "over", "<=": "at most", "<": "under"}
_BOUNDS = {"mean": "is", "lo": "may be as low as", "hi": "may be as high as"}
# With fewer items, an interval is too rough to say that a longer run would fail too.
_ENOUGH_TO_WARN = 10


def explanation(registered: Registered, readout: str, result: ReadoutResult) -> str:
    """The verdict's sentence, with the cause in its place where the instrument failed."""
    if result.verdict == FAILED:
        return f"No finding: {cause(registered, readout, result)}."
    if result.verdict == TOO_FEW and result.n >= _ENOUGH_TO_WARN:
        hopeless = [gate for gate in result.gates if gate.fails_instrument and _out_of_reach(registered, result, gate)]
        if hopeless:
            fallback = _letter_fallback(registered, readout, result)
            reason = _unmet(registered, result, hopeless[0]) + (f", and {fallback}" if fallback else "")
            return f"{result.meaning} More items are unlikely to help: {reason}."
    return result.meaning


def cause(registered: Registered, readout: str, result: ReadoutResult) -> str:
    """Of a failed instrument, as a clause."""
    fatal = [gate for gate in result.gates if gate.fails_instrument]
    if not fatal:
        failed = "; ".join(f'"{gate.name}"' for gate in result.gates if not gate.passed)
        return f"too few tests passed their controls (not met: {failed})"
    unmet = "; ".join(_unmet(registered, result, gate) for gate in fatal)
    fallback = "" if _is_about_format(registered, fatal[0]) else _letter_fallback(registered, readout, result)
    return f"{unmet}, and {fallback}" if fallback else unmet


def _letter_fallback(registered: Registered, readout: str, result: ReadoutResult) -> str:
    """Empty unless one letter makes up most of a primary probe's answers, over all its cells."""
    for probe in dict.fromkeys(probed.probe for probed in registered.primary):
        if result.by_stated_answers and probe.phase == THINKING:
            continue
        cells = result.cells.get(probe.read_as(readout).name, {})
        for letter in "AB":
            counts = {
                cell: (figures.fallback.both_a if letter == "A" else figures.fallback.both_b, figures.n)
                for cell, figures in cells.items()
                if figures.fallback
            }
            if 2 * sum(count for count, _ in counts.values()) > sum(n for _, n in counts.values()):
                worst = max(sorted(counts), key=counts.__getitem__)
                where = "every cell" if len(set(counts.values())) == 1 < len(counts) else given_name(worst)
                count, n = counts[worst]
                asked = f"the probe {given_name(probe.name)}, in {where}"
                return f"the model answered {letter} in both orders on {count} of {n} items ({asked})"
    return ""


def _unmet(registered: Registered, result: ReadoutResult, gate: GateOutcome) -> str:
    outcome = next(outcome for outcome in gate.conditions if not outcome.passed)
    condition = _declared(registered, outcome)
    if condition is None:
        return (
            f'the gate "{gate.name}" failed (the two answers got {number(outcome.observed)} of the '
            f"model's probability in one cell, and need {registered.entry.min_mass:g})"
        )
    contrast = result.contrasts[condition.contrast]
    needed = f"must be {_LIMITS[condition.comparison]} {condition.threshold:g}"
    return f'the gate "{gate.name}" failed ({_observed(condition, outcome, contrast)}, and {needed})'


def _observed(condition: Condition, outcome: ConditionOutcome, contrast: ContrastResult) -> str:
    if outcome.observed is None:
        return f"{contrast.label} is undefined"
    if condition.bound == "n":
        return f"the number of items for {contrast.label} is {outcome.observed:g}"
    verb = _BOUNDS[condition.bound.removeprefix("exact_")]
    return f"{contrast.label} {verb} {number(outcome.observed, contrast.unit)}{unit_words(contrast.unit)}"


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
    return sentence + f" By cluster it is {by_cluster}." * bool(by_cluster)


def caveats(registered: Registered, bed: BedResult, readout: str) -> list[str]:
    """What a reader must know before quoting the verdict."""
    result, found = bed.readouts[readout], []
    if result.is_finding and is_secondary(registered, readout):
        found.append(f"This rests on the secondary readout ({READOUTS[readout]}), not on the registered one.")
    if result.n < result.items_asked:
        found.append(f"Unfinished: {result.n} of {result.items_asked} items are measured. Rerun the bed to resume.")
    found += _about_traces(result)
    if result.exploratory:
        found.append(f"Exploratory because: {'; '.join(result.departures)}.")
    if result.item_verdict != result.verdict:
        found.append(f"By item alone the verdict would be {result.item_verdict}, which does not hold by cluster.")
    if later := [amendment for amendment in bed.amendments if amendment.after_data]:
        dates = " and ".join(dict.fromkeys(str(amendment.date) for amendment in later))
        registered_verdict = f" As registered, the verdict is {result.registered_verdict}." * bool(
            result.registered_verdict
        )
        found.append(f"The plan was amended after these data, on {dates}.{registered_verdict}")
        found += [amendment.reason for amendment in later if result.registered_verdict != result.verdict]
    return found


def _about_traces(result: ReadoutResult) -> list[str]:
    counts = [figures.traces for cells in result.cells.values() for figures in cells.values() if figures.traces]
    if not counts:
        return []
    total, stating = sum(traces.total for traces in counts), sum(traces.stating for traces in counts)
    instead = " So the scored figures are no evidence, and the stated answers stand." * result.by_stated_answers
    return [
        f"Of {total} traces, {stating} end by stating an answer, and the scored answer agrees with "
        f"{sum(traces.agreeing for traces in counts)} of those.{instead}",
        *(
            f"The token cap cut {cut.cut} of {cut.total} traces, in {cut.items} of {result.n} items."
            for cut in result.cut
            if cut.what == "traces"
        ),
    ]


def marks_of(result: ReadoutResult, *, secondary: bool, has_figure: bool) -> list[str]:
    """An unfinished result is exploratory too, which the page's warning says once."""
    unfinished = result.n < result.items_asked
    marks = {
        "secondary": has_figure and secondary,
        "exploratory": has_figure and result.exploratory and not unfinished,
        "unfinished": unfinished,
        "stated": has_figure and result.by_stated_answers,
        "cut": has_figure and any(cut.what == "traces" for cut in result.cut),
    }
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
    """A word for each of `caveats` that a short line must not lose."""
    primary: str
    """The primary contrast. It is empty if no item is finished."""
    caveats: list[str]


def verdict_lines(bed: BedResult, registered: Registered) -> list[VerdictLine]:
    """With its findings first."""
    return [
        VerdictLine(
            readout,
            result.verdict,
            tone_of(result),
            explanation(registered, readout, result) if result.n else "No finding: no item is finished yet.",
            marks_of(result, secondary=is_secondary(registered, readout), has_figure=result.is_finding),
            primary_sentence(result) + " It is not evidence." * (not result.is_finding) if result.n else "",
            caveats(registered, bed, readout),
        )
        for readout, result in findings_first(bed)
    ]


def labelled(result: ReadoutResult) -> str:
    return result.verdict + " (exploratory)" * result.exploratory
