"""The command line."""

from __future__ import annotations

import io
import sys

import click

from kvsplice.commands.audit import audit
from kvsplice.commands.bed import bed
from kvsplice.commands.check import check
from kvsplice.commands.check_server import check_server
from kvsplice.commands.failures import Commands
from kvsplice.commands.folders import export, merge, report, show, table
from kvsplice.commands.prereg import prereg
from kvsplice.commands.sweep import sweep
from kvsplice.commands.verdict import verdict
from kvsplice.provenance import VERSION


@click.group(
    cls=Commands,
    commands=[audit, bed, check, check_server, export, merge, prereg, report, show, sweep, table, verdict],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(VERSION, prog_name="kvsplice")
def main() -> None:
    """What a model's answers read when its K/V cache and its visible transcript disagree."""
    # A terminal's narrow encoding must not cost the result of a long run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
