"""All that the report says about one run, recomputed from its stored measurements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvsplice.analysis.checks import CheckSummary, check_summary
from kvsplice.analysis.registration import registered_bed
from kvsplice.analysis.results import BedResult, SweepResult
from kvsplice.analysis.sweeps import sweep_results
from kvsplice.analysis.verdicts import bed_results
from kvsplice.audit.case_tokens import lay_out_cases
from kvsplice.audit.results import AuditSummary
from kvsplice.audit.summary import stored_summary
from kvsplice.beds.catalogue import BEDS
from kvsplice.beds.core.measurement import Measurement
from kvsplice.interventions.errors import KvspliceError
from kvsplice.stats.orders import mean_probability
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

    def browser_entries(self) -> Iterator[dict[str, Any]]:
        """One for each item in each bed's cell, with that cell's answers."""
        beds = [registered_bed(self.run, record).bed for record in self.run.manifest.beds.values()]
        cells = {probed.cell.name: probed.cell for bed in beds for probed in bed.design}
        grouped: dict[tuple[str, str], dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
        for (name, cell, probe, _), row in self.run.rows.items():
            if cell in cells and name in self.run.items:
                grouped[name, cell][probe].append(row)
        for (name, cell), probes in grouped.items():
            item = self.run.items[name]
            yield {
                "run": self.label,
                "item": name,
                "cell": cell,
                "visible": item.wording(cells[cell].visible) + item.instruction,
                "reply": item.reply,
                "source": cells[cell].source_question(item),
                "stale": cells[cell].visible != cells[cell].source,
                "answers": [[probe, _answer(rows)] for probe, rows in probes.items()],
            }

    def audit_cases(self) -> list[dict[str, Any]]:
        return lay_out_cases(self.run, self.audit) if self.audit else []


def gather(folders: list[Path]) -> list[Contents]:
    gathered = []
    for label, run in labelled_runs(folders).items():
        beds = _in_catalogue_order(bed_results(run))
        contents = Contents(run, label, beds, sweep_results(run), stored_summary(run), check_summary(run))
        if not (contents.beds or contents.sweeps or contents.audit):
            raise KvspliceError(f"Nothing has been measured in {run.path}.")
        gathered.append(contents)
    return gathered


def _in_catalogue_order(results: dict[str, BedResult]) -> dict[str, BedResult]:
    """So that a report does not depend on the order in which its beds were run. Other beds come last."""
    return {name: results[name] for name in BEDS if name in results} | results


def _answer(rows: list[Measurement]) -> str:
    parts = []
    if log_odds := [row.log_odds for row in rows if row.log_odds is not None]:
        parts.append(f"p = {mean_probability(log_odds):.2f} ({np.mean(log_odds):+.2f} nats)")
    parts += [f"{row.surprisal:.1f} nats" for row in rows if row.surprisal is not None]
    return "\n".join(parts + [row.text + " …" * bool(row.truncated) for row in rows if row.text is not None])
