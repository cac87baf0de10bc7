"""The simulated policy that predicts a server's warm answers. Fields are keys of `--json`, and gaps are in nats."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from kvsplice.audit.live.rows import MODEL_FOLDER, Prediction, Replay, ReplayFolder
from kvsplice.store.checks import CheckSummary, check_summary
from kvsplice.store.model import ModelFolder, read_manifest

# Moved keys are rounded again once they are rotated, so a warm answer has several times a cold one's rounding.
ROUNDING_FACTOR = 10
# From what two float32 implementations agree to, up to what would take in most stale states.
LEAST_TOLERANCE, LARGEST_TOLERANCE = 0.001, 0.5
LARGEST_COLD_GAP = LARGEST_TOLERANCE / 2
# The model and the server each round by about the model's noise floor, which in bfloat16 is over the limits above.
NOISE_FACTOR = 2
# Servers that cache in blocks use a multiple of this.
_SMALLEST_BLOCK = 16
NOT_PREDICTED = "no prediction is stored yet"


@dataclass(frozen=True)
class PolicyFit:
    """How well a simulated policy predicts the warm answers, over the compared cases."""

    policy: str
    predicted: int
    """In how many cases its gap is within the tolerance."""
    exact_counts: int
    """In how many it reuses just as many tokens as the server reports, in whole blocks."""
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
    block_tokens: int
    """The server reuses only whole blocks of this size, as far as its counts show."""
    fits: list[PolicyFit]
    """Best first, of the policies that were run on every compared case."""


def explain(stored: ReplayFolder, replays: Sequence[Replay]) -> Explanation | None:
    """None if no model was given."""
    manifest = read_manifest(stored.path / MODEL_FOLDER)
    if manifest is None:
        return None
    run = ModelFolder(stored.path / MODEL_FOLDER, manifest)
    predictions, compared, checks = stored.predictions(run), [], check_summary(run)
    rounding = NOISE_FACTOR * (checks.noise_floor or 0)
    limit = max(LARGEST_COLD_GAP, rounding)
    other_model = f"the model is over {limit:.2g} nats from the cold answer, so it is not what the server computes"
    left_out: Counter[str] = Counter()
    for replay in (replay for replay in replays if replay.read_the_history):
        row = predictions.get(str(replay.case))
        if row is None or row.obstacle or row.cold_gap > limit:
            left_out[(row.obstacle or other_model) if row else NOT_PREDICTED] += 1
        else:
            compared.append((replay, row))
    cold_gap = max((row.cold_gap for _, row in compared), default=0)
    tolerance = min(max(ROUNDING_FACTOR * cold_gap, LEAST_TOLERANCE), max(LARGEST_TOLERANCE, rounding))
    block = _block_tokens([replay.warm.cached_tokens or 0 for replay, _ in compared])
    policies = [p for p in compared[0][1].policies if all(p in row.policies for _, row in compared)] if compared else []
    fits = sorted((_fit(policy, compared, tolerance, block) for policy in policies), key=_rank)
    return Explanation(
        model=manifest.model,
        checks=checks,
        policy=fits[0].policy if fits and fits[0].predicted == len(compared) else None,
        compared=len(compared),
        left_out=dict(left_out),
        largest_cold_gap=cold_gap if compared else None,
        tolerance=tolerance if compared else None,
        block_tokens=block,
        fits=fits,
    )


def _block_tokens(counts: Sequence[int]) -> int:
    """The largest block that divides every count. A single count could be a multiple of one by chance."""
    common = math.gcd(*counts)
    return common if len(counts) > 1 and common and common % _SMALLEST_BLOCK == 0 else 1


def _fit(policy: str, compared: list[tuple[Replay, Prediction]], tolerance: float, block: int) -> PolicyFit:
    gaps = [row.policies[policy].gap for _, row in compared]
    return PolicyFit(
        policy=policy,
        predicted=sum(gap <= tolerance for gap in gaps),
        exact_counts=sum(
            row.policies[policy].reused_tokens // block * block == replay.warm.cached_tokens for replay, row in compared
        ),
        stale=sum(row.policies[policy].stale for _, row in compared),
        median_gap=median(gaps),
        largest_gap=max(gaps),
    )


def _rank(fit: PolicyFit) -> tuple[int, int, int, float]:
    """Among equals, the one that claims least goes first, and then the one that was named first."""
    return -fit.predicted, -fit.exact_counts, fit.stale, round(fit.largest_gap, 3)
