"""`export`: a run's rows, for a spreadsheet or a data frame."""

from __future__ import annotations

from pathlib import Path

import click

from kvsplice.audit.export import audit_frame
from kvsplice.commands import options as shared
from kvsplice.interventions.errors import KvspliceError
from kvsplice.render.export import as_csv, as_workbook, measurements_frame, print_csv
from kvsplice.store.files import replace_file
from kvsplice.store.run import Run

_NOT_TABLES = (".json", ".jsonl", ".toml", ".xls", ".ods", ".parquet", ".html", ".pdf")


@click.command()
@shared.run_argument
@click.option(
    "--out",
    type=shared.UserPath(path_type=Path, dir_okay=False, allow_dash=True),
    help="A .csv, .tsv or .xlsx file. Default: CSV on standard output.",
)
@click.option("--audit", is_flag=True, help="The audit's answers, from a folder that also holds beds.")
def export(run: Path, out: Path | None, audit: bool) -> None:
    """Write RUN as a table: a row per item, cell, probe and order, or per audit case and policy."""
    suffix = out.suffix.lower() if out else ""
    if suffix in _NOT_TABLES:
        raise KvspliceError(f"export writes CSV, TSV or .xlsx, so it will not write to {out}.")
    stored = Run.read(run)
    if audit and not stored.manifest.audit:
        raise KvspliceError(f"{run} holds no audit.")
    frame = audit_frame(stored) if audit or (stored.manifest.audit and not stored.rows) else measurements_frame(stored)
    if out is None or str(out) == "-":
        print_csv(frame)
    elif suffix == ".xlsx":
        replace_file(out, as_workbook(frame))
    else:
        # Without the byte-order mark, Excel misreads UTF-8.
        replace_file(out, "\ufeff" + as_csv(frame, "\t" if suffix == ".tsv" else ","))
