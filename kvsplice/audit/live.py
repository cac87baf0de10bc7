"""A server audit's figures, and the policy that predicts them. Fields are keys of `--json`, and gaps are in nats."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from kvsplice.analysis.results import CheckSummary, check_summary
from kvsplice.audit.replays import MODEL_FOLDER, REPLAYS, Prediction, Replay, ReplayFolder, ReplaySettings, ServedAnswer
from kvsplice.audit.tally import AnswerOutcome, RiskGate, Tally
from kvsplice.store.run import Run, read_manifest
from kvsplice.store.server import SERVER_FORMAT
from kvsplice.transcripts.case_file import BadCase, CaseFile
from kvsplice.transcripts.scoring import Rubric

# Moved keys are rounded again once they are rotated, so a warm answer has several times a cold one's rounding.
ROUNDING_FACTOR = 10
# From what two float32 implementations agree to, up to what would take in most stale states.
LEAST_TOLERANCE, LARGEST_TOLERANCE = 0.001, 0.5
LARGEST_COLD_GAP = LARGEST_TOLERANCE / 2
OTHER_MODEL = f"the model is over {LARGEST_COLD_GAP} nats from the cold answer, so it is not what the server computes"
NOT_PREDICTED = "no prediction is stored yet"


@dataclass(frozen=True)
class ServedOutcome(AnswerOutcome):
    """One answer, against the case's first cold answer."""

    text: str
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
    warm: ServedOutcome
    second_cold: ServedOutcome
    unsent: list[str]
    """What the logged request held that the replay leaves out."""
    read_the_history: bool
    """Whether the server is known to have met the history's cache."""


@dataclass(frozen=True)
class ReplayTally(Tally):
    """One kind of answer against the first cold one."""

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
    settings: ReplaySettings
    started: str
    fingerprints: list[str]
    """The server's own names for its build. Several mean that it changed during the audit."""
    n: int
    """How many cases were replayed."""
    missing: int
    """How many more were asked for, and were interrupted or refused."""
    tested: int
    warm: ReplayTally
    second_cold: ReplayTally
    """The noise, against which `warm` is to be read."""
    explanation: Explanation | None
    cases: list[ReplayResult]
    skipped: list[BadCase]
    """What `--skip-bad` left out of this invocation."""
    folder: str
    gate: RiskGate | None = None


def read_server_audit(path: Path, file: CaseFile | None = None, fail_over: float | None = None) -> ServerAudit:
    """Of the cases of `file`, or else of all that the folder holds. `fail_over` is about the warm answers."""
    stored = ReplayFolder(path)
    header, held = stored.begun, stored[REPLAYS]
    names = [str(case.id) for case in file.cases] if file else dict.fromkeys([*header.asked, *held])
    replays = [held[name] for name in names if name in held]
    cases = list(map(_case_result, replays))
    tested = [case for case in cases if case.tested]
    conversations = [held[str(case.case)].conversation or case.case for case in tested]
    answers = (answer for replay in replays for answer in (replay.warm, replay.cold, replay.second_cold))
    warm = _tally([case.warm for case in tested], conversations)
    return ServerAudit(
        format_version=SERVER_FORMAT,
        settings=header.settings,
        started=header.started,
        fingerprints=sorted({answer.fingerprint for answer in answers if answer.fingerprint}),
        n=len(cases),
        missing=len(names) - len(cases),
        tested=len(tested),
        warm=warm,
        second_cold=_tally([case.second_cold for case in tested], conversations),
        explanation=explain(stored, replays),
        cases=cases,
        skipped=list(file.bad) if file else [],
        folder=str(path),
        gate=RiskGate.of(fail_over, {"the server's cache": warm}),
    )


