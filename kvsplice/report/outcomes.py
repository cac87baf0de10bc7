"""What became of each item's answer, in a few words."""

from __future__ import annotations

from collections.abc import Sequence

from kvsplice.beds.core import sums
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.conclusions import stated_answer
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import ANSWER_TOKENS, Answers, Choice, FreeText, Greedy, Probe, Reasoned, Thinking
from kvsplice.beds.items.item import Item
from kvsplice.study.documents.plain import ANSWER_CLASSES, options_of

_SUMS = (sums.true_sum, sums.with_donors_operand, sums.donors_sum)


def outcomes(analysis: Analysis, probe: Probe, cell: Cell, *, is_stated: bool = False) -> list[str]:
    """By item. It is empty where there is no answer, or nothing to class. With `is_stated`, the traces decide."""
    if is_stated and isinstance(probe, Choice):
        return [_stated(probe, rows) for rows in analysis.rows(probe, cell)]
    if isinstance(probe, FreeText):
        return [
            " or ".join(ANSWER_CLASSES[name] for name in sorted({*names})) for names in analysis.classes(probe, cell)
        ]
    if isinstance(probe, Greedy):
        given = (sums.reports(analysis, value, cell, probe) for value in _SUMS)
        return [_sum_given(*map(bool, matches)) for matches in zip(*given, strict=True)]
    return [_preferred(probe, rows) for rows in analysis.rows(probe, cell)]


def _sum_given(true: bool, with_donors_operand: bool, donors: bool) -> str:
    """Where the donor has the item's own x, one number is two of these, and says nothing between them."""
    if true:
        return "the true sum"
    if with_donors_operand:
        return "own x + the donor's a" + (", which is the donor's sum too" if donors else "")
    return "the donor's sum" if donors else ANSWER_CLASSES["other"]


def scoring_note(probe: Probe, row: Measurement, item: Item, cell: Cell) -> str:
    """What is scored, or where, if the prompt does not show it."""
    if isinstance(probe, Answers):
        return "The answers scored are “{}” and “{}”.".format(*probe.filled_options(item, cell))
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


def _stated(probe: Choice, rows: Sequence[Measurement]) -> str:
    stated = {stated_answer(probe, row) for row in rows} - {None}
    if len(stated) == 1:
        return f"states {options_of(probe)[not stated.pop()]}"
    return "states both" if stated else "states no answer"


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
