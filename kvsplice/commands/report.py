"""`report`: one page that people can read."""

from __future__ import annotations

from pathlib import Path

import click

from kvsplice.commands import options as shared
from kvsplice.render.terminal.output import verbatim


@click.command()
@click.argument("runs", type=shared.PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--out", type=shared.PATH, default="report.html", show_default=True, help="An .html file, or a folder.")
def report(runs: tuple[Path, ...], out: Path) -> None:
    """Write one self-contained HTML page, with its figures as PNG and PDF.

    RUN is a folder of beds, sweeps or an audit, or a server's folder. Several runs are compared model by model.
    Needs no model and no network.
    """
    from kvsplice.render.report.page import write_report  # matplotlib is slow to import

    page = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    figures = write_report(list(runs), page)
    verbatim(f"Wrote {page}, and its figures in {figures}." if figures else f"Wrote {page}.")
