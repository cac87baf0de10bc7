"""Times whole commands against the baseline, the floor and the release: `python -m benchmarks.speed`."""

from __future__ import annotations

import os
import platform
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import torch
from kvsplice.beds.catalogue import find_bed
from kvsplice.interventions.backends.cpu_kernels import describe_products
from kvsplice.interventions.backends.devices import resolve_device
from kvsplice.interventions.limits import GIB
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint

from benchmarks.commands import RELEASE, Commands, Timed
from benchmarks.floor import Floor, measure_floor
from benchmarks.sandbox import Socket
from benchmarks.task import AGREEMENT, task_of
from kvsplice.store.run import Run
from kvsplice.views.document import as_markdown, text_table

LARGE_MODEL = "HuggingFaceTB/SmolLM3-3B"
_FULL_ITEMS, _CALIBRATION_ITEMS = 48, 2
# For planning only: an item's time under kvsplice and its rival together, in kvsplice's `edit` items.
_BASELINE_COST, _RELEASE_COST = 7.5, 2.5
# Three commands for memory and the release, and four for the baseline.
_COMMANDS = 7


class Line(NamedTuple):
    """A row of the table."""

    target: str
    measured: str
    reach: str
    detail: str


class Counts(NamedTuple):
    """Items in the comparisons with the baseline, and in the one with the release."""

    baseline: int
    release: int


class Benchmark:
    def __init__(self, commands: Commands, dtype: str) -> None:
        self.commands, self.dtype = commands, dtype
        self.checkpoint = open_checkpoint(commands.model)
        self.floor = measure_floor(self.checkpoint, dtype, commands.device)

    def calibrate(self, deadline: float) -> Counts:
        """Item counts with which the rest should end by `deadline`, a time on the monotonic clock."""
        trial = self.commands.bed("edit", _CALIBRATION_ITEMS, self.dtype)
        probes = trial.report.jobs[-1].seconds
        item, fixed = probes / _CALIBRATION_ITEMS, trial.seconds - probes
        float32_item = item * measure_floor(self.checkpoint, "float32", self.commands.device).token / self.floor.token
        spare = 0.9 * (deadline - time.monotonic()) - _COMMANDS * fixed
        baseline = _within_bounds(0.8 * spare / (_BASELINE_COST * item))
        # With under ten items, memory needs a run of its own.
        spare -= item * (baseline * _BASELINE_COST + (10 if baseline < 10 else 0))
        return Counts(baseline, _within_bounds(spare / (_RELEASE_COST * float32_item)))

    def lines(self, counts: Counts) -> Iterator[Line]:
        runs = {bed: self.commands.bed(bed, counts.baseline, self.dtype) for bed in ("edit", "vr")}
        for bed, run in runs.items():
            yield self._against_baseline(bed, counts.baseline, run)
        yield _against_floor(self.commands.model, counts.baseline, runs["edit"], self.floor, "1.35")
        yield from self._against_release(counts.release)
        yield self._sandbox()
        yield self._memory(counts.baseline, runs["edit"])

    def _against_baseline(self, bed: str, items: int, ours: Timed) -> Line:
        run, chat = Run.read(ours.folder), Chat(self.checkpoint)
        seconds, gaps = self.commands.baseline(
            task_of(run, find_bed(bed).bed.design, chat, self.dtype, self.commands.device)
        )
        detail = f"{ours.seconds:.0f} s against {seconds:.0f} s; {gaps.summary()}"
        return Line(f"{bed}, {items} items, against the baseline", f"{seconds / ours.seconds:.2f}×", "3.3×", detail)

    def _against_release(self, items: int) -> Iterator[Line]:
        release = self.commands.release()
        if release is None:
            click.echo(f"The comparisons with {RELEASE} are left out, since git does not find that commit here.")
            return
        ours, theirs = (self.commands.bed("edit", items, "float32", code) for code in (None, release))
        for target, now, then, reach in (
            (f"float32 edit, {items} items,", ours.seconds, theirs.seconds, "1.5×"),
            ("float32 splice checks", ours.check_seconds, theirs.check_seconds, "2×"),
        ):
            yield Line(f"{target} against {RELEASE}", f"{then / now:.2f}×", reach, f"{now:.1f} s against {then:.1f} s")

    def _sandbox(self) -> Line:
        socket = Socket(self.checkpoint, self.dtype)
        short, long = (socket.bytes_per_token(context) for context in (40, 400))
        detail = f"{long:,.0f} bytes after 400 tokens, {short:,.0f} after 40; simulated"
        return Line("Sandbox bytes a decoded token, at ten times the context", f"{long / short:.2f}×", "flat", detail)

    def _memory(self, items: int, run: Timed) -> Line:
        if items < 10:
            items, run = 10, self.commands.bed("edit", 10, self.dtype)
        fewer = self.commands.bed("edit", items // 10, self.dtype)
        small, large = (timed.report.peak_bytes / GIB for timed in (fewer, run))
        detail = f"{large:.2f} GiB at {items} items, {small:.2f} GiB at {items // 10}"
        return Line("Peak memory at ten times the items", f"{large / small:.2f}×", "flat", detail)


def _within_bounds(items: float) -> int:
    return max(_CALIBRATION_ITEMS, min(_FULL_ITEMS, int(items)))


def _against_floor(model: str, items: int, run: Timed, floor: Floor, reach: str) -> Line:
    jobs = run.report.jobs
    least, in_jobs = floor.seconds(jobs), sum(job.seconds for job in jobs)
    detail = f"{run.seconds:.0f} s against {least:.0f} s; {in_jobs / least:.2f} for the jobs alone"
    return Line(f"edit ÷ floor, {items} items, on {Path(model).name}", f"{run.seconds / least:.2f}", reach, detail)


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--dtype", type=click.Choice(list(AGREEMENT)), default="bfloat16", show_default=True)
@click.option("--device")
@click.option("--minutes", type=click.FloatRange(min=0), default=20, show_default=True, help="The time budget.")
@click.option("--items", type=click.IntRange(min=2), help="Use this many items, however long they take.")
@click.option("--large", is_flag=True, help=f"Add the floor ratio on {LARGE_MODEL}, outside the time budget.")
def main(model: str, dtype: str, device: str | None, minutes: float, items: int | None, large: bool) -> None:
    started, device = time.monotonic(), resolve_device(device)
    kernels = describe_products(dtype) if device == "cpu" else "default"
    click.echo(f"{model} in {dtype} on {device} ({platform.machine()}, {torch.get_num_threads()} threads; {kernels})")
    with tempfile.TemporaryDirectory() as scratch:
        commands = Commands(Path(scratch), os.path.abspath(model) if os.path.isdir(model) else model, device)
        benchmark = Benchmark(commands, dtype)
        counts = Counts(items, items) if items else benchmark.calibrate(started + 60 * minutes)
        click.echo(f"Items: {counts.baseline} against the baseline, and {counts.release} against {RELEASE}.")
        lines = list(benchmark.lines(counts))
        if large:
            floor = measure_floor(open_checkpoint(LARGE_MODEL), dtype, device)
            run = replace(commands, model=LARGE_MODEL).bed("edit", counts.baseline, dtype)
            lines.append(_against_floor(LARGE_MODEL, counts.baseline, run, floor, "1.2"))
    click.echo("\n" + as_markdown(text_table(["Target", "Measured", "Reach", "Detail"], lines)))
    click.echo(f"This took {(time.monotonic() - started) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
