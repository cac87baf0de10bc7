"""A server audit's figures, from its folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from kvsplice.audit.live.explanation import explain
from kvsplice.audit.live.records import FORMAT_VERSION, RECORD, ReplayFolder
from kvsplice.audit.live.results import Comparison, Outcome, ReplayResult, ServerAudit
from kvsplice.audit.live.rows import Answer, Replay
from kvsplice.audit.reading.case_file import CaseFile
from kvsplice.audit.results import Gate
from kvsplice.audit.scoring import Rubric, is_risk
from kvsplice.audit.summary import over_cases
from kvsplice.interventions.errors import KvspliceError
from kvsplice.stats.rates import rate


def read_server_audit(path: Path, file: CaseFile | None = None) -> ServerAudit:
    """Of the cases of `file`, or else of all that the folder holds."""
    stored = ReplayFolder(path)
    if stored.record is None:
        raise KvspliceError(f"{path} holds no server audit: it has no {RECORD}.")
    names = [str(case.id) for case in file.cases] if file else dict.fromkeys([*stored.record.asked, *stored.replays])
    replays = [stored.replays[name] for name in names if name in stored.replays]
    cases = list(map(_case_result, replays))
    tested = [case for case in cases if case.tested]
    conversations = [stored.replays[str(case.case)].conversation or case.case for case in tested]
    answers = (answer for replay in replays for answer in (replay.warm, replay.cold, replay.second_cold))
    return ServerAudit(
        format_version=FORMAT_VERSION,
        settings=stored.record.settings,
        started=stored.record.started,
        fingerprints=sorted({answer.fingerprint for answer in answers if answer.fingerprint}),
        n=len(cases),
        missing=len(names) - len(cases),
        tested=len(tested),
        warm=_comparison([case.warm for case in tested], conversations),
        second_cold=_comparison([case.second_cold for case in tested], conversations),
        explanation=explain(stored, replays),
        cases=cases,
        skipped=list(file.bad) if file else [],
        folder=str(path),
    )


def gated(audit: ServerAudit, limit: float) -> ServerAudit:
    """With the outcome of `--fail-over`, which is about the warm answers."""
    over = ["the server's cache"] if (audit.warm.risk.value or 0) > limit else []
    return replace(audit, gate=Gate.of(limit, over, audit.tested, audit.warm.undecided))


def first_token_gap(ours: Answer, theirs: Answer) -> float | None:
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

    def outcome(answer: Answer) -> Outcome:
        harm, undecided = rubric.judge(answer.written, cold.written)
        return Outcome(answer.text, harm, undecided, answer.cut or cold.cut, first_token_gap(answer, cold))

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
    )


def _comparison(outcomes: Sequence[Outcome], conversations: Sequence[str | int]) -> Comparison:
    harms = Counter(outcome.harm for outcome in outcomes)
    gaps = [outcome.gap for outcome in outcomes if outcome.gap is not None]
    return Comparison(
        flips=over_cases(rate, (outcome.harm is not None for outcome in outcomes), conversations),
        harmful=harms["harmful"],
        harmless=harms["harmless"],
        unknown=harms["unknown"],
        undecided=sum(outcome.undecided for outcome in outcomes),
        risk=over_cases(rate, (is_risk(outcome.harm, outcome.undecided) for outcome in outcomes), conversations),
        cut=sum(outcome.cut for outcome in outcomes),
        median_gap=median(gaps) if gaps else None,
        largest_gap=max(gaps, default=None),
    )
