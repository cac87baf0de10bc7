"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from kvsplice.beds.items.item import INSTRUCTIONS
from kvsplice.beds.items.pool import built_in_pool, read_pool
from kvsplice.interventions.limits import DTYPE_BYTES
from kvsplice.interventions.models.chat import LAYOUTS
from kvsplice.render.terminal.output import say
from kvsplice.runner.experiment import Sampling
from kvsplice.runner.model_handle import ModelHandle, ModelOptions

Command = TypeVar("Command", bound=Callable[..., Any])

PATH, FILE = click.Path(path_type=Path), click.Path(path_type=Path, dir_okay=False)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
run_argument = click.argument("run", type=PATH)

model_options = _together(
    click.option("--model", help="Hub id or folder. Default: Qwen3-8B on a GPU that holds it, else SmolLM2-1.7B."),
    click.option("--revision", help="The model's hub branch, tag or commit."),
    click.option("--dtype", type=click.Choice(list(DTYPE_BYTES)), help="Default: the folder's, else bf16 if native."),
    click.option("--device", help="cpu, cuda, cuda:N, or balanced to shard over GPUs. Default: a GPU if there is one."),
    click.option("--max-memory", type=click.FloatRange(0, 1e6, min_open=True), metavar="GIB", help="Weights included."),
    click.option("--remote", is_flag=True, help="Run on an NDIF server. The key comes from NDIF_API_KEY."),
    click.option("--host", metavar="URL", help="The NDIF server. Default: NDIF_HOST, else nnsight's setting."),
)
layout_option = click.option(
    "--layout",
    type=click.Choice(LAYOUTS),
    default=LAYOUTS[0],
    help="Keep or strip an empty think block before the reply.",
)
output_options = _together(
    click.option("--out", type=PATH, metavar="DIR", help="The run folder. Default: runs/MODEL."),
    click.option("--dry-run", is_flag=True, help="Print tokens, peak memory and jobs, without loading weights."),
    json_option,
)
sampling_options = _together(
    click.option("--pool", type=PATH, metavar="FILE", help="Your own questions: CSV, TSV, JSONL or one a line."),
    click.option("--item-set", type=click.IntRange(1, 2), default=1, help="Set 2 replicates on new questions."),
    click.option("--seed", type=int, default=0, help="Seed of the draw of items."),
    click.option("--replies", type=click.Choice(list(INSTRUCTIONS)), default="natural", help="terse: a few words."),
    layout_option,
)


def read_sampling(options: dict[str, Any]) -> Sampling:
    pool = read_pool(options["pool"]) if options["pool"] else built_in_pool()
    return Sampling(pool, options["items"], options["seed"], options["item_set"], options["replies"])


def open_model(options: dict[str, Any]) -> ModelHandle:
    """Says which model is used and why, then vets it without loading weights."""
    chosen = ModelOptions(
        **{field.name: options[field.name] for field in fields(ModelOptions) if field.name in options}
    )
    name, why = chosen.choose_model()
    say(f"Model: {name} ({why}).", err=options["as_json"])
    return ModelHandle(chosen, name)


def exit_if_invalid(results: Sequence[dict[str, Any]]) -> None:
    if not all(result["checks"]["passed"] for result in results):
        raise SystemExit(1)
