"""The one runner. Every command that measures is a task: keyed units of work, whose rows go into one folder."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from kvsplice.interventions.errors import KvspliceError
from kvsplice.runner.progress import ProgressStep, step
from kvsplice.store.files import locked
from kvsplice.store.folder import Folder

Stored = TypeVar("Stored", bound=Folder)
Unit = TypeVar("Unit")
Outcome = TypeVar("Outcome")
Progress = Callable[[str, int], AbstractContextManager[ProgressStep]]
"""Opens a bar, from a label and a total."""


class Shard(NamedTuple):
    """A part of a run. It has every `of`-th unit, from the unit `number`."""

    number: int
    of: int

    @classmethod
    def read(cls, text: str) -> Shard:
        match = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise KvspliceError(f"{text!r} is not a shard like 0/3. Of N shards, the first is 0 and the last is N − 1.")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


class Task(ABC, Generic[Stored, Unit, Outcome]):
    """Work that fills the folder at `path`. It can be stopped at any moment, and running it again resumes it."""

    path: Path
    shard: Shard | None = None

    def run(self, *, shown: bool = True) -> Outcome:
        with self._filled(shown) as folder:
            return self.conclude(folder)

    @contextmanager
    def _filled(self, shown: bool) -> Iterator[Stored]:
        with locked(self.path):
            folder = self.open(writable=True)
            pending, progress = self.pending(folder), partial(step, shown=shown)
            with self.session(folder, bool(pending), shown) as ready:
                if ready:
                    self.measure(folder, pending, progress)
            yield folder

    def pending(self, folder: Stored) -> list[Unit]:
        first, stride = self.shard or (0, 1)
        return [unit for number, unit in self.units() if number % stride == first and self.lacks(folder, unit)]

    @abstractmethod
    def open(self, *, writable: bool) -> Stored:
        """The folder, unless it holds other work. Nothing is written yet."""

    @abstractmethod
    def units(self) -> Iterable[tuple[int, Unit]]:
        """Each unit in order, after the number that decides its shard."""

    @abstractmethod
    def lacks(self, folder: Stored, unit: Unit) -> bool:
        """Whether any of the unit's rows is still to be measured."""

    @abstractmethod
    def session(self, folder: Stored, needed: bool, shown: bool) -> AbstractContextManager[bool]:
        """Reach the model or the server if it is `needed`, note the request, and say whether to measure."""

    @abstractmethod
    def measure(self, folder: Stored, units: list[Unit], progress: Progress) -> None:
        """Add the units' rows to the folder, each as soon as it is finished."""

    @abstractmethod
    def conclude(self, folder: Stored) -> Outcome:
        """The result, from stored rows alone."""
