"""The document of an audit on a live server."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from kvsplice.audit.live import Explanation, PolicyFit, ReplayResult, ServerAudit
from kvsplice.audit.tally import OUTCOMES
from kvsplice.tasks.replay import ReplayCost
from kvsplice.views.checks import check_alarms, check_notes
from kvsplice.views.document import Block, Details, Document, Sentence, TextTable, headed, text_table
from kvsplice.views.formats import listed
from kvsplice.views.tallies import (
    NOT_TESTED,
    RISK,
    TALLY_COLUMNS,
    audit_finding,
    counted_cases,
    tally_cells,
    worst_cases,
)

FIT_LEGEND = (
    "A policy predicts a case if its gap from the warm answer is within the tolerance. "
    "An exact count is a case in which it reuses just as many tokens as the server reports."
)
CAVEAT = (
    "Rounding alone can part a warm answer from a cold one, even where two cold ones agree. "
    "The check-server command can prove a cache stale."
)


_LEGEND = (
    "Each case's history is sent, and then its edited transcript three times: once warm, with the history's cache, "
    "and twice cold. A flip is a greedy answer that differs from the first cold one, so the second shows the server's "
    f"own noise. {RISK} A gap is the largest difference between two answers' log-probabilities of the "
    "first token, in nats.\n"
)
_LISTED_FLIPS = 4


def replay_document(audit: ServerAudit) -> Document:
    cases = _worst_first(audit)
    blocks: list[Block] = [
        audit_finding(audit.gate, findings(audit), cautions(audit), tested=bool(audit.tested)),
        *headed("The answers that changed", _flips_table(cases[:_LISTED_FLIPS])),
        *[Details("Every flip", [_flips_table(cases)])] * ((audit.warm.flips.count or 0) > _LISTED_FLIPS),
        *headed("Warm answers, beside the server's own noise", comparison_table(audit)),
        Sentence(_LEGEND, "note"),
        *worst_cases(_cases_table(cases), "--json"),
    ]
    if found := audit.explanation:
        blocks += headed("Which simulated policy predicts the server", fit_table(found))
        blocks.append(Sentence(f"The simulated model is {found.model}. {FIT_LEGEND}", "note"))
        blocks += [*check_alarms(found.checks), *check_notes(found.checks)] if found.fits or found.checks.failed else []
    blocks += [] if found and found.policy else [Sentence(CAVEAT, "note")]
    subject = f"server audit of {audit.settings.served_model} at {audit.settings.url}, from {audit.started}"
    return Document(blocks, "Does the server's cache change its answers?", subject)


def _worst_first(audit: ServerAudit) -> list[ReplayResult]:
    return sorted(
        audit.cases, key=lambda case: (OUTCOMES.index(case.warm.name), not case.tested, -(case.warm.gap or 0))
    )


def replay_cost(cost: ReplayCost, url: str) -> Sentence:
    stored = f" Cases already stored: {cost.stored_cases:,}." if cost.stored_cases else ""
    count = f"Up to {cost.requests:,}" if cost.requests else "0"
    return Sentence(f"{count} requests to {url}, one at a time, not counting retries.{stored}")


def findings(audit: ServerAudit) -> list[str]:
    """The answer, in a few sentences."""
    if not audit.tested:
        return [f"Not tested: the server read no history's cache in the {counted_cases(audit.n)} replayed."]
    warm, noise = audit.warm, audit.second_cold
    if warm.undecided == audit.tested:
        return [f"Nothing was decided: in all {counted_cases(audit.tested)}, the answers are cut alike or say nothing."]
    harm = f" ({warm.harmful} harmful, {warm.unknown} unknown)" if warm.flips.count else ""
    changed = [str(case.case) for case in _worst_first(audit) if case.warm.harm]
    others = [f"{len(changed) - _LISTED_FLIPS} more"] * (len(changed) > _LISTED_FLIPS)
    named = f" The warm answer changed in {listed([*changed[:_LISTED_FLIPS], *others])}." if changed else ""
    sentences = [
        f"The warm answer differs from the cold one in {warm.flips.count} of {counted_cases(audit.tested)}{harm}. "
        f"A second cold answer differs in {noise.flips.count}.{named}"
    ]
    return sentences + ([_explanation(audit.explanation)] if audit.explanation else [])


def cautions(audit: ServerAudit) -> list[str]:
    """What the figures leave out, or rest on."""
    untested = [case for case in audit.cases if not case.tested]
    counts = {
        "Not tested, since the server reused no token": sum(
            not c.seen_before and c.cached_tokens is not None for c in untested
        ),
        "Not tested, since neither a count of cached tokens nor the time shows that a cold answer is cold": sum(
            case.cached_tokens is None for case in untested
        ),
        "Not tested, since the server had seen the prompt before (restart it, and choose another --out)": sum(
            case.seen_before for case in untested
        ),
        "Counted for their flips, though the server reported no reuse of the history": sum(
            case.tested and not case.read_the_history for case in audit.cases
        ),
        f"Cut at --max-tokens {audit.settings.max_tokens}, so that a later difference is not seen": audit.warm.cut,
        "Undecided, since the answers agree only as far as they ran, or say nothing": audit.warm.undecided,
        "Asked for, but not replayed": audit.missing,
        "Skipped as bad": len(audit.skipped),
        **Counter(f"Replayed without {what}" for case in audit.cases for what in case.unsent),
    }
    if audit.explanation:
        counts |= {f"Not compared with the model, since {why}": n for why, n in audit.explanation.left_out.items()}
    sentences = [f"{what}: {counted_cases(count)}." for what, count in counts.items() if count]
    if len(audit.fingerprints) > 1:
        sentences.append(f"The server gave {len(audit.fingerprints)} different fingerprints, so it may have changed.")
    return sentences


def comparison_table(audit: ServerAudit) -> TextTable:
    kinds = (("warm", audit.warm), ("second cold", audit.second_cold)) if audit.tested else ()
    rows = (
        (name, f"{own.flips.count}/{own.flips.n}", *tally_cells(own), _nats(own.median_gap), _nats(own.largest_gap))
        for name, own in kinds
    )
    return text_table(("answer", "flips", *TALLY_COLUMNS, "median gap from cold", "largest gap from cold"), rows)


def fit_table(explanation: Explanation) -> TextTable:
    n = explanation.compared
    rows = (
        (fit.policy, f"{fit.predicted}/{n}", f"{fit.exact_counts}/{n}", _nats(fit.median_gap), _nats(fit.largest_gap))
        for fit in explanation.fits
    )
    return text_table(("policy", "predicts", "exact count", "median gap from warm", "largest gap from warm"), rows)


def _cases_table(cases: Iterable[ReplayResult]) -> TextTable:
    rows = (
        (
            case.case,
            "not reported" if case.cached_tokens is None else f"{case.cached_tokens} of {case.prompt_tokens or '?'}",
            *((case.warm.name, _nats(case.warm.gap)) if case.tested else (NOT_TESTED, "")),
            case.second_cold.name,
            _nats(case.second_cold.gap),
        )
        for case in cases
    )
    return text_table(
        (
            "case",
            "cached tokens",
            "warm flip",
            "warm, nats from cold",
            "second cold flip",
            "second cold, nats from cold",
        ),
        rows,
    )


def _flips_table(cases: Iterable[ReplayResult]) -> TextTable:
    rows = ((case.case, repr(case.cold), repr(case.warm.text)) for case in cases if case.warm.harm)
    return text_table(("case", "cold answer", "warm answer"), rows)


def _explanation(found: Explanation) -> str:
    if found.checks.failed:
        return f"The splice checks failed on {found.model}, so no policy is named."
    if not found.fits:
        return f"No case could be compared with {found.model}, so no policy is named."
    best, cases = found.fits[0], counted_cases(found.compared)
    counts = f"Its count of reused tokens is exact in {best.exact_counts}."
    rounding = (
        f"The model is within {_nats(found.largest_cold_gap)} nats of the cold answers, "
        f"so the tolerance is {_nats(found.tolerance)}."
    )
    if not found.policy:
        return (
            f"No policy that was tried explains the server. The closest is {best.policy}, which predicts "
            f"{best.predicted} of {cases} and is off by up to {_nats(best.largest_gap)} nats. {counts} {rounding}"
        )
    return (
        f"{best.policy} predicts the server within {_nats(best.largest_gap)} nats in {cases}, and keeps stale tokens "
        f"in {best.stale or 'none'}. {counts}{_rivals(best, found.fits[1:])} {rounding}"
    )


def _rivals(best: PolicyFit, others: list[PolicyFit]) -> str:
    alike = [fit.policy for fit in others if (fit.predicted, fit.exact_counts) == (best.predicted, best.exact_counts)]
    return f" These cases cannot tell it from {', '.join(alike)}." if alike else ""


def _nats(gap: float | None) -> str:
    """Gaps run from rounding to several nats."""
    return "" if gap is None else f"{gap:.{2 if gap >= 0.1 else 3 if gap >= 0.01 else 5}f}"
