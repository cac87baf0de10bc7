"""What a server audit found, as `audit --server --json` prints it. Gaps are in nats."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.analysis.checks import CheckSummary
from kvsplice.audit.live.rows import Settings
from kvsplice.audit.reading.case_file import BadCase
from kvsplice.audit.results import Gate
from kvsplice.audit.scoring import Harm
from kvsplice.stats.estimate import Estimate


@dataclass(frozen=True)
class Outcome:
    """One answer, against the case's first cold answer."""

    text: str
    harm: Harm | None
    """None unless it is a flip."""
    undecided: bool
    """Whether the two agree only as far as they go, or say nothing."""
    cut: bool
    """Whether either answer was cut, so that only their starts were compared."""
    gap: float | None
    """The largest difference between their first tokens' log-probabilities. None if the server gives none."""


@dataclass(frozen=True)
class ReplayResult:
    case: str | int
    tested: bool
    """Whether the warm answer read the history's cache, or else flipped all the same."""
    seen_before: bool
    """Whether the server already held this very prompt, which hides what it would reuse from the history."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """Those of the warm request, as the server reports them."""
    cold: str
    warm: Outcome
    second_cold: Outcome
    unsent: list[str]
    """What the logged request held that the replay leaves out."""


@dataclass(frozen=True)
class Comparison:
    """One kind of answer against the first cold one, over the tested cases."""

    flips: Estimate
    harmful: int
    harmless: int
    unknown: int
    undecided: int
    risk: Estimate
    """The rate of cases that are harmful, unknown or undecided."""
    cut: int
    median_gap: float | None
    largest_gap: float | None


@dataclass(frozen=True)
class PolicyFit:
    """How well a simulated policy predicts the warm answers, over the compared cases."""

    policy: str
    predicted: int
    """In how many cases its gap is within the tolerance."""
    exact_counts: int
    """In how many it reuses just as many tokens as the server reports."""
    stale: int
    """In how many it keeps a stale token."""
    median_gap: float
    largest_gap: float


@dataclass(frozen=True)
class Explanation:
    """What `--model` adds."""

    model: str
    checks: CheckSummary
    policy: str | None
    """The first of `fits`, if it predicts every compared case."""
    compared: int
    left_out: dict[str, int]
    """By reason, how many cases read their history and yet could not be compared."""
    largest_cold_gap: float | None
    """Between the model and the server's cold answers, over the compared cases."""
    tolerance: float | None
    """The largest gap at which a policy still predicts a case."""
    fits: list[PolicyFit]
    """Best first, of the policies that were run on every compared case."""


@dataclass(frozen=True)
class ServerAudit:
    format_version: int
    settings: Settings
    started: str
    fingerprints: list[str]
    """The server's own names for its build. Several mean that it changed during the audit."""
    n: int
    """How many cases were replayed."""
    missing: int
    """How many more were asked for, and were interrupted or refused."""
    tested: int
    warm: Comparison
    second_cold: Comparison
    """The noise, against which `warm` is to be read."""
    explanation: Explanation | None
    cases: list[ReplayResult]
    skipped: list[BadCase]
    """What `--skip-bad` left out of this invocation."""
    folder: str
    gate: Gate | None = None
