"""A task on a model: the identity of its folder, its splice checks, its shards and its dry run."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import digest
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.provenance import VERSION, commit, now
from kvsplice.runner.dry_run import ModelCost, estimate_cost
from kvsplice.runner.handle import ModelHandle
from kvsplice.runner.progress import step
from kvsplice.runner.recheck import StoredAnswer, largest_gap
from kvsplice.runner.task import Outcome, Shard, Task, Unit
from kvsplice.store.checks import CheckSummary, check_summary
from kvsplice.store.manifest import Invocation
from kvsplice.store.model import ModelFolder, read_manifest

OnModel = TypeVar("OnModel", bound=ModelFolder)


class ModelTask(Task[OnModel, Unit, Outcome]):
    """A task on a model. Weights load only if something has to be measured or checked."""

    FOLDER: type[OnModel]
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
    def enter(self, run: OnModel) -> None:
        """Refuse a folder that conflicts, and note the request in its manifest."""

    @abstractmethod
    def stored_sample(self, run: OnModel) -> list[StoredAnswer]:
        """Some of the folder's answers that this task can have measured again."""

    def is_unproved(self, run: OnModel) -> bool:
        """Whether the folder has rows that this task's own code made, and that no identity vouches for."""
        return False

    def store_inputs(self, run: OnModel) -> None:
        """Keep what analysis needs beside the measurements."""

    def cost(self) -> ModelCost:
        """Beyond what the folder holds. Nothing is loaded or stored."""
        run = self.open(writable=False)

        def rehearse(engine: Engine) -> None:
            self.engine = engine
            self.measure(run, self.pending(run), partial(step, shown=False))

        return estimate_cost(self.handle, rehearse)

    def run_shard(self, *, shown: bool = True) -> CheckSummary:
        """Measure, and draw no conclusion: that would be a look at a part of the data."""
        with self._filled(shown) as run:
            checks = check_summary(run)
            run.manifest.shard_request = None if checks.failed else digest(to_jsonable_python(self.request))
            run.save_manifest()
            return checks

    def open(self, *, writable: bool) -> OnModel:
        if stored := read_manifest(self.path):
            self.handle.adopt_dtype(stored.dtype)
        dtype = self.handle.dtype if writable else self.handle.planned_limits.dtype
        identity = {**self.handle.identity(dtype), **self.identity}
        self._revision = identity["revision"]
        if stored and stored.revision != self._revision and stored.revision == self.handle.former_revision():
            identity["revision"] = stored.revision
        run = self.FOLDER.open(self.path, identity, str(self.shard) if self.shard else None, writable=writable)
        with run.claiming_files():
            self.enter(run)
        return run

    @contextmanager
    def session(self, folder: OnModel, needed: bool, shown: bool) -> Iterator[bool]:
        manifest = folder.manifest
        is_unproved = manifest.revision != self._revision or self.handle.is_hooked or self.is_unproved(folder)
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

    def _require_same_answers(self, run: OnModel, shown: bool) -> None:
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
                f"rounding allows {tolerance:.2g}. A weight, a setting, a hook or what a cell reads has changed. "
                "Choose another --out."
            )

    def _check_and_log(self, run: OnModel, shown: bool) -> bool:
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


def default_folder(handle: ModelHandle, shard: Shard | None, suffix: str = "") -> Path:
    name = Path(handle.checkpoint.name).resolve().name.lower() + suffix
    return Path("runs", f"{name}-shard-{shard.number}-of-{shard.of}" if shard else name)
