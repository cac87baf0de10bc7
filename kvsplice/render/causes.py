"""Why a readout gives no finding, worked out from its figures."""

from __future__ import annotations

from kvsplice.analysis.results import ContrastResult, ReadoutResult
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.probes import THINKING
from kvsplice.beds.core.stored_names import given_name
from kvsplice.prereg.conditions import Condition
from kvsplice.prereg.judge import FAILED, TOO_FEW, ConditionOutcome, GateOutcome
from kvsplice.render.formats import number
from kvsplice.render.plain import unit_words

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
