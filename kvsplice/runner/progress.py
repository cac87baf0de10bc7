"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kvsplice.interventions.engine import Listener

_LOG_EVERY_SECONDS = 30


class ProgressStep:
    def __init__(self, bar: Progress, label: str, total: int, log: bool) -> None:
        self._bar = bar
        self._log = log
        self._finished = 0.0
        self._id = bar.add_task(label, total=total, left="", status="")
        self._started = self._logged = time.monotonic()
        self._statuses_logged: set[str] = set()

    @property
    def listener(self) -> Listener:
        return Listener(self.status, self.under_way, self.advance)

    def advance(self, count: float) -> None:
        self._finished += count
        self.under_way(0)

    def under_way(self, count: float) -> None:
        """`count` more are as good as done, in a job that has not ended."""
        task = self._bar.tasks[0]
        done, total, now = self._finished + count, task.total or 0, time.monotonic()
        if done < min(1, total):
            return
        # Jobs end too seldom for a moving average, so the time left comes from the whole step.
        taken = now - self._started
        seconds, word = (taken * (total - done) / done, "left") if done < total else (taken, "taken")
        left = f"{timedelta(seconds=round(seconds))} {word}"
        self._bar.update(self._id, completed=done, left=left, status="")
        if self._log and (done >= total or now - self._logged >= _LOG_EVERY_SECONDS):
            self._logged = now
            self._bar.console.out(f"{task.description}: {int(done)}/{total:.0f}, {left}", highlight=False)

    def status(self, text: str) -> None:
        self._bar.update(self._id, status=text)
        if self._log and (text.startswith("retrying") or text not in self._statuses_logged):
            self._statuses_logged.add(text)
            self._bar.console.out(f"{self._bar.tasks[0].description}: {text}", highlight=False)


@contextmanager
def step(label: str, total: int, *, shown: bool = True) -> Iterator[ProgressStep]:
    console, shown = Console(stderr=True), shown and total > 0
    live = console.is_terminal or console.is_jupyter
    text = [
        TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[left]", "fields[status]")
    ]
    columns = (text[0], BarColumn(), MofNCompleteColumn(), *text[1:])
    bar = Progress(*columns, console=console, redirect_stdout=False)
    if shown and live:
        bar.start()
    try:
        yield ProgressStep(bar, label, total, log=shown and not live)
    finally:
        if shown and live:
            bar.stop()


def tell(text: str) -> None:
    """A line of news, where no bar is open."""
    Console(stderr=True).out(text, highlight=False)
