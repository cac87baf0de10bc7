"""Runs beds on a model's architecture with random weights, under a memory cap: `python -m benchmarks.memory`.

Random weights seldom end a generation, so every reply and trace runs to its cap: the worst case.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import click
import torch
from kvsplice.beds.catalogue import BEDS, find_bed
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.backends.devices import resolve_device
from kvsplice.interventions.limits import GIB
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kvsplice.handle import STUDY_MODEL, ModelHandle, ModelOptions
from kvsplice.tasks.beds import Experiment


def working_peak(work: Callable[[], object], device: str) -> int:
    """The most bytes that `work` holds in tensors, beyond those that exist before it."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events: list[Any] = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return int(max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))))


def _allocator_report(device: str) -> str:
    """The engine survives an out-of-memory error by halving its batches, so a peak alone would hide one."""
    reserved, errors = torch.cuda.max_memory_reserved(device), torch.cuda.memory_stats(device)["num_ooms"]
    return f"{reserved / GIB:.2f} GiB reserved in all; {errors} out-of-memory errors so far"


def save_random_model(name: str, layers: int | None, dtype: str, device: str, folder: Path) -> None:
    config = AutoConfig.from_pretrained(name)
    if layers:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    torch.cuda.empty_cache()


@click.command()
@click.argument("beds", nargs=-1, type=click.Choice(list(BEDS)))
@click.option("--model", default=STUDY_MODEL, show_default=True, help="Only its config and tokenizer are read.")
@click.option("--layers", type=int, help="Keep only this many, to fit a smaller machine.")
@click.option("--items", type=int, help="Default: each bed's registered number.")
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--device")
@click.option("--max-memory", default=22.0, show_default=True, help="GiB.")
def main(beds: tuple[str, ...], model: str, layers: int | None, items: int | None, **options: Any) -> None:
    device = resolve_device(options["device"])
    with tempfile.TemporaryDirectory() as scratch:
        save_random_model(model, layers, options["dtype"], device, Path(scratch) / "model")
        handle = ModelHandle(ModelOptions(f"{scratch}/model", **options))
        if not handle.checks().passed:
            raise click.ClickException("The splice checks fail.")
        click.echo(f"{handle.checkpoint.architecture.layers} layers in {handle.dtype} on {handle.setup['device']}")
        for bed in beds or BEDS:
            experiment = Experiment(handle, Sampling(built_in_pool(), items), Path(scratch) / bed)
            experiment.add_bed(find_bed(bed), "both")
            cost, started = experiment.cost(), time.perf_counter()
            peak, weights = working_peak(partial(experiment.run, shown=False), device) / GIB, cost["weights_gib"]
            click.echo(
                f"{bed}: {time.perf_counter() - started:.0f} s; beside {weights:.2f} GiB of weights, "
                f"{peak:.3f} GiB measured and {cost['peak_memory_gib'] - weights:.3f} estimated"
            )
            if device != "cpu":
                click.echo(f"  {_allocator_report(device)}")


if __name__ == "__main__":
    main()
