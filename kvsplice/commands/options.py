"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from kvsplice.analysis.checks import CheckSummary
from kvsplice.beds.items.item import INSTRUCTIONS
from kvsplice.beds.items.pool_reader import choose_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.models.chat import LAYOUTS
from kvsplice.render.terminal.output import say

Command = TypeVar("Command", bound=Callable[..., Any])


class UserPath(click.Path):
    """A shell leaves `~` alone after `=`. A lone `-` is never taken for a name."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" and not self.allow_dash:
            self.fail("this takes a path, and cannot use standard input or output.", param, ctx)
        return super().convert(os.path.expanduser(value), param, ctx)


PATH, FILE = UserPath(path_type=Path), UserPath(path_type=Path, dir_okay=False)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
encoding_option = click.option("--encoding", default="utf-8", help="The input file's text encoding, if not UTF-8.")
run_argument = click.argument("run", type=PATH)

layout_option = click.option(
    "--layout",
    type=click.Choice(LAYOUTS),
    default=LAYOUTS[0],
    help="Keep or strip an empty think block before the reply.",
)
output_options = together(
    click.option("--out", type=PATH, metavar="DIR", help="The run folder. Default: runs/MODEL."),
    click.option("--dry-run", is_flag=True, help="Print tokens, peak memory and jobs, without loading weights."),
    json_option,
)
sampling_options = together(
    click.option("--pool", type=PATH, metavar="FILE", help="Your own questions: CSV, TSV, .xlsx, JSON or a list."),
    encoding_option,
    click.option("--system", metavar="TEXT", help="A system prompt, for the items that have none of their own."),
    click.option("--item-set", type=click.IntRange(1, 2), default=1, help="Set 2 replicates on new questions."),
    click.option("--seed", type=int, default=0, help="Seed of the draw of items."),
    click.option("--replies", type=click.Choice(list(INSTRUCTIONS)), default="natural", help="terse: a few words."),
    layout_option,
)


def read_sampling(options: dict[str, Any]) -> Sampling:
    pool = choose_pool(options["pool"], options["encoding"], options["system"])
    for remark in pool.remarks:
        say(f"Note: {remark}", "yellow", err=True)
    return Sampling(pool, options["items"], options["seed"], options["item_set"], options["replies"])


def exit_if_invalid(checks: Iterable[CheckSummary]) -> None:
    if not all(summary.passed for summary in checks):
        raise SystemExit(1)
