"""A server audit's figures, from its stored replays. Fields are keys of `--json`, and gaps are in nats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

from kvsplice.audit.cases import Case
from kvsplice.audit.gate import GateRule, RiskGate
from kvsplice.audit.judge import Flip, is_for_a_judge, settled, stored_verdict
from kvsplice.audit.live.explanation import Explanation, explain
from kvsplice.audit.live.requests import is_edit
from kvsplice.audit.live.rows import (
    LARGEST_ROUNDING,
    REPLAYS,
    SENT_CASES,
    Replay,
    ReplayFolder,
    ReplaySettings,
    SentCase,
    ServedAnswer,
)
from kvsplice.audit.logs.case_file import BadCase, CaseFile
from kvsplice.audit.scoring import says_the_same
from kvsplice.audit.tally import BAD_FLIPS, AnswerOutcome, Tally
from kvsplice.client.verdict import ServerVerdict
from kvsplice.store.server import SERVER_FORMAT

# The tolerance is this many times the largest gap between two right answers, within the bounds in `_staleness`.
STALE_FACTOR = 3
# Ten times the rounding of a float16 cache, for a server whose right answers happen to agree exactly.
LEAST_STALE_GAP = 0.05


@dataclass(frozen=True)
class ServedOutcome(AnswerOutcome):
    """One answer, against its reference."""

    text: str
    gap: float | None
    """The largest difference between their first tokens' log-probabilities. None if the server gives none."""


@dataclass(frozen=True)
class ReplayResult:
    case: str | int
    tested: bool
    """Whether it is an edit and the warm answer read the history's cache, or else that answer is a bad flip."""
    is_edit: bool | None
    """None if the folder lacks its transcript."""
    edit_unread: bool
    """Whether the edit lies in reasoning or template variables that the server was not seen to read."""
    seen_before: bool
    """Whether the server already held this very prompt, which hides what it would reuse from the history."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """Those of the warm request, as the server reports them."""
    reference: str
    """The answer that the warm one is held to."""
    reference_kind: Literal["control", "cold"]
    """It is `cold` where the control is missing, or is not sound."""
    cold: str
    warm: ServedOutcome
    second_control: ServedOutcome | None
    control: ServedOutcome | None
    second_cold: ServedOutcome
    """These last two are held to the first cold answer."""
    unsent: list[str]
    """What the logged request held that the replay leaves out."""
    read_the_history: bool
    """Whether the server is known to have met the history's cache."""
    transcript: SentCase | None


@dataclass(frozen=True)
class ReplayTally(Tally):
    """One kind of answer against its reference."""

    median_gap: float | None
    largest_gap: float | None


@dataclass(frozen=True)
class Staleness:
    """What the first tokens' log-probabilities show."""

    verdict: ServerVerdict
    compared: int
    rounding: float | None
    """The largest gap between two answers that are both right."""
    tolerance: float | None
    stale_cases: list[str | int]
    """Those whose warm answer is further from its reference than the tolerance."""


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
    appends: int
    """How many of the file's cases only add to the cache, and so were not replayed."""
    tested: int
    staleness: Staleness
    warm: ReplayTally
    second_control: ReplayTally
    """The server's noise, against which `warm` is to be read."""
    control: ReplayTally
    """Against the cold answer, which shows what rounding alone does."""
    second_cold: ReplayTally
    explanation: Explanation | None
    cases: list[ReplayResult]
    skipped: list[BadCase]
    """What `--skip-bad` left out of this invocation."""
    folder: str
    gate: RiskGate | None = None


def read_server_audit(path: Path, file: CaseFile | None = None, fail_over: float | None = None) -> ServerAudit:
    """Of the cases of `file`, or else of all that the folder holds. `fail_over` is about the warm answers."""
    return summarise_replays(ReplayFolder(path), file, None if fail_over is None else GateRule(fail_over))


def summarise_replays(stored: ReplayFolder, file: CaseFile | None, gate: GateRule | None) -> ServerAudit:
    header, held = stored.begun, stored[REPLAYS]
    asked = [str(case.id) for case in file.cases if str(case.id) in held or is_an_edit(case)] if file else None
    names = list(dict.fromkeys([*header.asked, *held])) if asked is None else asked
    replays = [held[name] for name in names if name in held]
    cases = [_case_result(stored, replay) for replay in replays]
    tested = [case for case in cases if case.tested]
    conversations = [held[str(case.case)].conversation or case.case for case in tested]
    warm, staleness = _tally([case.warm for case in tested], conversations), _staleness(cases)
    skipped, is_stale = list(file.bad) if file else [], staleness.verdict is ServerVerdict.STALE
    return ServerAudit(
        format_version=SERVER_FORMAT,
        settings=header.settings,
        started=header.started,
        fingerprints=sorted(filter(None, fingerprints_of(replays))),
        n=len(cases),
        missing=len(names) - len(cases),
        appends=len(file.cases) - len(names) if file else 0,
        tested=len(tested),
        staleness=staleness,
        warm=warm,
        second_control=_tally([case.second_control for case in tested], conversations),
        control=_tally([case.control for case in tested], conversations),
        second_cold=_tally([case.second_cold for case in tested], conversations),
        explanation=explain(stored, replays),
        cases=cases,
        skipped=skipped,
        folder=str(stored.path),
        gate=gate.apply({"the server's cache": warm}, len(skipped), is_stale=is_stale) if gate else None,
    )


