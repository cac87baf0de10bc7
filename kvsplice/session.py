"""One invocation's use of a model and a run folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from interventions.errors import KvspliceError
from kvsplice.progress import step
from kvsplice.provenance import VERSION, commit
from kvsplice.runtime import Runtime
from kvsplice.store.run import Run, read_manifest
from kvsplice.store.writer import Writer, matching_manifest, open_writer


@contextmanager
def open_run(runtime: Runtime, folder: Path, identity: dict[str, Any]) -> Iterator[Writer]:
    """`identity` holds what the work depends on beside the model."""
    _adopt_dtype(runtime, folder)
    with open_writer(folder, {**runtime.identity(runtime.dtype), **identity}) as run:
        yield run


def scratch_run(runtime: Runtime, folder: Path, identity: dict[str, Any]) -> Run:
    """The folder's contents, for a dry run to add to without storing anything."""
    _adopt_dtype(runtime, folder)
    return Run(folder, matching_manifest(folder, {**runtime.identity(runtime.planned_limits.dtype), **identity}))


def begin_measuring(runtime: Runtime, run: Writer, task: str, *, shown: bool = True) -> bool:
    """Load the model, log the invocation, and say whether the splice checks pass on this setup."""
    manifest, setup = run.manifest, runtime.setup
    # Nothing was measured under a failed check, so it must not taint what a later setup measures.
    manifest.checks = [record for record in manifest.checks if record.passed]
    if all(record.setup != setup for record in manifest.checks):
        with step("splice checks", 1, shown=shown) as progress:
            quiet, runtime.engine.backend.on_status = runtime.engine.backend.on_status, progress.status
            record = runtime.checks
            runtime.engine.backend.on_status = quiet
            progress.advance(1)
        if manifest.checks and not record.passed:
            raise KvspliceError(f"INVALID: a splice check fails on this setup (see `check`). {run.path} is unchanged.")
        manifest.checks.append(record)
    manifest.backend, manifest.commit = setup["backend"], commit()
    manifest.versions = {"kvsplice": VERSION, **setup["versions"]}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    manifest.invocations.append({"task": task, "started": started, **setup, "commit": manifest.commit})
    run.save_manifest()
    return all(record.passed for record in manifest.checks)


def end_measuring(run: Writer) -> None:
    invocation = run.manifest.invocations[-1]
    invocation["seconds"] = round((datetime.now(UTC) - datetime.fromisoformat(invocation["started"])).total_seconds())
    run.save_manifest()


def _adopt_dtype(runtime: Runtime, folder: Path) -> None:
    if stored := read_manifest(folder):
        runtime.adopt_dtype(stored.dtype)
