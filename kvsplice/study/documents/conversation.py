"""What a cell gives the model of an item, turn by turn. It is rebuilt from stored text, and needs no tokenizer."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix

from kvsplice.beds.core.cells import Cell, RefreshedCell, StaleQuestionCell
from kvsplice.beds.items.item import Item
from kvsplice.study.cell_states import FRESH, CellState


class ShownTurn(NamedTuple):
    """A turn, or a stretch of a raw document. Its text is `lead`, `stale` and `rest`."""

    label: str
    lead: str
    stale: str = ""
    rest: str = ""
    extent: str = ""
    """Which tokens of `stale` are so, if not all are."""


def conversation(item: Item, cell: Cell) -> list[ShownTurn]:
    """All that precedes the probe's own turns."""
    item = cell.as_shown(item)
    question, reply = _question(item, cell), _reply(item, cell)
    if item.document:
        lines = [ShownTurn("text", item.document.lead), question, reply, ShownTurn("text", item.document.trail)]
        return [line._replace(label=re.sub("^(user|assistant)", "text", line.label)) for line in lines if any(line[1:])]
    around = item.around
    before, after = ([ShownTurn(turn.role, turn.content) for turn in turns] for turns in (around.before, around.after))
    return [*([ShownTurn("system", around.system)] if around.system else []), *before, question, reply, *after]


def stored_conversation(state: CellState) -> list[ShownTurn]:
    """All that precedes the probe in a cell that was made in Python."""
    lines = []
    for role, start, end in state.turns:
        changed = [position for position in range(start, end) if state.kv[position] != FRESH]
        first, last = (changed[0], changed[-1] + 1) if changed else (end, end)
        lead, stale, rest = ("".join(state.texts[a:b]) for a, b in pairwise((start, first, last, end)))
        holders = " and ".join(dict.fromkeys(state.kv[position] for position in changed))
        extent = f"in only {len(changed)} of the {last - first} marked tokens" if len(changed) < last - first else ""
        lines.append(ShownTurn(f"{role}, with {holders} K/V" if changed else role, lead, stale, rest, extent))
    return [*lines, *(ShownTurn(role, text) for role, text in state.after)]


def cache_source(item: Item, cell: Cell) -> str:
    """The text of the pass from which the stale keys and values come."""
    return item.wording(cell.source) + (item.donor_reply if cell.source == "donor" else "")


def _question(item: Item, cell: Cell) -> ShownTurn:
    shown, source = (item.wording(role) + item.instruction for role in (cell.visible, cell.source))
    if not isinstance(cell, StaleQuestionCell):
        return ShownTurn("user", shown)
    if cell.whole:
        return ShownTurn("user, with a stale cache", "", item.wording(cell.visible), item.instruction)
    ours, theirs = (re.findall(r"\w+|\W", text) for text in (shown, source))
    start = Prefix.similarity(ours, theirs)
    end = len(ours) - Postfix.similarity(ours[start:], theirs[start:])
    parts = ("".join(words) for words in (ours[:start], ours[start:end], ours[end:]))
    return ShownTurn("user, with a stale cache from the first changed word to the last", *parts)


def _reply(item: Item, cell: Cell) -> ShownTurn:
    cut = " (cut at the token limit)" if item.truncated else ""
    if cell.visible == cell.source or isinstance(cell, StaleQuestionCell):
        return ShownTurn(f"assistant{cut}", item.reply)
    if not isinstance(cell, RefreshedCell):
        return ShownTurn(f"assistant{cut}, with a stale cache", "", item.reply)
    if cell.first + cell.last >= (length := len(item.reply_ids)):
        return ShownTurn(f"assistant{cut}, with all its {length} tokens encoded again", item.reply)
    # Where a token ends in the text is known only to the tokenizer.
    extent = f"stale only in tokens {cell.first + 1} to {length - cell.last} of its {length}"
    return ShownTurn(f"assistant{cut}", "", item.reply, extent=extent)
