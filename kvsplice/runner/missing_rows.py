"""Makes the measurements that a run lacks, each once, and stores them as each job ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvsplice.beds.core.bed import Key, ProbedCell
from kvsplice.beds.core.probes import PHASES, Posed
from kvsplice.beds.items.item import REPLY_TOKENS, Item
from kvsplice.beds.items.sums import Sum
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Generate, Query
from kvsplice.interventions.states import State
from kvsplice.runner.progress import answered_jobs
from kvsplice.store.run import Run


class Work(NamedTuple):
    """Asks to put to items as they were drawn, before their replies exist."""

    items: Sequence[Item]
    design: Sequence[ProbedCell]


def is_complete(run: Run, chat: Chat, works: Sequence[Work]) -> bool:
    """Also refuses a folder whose items or wordings are not the ones that `works` would store."""
    for items, design in works:
        for item in items:
            stored = run.items.get(item.item, item)
            if replace(stored, reply=item.reply, reply_ids=item.reply_ids, truncated=False) != item:
                raise KvspliceError(f"{run.path} holds other questions for {item.item}. Choose another --out.")
        for cell, probe in design:
            key = next(
                (key for key in ProbedCell(cell, probe).keys(items[0]) if key in run.rows and key[0] in run.items), None
            )
            if key and probe.pose(chat, run.items[key[0]], cell, key[3]).prompt != run.rows[key]["prompt"]:
                raise KvspliceError(f"{run.path} holds {probe.name} in another wording. Choose another --out.")
    return all(
        item.item in run.items and all(key in run.rows for probed in design for key in probed.keys(item))
        for items, design in works
        for item in items
    )


def measure(run: Run, engine: Engine, chat: Chat, works: Sequence[Work], *, shown: bool = True) -> None:
    _add_replies(run, engine, chat, {item.item: item for work in works for item in work.items}.values(), shown)
    design: dict[str, dict[ProbedCell, None]] = defaultdict(dict)
    for work in works:
        for item in work.items:
            design[item.item].update(dict.fromkeys(work.design))
    for phase in PHASES:
        missing = {name: keys for name in design if (keys := _missing(run, run.items[name], design[name], phase))}
        groups = (_pose(run, chat, run.items[name], keys) for name, keys in missing.items())
        for job in answered_jobs(engine, groups, phase, len(missing), shown=shown):
            run.add_rows(
                _row(key, posed, answer)
                for label, answers in job
                for (key, posed), answer in zip(label, answers, strict=True)
            )


def reply_query(chat: Chat, question: str) -> Generate:
    return Generate(State(chat.generation_prompt(question)), REPLY_TOKENS, chat.stops)


def _add_replies(run: Run, engine: Engine, chat: Chat, items: Iterable[Item], shown: bool) -> None:
    new = [item for item in items if item.item not in run.items]
    run.add_items(item for item in new if isinstance(item, Sum))
    asked = [item for item in new if not isinstance(item, Sum)]
    groups = ((item, [reply_query(chat, item.question + item.instruction)]) for item in asked)
    for job in answered_jobs(engine, groups, "replies", len(asked), shown=shown):
        run.add_items(item.with_reply(reply.ids, chat, reply.truncated) for item, (reply,) in job)


def _missing(run: Run, item: Item, design: Iterable[ProbedCell], phase: str) -> dict[Key, ProbedCell]:
    return {
        key: probed
        for probed in design
        if probed.probe.phase == phase
        for key in probed.keys(item)
        if key not in run.rows
    }


def _pose(run: Run, chat: Chat, item: Item, keys: dict[Key, ProbedCell]) -> tuple[list[tuple[Key, Posed]], list[Query]]:
    posed = []
    for key, (cell, probe) in keys.items():
        if key[0] not in run.items:
            run.add_items([cell.subject(item, chat)])
        posed.append((key, probe.pose(chat, run.items[key[0]], cell, key[3])))
    return posed, [entry.query for _, entry in posed]


def _row(key: Key, posed: Posed, answer: Any) -> dict[str, Any]:
    item, cell, probe, order = key
    ordered = {} if order is None else {"order": order}
    return {"item": item, "cell": cell, "probe": probe, **ordered, "prompt": posed.prompt, **posed.read(answer)}
