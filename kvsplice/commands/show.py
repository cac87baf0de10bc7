"""`show`: whose keys and values each token holds."""

from __future__ import annotations

from pathlib import Path

import click

from kvsplice.analysis.item_tokens import ItemLayout, lay_out_item
from kvsplice.audit.case_tokens import lay_out_case
from kvsplice.audit.records import Records
from kvsplice.beds.core.measurement import Measurement
from kvsplice.commands import options as shared
from kvsplice.render.terminal.audit import print_case
from kvsplice.render.terminal.output import print_json, say, table
from kvsplice.store.run import Run


@click.command()
@shared.run_argument
@click.option("--item", help="An item's number, or its id, such as arith-007. Default: the first.")
@click.option("--cell", help="Default: off_cached, or the item's last cell.")
@click.option("--probe", help="The probe to lay out, and the only one whose answers are printed.")
@click.option("--case", help="An audit case's id, in place of an item.")
@click.option("--policy", help="The case's policy to draw. Default: keep-downstream.")
@click.option("--model", help="Where a local model is now, if it has been moved.")
@shared.json_option
def show(run: Path, case: str | None, policy: str | None, as_json: bool, **of_item: str | None) -> None:
    """Show an item or audit case token by token, with its answers.

    Loads the tokenizer at most, and no weights.
    """
    stored = Run.read(run)
    if (case or policy) and any(of_item.values()):
        raise click.UsageError("--case and --policy are for audits, and the other options for items.")
    if case or policy or (stored.manifest.audit and not stored.items):
        records = Records(run)
        drawn = lay_out_case(records, case or next((key[0] for key in records.cases), ""), policy)
        return (print_json if as_json else print_case)(drawn)
    laid_out = lay_out_item(stored, of_item["item"] or "0", of_item["cell"], of_item["probe"], of_item["model"])
    (print_json if as_json else _print_item)(laid_out)


def _print_item(shown: ItemLayout) -> None:
    def answer(row: Measurement) -> list[object]:
        numbers = ["" if value is None else f"{value:.3f}" for value in (row.log_odds, row.mass, row.surprisal)]
        return [
            row.probe,
            "" if row.order is None else row.order,
            *numbers,
            (row.text or "") + " [cut]" * bool(row.truncated),
        ]

    say(f"{shown.item} in {shown.cell}, with the probe {shown.probe}", "bold")
    if shown.tokens:
        say(f"Visible: {shown.visible}\nReply:   {shown.reply}\nSource:  {shown.source}\n")
        rows = ((token.position, token.id, repr(token.text), token.kv) for token in shown.tokens)
        table(("position", "id", "token", "K/V"), rows, ("bold yellow" * token.stale for token in shown.tokens))
    else:
        say(f"Reply: {shown.reply}\nNo bed of this folder declares these rows any more, so only they are shown.\n")
    table(("probe", "order", "log-odds", "mass", "surprisal", "text or trace"), map(answer, shown.answers))
