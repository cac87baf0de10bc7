"""A run folder's measurements as token ids, for the baseline to repeat, and how far its answers lay from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.items.item import REPLY_TOKENS, Item
from kvsplice.interventions.models.chat import Chat
from pydantic import BaseModel

from kvsplice.study.rows import Run

_TEXT_TOKENS = 32
# In nats. Rounding can tip a near tie, so two texts may part, but only where their tokens lay this close.
AGREEMENT = {"float32": 1e-3, "bfloat16": 1.0, "float16": 1.0}


class Row(BaseModel):
    """A probed conversation, whose reply begins at `start` and takes its K/V from the item's pass `source`."""

    ids: list[int]
    start: int
    source: int
    # A choice's two tokens, and kvsplice's log-odds of the first.
    options: list[int] = []
    log_odds: float = 0.0
    # kvsplice's free text.
    text: list[int] = []


class ItemTask(BaseModel):
    """`choices` holds a batch for each cell."""

    prompt: list[int]
    reply: list[int]
    sources: list[list[int]]
    choices: list[list[Row]]
    texts: list[Row]


class Task(BaseModel):
    model: str
    dtype: str
    device: str
    stops: list[int]
    reply_tokens: int = REPLY_TOKENS
    text_tokens: int = _TEXT_TOKENS
    items: list[ItemTask]
    # Whether the baseline is lent the products that kvsplice uses on a CPU.
    same_products: bool = False


class Gaps(BaseModel):
    """In nats: for each text, the margin where it parts from kvsplice's, and for each choice, the gap in log-odds."""

    texts: list[float | None]
    choices: list[float]

    @property
    def largest(self) -> float:
        return max(gap or 0.0 for gap in (*self.texts, *self.choices))

    def summary(self) -> str:
        gap = f"largest gap {self.largest:.2g} nats"
        return f"{self.texts.count(None)}/{len(self.texts)} texts equal, {gap}" if self.texts else gap


def task_of(run: Run, design: Sequence[ProbedCell], chat: Chat, dtype: str, device: str) -> Task:
    items = [_item_task(run, item, design, chat) for item in run.items.values()]
    if sum(len(rows) for item in items for rows in (*item.choices, item.texts)) != len(run.rows):
        raise ValueError("the baseline would not repeat every measurement of this run")
    return Task(model=chat.checkpoint.name, dtype=dtype, device=device, stops=list(chat.stops), items=items)


def _item_task(run: Run, item: Item, design: Sequence[ProbedCell], chat: Chat) -> ItemTask:
    design = [probed for probed in design if probed.cell.applies_to(item)]
    roles = list(dict.fromkeys(role for cell, _ in design for role in (cell.visible, cell.source)))
    openings = {role: chat.opening(item.wording(role)) for role in roles}
    by_cell, texts = defaultdict(list), []
    for probed in design:
        probe, opening = probed.probe, openings[probed.cell.visible]
        for key in probed.keys(item):
            measured, order = run.rows[key], key[3]
            prompt = probe.prompt(probe.text, order) if isinstance(probe, Choice) else probe.text
            ids = list(opening + item.reply_ids + chat.probe_turn(prompt))
            row = Row(ids=ids, start=len(opening), source=roles.index(probed.cell.source))
            if isinstance(probe, Choice):
                assert measured.log_odds is not None
                row.options, row.log_odds = [token for (token,) in probe.continuations(chat, order)], measured.log_odds
                by_cell[probed.cell].append(row)
            else:
                row.text = list(measured.token_ids or ())
                texts.append(row)
    return ItemTask(
        prompt=list(chat.generation_prompt(item.question)),
        reply=list(item.reply_ids),
        sources=[list(openings[role] + item.reply_ids) for role in roles],
        choices=list(by_cell.values()),
        texts=texts,
    )
