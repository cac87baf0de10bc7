"""All that the report says about one run, recomputed from its stored measurements."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kvsplice.audit.document import audit_document
from kvsplice.audit.live.document import replay_document
from kvsplice.audit.live.result import read_server_audit
from kvsplice.audit.live.rows import ReplayFolder
from kvsplice.audit.summary import AuditSummary, stored_summary
from kvsplice.beds.catalogue import BEDS, Registered
from kvsplice.documents.checks import provenance_document
from kvsplice.documents.document import Document
from kvsplice.interventions.errors import KvspliceError
from kvsplice.report.markup import address
from kvsplice.report.parts import parts_of
from kvsplice.servers.document import check_document
from kvsplice.servers.result import read_server_check
from kvsplice.servers.rows import CheckFolder
from kvsplice.store.checks import CheckSummary, check_summary
from kvsplice.store.model import MANIFEST
from kvsplice.study.documents.beds import beds_document
from kvsplice.study.documents.sweeps import sweep_document
from kvsplice.study.registration import registered_bed, withdrawals
from kvsplice.study.results import BedResult, SweepResult
from kvsplice.study.rows import Run, labelled_runs
from kvsplice.study.sweeps import sweep_results
from kvsplice.study.verdicts import bed_results


@dataclass(frozen=True)
class Contents:
    """All that the report says about one run. `label` tells this run from the others in the report."""

    run: Run
    label: str
    beds: dict[str, BedResult]
    sweeps: dict[str, SweepResult]
    audit: AuditSummary | None
    checks: CheckSummary
    registered: dict[str, Registered]
    """The design and the registry entry of each of `beds`."""

    @cached_property
    def documents(self) -> dict[str, Document]:
        """By their addresses within the run."""
        documents = {
            address("bed", name): replace(
                beds_document([(bed, self.registered[name])]), subject=f"{name} on {self.label}"
            )
            for name, bed in self.beds.items()
        }
        for name, sweep in self.sweeps.items():
            documents[address("sweep", name)] = sweep_document(sweep, self.label)
        documents |= {"audit": audit_document(self.audit, self.label)} if self.audit else {}
        return documents | {"checks": provenance_document(self.run, self.label)}

    @cached_property
    def unfinished(self) -> list[str]:
        """A sentence on each result that the folder was asked for and does not hold whole."""
        return [coverage.warning for coverage in parts_of(self.run) if coverage.warning]


def gather(folders: list[Path]) -> list[Contents]:
    gathered = []
    for label, run in labelled_runs(folders).items():
        beds = _in_catalogue_order(bed_results(run))
        registered = {name: registered_bed(run, record) for name, record in run.manifest.judged_beds.items()}
        contents = Contents(run, label, beds, sweep_results(run), stored_summary(run), check_summary(run), registered)
        if not (contents.beds or contents.sweeps or contents.audit):
            raise KvspliceError(" ".join(withdrawals(run).values()) or f"Nothing has been measured in {run.path}.")
        gathered.append(contents)
    return gathered


def holds_a_run(folder: Path) -> bool:
    """Also true of a folder that holds nothing known, so that it is refused as any other command refuses it."""
    return (folder / MANIFEST).exists() or not (CheckFolder.is_at(folder) or ReplayFolder.is_at(folder))


def server_documents(folders: Iterable[Path]) -> dict[str, Document]:
    """By a name that tells each from the others."""
    distinct = list(dict.fromkeys(folder.resolve() for folder in folders))
    names, documents = [folder.name for folder in distinct], {}
    for index, folder in enumerate(distinct, 1):
        name = folder.name if names.count(folder.name) == 1 else f"{folder.name}-{index}"
        if CheckFolder.is_at(folder):
            documents[f"check-{name}"] = check_document(read_server_check(folder))
        if ReplayFolder.is_at(folder):
            documents[f"audit-{name}"] = replay_document(read_server_audit(folder))
    return documents


def _in_catalogue_order(results: dict[str, BedResult]) -> dict[str, BedResult]:
    """So that a report does not depend on the order in which its beds were run. Other beds come last."""
    return {name: results[name] for name in BEDS if name in results} | results
