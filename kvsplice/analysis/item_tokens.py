"""One stored item, laid out to show whose keys and values each token holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainSerializer

from kvsplice.analysis.registration import registered_bed
from kvsplice.analysis.results import Result
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.items.item import Item, item_id, kind_of
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import FOLDER_REVISION, open_checkpoint
from kvsplice.interventions.queries import Generate, Score
from kvsplice.interventions.states import State
from kvsplice.store.run import Run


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
    """The probe whose turn ends `tokens`."""
    visible: str
    reply: str
    source: str
    """The question after which the reply's keys and values were computed."""
    tokens: list[Token]
    answers: list[Annotated[Measurement, PlainSerializer(Measurement.as_stored)]]


def lay_out_item(run: Run, item: str, cell: str | None, probe: str | None, model: str | None) -> ItemLayout:
    subject = _find_item(run, item)
    rows = [row for row in run.rows.values() if row.item == subject.item]
    design = _design(run, {(row.cell, row.probe) for row in rows})
    cells = list(dict.fromkeys(probed.cell.name for probed in design))
    cell = cell or ("off_cached" if "off_cached" in cells or not cells else cells[-1])
    design = _choose(_choose(design, "cell", cell), "probe", probe)
    chat = _chat(run, model)
    shown_cell, shown_probe = next((probed for probed in design if probed.probe.text), design[0])
    query = shown_probe.pose(chat, subject, shown_cell, shown_probe.orders[0]).query
    assert isinstance(query, Score | Generate)
    answered = {(probed.cell.name, probed.probe.name) for probed in design}
    source_reply = subject.donor_reply if shown_cell.source == "donor" else subject.reply
    return ItemLayout(
        item=subject.item,
        cell=shown_cell.name,
        probe=shown_probe.name,
        visible=subject.wording(shown_cell.visible),
        reply=subject.reply,
        source=shown_cell.source_question(subject) + (source_reply if subject.donor_reply else ""),
        tokens=_tokens(chat, query.state, shown_cell),
        answers=[row for row in rows if (row.cell, row.probe) in answered],
    )


def _find_item(run: Run, wanted: str) -> Item:
    kinds = ["main", *dict.fromkeys(map(kind_of, run.items))]
    names = [item_id(kind, int(wanted)) for kind in kinds] if wanted.isdecimal() and len(wanted) < 9 else [wanted]
    for name in names:
        if name in run.items:
            return run.items[name]
    raise KvspliceError(f"{run.path} has no item {wanted!r}. Its items: {', '.join(list(run.items)[:3]) or 'none'} …")


def _design(run: Run, measured: set[tuple[str, str]]) -> list[ProbedCell]:
    declared = [
        probed
        for record in run.manifest.beds.values()
        for readout in record.items
        for probed in registered_bed(run, record).bed.design_for(readout)
    ]
    declared += [probed for record in run.manifest.sweeps.values() for probed in record.design]
    return [probed for probed in dict.fromkeys(declared) if (probed.cell.name, probed.probe.name) in measured]


def _choose(design: list[ProbedCell], field: str, wanted: str | None) -> list[ProbedCell]:
    """A custom bed's cells and probes may be named without their stored suffix."""
    names = [getattr(probed, field).name for probed in design]
    if wanted is None:
        return design
    exact = [probed for probed, name in zip(design, names, strict=True) if name == wanted]
    if chosen := exact or [
        probed for probed, name in zip(design, names, strict=True) if name.partition("@")[0] == wanted
    ]:
        return chosen
    raise KvspliceError(f"This item has no {field} {wanted!r}. It has: {', '.join(list(dict.fromkeys(names))[:30])}.")


def _chat(run: Run, model: str | None) -> Chat:
    manifest = run.manifest
    checkpoint = open_checkpoint(
        model or manifest.model, None if manifest.revision.startswith(FOLDER_REVISION) else manifest.revision
    )
    if checkpoint.revision != manifest.revision:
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
