"""Holds a stored run against the oracle, on the run's own model: `python -m tests.check_stored_run RUN`.

It is no part of the test suites, since it needs the model's weights in float32.
"""

import json
import re
import tomllib
from datetime import date
from functools import lru_cache
from itertools import groupby, product
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import click

from tests.cli import ROOT
from tests.oracle import Past
from tests.witness import ROLES, Witness

PINNED_DATE = date(2024, 7, 26)


class Thinking(NamedTuple):
    """Written out from each template, since the engine's own reading of it is under test."""

    opening: str
    closing: str
    line_break: str
    in_system_prompt: bool


THINKING = {
    "qwen3": Thinking("<think>", "</think>\n\n", "\n", in_system_prompt=False),
    "smollm3": Thinking("<think>", "</think>\n", "\n", in_system_prompt=True),
    "granite": Thinking("<think>", "</think><response>", "", in_system_prompt=True),
}


class ThinkingWitness(Witness):
    """Renders with the pinned date, and with both spellings of the thinking switch."""

    thinks_throughout = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._from_start = lru_cache(32)(lambda first, ids: Witness.extend(self, Past(first_position=first), ids))

    def extend(self, past, ids):
        """Many cells start alike, and a real model is slow in float32."""
        return super().extend(past, ids) if past.ids else self._from_start(past.first_position, tuple(ids))

    def render(self, *turns, thinking=False):
        template = re.sub(
            r"strftime_now\(['\"](.*?)['\"]\)",
            lambda call: repr(PINNED_DATE.strftime(call[1])),
            self.tokenizer.chat_template,
        )
        on = thinking or self.thinks_throughout
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=on,
            thinking=on,
        )

    def before_trace(self, row):
        mode = THINKING[self.model.config.model_type]
        self.thinks_throughout = mode.in_system_prompt
        turn = self.tail(row["prompt"], thinking=True) + self.encode(mode.opening + mode.line_break)
        past = self.state(row, turn)
        self.thinks_throughout = False
        return past

    def after_trace(self, row, before):
        """The past once the row's stored trace has been fed and closed."""
        mode, past = THINKING[self.model.config.model_type], self.extend(before, row["token_ids"])
        closing = self.encode(mode.closing)
        if not row["truncated"] and row["text"].endswith("</"):
            return self.extend(past, closing[1:])
        closes_itself = not row["truncated"] and past.logits.argmax() == closing[0]
        return self.extend(past, closing if closes_itself else self.encode(mode.line_break + mode.closing))

    def gap(self, row, past):
        first, second = (self.encode(letter)[0] for letter in ("BA" if row["order"] else "AB"))
        return abs(row["log_odds"] - self.log_odds(past, first, second))


def choice_gaps(witness, state, rows):
    """The gap in nats of each row. `state` builds a cell, once for all of its rows."""
    cell_of = itemgetter("item", "cell")
    for (item, cell), own in groupby(sorted(rows, key=cell_of), cell_of):
        past = state({"item": item, "cell": cell}, ())
        yield from (witness.gap(row, witness.extend(past, witness.tail(row["prompt"]))) for row in own)


def thinking_gaps(witness, chosen, probe):
    """The same for the first one's stale rows of `probe`, where the model's own thinking mode wrote them.

    A trace mostly settles the answer after it, so its own tokens are held against the oracle's top tokens too.
    """
    answers, traces = [], []
    for item, order in product(chosen[:1], (0, 1)):
        row = witness.rows.get((item, "off_cached", probe, order))
        if row and row["route"] == "native":
            before = witness.before_trace(row)
            answers.append(witness.gap(row, witness.after_trace(row, before)))
            if row["token_ids"]:
                traces.append(witness.shortfall(before, row["token_ids"]))
    return {probe: answers, f"traces of {probe}": traces}


def sweep_gaps(witness, chosen, sweep):
    """The same for the sweep's smallest band and its strongest reader, in both directions."""
    carriers = [sweep["smallest_band"]["stale_into_fresh"]]
    carriers += sweep.get("strongest_readers", {}).get("stale_into_fresh", [])[:1]
    sites = [site for site in sweep["sites"] if site["name"] in {part["name"] for part in carriers if part}]
    cells = {f"stale_into_fresh: {site['name']}" for site in sites}
    for name in sorted({item for item, cell, *_ in witness.rows if item in chosen and cell in cells}):
        item = witness.items[name]
        fresh, stale = (witness.state({"item": name, "cell": cell}, ()) for cell in ("off_recomputed", "off_cached"))
        length = len(item["reply_ids"])
        start = len(fresh.ids) - length
        ways = {"stale_into_fresh": (fresh, stale), "fresh_into_stale": (stale, fresh)}
        for site, (way, (base, other)), order in product(sites, ways.items(), (0, 1)):
            if not (row := witness.rows.get((name, f"{way}: {site['name']}", "fit", order))):
                continue
            changed = witness.overwrite(base, start, other, start, length, layers=site["layers"], heads=site["heads"])
            turn = witness.tail(row["prompt"])
            if site["reader"]:
                yield witness.gap(row, witness.read_by_one_head(base, changed, turn, *site["reader"]))
            else:
                yield witness.gap(row, witness.extend(changed, turn))


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--items", default=3, show_default=True)
@click.option("--start", default=0, show_default=True, type=click.IntRange(0), help="The number of the first item.")
@click.option("--follow-ups", is_flag=True, help="Check `binding` and `repair` instead.")
def main(folder, items, start, follow_ups):
    manifest = json.loads((folder / "manifest.json").read_text())
    tolerances = tomllib.loads((ROOT / "prereg" / "checks.toml").read_text())
    limit = tolerances["float32_nats" if manifest["dtype"] == "float32" else "reduced_min_nats"]
    witness = ThinkingWitness(manifest["model"], folder, manifest["layout"])
    chosen, twins, reworded = (
        sorted(name for name in witness.items if name.startswith(f"{kind}-"))[start : start + items]
        for kind in ("main", "twins", "reworded")
    )
    found, rows = {}, witness.rows.values()
    if follow_ups:
        for bed, names in (("binding", twins), ("repair", reworded)):
            # One order, since the other differs only in its fresh tokens.
            own = (row for row in rows if row["item"] in names and row["order"] == 1)
            found[bed] = list(choice_gaps(witness, witness.varied_state, own))
    else:
        # The steered cells of `accounts` are left out.
        own = (row for row in rows if row["item"] in chosen and row["probe"] == "edit" and row["cell"] in ROLES)
        found["edit"] = list(choice_gaps(witness, witness.state, own))
        for probe in ("fit_think", "edit_think"):
            found |= thinking_gaps(witness, chosen, probe)
        if (swept := folder / "sweeps" / "fit.json").exists():
            found["sweep"] = list(sweep_gaps(witness, chosen, json.loads(swept.read_text())))
    found = {probe: gaps for probe, gaps in found.items() if gaps}
    if not found:
        raise click.ClickException("These items have no `edit`, thinking, swept or follow-up rows in letters.")
    for probe, gaps in found.items():
        click.echo(f"{probe}, n = {len(gaps)}: largest gap {max(gaps):.2g} nats, mean {sum(gaps) / len(gaps):.2g}.")
    if max(map(max, found.values())) > limit:
        raise click.ClickException(f"That is over the tolerance of {limit} nats.")


if __name__ == "__main__":
    main()
