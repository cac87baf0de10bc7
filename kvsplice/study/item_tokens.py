"""One stored item, laid out to show whose keys and values each token holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from pydantic import PlainSerializer

from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.python_cells import PythonCell
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.item import Item, item_id, kind_of
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.queries import Generate, Score
from kvsplice.interventions.states import State
from kvsplice.study.cell_states import FRESH, stored_state
from kvsplice.study.registration import declared_design
from kvsplice.study.results import Result
from kvsplice.study.rows import Run


@dataclass(frozen=True)
class Token:
    position: int
    id: int
    text: str
    stale: bool
    kv: str
    """Whose keys and values the position holds, in words."""


class ItemLayout(Result):
    item: str
    cell: str
    probe: str
    """The probe whose turn ends `tokens`. A state that was made in Python is given without one."""
    visible: str
    reply: str
    source: str
    """The question after which the reply's keys and values were computed."""
    tokens: list[Token]
    answers: list[Annotated[Measurement, PlainSerializer(Measurement.as_stored)]]


def lay_out_item(run: Run, item: str, cell: str | None, probe: str | None, model: str | None) -> ItemLayout:
    """Rows that no declared design accounts for, as those of a withdrawn bed, are given without their tokens."""
    subject = _find_item(run, item)
    rows = [row for row in run.rows.values() if row.item == subject.item]
    design = {(key.cell, key.probe): probed for probed in declared_design(run) for key in probed.keys(subject)}
    cells = [row.cell for row in rows]
    cell = cell or ("off_cached" if "off_cached" in cells or not cells else cells[-1])
    rows = _choose(_choose(rows, "cell", cell), "probe", probe)
    measured = {(row.cell, row.probe) for row in rows}
    shown = next((probed for names, probed in design.items() if names in measured), None)
    layout = partial(ItemLayout, item=subject.item, answers=rows)
    if shown is None:
        return layout(cell=rows[0].cell, probe=rows[0].probe, reply=subject.reply, visible="", source="", tokens=[])
    if isinstance(shown.cell, PythonCell):
        state = stored_state(run, subject.item, shown.cell.name)
        places = enumerate(zip(state.ids, state.texts, state.kv, strict=True))
        tokens = [Token(position, token, text, kv != FRESH, kv) for position, (token, text, kv) in places]
        visible, reply = state.last_text("user"), state.last_text("assistant")
        return layout(
            cell=state.cell, probe="", reply=reply, visible=visible, source="a function in Python", tokens=tokens
        )
    chat = _chat(run, model)
    query = shown.probe.pose(chat, subject, shown.cell, shown.probe.orders[0]).query
    assert isinstance(query, Score | Generate)
    source_reply = subject.donor_reply if shown.cell.source == "donor" else subject.reply
    return layout(
        cell=shown.cell.name,
        probe=shown.probe.name,
        reply=shown.cell.as_shown(subject).reply,
        visible=subject.wording(shown.cell.visible),
        source=subject.wording(shown.cell.source) + (source_reply if subject.donor_reply else ""),
        tokens=_tokens(chat, query.state, shown.cell),
    )


def _find_item(run: Run, wanted: str) -> Item:
    kinds = ["main", *dict.fromkeys(map(kind_of, run.items))]
    names = [item_id(kind, int(wanted)) for kind in kinds] if wanted.isdecimal() and len(wanted) < 9 else [wanted]
    for name in names:
        if name in run.items:
            return run.items[name]
    raise KvspliceError(f"{run.path} has no item {wanted!r}. Its items: {', '.join(list(run.items)[:3]) or 'none'} …")


def _choose(rows: list[Measurement], field: str, wanted: str | None) -> list[Measurement]:
    """A custom bed's cells and probes may be named without their stored suffix."""
    if wanted is None:
        return rows
    names = [getattr(row, field) for row in rows]
    for spelling in (names, map(given_name, names)):
        if chosen := [row for row, name in zip(rows, spelling, strict=True) if name == wanted]:
            return chosen
    raise KvspliceError(f"This item has no {field} {wanted!r}. It has: {', '.join(list(dict.fromkeys(names))[:30])}.")


def _chat(run: Run, model: str | None) -> Chat:
    manifest = run.manifest
    is_hub_commit = ":" not in manifest.revision
    checkpoint = open_checkpoint(model or manifest.model, manifest.revision if is_hub_commit else None)
    if manifest.revision not in (checkpoint.revision, checkpoint.former_revision()):
        raise KvspliceError(f"{checkpoint.name} is not the model that {run.path} was measured on.")
    return Chat(checkpoint, manifest.layout or "as-generated")


def _tokens(chat: Chat, state: State, cell: Cell) -> list[Token]:
    holders: dict[int, tuple[bool, str]] = {}
    for span in state.spans:
        end = span.start + span.length
        stale = bool(span.source.spans) or span.source.ids[:end] != state.ids[:end]
        holder = f"stale: from the {cell.source} pass" if stale else "spliced from a pass with this same text"
        holders |= dict.fromkeys(span.indices, (stale, holder))
    return [
        Token(index, token, text, *holders.get(index, (False, "fresh")))
        for index, (token, text) in enumerate(zip(state.ids, chat.pieces(state.ids), strict=True))
    ]
