"""Holds a stored run's edit reports against the oracle, on the run's own model: `python -m tests.check_stored_run RUN`.

It is no part of the test suites, since it needs the model's weights in float32.
"""

import json
import re
import tomllib
from datetime import date
from functools import lru_cache
from pathlib import Path

import click

from tests.cli import ROOT
from tests.witness import Witness

PINNED_DATE = date(2024, 7, 26)


def edit_gaps(folder, manifest, count):
    """The gap in nats of each `edit` row in the first `count` items."""
    witness = Witness(manifest["model"], folder, manifest["layout"])
    witness.tokenizer.chat_template = re.sub(
        r"strftime_now\(['\"](.*?)['\"]\)",
        lambda call: repr(PINNED_DATE.strftime(call[1])),
        witness.tokenizer.chat_template,
    )

    @lru_cache(maxsize=1)
    def after_reply(item, cell):
        return witness.state({"item": item, "cell": cell}, ())

    chosen = sorted(name for name in witness.items if name.startswith("main-"))[:count]
    for (item, cell, probe, order), row in sorted(witness.rows.items(), key=lambda pair: pair[0][:2]):
        if item in chosen and probe == "edit":
            past = witness.extend(after_reply(item, cell), witness.tail(row["prompt"]))
            first, second = (witness.encode(letter)[0] for letter in ("BA" if order else "AB"))
            yield abs(row["log_odds"] - witness.log_odds(past, first, second))


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--items", default=3, show_default=True)
def main(folder, items):
    manifest = json.loads((folder / "manifest.json").read_text())
    tolerances = tomllib.loads((ROOT / "prereg" / "checks.toml").read_text())
    limit = tolerances["float32_nats" if manifest["dtype"] == "float32" else "reduced_min_nats"]
    gaps = list(edit_gaps(folder, manifest, items))
    if not gaps:
        raise click.ClickException("The folder has no `edit` rows in letters.")
    click.echo(f"{len(gaps)} rows: the largest gap is {max(gaps):.2g} nats, and the mean {sum(gaps) / len(gaps):.2g}.")
    if max(gaps) > limit:
        raise click.ClickException(f"That is over the tolerance of {limit} nats.")


if __name__ == "__main__":
    main()