def is_an_edit(case: Case) -> bool:
    return is_edit(case.prompt("cached"), case.prompt("visible"))


def fingerprints_of(replays: Iterable[Replay]) -> set[str | None]:
    return {answer.fingerprint for replay in replays for answer in replay.answers.values()}


def flips_for_a_judge(stored: ReplayFolder, cases: Iterable[Case]) -> Iterator[Flip]:
    """Of the warm answers alone, since only they are gated."""
    for case in cases:
        if replay := stored[REPLAYS].get(str(case.id)):
            warm, reference = replay.warm.written, _reference(replay).written
            if is_for_a_judge(replay.rubric, warm, reference):
                yield Flip(case, "warm", warm, reference)


def _reference(replay: Replay) -> ServedAnswer:
    """A busy server's two controls may differ. Both are right, so the warm answer may be either."""
    if not (control := replay.sound_control):
        return replay.cold
    warm, controls = replay.warm.written, (control.first, control.second)
    return next((answer for answer in controls if says_the_same(warm, answer.written)), control.first)


def _case_result(stored: ReplayFolder, replay: Replay) -> ReplayResult:
    sent, reference, control = stored[SENT_CASES].get(str(replay.case)), _reference(replay), replay.control
    edits = is_edit(sent.cached, sent.visible) if sent else None
    is_test = replay.read_the_history and edits is not False

    def outcome(kind: str, reference: ServedAnswer) -> ServedOutcome:
        answer, verdict = replay.answers[kind], stored_verdict(stored, replay.case, kind, replay.digest)
        (harm, undecided), judged_by = settled(replay.rubric, answer.written, reference.written, verdict)
        cut, gap = answer.cut or reference.cut, answer.gap_from(reference)
        return ServedOutcome(harm, undecided, cut, is_test, judged_by, answer.text, gap)

    warm = outcome("warm", reference)
    return ReplayResult(
        case=replay.case,
        # A faulty server may report no reuse while it reads a cache, so a bad flip is never set aside.
        tested=is_test or warm.harm in BAD_FLIPS,
        is_edit=edits,
        edit_unread=replay.edit_unread,
        seen_before=replay.seen_before,
        prompt_tokens=replay.warm.prompt_tokens,
        cached_tokens=replay.warm.cached_tokens,
        reference=reference.text,
        reference_kind="control" if replay.sound_control else "cold",
        cold=replay.cold.text,
        warm=warm,
        second_control=outcome("second_control", control.first) if control else None,
        control=outcome("control", replay.cold) if control else None,
        second_cold=outcome("second_cold", replay.cold),
        unsent=replay.unsent,
        read_the_history=replay.read_the_history,
        transcript=sent,
    )


def _tally(outcomes: Sequence[ServedOutcome | None], conversations: Sequence[str | int]) -> ReplayTally:
    """Over the cases that have an answer of this kind."""
    of_kind = [outcome for outcome in outcomes if outcome]
    clusters = [name for outcome, name in zip(outcomes, conversations, strict=True) if outcome]
    gaps = [outcome.gap for outcome in of_kind if outcome.gap is not None]
    return ReplayTally.of(
        of_kind, clusters, median_gap=median(gaps) if gaps else None, largest_gap=max(gaps, default=None)
    )


def _staleness(cases: Sequence[ReplayResult]) -> Staleness:
    """Any case can show a stale cache, but only a tested one with a sound control can show none."""
    measured = [case for case in cases if case.warm.gap is not None]
    controlled = [case for case in measured if case.reference_kind == "control"]
    rounding = _largest_gap(case.control for case in controlled)
    noise = _largest_gap(outcome for case in measured for outcome in (case.second_control, case.second_cold))
    tolerance = max(LEAST_STALE_GAP, min(STALE_FACTOR * rounding, LARGEST_ROUNDING), STALE_FACTOR * noise)
    limits = {"control": tolerance, "cold": max(tolerance, LARGEST_ROUNDING)}
    stale = [case.case for case in measured if (case.warm.gap or 0) > limits[case.reference_kind]]
    compared = len({*stale, *(case.case for case in controlled if case.tested)})
    if not compared:
        return Staleness(ServerVerdict.UNTESTED, 0, None, None, [])
    verdict = ServerVerdict.STALE if stale else ServerVerdict.NONE_FOUND
    return Staleness(verdict, compared, max(rounding, noise), tolerance, stale)


def _largest_gap(outcomes: Iterable[ServedOutcome | None]) -> float:
    return max((outcome.gap or 0 for outcome in outcomes if outcome), default=0)
