"""The sample of a run's stored answers that is measured again before the run is added to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import FreeText, Posed
from kvsplice.beds.items.item import Item
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Generate
from kvsplice.runner.recheck import StoredAnswer, StoredNumber, StoredText, spread
from kvsplice.study.measuring import reply_query
from kvsplice.study.rows import Run

_SAMPLED_SCORES, _SAMPLED_TEXTS = 24, 6


def sampled_replies(run: Run, chat: Chat, drawn: Iterable[Item]) -> list[StoredAnswer]:
    """Of the replies that the model wrote itself."""
    answered = {item.item: run.items[item.item] for item in drawn if item.item in run.items and not item.reply_ids}
    sample: list[StoredAnswer] = []
    for item in spread(list(answered.values()), _SAMPLED_TEXTS):
        asked = reply_query(chat, item.question + item.instruction, item.around)
        sample.append(StoredText(asked.state, item.reply_ids, asked.stops, ended=not item.truncated))
    return sample


def repeatable_rows(run: Run, design: Sequence[ProbedCell]) -> list[tuple[Measurement, ProbedCell]]:
    """The design's stored rows, but for sampled ones."""
    greedy = (probed for probed in design if not (isinstance(probed.probe, FreeText) and probed.probe.temperature))
    by_names = {(probed.cell.name, probed.probe.name): probed for probed in greedy}
    rows = (row for row in run.rows.values() if row.item in run.items)
    return [(row, by_names[row.cell, row.probe]) for row in rows if (row.cell, row.probe) in by_names]


def sampled_rows(run: Run, chat: Chat, design: Sequence[ProbedCell]) -> list[StoredAnswer]:
    rows, sample = repeatable_rows(run, design), []
    scores = [(row, probed) for row, probed in rows if row.text is None]
    texts = [(row, probed) for row, probed in rows if row.token_ids is not None]
    for row, (cell, probe) in (*spread(scores, _SAMPLED_SCORES), *spread(texts, _SAMPLED_TEXTS)):
        item = run.items[row.item]
        sample.append(_as_stored_answer(row, probe.pose(chat, item, cell.made_for(item), row.order)))
    return sample


def _as_stored_answer(row: Measurement, posed: Posed) -> StoredAnswer:
    query = posed.query
    if isinstance(query, Generate):
        ended = not row.truncated and query.closing is None
        return StoredText(query.state, tuple(row.token_ids or ()), query.stops, ended)
    assert row.log_odds is not None
    return StoredNumber(row.log_odds, query, lambda answer: posed.read(answer)["log_odds"])