def first_token_gap(ours: ServedAnswer, theirs: ServedAnswer) -> float | None:
    """The least that the largest difference can be: a token that a list lacks is no likelier than that list's last."""
    if not (ours.first_tokens and theirs.first_tokens):
        return None
    # Reversed, so that of two tokens that are spelled alike the likelier stays.
    one, other = (
        {(top.token_id, top.token): top.log_prob for top in reversed(answer.first_tokens)} for answer in (ours, theirs)
    )
    return max(
        abs(log_prob - unsure.get(token, min(log_prob, *unsure.values())))
        for sure, unsure in ((one, other), (other, one))
        for token, log_prob in sure.items()
    )


def _case_result(replay: Replay) -> ReplayResult:
    rubric, cold = Rubric(replay.expected, replay.choices), replay.cold

    def outcome(answer: ServedAnswer) -> ServedOutcome:
        harm, undecided = rubric.judge(answer.written, cold.written)
        return ServedOutcome(harm, undecided, answer.cut or cold.cut, answer.text, first_token_gap(answer, cold))

    warm, second_cold = outcome(replay.warm), outcome(replay.second_cold)
    return ReplayResult(
        case=replay.case,
        # A faulty server may report no reuse while it reads a cache, so a flip is never set aside.
        tested=replay.read_the_history or warm.harm is not None,
        seen_before=replay.seen_before,
        prompt_tokens=replay.warm.prompt_tokens,
        cached_tokens=replay.warm.cached_tokens,
        cold=cold.text,
        warm=warm,
        second_cold=second_cold,
        unsent=replay.unsent,
        read_the_history=replay.read_the_history,
    )


def _tally(outcomes: Sequence[ServedOutcome], conversations: Sequence[str | int]) -> ReplayTally:
    gaps = [outcome.gap for outcome in outcomes if outcome.gap is not None]
    return ReplayTally.of(
        outcomes, conversations, median_gap=median(gaps) if gaps else None, largest_gap=max(gaps, default=None)
    )


def explain(stored: ReplayFolder, replays: Sequence[Replay]) -> Explanation | None:
    """None if no model was given."""
    manifest = read_manifest(stored.path / MODEL_FOLDER)
    if manifest is None:
        return None
    run = Run(stored.path / MODEL_FOLDER, manifest)
    predictions, compared = stored.predictions(run), []
    left_out: Counter[str] = Counter()
    for replay in (replay for replay in replays if replay.read_the_history):
        row = predictions.get(str(replay.case))
        if row is None or row.obstacle or row.cold_gap > LARGEST_COLD_GAP:
            left_out[(row.obstacle or OTHER_MODEL) if row else NOT_PREDICTED] += 1
        else:
            compared.append((replay, row))
    cold_gap = max((row.cold_gap for _, row in compared), default=0)
    tolerance = min(max(ROUNDING_FACTOR * cold_gap, LEAST_TOLERANCE), LARGEST_TOLERANCE)
    policies = [p for p in compared[0][1].policies if all(p in row.policies for _, row in compared)] if compared else []
    fits = sorted((_fit(policy, compared, tolerance) for policy in policies), key=_rank)
    return Explanation(
        model=manifest.model,
        checks=check_summary(run),
        policy=fits[0].policy if fits and fits[0].predicted == len(compared) else None,
        compared=len(compared),
        left_out=dict(left_out),
        largest_cold_gap=cold_gap if compared else None,
        tolerance=tolerance if compared else None,
        fits=fits,
    )


def _fit(policy: str, compared: list[tuple[Replay, Prediction]], tolerance: float) -> PolicyFit:
    gaps = [row.policies[policy].gap for _, row in compared]
    return PolicyFit(
        policy=policy,
        predicted=sum(gap <= tolerance for gap in gaps),
        exact_counts=sum(row.policies[policy].reused_tokens == replay.warm.cached_tokens for replay, row in compared),
        stale=sum(row.policies[policy].stale for _, row in compared),
        median_gap=median(gaps),
        largest_gap=max(gaps),
    )


def _rank(fit: PolicyFit) -> tuple[int, int, int, float]:
    """Among equals, the one that claims least goes first, and then the one that was named first."""
    return -fit.predicted, -fit.exact_counts, fit.stale, round(fit.largest_gap, 3)
