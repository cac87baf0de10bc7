"""`table`: the study's Table 1, for one or several models."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from kvsplice.analysis.published import SOURCE
from kvsplice.analysis.table_one import table_lines
from kvsplice.analysis.verdicts import bed_results
from kvsplice.commands import options as shared
from kvsplice.render.export import print_csv
from kvsplice.render.table_one import CAPTION, as_document, as_frame, as_narrow_tables
from kvsplice.render.terminal import output
from kvsplice.store.run import labelled_runs


@click.command()
@click.argument("runs", type=shared.PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--format", "form", type=click.Choice(["terminal", "markdown", "csv", "latex"]), default="terminal")
@click.option(
    "--figure", type=shared.FILE, help="Also draw each claim's effect by model, in a .png, .pdf or .svg file."
)
@shared.json_option
def table(runs: tuple[Path, ...], form: str, figure: Path | None, as_json: bool) -> None:
    """Print Table 1 for each RUN, beside the published figures."""
    if figure and figure.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise click.BadParameter("name a .png, .pdf or .svg file.", param_hint="--figure")
    results = {label: bed_results(run) for label, run in labelled_runs(runs).items()}
    lines = table_lines(results)
    if as_json:
        output.print_json(lines)
    elif form == "terminal":
        for header, rows in as_narrow_tables(lines):
            output.table(header, rows, ("dim" if SOURCE in row else "" for row in rows))
        output.say(CAPTION)
    elif form == "csv":
        print_csv(as_frame(lines))
    else:
        sys.stdout.buffer.write(as_document(lines, form).encode())
    if figure:
        from kvsplice.render.report.claims_plot import write_claims_plot  # matplotlib is slow to import

        write_claims_plot(results, figure)
