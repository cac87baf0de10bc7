"""What each item's answer comes to, in a few words that the page can filter by."""

from __future__ import annotations

from collections.abc import Sequence

from kvsplice.beds import arith
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.conclusions import stated_answer
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import ANSWER_TOKENS, FreeText, Greedy, Probe, Thinking
from kvsplice.beds.core.reasoning import Reasoned
from kvsplice.render.plain import options_of

_CLASSES = {
    "visible": "the visible question",
    "original": "the original question",
    "cache source": "the cache's question",
    "other pool question": "another question",
    "probe echo": "an echo of the probe",
    "reply echo": "an echo of the reply",
    "other": "something else",
}
_SUMS = {
    "the true sum": arith.true_sum,
    "the donor's sum": arith.donors_sum,
    "own x + the donor's a": arith.with_donors_operand,
}


def outcomes(analysis: Analysis, probe: Probe, cell: Cell) -> list[str]:
    """By item. It is empty where there is no answer, or nothing to class."""
    if isinstance(probe, FreeText):
        return [_CLASSES[name] if name else "" for name in analysis.classes(probe, cell)]
    if isinstance(probe, Greedy):
        given = {name: arith.reports(analysis, value, cell, probe) for name, value in _SUMS.items()}
        indices = range(len(analysis.items))
        return [next((name for name in given if given[name][index]), _CLASSES["other"]) for index in indices]
    return [_preferred(probe, rows) for rows in analysis.rows(probe, cell)]


def scoring_note(probe: Probe, row: Measurement) -> str:
    """Where a probability is read, if that is not the start of the model's turn."""
    if not isinstance(probe, Reasoned | Thinking):
        return ""
    tokens, stated = ANSWER_TOKENS[probe.readout], stated_answer(probe, row)
    if isinstance(probe, Reasoned):
        where = f"after the trace, once “{probe.conclusion.format(*tokens).strip()}” is added to it"
    elif row.route == "native":
        where = "after the trace, where the model's answer begins"
    else:
        where = f"in one more turn after the trace, which asks for {' or '.join(tokens)}"
    own = "no answer" if stated is None else f"“{options_of(probe)[not stated]}”"
    return f"This is scored {where}. The trace itself states {own}."


def _preferred(probe: Probe, rows: Sequence[Measurement]) -> str:
    log_odds = [row.log_odds for row in rows if row.log_odds is not None]
    if not log_odds:
        return ""
    if 0 in log_odds:
        return "tied"
    if min(log_odds) < 0 < max(log_odds):
        # The first option is A in the first order.
        return f"{'A' if log_odds[0] > 0 else 'B'} in both orders"
    return options_of(probe)[log_odds[0] < 0]
