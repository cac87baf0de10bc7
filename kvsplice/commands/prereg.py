"""`prereg`: what was registered, and whether a run kept to it."""

from __future__ import annotations

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from kvsplice.audit.suite.cases import SUITE
from kvsplice.audit.summary import stored_summary
from kvsplice.beds.catalogue import find_bed
from kvsplice.commands import options as shared
from kvsplice.commands.bed import list_beds
from kvsplice.documents.document import part_warnings, text_table
from kvsplice.documents.terminal import print_blocks, print_json, say, verbatim
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.comparison import COMPARISON, read_comparison_plan
from kvsplice.prereg.document import RegistryFile
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.store.files import replace_file
from kvsplice.study.registration import CHECKS, recorded_hash
from kvsplice.study.rows import Run
from kvsplice.study.verdicts import bed_results


@click.group()
def prereg() -> None:
    """Read the registry, verify a run, or start your own bed."""


@prereg.command("list")
@shared.json_option
def list_entries(as_json: bool) -> None:
    """List the registered beds."""
    list_beds(as_json)


@prereg.command()
@click.argument("bed")
@shared.json_option
def show(bed: str, as_json: bool) -> None:
    """Print the entry of BED, of a custom FILE.toml, of `checks` or of the audit's `suite`."""
    others: dict[str, RegistryFile] = {CHECKS: read_tolerances(), SUITE: read_comparison_plan()}
    entry = others.get(bed) or find_bed(bed).entry
    if as_json:
        return print_json({"hash": entry.hash, **tomllib.loads(entry.text)})
    verbatim(f"# hash of the rules, and of what their contrasts compute: {entry.hash}\n{entry.text.expandtabs()}")


@prereg.command()
@shared.run_argument
@shared.json_option
def verify(run: Path, as_json: bool) -> None:
    """Say whether RUN kept to the registry. Exits with 1 if it departs from it."""
    stored = Run.read(run)
    rows: list[dict[str, Any]] = [
        {
            "bed": name,
            "readout": readout,
            "recorded_hash": recorded_hash(stored.manifest, result.bed),
            "current_hash": result.entry_hash,
            "departures": figures.departures,
            "part": figures.part,
            "amendments": result.amendments,
            "registered_verdict": figures.registered_verdict,
        }
        for name, result in bed_results(stored).items()
        for readout, figures in result.readouts.items()
    ]
    if COMPARISON in stored.manifest.registry and (summary := stored_summary(stored)) and summary.comparison:
        rows.append(
            {
                "bed": COMPARISON,
                "readout": "words",
                "recorded_hash": stored.manifest.registry[COMPARISON],
                "current_hash": read_comparison_plan().hash,
                "departures": summary.comparison.departures,
                "part": summary.part,
                "amendments": [],
                "registered_verdict": summary.comparison.overall.try_first,
            }
        )
    if not rows:
        raise KvspliceError(f"No bed has been run in {run}.")
    if as_json:
        print_json(rows)
    else:
        outcomes = map(_standing, rows)
        cells = [(r["bed"], r["readout"], str(r["recorded_hash"])[:12], str(r["current_hash"])[:12]) for r in rows]
        print_blocks(
            *part_warnings(row["part"] for row in rows),
            text_table(
                ("bed", "readout", "recorded", "now", ""), ((*row, o) for row, o in zip(cells, outcomes, strict=True))
            ),
        )
    if any(row["departures"] for row in rows):
        raise SystemExit(1)


def _standing(row: dict[str, Any]) -> str:
    if row["departures"]:
        return f"exploratory: {'; '.join(row['departures'])}"
    amended = any(amendment.after_data for amendment in row["amendments"])
    return "as registered" + ("; amended after its data, with the same verdict" if amended else "")


@prereg.command()
@click.argument("file", type=shared.FILE, default="my_bed.toml")
def new(file: Path) -> None:
    """Write a starter FILE.toml for a custom bed."""
    file = file if file.suffix else file.with_name(f"{file.name}.toml")
    if file.exists():
        raise KvspliceError(f"{file} already exists. Choose another name.")
    replace_file(file, (files("kvsplice.beds") / "data" / "starter.toml").read_text(encoding="utf-8"))
    say(f"Wrote {file}. Edit it, then run: kvsplice bed {file}")
