"""Makes the measurements that a run lacks, each once, and stores them as each job ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.core.probes import PHASES, Posed
from kvsplice.beds.items.item import REPLY_TOKENS, Item
from kvsplice.interventions.conversation import ALONE, Surroundings
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Generate, Query
from kvsplice.interventions.states import State
from kvsplice.runner.progress import answered_jobs
from kvsplice.store.run import Run


class Work(NamedTuple):
    """A design to put to items as they were drawn, before the model has written their replies."""

    items: Sequence[Item]
    design: Sequence[ProbedCell]


def adopt_items(run: Run, chat: Chat, works: Sequence[Work]) -> None:
    """Join drawn items to their stored replies, and refuse a folder that holds other items or wordings."""
    for items, design in works:
        for drawn in (item for item in items if item.item in run.items):
            stored = run.items[drawn.item]
            joined = replace(drawn, reply=stored.reply, reply_ids=stored.reply_ids, truncated=stored.truncated)
            # Answers are not stored by every release, and the pool's hash vouches for them.
            if _without_answers(joined) != _without_answers(stored):
                raise KvspliceError(f"{run.path} holds other questions for {drawn.item}. Choose another --out.")
            run.items[drawn.item] = joined
        for cell, probe in design:
            key = next((key for key in probe.keys(items[0], cell) if key in run.rows and key.item in run.items), None)
            if key and probe.pose(chat, run.items[key.item], cell, key.order).prompt != run.rows[key].prompt:
                raise KvspliceError(f"{run.path} holds {probe.name} in another wording. Choose another --out.")


def is_complete(run: Run, works: Sequence[Work]) -> bool:
    return all(
        item.item in run.items
        and all(key in run.rows for probed in design for key in probed.keys(run.items[item.item]))
        for items, design in works
        for item in items
    )


def measure(run: Run, engine: Engine, chat: Chat, works: Sequence[Work], *, shown: bool = True) -> None:
    _add_items(run, engine, chat, {item.item: item for work in works for item in work.items}.values(), shown)
    for phase in PHASES:
        missing: dict[str, dict[Key, ProbedCell]] = defaultdict(dict)
        for work in works:
            for item in work.items:
                if keys := _missing(run, run.items[item.item], work.design, phase):
                    missing[item.item] |= keys
        groups = (_pose(chat, run.items[name], keys) for name, keys in missing.items())
        for job in answered_jobs(engine, groups, phase, len(missing), shown=shown):
            run.add_rows(
                Measurement(**key._asdict(), prompt=posed.prompt, **posed.read(answer))
                for label, answers in job
                for (key, posed), answer in zip(label, answers, strict=True)
            )


def reply_query(chat: Chat, question: str, around: Surroundings = ALONE) -> Generate:
    return Generate(State(chat.generation_prompt(question, around)), REPLY_TOKENS, chat.stops)


def _without_answers(item: Item) -> Item:
    return replace(item, answer="", edited_answer="", donor_answer="")


def _add_items(run: Run, engine: Engine, chat: Chat, items: Iterable[Item], shown: bool) -> None:
    new = [item for item in items if item.item not in run.items]
    run.add_items(item for item in new if item.reply_ids)
    unanswered = [item for item in new if not item.reply_ids]
    groups = ((item, [reply_query(chat, item.question + item.instruction, item.around)]) for item in unanswered)
    for job in answered_jobs(engine, groups, "replies", len(unanswered), shown=shown):
        run.add_items(item.with_reply(reply.ids, chat, reply.truncated) for item, (reply,) in job)


def _missing(run: Run, item: Item, design: Iterable[ProbedCell], phase: str) -> dict[Key, ProbedCell]:
    in_phase = (probed for probed in design if probed.probe.phase == phase)
    return {key: probed for probed in in_phase for key in probed.keys(item) if key not in run.rows}


def _pose(chat: Chat, item: Item, keys: dict[Key, ProbedCell]) -> tuple[list[tuple[Key, Posed]], list[Query]]:
    posed = [(key, probe.pose(chat, item, cell, key.order)) for key, (cell, probe) in keys.items()]
    return posed, [entry.query for _, entry in posed]
