"""Times whole commands, each in a new process and a new run folder."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
from pydantic import BaseModel

from benchmarks.task import AGREEMENT, Gaps, Task

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "d94e7b4"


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

    @property
    def check_seconds(self) -> float:
        return float(json.loads((self.folder / "manifest.json").read_bytes())["checks"][0]["seconds"])


@dataclass(frozen=True)
class Commands:
    """Everything is written under `scratch`."""

    scratch: Path
    model: str
    device: str

    def bed(self, name: str, items: int, dtype: str, release: Path | None = None) -> Timed:
        """This checkout's command, or that of the checkout at `release`."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch)) / "run"
        program = [release / "cli.py"] if release else ["-m", "benchmarks.counted", folder.with_suffix(".json")]
        options = ["--items", items, "--model", self.model, "--dtype", dtype, "--device", self.device, "--out", folder]
        timed = Timed(_seconds([*program, "bed", name, *options], release or ROOT), folder)
        click.echo(f"{RELEASE if release else 'kvsplice'}: {name}, {items} items, {dtype}: {timed.seconds:.1f} s")
        return timed

    def baseline(self, task: Task) -> tuple[float, Gaps]:
        given, answers = self.scratch / "task.json", self.scratch / "answers.json"
        given.write_text(task.model_dump_json())
        seconds = _seconds(["-m", "benchmarks.baseline", given, answers], ROOT)
        gaps = Gaps.model_validate_json(answers.read_bytes())
        click.echo(f"baseline: {seconds:.1f} s. Agreement: {gaps.summary()}")
        if not gaps.largest <= AGREEMENT[task.dtype]:
            raise click.ClickException(f"kvsplice and the baseline disagree, by up to {gaps.largest:.2g} nats.")
        return seconds, gaps

    def release(self) -> Path | None:
        """The released code, or None where git or its history is absent."""
        archive, folder = self.scratch / "release.tar", self.scratch / "release"
        try:
            subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=ROOT, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        folder.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
        return folder


def _seconds(arguments: list[object], folder: Path) -> float:
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{finished.stdout}{finished.stderr}")
    return time.perf_counter() - started
