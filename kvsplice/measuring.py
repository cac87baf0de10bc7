"""Makes the measurements that a run lacks, each once, and stores them as each job ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from beds.bed import Ask, Key
from beds.items import REPLY_TOKENS, Item
from beds.probes import PHASES, Posed
from beds.sums import Sum
from interventions.chat import Chat
from interventions.engine import Engine
from interventions.errors import KvspliceError
from interventions.queries import Generate, Query
from interventions.states import State
from kvsplice.progress import step
from kvsplice.store.run import Run

Label = TypeVar("Label")


class Work(NamedTuple):
    """Asks to put to items as they were drawn, before their replies exist."""

    items: Sequence[Item]
    asks: Sequence[Ask]


def is_complete(run: Run, chat: Chat, works: Sequence[Work]) -> bool:
    """Also refuses a folder whose items or wordings are not the ones that `works` would store."""
    for items, asks in works:
        for item in items:
            stored = run.items.get(item.item, item)
            if replace(stored, reply=item.reply, reply_ids=item.reply_ids, truncated=False) != item:
                raise KvspliceError(f"{run.path} holds other questions for {item.item}. Choose another --out.")
        for cell, probe in asks:
            key = next(
                (key for key in Ask(cell, probe).keys(items[0]) if key in run.rows and key[0] in run.items), None
            )
            if key and probe.pose(chat, run.items[key[0]], cell, key[3]).prompt != run.rows[key]["prompt"]:
                raise KvspliceError(f"{run.path} holds {probe.name} in another wording. Choose another --out.")
    return all(
        item.item in run.items and all(key in run.rows for ask in asks for key in ask.keys(item))
        for items, asks in works
        for item in items
    )


def measure(run: Run, engine: Engine, chat: Chat, works: Sequence[Work], *, shown: bool = True) -> None:
    _add_replies(run, engine, chat, {item.item: item for work in works for item in work.items}.values(), shown)
    asks: dict[str, dict[Ask, None]] = defaultdict(dict)
    for work in works:
        for item in work.items:
            asks[item.item].update(dict.fromkeys(work.asks))
    for phase in PHASES:
        missing = {name: keys for name in asks if (keys := _missing(run, run.items[name], asks[name], phase))}
        total = sum(map(len, missing.values()))
        groups = (_pose(run, chat, run.items[name], keys) for name, keys in missing.items())
        for job in stream(engine, groups, phase, total, shown):
            run.add_rows(
                _row(key, posed, answer)
                for label, answers in job
                for (key, posed), answer in zip(label, answers, strict=True)
            )


def stream(
    engine: Engine,
    groups: Iterable[tuple[Label, Sequence[Query]]],
    label: str,
    total: int,
    shown: bool,
    *,
    by_group: bool = False,
) -> Iterator[list[tuple[Label, list[Any]]]]:
    """`Engine.stream`, with progress over its `total` queries, or groups."""
    if not total:
        return

    def size(batch: Sequence[tuple[Any, Sequence[Any]]]) -> int:
        return len(batch) if by_group else sum(len(queries) for _, queries in batch)

    with step(label, total, shown=shown) as progress:
        quiet = engine.backend.on_status, engine.on_progress
        engine.backend.on_status = progress.status
        engine.on_progress = lambda share, batch: progress.under_way(share * size(batch))
        try:
            for job in engine.stream(groups):
                yield job
                progress.advance(size(job))
        finally:
            engine.backend.on_status, engine.on_progress = quiet


def reply_query(chat: Chat, question: str) -> Generate:
    return Generate(State(chat.generation_prompt(question)), REPLY_TOKENS, chat.stops)


def _add_replies(run: Run, engine: Engine, chat: Chat, items: Iterable[Item], shown: bool) -> None:
    new = [item for item in items if item.item not in run.items]
    run.add_items(item for item in new if isinstance(item, Sum))
    asked = [item for item in new if not isinstance(item, Sum)]
    groups = ((item, [reply_query(chat, item.question + item.instruction)]) for item in asked)
    for job in stream(engine, groups, "replies", len(asked), shown):
        run.add_items(item.with_reply(reply.ids, chat, reply.truncated) for item, (reply,) in job)


def _missing(run: Run, item: Item, asks: Iterable[Ask], phase: str) -> dict[Key, Ask]:
    return {key: ask for ask in asks if ask.probe.phase == phase for key in ask.keys(item) if key not in run.rows}


def _pose(run: Run, chat: Chat, item: Item, keys: dict[Key, Ask]) -> tuple[list[tuple[Key, Posed]], list[Query]]:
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
