"""Times whole commands, each in a new process and a new run folder."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
from kvsplice.beds.catalogue import find_bed
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.user_cache import CACHE_VARIABLE
from pydantic import BaseModel

from benchmarks.table import Line, speedup
from benchmarks.task import AGREEMENT, Gaps, task_of
from kvsplice.study.rows import Run

ROOT = Path(__file__).resolve().parents[1]
_LOAD = """
import sys, time, kvsplice
started = time.perf_counter()
kvsplice.load(sys.argv[1], dtype=sys.argv[2], device=sys.argv[3])
print(time.perf_counter() - started)
"""


class JobCount(BaseModel):
    """The tokens that a job put through the model, and at how many of them it needed logits."""

    tokens: int
    logits: int
    seconds: float


class Report(BaseModel):
    jobs: list[JobCount]
    peak_bytes: int


@dataclass(frozen=True)
class Timed:
    """A finished command, and its run folder."""

    seconds: float
    folder: Path

    @property
    def report(self) -> Report:
        return Report.model_validate_json(self.folder.with_suffix(".json").read_bytes())


@dataclass(frozen=True)
class Commands:
    """Everything is written under `scratch`, the passed proofs and checks too.

    With `same_products`, the baseline is lent kvsplice's CPU products.
    """

    scratch: Path
    model: str
    dtype: str
    device: str
    same_products: bool = False

    def load(self) -> float:
        """The seconds of `kvsplice.load`, which include importing torch and transformers."""
        return float(self._run("-c", _LOAD, self.model, self.dtype, self.device)[1])

    def bed(self, name: str, items: int) -> Timed:
        folder = Path(tempfile.mkdtemp(dir=self.scratch)) / "run"
        options = ["--items", items, "--model", self.model, "--dtype", self.dtype, "--device", self.device]
        program = ["-m", "benchmarks.counted", folder.with_suffix(".json")]
        seconds, _ = self._run(*program, "bed", name, *options, "--out", folder)
        click.echo(f"kvsplice: {name}, {items} items: {seconds:.1f} s")
        return Timed(seconds, folder)

    def against_baseline(self, bed: str, items: int) -> tuple[Timed, Line]:
        ours, chat = self.bed(bed, items), Chat(open_checkpoint(self.model))
        task = task_of(Run.read(ours.folder), find_bed(bed).bed.design, chat, self.dtype, self.device)
        task.same_products = self.same_products
        given, answers = self.scratch / "task.json", self.scratch / "answers.json"
        given.write_text(task.model_dump_json())
        seconds, _ = self._run("-m", "benchmarks.baseline", given, answers)
        gaps = Gaps.model_validate_json(answers.read_bytes())
        click.echo(f"baseline: {seconds:.1f} s")
        if not gaps.largest <= AGREEMENT[self.dtype]:
            raise click.ClickException(f"kvsplice and the baseline disagree, by up to {gaps.largest:.2g} nats.")
        return ours, speedup(bed, items, ours.seconds, seconds, gaps)

    def _run(self, *arguments: object) -> tuple[float, str]:
        """The seconds that Python took with these arguments, and what it printed."""
        command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
        environment = {**os.environ, CACHE_VARIABLE: str(self.scratch)}
        finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        if finished.returncode:
            raise click.ClickException(f"{' '.join(command)} failed:\n{finished.stdout}{finished.stderr}")
        return time.perf_counter() - started, finished.stdout
