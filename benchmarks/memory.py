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
from transformers import AutoConfig, AutoTokenizer

from benchmarks.random_model import RandomHandle
from benchmarks.table import Line, print_table
from kvsplice.runner.handle import STUDY_MODEL, ModelHandle, ModelOptions
from kvsplice.study.task import Experiment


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


def measure_bed(handle: ModelHandle, bed: str, items: int | None, folder: Path) -> tuple[Line, bool]:
    """The bed's time and peak in both readouts, and whether it ran without running out of memory.

    The engine survives that by halving its batches, so a peak alone would hide it.
    """
    experiment, limits = Experiment(handle, Sampling(built_in_pool(), items), folder), handle.engine.limits
    experiment.add_bed(find_bed(bed), "both")
    cost, started = experiment.cost(), time.perf_counter()
    device = resolve_device(handle.options.device)
    peak, weights = working_peak(partial(experiment.run, shown=False), device) / GIB, cost["weights_gib"]
    detail = f"{time.perf_counter() - started:.0f} s; {cost['peak_memory_gib']:.3f} GiB estimated"
    if device != "cpu":
        detail += f"; {torch.cuda.max_memory_reserved(device) / GIB:.2f} GiB reserved"
    fitted, handle.engine.limits = handle.engine.limits == limits, limits
    result = f"{weights + peak:.3f} GiB" if fitted else "FAILED: ran out of memory"
    return Line(f"Peak memory of `{bed}`", result, detail), fitted


def save_without_weights(name: str, layers: int | None, folder: Path) -> None:
    config = AutoConfig.from_pretrained(name)
    if layers:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


@click.command()
@click.argument("beds", nargs=-1, type=click.Choice(list(BEDS)))
@click.option("--model", default=STUDY_MODEL, show_default=True, help="Only its config and tokenizer are read.")
@click.option("--layers", type=int, help="Keep only this many, to fit a smaller machine.")
@click.option("--items", type=int, help="Default: each bed's registered number.")
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--device")
@click.option("--max-memory", default=22.0, show_default=True, help="GiB.")
def main(beds: tuple[str, ...], model: str, layers: int | None, items: int | None, **options: Any) -> None:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        save_without_weights(model, layers, Path(scratch) / "model")
        handle = RandomHandle(ModelOptions(f"{scratch}/model", **options), anew=True)
        if not handle.checks().passed:
            raise click.ClickException("The splice checks fail.")
        click.echo(f"{handle.checkpoint.architecture.layers} layers in {handle.dtype} on {handle.setup['device']}")
        lines = [measure_bed(handle, bed, items, Path(scratch) / bed)[0] for bed in beds or BEDS]
    print_table(lines, started)


if __name__ == "__main__":
    main()
