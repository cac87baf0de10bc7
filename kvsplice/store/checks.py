"""What a run folder records of its splice checks."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.prereg.tolerances import CheckOutcome, read_tolerances
from kvsplice.store.model import ModelFolder


@dataclass(frozen=True)
class CheckSummary:
    passed: bool
    """Whether any checks are recorded, and all of them pass."""
    noise_floor: float | None
    """The largest gap, in nats, between a measurement packed with others and the same one alone."""
    failed: list[CheckOutcome]


def check_summary(run: ModelFolder) -> CheckSummary:
    """The splice checks of every setup that has measured into this folder."""
    tolerances, records = read_tolerances(), run.manifest.checks
    outcomes = [outcome for record in records for outcome in tolerances.judge(record.measured, run.manifest.dtype)]
    return CheckSummary(
        passed=bool(outcomes) and all(outcome.passed for outcome in outcomes),
        noise_floor=max((record.measured["noise_floor"] for record in records), default=None),
        failed=[outcome for outcome in outcomes if not outcome.passed],
    )
