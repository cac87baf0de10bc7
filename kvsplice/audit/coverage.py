"""How much a run folder holds of the audits that it was asked for."""

from __future__ import annotations

from collections.abc import Iterator

from kvsplice.audit.rows import ANSWERS, CASES, PROBE_ROWS
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.store.coverage import Coverage
from kvsplice.store.manifest import AuditRequest
from kvsplice.store.model import ModelFolder


def audit_coverage(run: ModelFolder) -> Coverage:
    """A case is done once it has every row that any command asked of it."""
    requests, shard = run.manifest.audit_requests, run.manifest.shard
    asked = {case for request in requests for case in request.cases}
    lacking = {case for request in requests for case in _lacking(run, request)}
    return Coverage("the audit", len(asked - lacking), len(asked), shard, "cases")


def _lacking(run: ModelFolder, request: AuditRequest) -> Iterator[str]:
    for case in request.cases:
        if case not in run[CASES] or any((case, policy) not in run[ANSWERS] for policy in request.policies):
            yield case
    probes = [probe.read_as(request.readout or "") for probe in CHOICE_PROBES]
    rows = [(policy, probe.name, order) for policy in request.policies for probe in probes for order in probe.orders]
    yield from (case for case in request.probed if any((case, *row) not in run[PROBE_ROWS] for row in rows))
