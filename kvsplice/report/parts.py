"""What a run folder lacks of all that it was asked for, in beds, sweeps and its audit."""

from __future__ import annotations

from collections.abc import Iterator

from kvsplice.audit.coverage import audit_coverage
from kvsplice.store.coverage import Coverage
from kvsplice.study.coverage import sweep_coverage
from kvsplice.study.registration import registered_bed
from kvsplice.study.rows import Run


def parts_of(run: Run) -> list[Coverage]:
    """Each of the folder's results that is not whole."""
    return [coverage for coverage in _coverages(run) if coverage.is_part]


def _coverages(run: Run) -> Iterator[Coverage]:
    for name, record in run.manifest.judged_beds.items():
        bed = registered_bed(run, record).bed
        for readout, asked in sorted(record.items.items()):
            done = run.finished_items(bed.source.kind(record.replies), asked, bed.design_for(readout))
            yield Coverage(f"{name} in {readout}", len(done), asked, run.manifest.shard)
    for name, sweep in run.manifest.sweeps.items():
        yield sweep_coverage(run, name, sweep)
    if run.manifest.audit:
        yield audit_coverage(run)
