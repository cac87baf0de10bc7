"""All that has to be seen on a GPU, in one table and with no download: `python -m benchmarks.gpu`.

Without a GPU, the same steps run on the CPU, on a toy model.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import click
import nnsight
from kvsplice.beds.catalogue import STUDY_BEDS, find_bed
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.backends.devices import default_dtype, device_name, resolve_device
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.errors import first_line
from kvsplice.interventions.user_cache import CACHE_VARIABLE
from kvsplice.prereg.tolerances import read_tolerances

from benchmarks.baseline import Baseline
from benchmarks.commands import ROOT
from benchmarks.memory import measure_bed
from benchmarks.random_model import QWEN3_8B, TOY, RandomHandle, save_qwen3
from benchmarks.table import Line, print_table, speedup
from benchmarks.task import AGREEMENT, task_of
from kvsplice.runner.handle import ModelHandle, ModelOptions
from kvsplice.study.rows import Run
from kvsplice.study.task import Experiment

_TESTS = {
    "The oracle, in float32": [f"engine/test_{name}.py" for name in ("cells", "moved", "partial", "given_drafts")],
    "The oracle, in bf16": ["engine/test_bfloat16.py"],
    "One K/V head, in passes of 32n + 1 tokens": ["engine/test_one_kv_head.py"],
    "A hybrid": ["hybrids/test_engine.py"],
}
_L4_GIB = 22
# `think` fills a batch of decoded rows from this many.
_ITEMS, _TIMED_ITEMS, _TOY_ITEMS = 18, 12, 2
# No step starts later, so that the whole ends within eight minutes.
_LAST_START = 390
Outcome = tuple[Line, bool]
"""A row, and whether it passed."""


def run_tests(label: str, device: str, scratch: Path) -> Outcome:
    """In a process of its own, which gives its GPU memory back. A skipped test has shown nothing, and so fails."""
    results, files = Path(tempfile.mkdtemp(dir=scratch)) / "results.xml", [f"tests/{name}" for name in _TESTS[label]]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not slow", f"--junitxml={results}", *files]
    offline = {"KVSPLICE_TEST_DEVICE": device, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(scratch / "empty")}
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | offline, capture_output=True, text=True, check=False)
    output = finished.stdout + finished.stderr
    if not results.exists():
        click.echo(output)
        last_line = output.strip().rpartition("\n")[2]
        return Line(label, "FAILED", f"pytest did not start: {last_line}"), False
    counts = ElementTree.parse(results).getroot()[0].attrib
    total, missed = int(counts["tests"]), sum(int(counts[kind]) for kind in ("failures", "errors", "skipped"))
    if not (passed := not (finished.returncode or missed)):
        click.echo(output)
    return Line(label, "passed" if passed else "FAILED", f"{total - missed} of {total} tests"), passed


def run_checks(handle: ModelHandle) -> Outcome:
    record = handle.checks()
    failed = [row.label for row in read_tolerances().judge(record.measured, handle.dtype) if not row.passed]
    detail = "; ".join([f"noise floor {record.measured['noise_floor']:.2g} nats", *failed])
    return Line(f"The splice checks, in {handle.dtype}", "FAILED" if failed else "passed", detail), not failed


def race(handle: ModelHandle, bed: str, items: int, folder: Path) -> Outcome:
    """kvsplice against the baseline, on one model that is loaded and checked.

    kvsplice has run on it before, so the baseline gets an untimed item first.
    """
    backend, registered = handle.engine.backend, find_bed(bed)
    assert isinstance(backend, LocalBackend)
    experiment, started = Experiment(handle, Sampling(built_in_pool(), items), folder), time.perf_counter()
    experiment.add_bed(registered)
    experiment.run(shown=False)
    ours = time.perf_counter() - started
    task = task_of(Run.read(folder), registered.bed.design, handle.chat, handle.dtype, backend.device)
    traced = nnsight.NNsight(backend.module)
    Baseline(task.model_copy(update={"items": task.items[:1]}), traced).run()
    started = time.perf_counter()
    gaps = Baseline(task, traced).run()
    line, agree = speedup(bed, items, ours, time.perf_counter() - started, gaps), gaps.largest <= AGREEMENT[task.dtype]
    return line if agree else line._replace(result="FAILED: they disagree"), agree


def attempt(label: str, step: Callable[[], Outcome], started: float) -> Outcome:
    """A step that fails must not cost the rows of the others."""
    if time.monotonic() - started > _LAST_START:
        return Line(label, "NOT RUN", "time ran out"), False
    click.echo(f"{time.monotonic() - started:4.0f} s  {label}")
    try:
        return step()
    except Exception as error:
        traceback.print_exc()
        return Line(label, "FAILED", f"{type(error).__name__}: {first_line(error)}"), False


@click.command()
@click.option("--device")
def main(device: str | None) -> None:
    """Exits with 1 if any row fails."""
    started, device = time.monotonic(), resolve_device(device)
    toy = device == "cpu"
    items, timed_items = (_TOY_ITEMS, _TOY_ITEMS) if toy else (_ITEMS, _TIMED_ITEMS)
    with tempfile.TemporaryDirectory() as name:
        scratch, os.environ[CACHE_VARIABLE] = Path(name), name
        save_qwen3(TOY if toy else QWEN3_8B, scratch / "model")
        dtype = "bfloat16" if toy else default_dtype(device)
        handle = RandomHandle(ModelOptions(str(scratch / "model"), dtype=dtype, device=device, max_memory=_L4_GIB))
        steps: dict[str, Callable[[], Outcome]] = {
            label: partial(run_tests, label, device, scratch) for label in _TESTS
        }
        steps["The splice checks"] = partial(run_checks, handle)
        for bed in STUDY_BEDS:
            steps[f"Peak memory of `{bed}`"] = partial(measure_bed, handle, bed, items, scratch / bed)
        for bed in ("edit", "vr"):
            steps[f"`{bed}` against the script"] = partial(race, handle, bed, timed_items, scratch / f"timed-{bed}")
        outcomes = [attempt(label, step, started) for label, step in steps.items()]
    print_table([line for line, _ in outcomes], started)
    click.echo(
        "No GPU was used. This ran at toy sizes on the CPU, and says nothing of a GPU's speed or memory."
        if toy
        else f"On {device_name(device)}: Qwen3-8B's architecture with random weights, {items} items, {_L4_GIB} GiB."
    )
    if not all(passed for _, passed in outcomes):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
