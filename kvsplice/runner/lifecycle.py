"""The one way in which beds, sweeps and audits use a model and a run folder."""

from __future__ import annotations

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol, TypeVar

from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.provenance import VERSION, commit
from kvsplice.runner.dry_run import Cost, estimate_cost
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.store.manifest import Invocation
from kvsplice.store.run import Run, read_manifest
from kvsplice.store.writer import Writer, matching_manifest, open_writer

Outcome = TypeVar("Outcome", covariant=True)


class Task(Protocol[Outcome]):
    """Work that fills a run folder. `run_task` calls these methods in the order in which they stand."""

    @property
    def name(self) -> str:
        """What the manifest's log calls this invocation."""

    @property
    def identity(self) -> dict[str, Any]:
        """The manifest's identity fields that the work depends on, beside the model's."""

    def enter(self, run: Run) -> bool:
        """Refuse a folder that conflicts, note the request in its manifest, and say if anything is left to measure."""

    def store_inputs(self, run: Writer) -> None:
        """Keep what analysis needs beside the measurements."""

    def measure(self, run: Run, engine: Engine, *, shown: bool) -> None:
        """Add what the folder lacks, as each job ends."""

    def conclude(self, run: Writer) -> Outcome:
        """The result, from stored measurements alone."""


def run_task(task: Task[Outcome], handle: ModelHandle, folder: Path, *, shown: bool = True) -> Outcome:
    """Run or resume `task`. Weights load only if something has to be measured or checked."""
    _adopt_stored_dtype(handle, folder)
    with open_writer(folder, {**handle.identity(handle.dtype), **task.identity}) as run:
        unfinished = task.enter(run) or not all(record.passed for record in run.manifest.checks)
        run.claim_files()
        measuring = unfinished and _begin_invocation(handle, run, task.name, shown=shown)
        run.save_manifest()
        task.store_inputs(run)
        if measuring:
            task.measure(run, handle.engine, shown=shown)
            _end_invocation(run)
        return task.conclude(run)


def estimate_task(task: Task[object], handle: ModelHandle, folder: Path) -> Cost:
    """What `task` would cost beyond what the folder holds. Nothing is loaded or stored."""
    _adopt_stored_dtype(handle, folder)
    run = Run(folder, matching_manifest(folder, {**handle.identity(handle.planned_limits.dtype), **task.identity}))
    task.enter(run)
    return estimate_cost(handle, lambda engine: task.measure(run, engine, shown=False))


def _begin_invocation(handle: ModelHandle, run: Writer, task: str, *, shown: bool) -> bool:
    """Load the model, log the invocation, and say whether the splice checks pass on this setup."""
    manifest, setup = run.manifest, handle.setup
    # Nothing was measured under a failed check, so it must not taint what a later setup measures.
    manifest.checks = [record for record in manifest.checks if record.passed]
    if any(record.setup.get("answer_spelling", "template") != setup["answer_spelling"] for record in manifest.checks):
        raise KvspliceError(f"{run.path} was read with another spelling of the answers. Choose another --out.")
    if all(record.setup != setup for record in manifest.checks):
        record = handle.checks(shown=shown)
        if manifest.checks and not record.passed:
            raise KvspliceError(f"INVALID: a splice check fails on this setup (see `check`). {run.path} is unchanged.")
        manifest.checks.append(record)
    manifest.backend, manifest.commit = setup["backend"], commit()
    manifest.proof = handle.checkpoint.architecture.proof
    manifest.versions = {"kvsplice": VERSION, **setup["versions"]}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    manifest.invocations.append(Invocation(task=task, started=started, commit=manifest.commit, **setup))
    return all(record.passed for record in manifest.checks)


def _end_invocation(run: Writer) -> None:
    invocation = run.manifest.invocations[-1]
    invocation.seconds = round((datetime.now(UTC) - datetime.fromisoformat(invocation.started)).total_seconds())
    run.save_manifest()


def _adopt_stored_dtype(handle: ModelHandle, folder: Path) -> None:
    if stored := read_manifest(folder):
        handle.adopt_dtype(stored.dtype)
