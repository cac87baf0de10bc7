"""The options that choose a model and where it runs."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import click

from kvsplice.commands.options import together
from kvsplice.interventions.limits import DTYPE_BYTES
from kvsplice.render.terminal.output import say
from kvsplice.runner.model_handle import ModelHandle, ModelOptions

model_options = together(
    click.option("--model", help="Hub id or folder. Default: Qwen3-8B on a GPU that holds it, else SmolLM2-1.7B."),
    click.option("--revision", help="The model's hub branch, tag or commit."),
    click.option("--dtype", type=click.Choice(list(DTYPE_BYTES)), help="Default: the folder's, else bf16 if native."),
    click.option("--device", help="cpu, cuda, cuda:N, mps, or balanced to shard over GPUs. Default: cuda if usable."),
    click.option("--max-memory", type=click.FloatRange(0, 1e6, min_open=True), metavar="GIB", help="Weights included."),
    click.option("--remote", is_flag=True, help="Run on an NDIF server. The key comes from NDIF_API_KEY."),
    click.option("--host", metavar="URL", help="The NDIF server. Default: NDIF_HOST, else nnsight's setting."),
)


def open_model(options: dict[str, Any]) -> ModelHandle:
    """Says which model is used and why, then vets it without loading weights."""
    chosen = ModelOptions(
        **{field.name: options[field.name] for field in fields(ModelOptions) if field.name in options}
    )
    name, why = chosen.choose_model()
    say(f"Model: {name} ({why}).", err=options["as_json"])
    return ModelHandle(chosen, name)
