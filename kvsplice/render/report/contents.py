"""All that the report says about one run, recomputed from its stored measurements."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kvsplice.analysis.checks import CheckSummary, check_summary
from kvsplice.analysis.registration import registered_bed, withdrawals
from kvsplice.analysis.results import BedResult, SweepResult
from kvsplice.analysis.sweeps import sweep_results
from kvsplice.analysis.verdicts import bed_results
from kvsplice.audit.results import AuditSummary
from kvsplice.audit.summary import stored_summary
from kvsplice.beds.catalogue import BEDS, Registered
from kvsplice.beds.sweep import DIRECTIONS
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.run import Run, labelled_runs


@dataclass(frozen=True)
class Contents:
    """`label` tells this run from the others in the report."""

    run: Run
    label: str
    beds: dict[str, BedResult]
    sweeps: dict[str, SweepResult]
    audit: AuditSummary | None
    checks: CheckSummary
    registered: dict[str, Registered]
    """The design and the registry entry of each of `beds`."""

    @property
    def unfinished(self) -> list[str]:
        """Sentences on what the folder was asked for and does not hold whole."""
        behind: dict[tuple[int, int], list[str]] = defaultdict(list)
        for name, bed in self.beds.items():
            progress = {readout: (result.n, result.items_asked) for readout, result in bed.readouts.items()}
            alike = len(set(progress.values())) == 1
            for readout, counts in progress.items():
                behind[counts].append(name if alike else f"{name} in {readout}")
        for name in self.sweeps:
            behind[self.sweep_progress(name)].append(f"the sweep of {name}")
        return [
            f"{n} of {asked} items are measured for {', '.join(dict.fromkeys(names))}."
            for (n, asked), names in sorted(behind.items(), reverse=True)
            if n < asked
        ]

    def sweep_progress(self, name: str) -> tuple[int, int]:
        """How many items its least measured unfinished part has, and how many were asked for that part."""
        sweep, record = self.sweeps[name], self.run.manifest.sweeps[name]
        counts = ((site.share(way).n, record.items_asked(site.name)) for site in sweep.sites for way in DIRECTIONS)
        return min(((done, asked) for done, asked in counts if done < asked), default=(sweep.n, record.items))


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


def _in_catalogue_order(results: dict[str, BedResult]) -> dict[str, BedResult]:
    """So that a report does not depend on the order in which its beds were run. Other beds come last."""
    return {name: results[name] for name in BEDS if name in results} | results
