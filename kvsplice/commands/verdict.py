"""`verdict`: a run folder's results, recomputed from its measurements."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path

import click

from kvsplice.commands import options as shared
from kvsplice.commands.bed import print_beds
from kvsplice.documents.document import as_markdown
from kvsplice.documents.terminal import print_document, print_json, say
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.checks import check_summary
from kvsplice.store.files import as_json, locked, replace_file
from kvsplice.store.old_formats import mark_withdrawn
from kvsplice.study.documents.beds import overview_document
from kvsplice.study.documents.sweeps import sweep_document
from kvsplice.study.registration import registered_bed, withdrawals
from kvsplice.study.results import Result
from kvsplice.study.rows import Run
from kvsplice.study.sweeps import sweep_results
from kvsplice.study.verdicts import bed_results, stored_bed_result


@click.command()
@shared.run_argument
@click.option("--bed", "names", multiple=True, help="Only this bed. May be repeated.")
@click.option("--write", is_flag=True, help="Replace the stored verdict files. Missing ones are always restored.")
@click.option("--markdown", is_flag=True, help="Print one table of the verdicts.")
@click.option("--verbose", is_flag=True, help="Also print every cell, contrast and gate.")
@shared.json_option
def verdict(run: Path, names: tuple[str, ...], write: bool, markdown: bool, verbose: bool, as_json: bool) -> None:
    """Recompute every verdict from RUN's stored measurements."""
    stored = Run.read(run)
    if unknown := [name for name in names if name not in stored.manifest.beds]:
        raise KvspliceError(f"{run} has no bed {unknown[0]!r}. It has: {', '.join(stored.manifest.beds) or 'none'}.")
    withdrawn = {name: reason for name, reason in withdrawals(stored).items() if name in names or not names}
    if names and withdrawn:
        raise KvspliceError(next(iter(withdrawn.values())))
    results = {name: stored_bed_result(stored, name) for name in names} or bed_results(stored)
    sweeps = {} if names else sweep_results(stored)
    if not (results or sweeps or withdrawn):
        raise KvspliceError(f"No bed or sweep has been run in {run}.")
    if as_json:
        print_json(results | {f"sweep:{name}": result for name, result in sweeps.items()})
    elif markdown:
        click.echo(as_markdown(*overview_document(list(results.values())).blocks), nl=False)
    else:
        beds = [(result, registered_bed(stored, stored.manifest.beds[name])) for name, result in results.items()]
        print_beds(beds, verbose)
        for swept in sweeps.values():
            print_document(sweep_document(swept, swept.model))
    sys.stdout.flush()  # What follows goes to standard error, and belongs after it.
    for name, result in results.items():
        _reconcile(run, run / "verdicts" / f"{name}.json", result, write)
    for name, swept in sweeps.items():
        _reconcile(run, run / "sweeps" / f"{name}.json", swept, write)
    for name, reason in withdrawn.items():
        say(reason, "yellow", err=True)
        if write:
            mark_withdrawn(run, name, reason)
    shared.exit_if_invalid([check_summary(stored)])


def _reconcile(run: Path, path: Path, result: Result, write: bool) -> None:
    if write or not path.exists():
        # Restoring is a courtesy, so a folder that is read-only or in use is no error.
        with suppress(*(() if write else (KvspliceError,))), locked(run):
            replace_file(path, as_json(result))
        return
    with suppress(ValueError, AttributeError):
        earlier = json.loads(path.read_bytes())
        if all(earlier.get(key) == getattr(result, key, None) for key in ("verdict", "n", "exploratory")):
            return
    say(f"{path} no longer agrees with this. Use --write to replace it.", "yellow", err=True)
