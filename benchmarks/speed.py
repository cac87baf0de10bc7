"""Times whole commands against the baseline and the floor, and then calls from Python: `python -m benchmarks.speed`."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import torch
from kvsplice.interventions.backends.cpu_kernels import describe_products
from kvsplice.interventions.backends.devices import default_dtype, hardware, resolve_device
from kvsplice.interventions.limits import GIB
from kvsplice.interventions.models.checkpoint import open_checkpoint

from benchmarks.calls import SMALL_MODEL, measure_calls
from benchmarks.commands import Commands
from benchmarks.floor import measure_floors
from benchmarks.table import Line, print_table
from benchmarks.task import AGREEMENT


def measure(commands: Commands, items: int) -> Iterator[Line]:
    # This reads the weights first, so that no command is charged for the download or the disk.
    floors = measure_floors(open_checkpoint(commands.model), commands.dtype, commands.device)
    first, second = commands.load(), commands.load()
    edit, line = commands.against_baseline("edit", items)
    yield line
    yield commands.against_baseline("vr", items)[1]
    for products, floor in floors.items():
        least = floor.seconds(edit.report.jobs)
        detail = f"{edit.seconds:.1f} s against {least:.1f} s"
        yield Line(f"`edit` ÷ its tokens at the best rate of {products}", f"{edit.seconds / least:.2f}", detail)
    detail = f"{second:.1f} s against {first:.1f} s"
    yield Line("A second `kvsplice.load`, against the first", f"{first / second:.2f}× as fast", detail)
    if fewer := items // 10:
        small, large = (timed.report.peak_bytes / GIB for timed in (commands.bed("edit", fewer), edit))
        detail = f"{large:.2f} GiB against {small:.2f} GiB"
        yield Line(f"Peak memory of `edit` at {items} items, against {fewer}", f"{large / small:.2f}×", detail)


same_products_option = click.option("--same-products", is_flag=True, help="Lend the script kvsplice's CPU products.")


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--calls-model", default=SMALL_MODEL, show_default=True, help="For the calls from Python.")
@click.option("--dtype", type=click.Choice(list(AGREEMENT)), help="Default: bf16 where the hardware computes in it.")
@click.option("--device")
@click.option("--items", type=click.IntRange(min=2), default=24, show_default=True)
@same_products_option
def main(model: str, calls_model: str, dtype: str | None, device: str | None, items: int, same_products: bool) -> None:
    started, device = time.monotonic(), resolve_device(device)
    dtype = dtype or default_dtype(device)
    kernels = describe_products(dtype) if device == "cpu" else "default"
    click.echo(f"{model} in {dtype} on {', '.join(hardware(device))}; {torch.get_num_threads()} threads; {kernels}")
    model = os.path.abspath(model) if os.path.isdir(model) else model
    with tempfile.TemporaryDirectory() as scratch:
        lines = list(measure(Commands(Path(scratch), model, dtype, device, same_products), items))
    print_table([*lines, *measure_calls(calls_model, dtype, device)], started)


if __name__ == "__main__":
    main()
