"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from kvsplice.beds.items.item import INSTRUCTIONS
from kvsplice.beds.items.pool_reader import choose_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.client.connection import KEY_VARIABLE, TIMEOUT_SECONDS
from kvsplice.client.server import Server
from kvsplice.commands.failures import ending_with
from kvsplice.documents.checks import check_alarms, model_cost
from kvsplice.documents.terminal import print_blocks, print_json, say
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import DTYPE_BYTES
from kvsplice.interventions.models.chat import LAYOUTS
from kvsplice.runner.handle import ModelHandle, ModelOptions
from kvsplice.runner.model_task import ModelTask
from kvsplice.runner.task import Shard
from kvsplice.store.checks import CheckSummary
from kvsplice.store.model import read_manifest

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
encoding_option = click.option("--encoding", default="utf-8", help="The input file's text encoding, if not UTF-8.")
layout_option = click.option(
    "--layout",
    type=click.Choice(LAYOUTS),
    default=LAYOUTS[0],
    help="Keep or strip an empty think block before the reply.",
)


class UserPath(click.Path):
    """A shell leaves `~` alone after `=`. A lone `-` is never taken for a name."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" and not self.allow_dash:
            self.fail("this takes a path, and cannot use standard input or output.", param, ctx)
        return super().convert(os.path.expanduser(value), param, ctx)


PATH, FILE = UserPath(path_type=Path), UserPath(path_type=Path, dir_okay=False)


class ShardType(click.ParamType[Shard]):
    name = "I/N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Shard:
        try:
            return Shard.read(str(value))
        except KvspliceError as error:
            self.fail(str(error), param, ctx)


def was_given(name: str) -> bool:
    """Whether the user gave the option, as against its default."""
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def grouped(**groups: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Passes a command its options in dataclasses. Each keyword's class takes the options that are its fields."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def with_groups(**options: Any) -> None:
            made = {}
            for parameter, group in groups.items():
                names = [field.name for field in fields(group) if field.name in options]
                made[parameter] = group(**{name: options.pop(name) for name in names})
            command(**options, **made)

        return with_groups

    return decorate


@dataclass(frozen=True)
class OutputOptions:
    """Where work is stored, and what is printed of it."""

    as_json: bool
    out: Path | None = None
    shard: Shard | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class SamplingOptions:
    """Which items are drawn, and from where."""

    pool: Path | None
    encoding: str
    question_column: str | None
    system: str | None
    items: int | None
    item_set: int
    seed: int
    replies: str

    def read(self) -> Sampling:
        pool = choose_pool(self.pool, self.encoding, self.system, self.question_column)
        for remark in pool.remarks:
            say(f"Note: {remark}", "yellow", err=True)
        return Sampling(pool, self.items, self.seed, self.item_set, self.replies)


@dataclass(frozen=True)
class ServerOptions:
    """How a live server is reached."""

    served_model: str | None
    key_variable: str | None
    timeout: int
    reset_command: str | None = None

    def open(self, url: str) -> Server:
        """Vets the URL and the key, and sends nothing."""
        return Server(url, self.served_model, self.key_variable, self.timeout, self.reset_command)


run_argument = click.argument("run", type=PATH)

output_options = together(
    click.option("--out", type=PATH, metavar="DIR", help="The run folder. Default: runs/MODEL."),
    click.option(
        "--shard", type=ShardType(), help="Do only part I of N, from 0, in a folder of its own. Then `merge`."
    ),
    click.option("--dry-run", is_flag=True, help="Print tokens, peak memory and jobs, without loading weights."),
    json_option,
)
sampling_options = together(
    click.option("--pool", type=PATH, metavar="FILE", help="Your own questions: CSV, TSV, .xlsx, JSON or a list."),
    encoding_option,
    click.option(
        "--question-column", metavar="NAME", help="The pool's column of questions, or its number if it has no header."
    ),
    click.option("--system", metavar="TEXT", help="A system prompt, for the items that have none of their own."),
    click.option("--item-set", type=click.IntRange(1, 2), default=1, help="Set 2 replicates on new questions."),
    click.option("--seed", type=int, default=0, help="Seed of the draw of items."),
    click.option("--replies", type=click.Choice(list(INSTRUCTIONS)), default="natural", help="terse: a few words."),
    layout_option,
)


def ends_early(task: ModelTask[Any, Any, Any], output: OutputOptions) -> bool:
    """Deal with `--dry-run` and `--shard`, neither of which has a result, and say whether one was given."""
    as_json = output.as_json
    if output.dry_run:
        print_json(task.cost()) if as_json else print_blocks(*model_cost(task.cost()))
    elif task.shard:
        checks = task.run_shard()
        if checks.failed:
            print_blocks(*check_alarms(checks), err=True)
            raise SystemExit(1)
        say(f"Shard {task.shard} is stored in {task.path}. When all are done, join them with `merge`.", err=as_json)
        if as_json:
            print_json({"shard": str(task.shard), "folder": task.path})
    return bool(output.dry_run or task.shard)


def exit_if_invalid(checks: Iterable[CheckSummary]) -> None:
    if not all(summary.passed for summary in checks):
        raise SystemExit(1)


model_options = together(
    click.option(
        "--model", help="Hub id or folder. Default: Qwen3-8B on a large GPU, else Granite 3.3 2B or a smaller one."
    ),
    click.option("--revision", help="The model's hub branch, tag or commit."),
    click.option("--dtype", type=click.Choice(list(DTYPE_BYTES)), help="Default: the folder's, else bf16 if native."),
    click.option("--device", help="cpu, cuda, cuda:N, mps, or balanced to shard over GPUs. Default: cuda if usable."),
    click.option("--max-memory", type=click.FloatRange(0, 1e6, min_open=True), metavar="GIB", help="Weights included."),
    click.option("--remote", is_flag=True, help="Run on an NDIF server. The key comes from NDIF_API_KEY."),
    click.option("--host", metavar="URL", help="The NDIF server. Default: NDIF_HOST, else nnsight's setting."),
)


def open_model(chosen: ModelOptions, output: OutputOptions, *, anew: bool = False) -> ModelHandle:
    """Says which model is used and why, then vets it without loading weights."""
    chosen.vet()
    # The default depends on the free memory, so an existing folder's model comes before it.
    stored = read_manifest(output.out) if output.out and not chosen.model else None
    name, why = (stored.model, "the folder's own") if stored else chosen.choose_model()
    say(f"Model: {name} ({why}).", err=output.as_json)
    return ModelHandle(chosen, name, anew=anew)


server_options = together(
    click.option("--served-model", metavar="NAME", help="The server's name for the model. Default: its only model."),
    click.option(
        "--key-variable", metavar="NAME", help=f"The environment variable that holds the key. Default: {KEY_VARIABLE}."
    ),
    click.option(
        "--timeout",
        type=click.IntRange(1, 86_400),
        default=TIMEOUT_SECONDS,
        show_default=True,
        metavar="SECONDS",
        help="The wait for one reply.",
    ),
)


def new_folder(kind: str) -> Path:
    """Never the last run's folder, whose stored result would be taken for the server's present state."""
    return Path("runs", f"server-{kind}-{datetime.now():%Y%m%d-%H%M%S-%f}")


def say_where(folder: Path, *, sending: bool, err: bool) -> None:
    if sending:
        say(f"Storing in {folder}. To resume, give it as --out.", "dim", err=err)
    else:
        say("Using the stored result. To test the server as it is now, choose another --out.", err=err)


def resumable(folder: Path) -> AbstractContextManager[None]:
    """The same command would begin a new folder, so an interrupt names this one."""
    return ending_with(f"rerun with --out {folder}")
