"""The cases that `audit` is given, and what becomes of the bad ones."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kvsplice.audit.cases import EXAMPLES
from kvsplice.audit.reading.case_file import CaseFile, read_cases
from kvsplice.interventions.errors import KvspliceError
from kvsplice.render.terminal.output import say
from kvsplice.store.manifest import AuditSettings


def open_cases(path: Path, options: dict[str, Any]) -> CaseFile:
    """Stops the command if no case is good."""
    path = EXAMPLES if str(path) == "examples" and not path.is_file() else path
    file = read_cases(path, options["encoding"], options["edit"], options["turns"])
    if file.passed_over:
        say(f"Passed over, since they hold no message: {file.passed_over:,} of the file's records.", err=True)
    if not file.cases:
        list_bad_cases(file, skip=False)
    return file


def audit_settings(options: dict[str, Any]) -> AuditSettings:
    return AuditSettings(**{name: options[name] for name in AuditSettings.model_fields})


def list_bad_cases(file: CaseFile, *, skip: bool) -> None:
    """Stops the command, unless they are to be skipped and a good case is left."""
    goes_on = skip and bool(file.cases)
    advice = " --skip-bad goes on with the rest." if file.cases else ""
    if len(file.bad) == 1 and not goes_on:
        raise KvspliceError(f"{file.path}, line {file.bad[0].line}: {file.bad[0].cause}.{advice}")
    for bad in file.bad:
        say(f"{'Skipped line' if goes_on else 'Line'} {bad.line}: {bad.cause}.", "yellow", err=True)
    if file.bad and not goes_on:
        raise KvspliceError(f"{file.path} has {len(file.bad):,} bad cases, listed above.{advice}")
