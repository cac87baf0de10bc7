"""What a run folder lacks of all that it was asked for, in beds, sweeps and its audit."""

from __future__ import annotations

from collections.abc import Iterator

from kvsplice.analysis.parts import Coverage, sweep_coverage
from kvsplice.analysis.registration import registered_bed
from kvsplice.audit.rows import ANSWERS, CASES, PROBE_ROWS
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.store.manifest import AuditRequest
from kvsplice.store.run import Run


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


def audit_coverage(run: Run) -> Coverage:
    """A case is done once it has every row that any command asked of it."""
    requests, shard = run.manifest.audit_requests, run.manifest.shard
    if not requests:
        # Some stored folders do not say what was asked, so each of their cases is held to every policy there.
        policies = list(dict.fromkeys(policy for _, policy in run[ANSWERS]))
        requests = [AuditRequest(cases=list(run[CASES]), policies=policies)]
    asked = {case for request in requests for case in request.cases}
    lacking = {case for request in requests for case in _lacking(run, request)}
    return Coverage("the audit", len(asked - lacking), len(asked), shard, "cases")


def _lacking(run: Run, request: AuditRequest) -> Iterator[str]:
    for case in request.cases:
        if case not in run[CASES] or any((case, policy) not in run[ANSWERS] for policy in request.policies):
            yield case
    probes = [probe.read_as(request.readout or "") for probe in CHOICE_PROBES]
    rows = [(policy, probe.name, order) for policy in request.policies for probe in probes for order in probe.orders]
    yield from (case for case in request.probed if any((case, *row) not in run[PROBE_ROWS] for row in rows))
