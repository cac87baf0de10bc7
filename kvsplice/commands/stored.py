"""`verdict`, `table` and `export`, which read a run folder and need no model."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path

import click

from kvsplice.analysis.checks import check_summary
from kvsplice.analysis.verdicts import Result, bed_results, sweep_results
from kvsplice.commands import options as shared
from kvsplice.interventions.errors import KvspliceError
from kvsplice.render.export import as_csv, measurements_frame
from kvsplice.render.table_one import CAPTION, as_document, as_table, table_lines
from kvsplice.render.tables import as_markdown, overview
from kvsplice.render.terminal import output
from kvsplice.render.terminal.results import print_bed, print_overview, print_sweep
from kvsplice.store.files import locked, replace_file, replace_json
from kvsplice.store.run import Run


@click.command()
@shared.run_argument
@click.option("--bed", "names", multiple=True, help="Only this bed. May be repeated.")
@click.option("--write", is_flag=True, help="Replace the stored verdict files. Missing ones are always restored.")
@click.option("--markdown", is_flag=True, help="Print one table of the verdicts.")
@shared.json_option
def verdict(run: Path, names: tuple[str, ...], write: bool, markdown: bool, as_json: bool) -> None:
    """Recompute every verdict from RUN's stored measurements."""
    stored = Run.read(run)
    if unknown := [name for name in names if name not in stored.manifest.beds]:
        raise KvspliceError(f"{run} has no bed {unknown[0]!r}. It has: {', '.join(stored.manifest.beds) or 'none'}.")
    results = {name: result for name, result in bed_results(stored).items() if name in names or not names}
    sweeps = {} if names else sweep_results(stored)
    if not results and not sweeps:
        raise KvspliceError(f"No bed or sweep has been run in {run}.")
    if as_json:
        output.print_json(results | {f"sweep:{name}": result for name, result in sweeps.items()})
    elif markdown:
        click.echo(as_markdown(overview(results.values())), nl=False)
    else:
        for result in results.values():
            print_bed(result)
        for result in sweeps.values():
            print_sweep(result)
        if len(results) > 1:
            print_overview(list(results.values()))
    for folder, group in (("verdicts", results), ("sweeps", sweeps)):
        for name, result in group.items():
            _reconcile(run, run / folder / f"{name}.json", result, write)
    shared.exit_if_invalid([check_summary(stored)])


def _reconcile(run: Path, path: Path, result: Result, write: bool) -> None:
    if write or not path.exists():
        # Restoring is a courtesy, so a folder that is read-only or in use is no error.
        with suppress(*(() if write else (KvspliceError,))), locked(run):
            replace_json(path, result)
        return
    with suppress(ValueError):
        earlier = json.loads(path.read_bytes())
        if all(earlier.get(key) == result.get(key) for key in ("verdict", "n", "exploratory")):
            return
    output.say(f"{path} no longer agrees with this. Use --write to replace it.", "yellow", err=True)


@click.command()
@shared.run_argument
@click.option("--format", "form", type=click.Choice(["terminal", "markdown", "csv", "latex"]), default="terminal")
@shared.json_option
def table(run: Path, form: str, as_json: bool) -> None:
    """Print Table 1 for RUN, beside the published figures."""
    stored = Run.read(run)
    lines = table_lines({Path(stored.manifest.model).name: bed_results(stored)})
    if as_json:
        output.print_json(lines)
    elif form == "terminal":
        output.table(*as_table(lines), ("dim" if line["source"].startswith("pub") else "" for line in lines))
        output.say(CAPTION)
    else:
        sys.stdout.buffer.write(as_document(lines, form).encode())


@click.command()
@shared.run_argument
@click.option("--out", type=shared.FILE, help="Default: standard output.")
def export(run: Path, out: Path | None) -> None:
    """Write RUN as CSV: a row per item, cell, probe and order."""
    if out and out.suffix.lower() in (".json", ".jsonl"):
        raise KvspliceError(f"export writes CSV, so it will not write to {out}.")
    text = as_csv(measurements_frame(Run.read(run)))
    if out:
        # Without the byte-order mark, Excel misreads UTF-8.
        replace_file(out, "\ufeff" + text)
    else:
        sys.stdout.buffer.write(text.encode())
