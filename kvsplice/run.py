"""The one runner. Every command that measures is a task: keyed units of work, whose rows go into one folder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from pydantic_core import to_jsonable_python

from kvsplice.analysis.results import CheckSummary, check_summary
from kvsplice.dry_run import ModelCost, estimate_cost
from kvsplice.handle import ModelHandle
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import digest
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.progress import ProgressStep, step, tell
from kvsplice.provenance import VERSION, commit, now
from kvsplice.recheck import StoredAnswer, largest_gap
from kvsplice.servers.client import Server
from kvsplice.servers.connection import with_retries
from kvsplice.store.files import locked
from kvsplice.store.folder import Folder
from kvsplice.store.manifest import Invocation
from kvsplice.store.run import Run, read_manifest
from kvsplice.store.server import ServerFolder

Stored = TypeVar("Stored", bound=Folder)
OnServer = TypeVar("OnServer", bound="ServerFolder[Any]")
Unit = TypeVar("Unit")
Outcome = TypeVar("Outcome")
Progress = Callable[[str, int], AbstractContextManager[ProgressStep]]
"""Opens a bar, from a label and a total."""


class Shard(NamedTuple):
    """A part of a run. It has every `of`-th unit, from the unit `number`."""

    number: int
    of: int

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


class ModelTask(Task[Run, Unit, Outcome]):
    """A task on a model. Weights load only if something has to be measured or checked."""

    handle: ModelHandle
    engine: Engine
    """What `measure` asks: the model's engine, or in a dry run one that only counts."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What the manifest's log calls this invocation."""

    @property
    def identity(self) -> dict[str, Any]:
        """The manifest's identity fields that the work depends on, beside the model's."""
        return {}

    @property
    def request(self) -> object:
        """All that was asked for, on which the shards of one run must agree."""
        return self.name

    @abstractmethod
    def enter(self, run: Run) -> None:
        """Refuse a folder that conflicts, and note the request in its manifest."""

    @abstractmethod
    def stored_sample(self, run: Run) -> list[StoredAnswer]:
        """Some of the folder's answers that this task can have measured again."""

    def store_inputs(self, run: Run) -> None:
        """Keep what analysis needs beside the measurements."""

    def cost(self) -> ModelCost:
        """Beyond what the folder holds. Nothing is loaded or stored."""
        run = self.open(writable=False)

        def rehearse(engine: Engine) -> None:
            self.engine = engine
            self.measure(run, self.pending(run), partial(step, shown=False))

        return estimate_cost(self.handle, rehearse)

    def run_shard(self) -> CheckSummary:
        """Measure, and draw no conclusion: that would be a look at a part of the data."""
        with self._filled(shown=True) as run:
            checks = check_summary(run)
            run.manifest.shard_request = None if checks.failed else digest(to_jsonable_python(self.request))
            run.save_manifest()
            return checks

    def open(self, *, writable: bool) -> Run:
        if stored := read_manifest(self.path):
            self.handle.adopt_dtype(stored.dtype)
        dtype = self.handle.dtype if writable else self.handle.planned_limits.dtype
        identity = {**self.handle.identity(dtype), **self.identity}
        self._revision = identity["revision"]
        if stored and stored.revision != self._revision and stored.revision == self.handle.former_revision():
            identity["revision"] = stored.revision
        run = Run.open(self.path, identity, str(self.shard) if self.shard else None, writable=writable)
        with run.claiming_files():
            self.enter(run)
        return run

    @contextmanager
    def session(self, folder: Run, needed: bool, shown: bool) -> Iterator[bool]:
        manifest = folder.manifest
        is_unproved = manifest.revision != self._revision or self.handle.is_hooked
        if is_unproved and folder.holds_answers:
            self._require_same_answers(folder, shown)
        manifest.revision = self._revision
        needed = needed or not all(record.passed for record in manifest.checks)
        ready = needed and self._check_and_log(folder, shown)
        manifest.shard_request = None
        folder.save_manifest()
        self.store_inputs(folder)
        yield ready
        if ready:
            invocation = manifest.invocations[-1]
            invocation.seconds = round((datetime.now(UTC) - datetime.fromisoformat(invocation.started)).total_seconds())
            folder.save_manifest()

    def _require_same_answers(self, run: Run, shown: bool) -> None:
        """Refuse the folder unless this model gives a sample of its rows again."""
        engine, sample = self.handle.engine, self.stored_sample(run)
        if not sample:
            raise KvspliceError(
                f"{run.path} does not show that this model wrote it, and this command can repeat none of its rows. "
                "Rerun the command that made them first, or choose another --out."
            )
        with step("stored rows", 1, shown=shown) as progress:
            gap = largest_gap(engine, sample)
            progress.advance(1)
        tolerance = read_tolerances().nats(check_summary(run).noise_floor or 0, run.manifest.dtype)
        if not gap <= tolerance:
            raise KvspliceError(
                f"{run.path} holds another model's rows: measured again, they differ by up to {gap:.2g} nats, where "
                f"rounding allows {tolerance:.2g}. A weight, a setting or a hook has changed. Choose another --out."
            )

    def _check_and_log(self, run: Run, shown: bool) -> bool:
        """Load the model, log the invocation, and say whether the splice checks pass on this setup."""
        manifest, setup, self.engine = run.manifest, self.handle.setup, self.handle.engine
        # Nothing was measured under a failed check, so it must not taint what a later setup measures.
        manifest.checks = [record for record in manifest.checks if record.passed]
        if any(record.spelling != setup["answer_spelling"] for record in manifest.checks):
            raise KvspliceError(f"{run.path} was read with another spelling of the answers. Choose another --out.")
        if all(record.setup != setup for record in manifest.checks):
            record = self.handle.checks(shown=shown)
            if manifest.checks and not record.passed:
                raise KvspliceError(
                    f"INVALID: a splice check fails on this setup (see `check`). {run.path} is unchanged."
                )
            manifest.checks.append(record)
        manifest.backend, manifest.commit = setup["backend"], commit()
        manifest.proof = self.handle.checkpoint.architecture.proof
        manifest.versions = {"kvsplice": VERSION, **setup["versions"]}
        manifest.invocations.append(Invocation(task=self.name, started=now(), commit=manifest.commit, **setup))
        return all(record.passed for record in manifest.checks)


class ServerTask(Task[OnServer, Unit, Outcome]):
    """A task on a live server, one unit at a time."""

    server: Server
    label: ClassVar[str]
    """What the progress bar counts."""

    @abstractmethod
    def perform(self, folder: OnServer, unit: Unit) -> None:
        """Send all of a unit's requests, and then store its row.

        After an outage nobody knows what the cache holds, so this is called again from its start, and should draw
        anew whatever it draws.
        """

    @contextmanager
    def session(self, folder: OnServer, needed: bool, shown: bool) -> Iterator[bool]:
        if needed:
            folder.require(served_model=with_retries(lambda: self.server.model, tell))
        yield needed

    def measure(self, folder: OnServer, units: list[Unit], progress: Progress) -> None:
        with progress(self.label, len(units)) as bar:
            for unit in units:
                with_retries(partial(self.perform, folder, unit), bar.status)
                bar.advance(1)


def default_folder(handle: ModelHandle, shard: Shard | None) -> Path:
    name = Path(handle.checkpoint.name).resolve().name.lower()
    return Path("runs", f"{name}-shard-{shard.number}-of-{shard.of}" if shard else name)
