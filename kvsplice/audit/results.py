"""What an audit found, as `audit --json` prints it."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.analysis.checks import CheckSummary
from kvsplice.audit.reading.case_file import BadCase
from kvsplice.stats.estimate import Estimate
from kvsplice.store.manifest import AuditSettings


@dataclass(frozen=True)
class PolicyResult:
    """Every estimate is over the tested cases alone. Those of `recompute` are over the cases that any policy tested."""

    cases: int
    """How many cases were run under this policy."""
    tested: int
    """In how many of them it kept a stale token."""
    flips: Estimate
    harmful: int
    harmless: int
    unknown: int
    """These three add up to the flips."""
    risk: Estimate
    """The rate of flips that are harmful or unknown."""
    cut: int
    """In how many tested cases this answer or the reference was cut, so that only their starts were compared."""
    kl: Estimate
    correct: Estimate
    choice_correct: Estimate
    saved_tokens: int
    """How many fewer tokens it encodes than a prefix cache does, over all its cases."""
    stale_share: float
    """The mean share of stale tokens, over all its cases."""


@dataclass(frozen=True)
class CaseResult:
    case: str | int
    user_edits: int
    template_edits: int
    tool_calls_ignored: bool
    reference: str
    """The answer of `recompute`."""
    tested_by: list[str]
    """The policies that kept a stale token. With none, the case is not tested."""
    flipped_by: list[str]
    harmed_by: list[str]
    """The policies whose flip is harmful."""
    unknown_by: list[str]
    """The policies whose flip may or may not be."""
    smallest_window: int | None
    """The smallest window that keeps a stale token and still gives the reference answer."""
    larger_window_flips: bool
    full_recompute_windows: list[int]
    """The windows that keep nothing stale. They restore nothing."""
    notes: list[str]


@dataclass(frozen=True)
class ProbeResult:
    probe: str
    policy: str
    probability: Estimate
    """Averaged over the orders of the probe's options."""
    log_odds: Estimate
    mass: float
    """The median probability of the two answers together."""


@dataclass(frozen=True)
class Gate:
    """The outcome of `--fail-over`."""

    limit: float
    passed: bool
    """False if a policy is over the limit, or if nothing was tested."""
    over: list[str]
    """The policies whose `risk` is over the limit."""


@dataclass(frozen=True)
class AuditSummary:
    format_version: int
    model: str
    settings: AuditSettings | None
    n: int
    """How many cases were run."""
    tested: int
    """In how many of them some policy kept a stale token."""
    cut: int
    """In how many of them an answer was cut."""
    caveat: str
    checks: CheckSummary
    policies: dict[str, PolicyResult]
    cases: list[CaseResult]
    probes: list[ProbeResult]
    skipped: list[BadCase]
    """What `--skip-bad` left out of this invocation."""
    gate: Gate | None = None
