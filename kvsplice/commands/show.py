"""`show`: whose keys and values each token holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from beds.bed import Ask
from beds.cells import Cell
from beds.items import Item, item_id, item_kind
from interventions.chat import Chat
from interventions.checkpoint import FOLDER_REVISION, open_checkpoint
from interventions.errors import KvspliceError
from interventions.queries import Generate, Score
from interventions.states import State
from kvsplice.commands import options as shared
from kvsplice.registration import registered_bed
from kvsplice.store.run import Run
from kvsplice.terminal.output import print_json, say, table


@click.command()
@shared.run_argument
@click.option("--item", default="0", show_default=True, help="An item's number, or its id, such as arith-007.")
@click.option("--cell", help="Default: off_cached, or the item's last cell.")
@click.option("--probe", help="The probe to lay out, and the only one whose answers are printed.")
@click.option("--model", help="Where a local model is now, if it has been moved.")
@shared.json_option
def show(run: Path, item: str, cell: str | None, probe: str | None, model: str | None, as_json: bool) -> None:
    """Show one item in one cell, token by token, with its stored answers and traces.

    Loads the tokenizer, but no weights.
    """
    stored = Run.read(run)
    subject = _find_item(stored, item)
    rows = [row for row in stored.rows.values() if row["item"] == subject.item]
    asks = _asks(stored, {(row["cell"], row["probe"]) for row in rows})
    cells = list(dict.fromkeys(ask.cell.name for ask in asks))
    cell = cell or ("off_cached" if "off_cached" in cells or not cells else cells[-1])
    asks = _choose(_choose(asks, "cell", cell), "probe", probe)
    chat = _chat(stored, model)
    ask = next((ask for ask in asks if ask.probe.text), asks[0])
    query = ask.probe.pose(chat, subject, ask.cell, ask.probe.orders[0]).query
    assert isinstance(query, Score | Generate)
    tokens = _tokens(chat, query.state, ask.cell)
    answers = [row for row in rows if (row["cell"], row["probe"]) in {(a.cell.name, a.probe.name) for a in asks}]
    source = ask.cell.source_question(subject)
    if as_json:
        return print_json({"item": subject.item, "cell": cell, "source": source, "tokens": tokens, "answers": answers})
    say(f"{subject.item} in {ask.cell.name}, with the probe {ask.probe.name}", "bold")
    say(f"Visible: {subject.wording(ask.cell.visible)}\nReply:   {subject.reply}\nSource:  {source}\n")
    styles = ("bold yellow" if token["stale"] else "" for token in tokens)
    table(
        ("position", "id", "token", "K/V"), ((t["position"], t["id"], repr(t["text"]), t["kv"]) for t in tokens), styles
    )
    _print_answers(answers)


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
    holders = {}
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


def _print_answers(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        numbers = [f"{row[name]:.3f}" if name in row else "" for name in ("log_odds", "mass", "surprisal")]
        return [
            row["probe"],
            row.get("order", ""),
            *numbers,
            row.get("text", "") + " [cut]" * row.get("truncated", False),
        ]

    table(("probe", "order", "log-odds", "mass", "surprisal", "text or trace"), map(cells, rows))
