"""The table that a benchmark ends with."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import click
from tabulate import tabulate

from benchmarks.task import Gaps


class Line(NamedTuple):
    measure: str
    result: str
    detail: str


def speedup(bed: str, items: int, ours: float, theirs: float, gaps: Gaps) -> Line:
    """From kvsplice's seconds and the baseline's."""
    detail = f"{ours:.1f} s against {theirs:.1f} s; {gaps.summary()}"
    return Line(f"`{bed}`, {items} items, against the script", f"{theirs / ours:.2f}× as fast", detail)


def print_table(lines: Sequence[Line], started: float) -> None:
    """`started` is a time on the monotonic clock."""
    click.echo("\n" + tabulate(lines, ["Measure", "Result", "Detail"], "github", disable_numparse=True))
    click.echo(f"\nThis took {(time.monotonic() - started) / 60:.1f} minutes.")
