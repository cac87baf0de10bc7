"""One stored item or audit case, laid out to show whose keys and values each token holds."""

from __future__ import annotations

from typing import Any

from beds.bed import Ask
from beds.cells import Cell
from beds.items import Item, item_id, item_kind
from interventions.chat import Chat
from interventions.checkpoint import FOLDER_REVISION, open_checkpoint
from interventions.errors import KvspliceError
from interventions.queries import Generate, Score
from interventions.states import State
from kvsplice.audit.policies import KEEP_DOWNSTREAM
from kvsplice.audit.records import Records
from kvsplice.audit.summary import stale_runs
from kvsplice.registration import registered_bed
from kvsplice.store.run import Run


def lay_out_item(run: Run, item: str, cell: str | None, probe: str | None, model: str | None) -> dict[str, Any]:
    subject = _find_item(run, item)
    rows = [row for row in run.rows.values() if row["item"] == subject.item]
    asks = _asks(run, {(row["cell"], row["probe"]) for row in rows})
    cells = list(dict.fromkeys(ask.cell.name for ask in asks))
    cell = cell or ("off_cached" if "off_cached" in cells or not cells else cells[-1])
    asks = _choose(_choose(asks, "cell", cell), "probe", probe)
    chat = _chat(run, model)
    ask = next((ask for ask in asks if ask.probe.text), asks[0])
    query = ask.probe.pose(chat, subject, ask.cell, ask.probe.orders[0]).query
    assert isinstance(query, Score | Generate)
    shown = {(ask.cell.name, ask.probe.name) for ask in asks}
    return {
        "item": subject.item,
        "cell": ask.cell.name,
        "probe": ask.probe.name,
        "visible": subject.wording(ask.cell.visible),
        "reply": subject.reply,
        "source": ask.cell.source_question(subject),
        "tokens": _tokens(chat, query.state, ask.cell),
        "answers": [row for row in rows if (row["cell"], row["probe"]) in shown],
    }


def lay_out_case(records: Records, case: str, policy: str | None) -> dict[str, Any]:
    answers = {key[1]: row for key, row in records.answers.items() if key[0] == case}
    if not answers:
        known = ", ".join(key[0] for key in list(records.cases)[:3]) or "none"
        raise KvspliceError(f"This folder has no audit case {case!r}. Its cases: {known} …")
    policy = policy or (KEEP_DOWNSTREAM if KEEP_DOWNSTREAM in answers else list(answers)[-1])
    if policy not in answers:
        raise KvspliceError(f"This case has no policy {policy!r}. It has: {', '.join(answers)}.")
    return {
        "case": case,
        "policy": policy,
        "stretches": [{"text": text, "stale": stale} for text, stale in stale_runs(records, case, policy)],
        "differences": records.cases[(case,)]["differences"],
        "answers": list(answers.values()),
    }


def _find_item(run: Run, wanted: str) -> Item:
    kinds = [item_kind("natural"), *dict.fromkeys(name.rpartition("-")[0] for name in run.items)]
    names = [item_id(kind, int(wanted)) for kind in kinds] if wanted.isdecimal() and len(wanted) < 9 else [wanted]
    for name in names:
        if name in run.items:
            return run.items[name]
    raise KvspliceError(f"{run.path} has no item {wanted!r}. Its items: {', '.join(list(run.items)[:3]) or 'none'} …")


def _asks(run: Run, measured: set[tuple[str, str]]) -> list[Ask]:
    declared = [
        ask
        for record in run.manifest.beds.values()
        for readout in record.items
        for ask in registered_bed(run, record).bed.asks_for(readout)
    ]
    declared += [ask for record in run.manifest.sweeps.values() for ask in record.asks]
    return [ask for ask in dict.fromkeys(declared) if (ask.cell.name, ask.probe.name) in measured]


def _choose(asks: list[Ask], field: str, wanted: str | None) -> list[Ask]:
    """A custom bed's cells and probes may be named without their stored suffix."""
    names = [getattr(ask, field).name for ask in asks]
    if wanted is None:
        return asks
    exact = [ask for ask, name in zip(asks, names, strict=True) if name == wanted]
    if chosen := exact or [ask for ask, name in zip(asks, names, strict=True) if name.partition("@")[0] == wanted]:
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
