"""What an audit found, as `audit --json` prints it."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.analysis.checks import CheckSummary
from kvsplice.audit.reading.case_file import BadCase
from kvsplice.stats.estimate import Estimate
from kvsplice.store.manifest import AuditSettings


@dataclass(frozen=True)
class PolicyResult:
    """Every estimate is over the tested cases alone. Those of `recompute` are over the cases that any policy tested.

    Intervals count each conversation as one cluster, so there are none where the cases are all of one.
    """

    cases: int
    """How many cases were run under this policy."""
    tested: int
    """In how many of them it kept a stale token."""
    flips: Estimate
    harmful: int
    harmless: int
    unknown: int
    """These three add up to the flips."""
    undecided: int
    """In how many it agrees with the reference only as far as the cap, or neither says anything."""
    unread: int
    """In how many this answer or the reference does not keep to the checkpoint's format."""
    risk: Estimate
    """The rate of cases that are harmful, unknown or undecided."""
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
    undecided_by: list[str]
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
    """False if a policy is over the limit, or if nothing was tested or decided."""
    over: list[str]
    """The policies whose `risk` is over the limit."""
    tested: bool
    decided: bool
    """Whether any tested answer was not undecided."""

    @classmethod
    def of(cls, limit: float, over: list[str], tested: int, undecided: int) -> Gate:
        """`tested` and `undecided` count answers."""
        return cls(limit, tested > undecided and not over, over, tested > 0, tested > undecided)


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
    switched_off: list[str]
    """The policies that llama.cpp would not apply to this model."""
    passed_over: int = 0
    """How many of the file's records hold no message."""
    gate: Gate | None = None
