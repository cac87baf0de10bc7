"""One stored item, laid out to show whose keys and values each token holds."""

from __future__ import annotations

from typing import Any

from kvsplice.analysis.registration import registered_bed
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.items.item import Item, item_id, item_kind
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import FOLDER_REVISION, open_checkpoint
from kvsplice.interventions.queries import Generate, Score
from kvsplice.interventions.states import State
from kvsplice.store.run import Run


def lay_out_item(run: Run, item: str, cell: str | None, probe: str | None, model: str | None) -> dict[str, Any]:
    subject = _find_item(run, item)
    rows = [row for row in run.rows.values() if row["item"] == subject.item]
    design = _design(run, {(row["cell"], row["probe"]) for row in rows})
    cells = list(dict.fromkeys(probed.cell.name for probed in design))
    cell = cell or ("off_cached" if "off_cached" in cells or not cells else cells[-1])
    design = _choose(_choose(design, "cell", cell), "probe", probe)
    chat = _chat(run, model)
    probed = next((probed for probed in design if probed.probe.text), design[0])
    query = probed.probe.pose(chat, subject, probed.cell, probed.probe.orders[0]).query
    assert isinstance(query, Score | Generate)
    shown = {(probed.cell.name, probed.probe.name) for probed in design}
    return {
        "item": subject.item,
        "cell": probed.cell.name,
        "probe": probed.probe.name,
        "visible": subject.wording(probed.cell.visible),
        "reply": subject.reply,
        "source": probed.cell.source_question(subject),
        "tokens": _tokens(chat, query.state, probed.cell),
        "answers": [row for row in rows if (row["cell"], row["probe"]) in shown],
    }


def _find_item(run: Run, wanted: str) -> Item:
    kinds = [item_kind("natural"), *dict.fromkeys(name.rpartition("-")[0] for name in run.items)]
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


def _tokens(chat: Chat, state: State, cell: Cell) -> list[dict[str, Any]]:
    holders: dict[int, tuple[bool, str]] = {}
    for span in state.spans:
        end = span.start + span.length
        stale = bool(span.source.spans) or span.source.ids[:end] != state.ids[:end]
        holder = f"stale: from the {cell.source} pass" if stale else "spliced from a pass with this same text"
        holders |= dict.fromkeys(span.indices, (stale, holder))
    return [
        {"position": index, "id": token, "text": text, "stale": stale, "kv": holder}
        for index, (token, text) in enumerate(zip(state.ids, chat.pieces(state.ids), strict=True))
        for stale, holder in [holders.get(index, (False, "fresh"))]
    ]
