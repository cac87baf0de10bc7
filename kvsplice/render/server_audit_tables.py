"""A server audit's results as sentences and tables of text, which the terminal and the report show alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from kvsplice.audit.live.results import Comparison, Explanation, Outcome, PolicyFit, ReplayResult, ServerAudit
from kvsplice.render.audit_tables import NOT_TESTED, counted_cases, risk_text
from kvsplice.render.tables import TextTable, text_table

LEGEND = (
    "Each answer is compared with the case's first cold one. A flip is a greedy answer that differs from it. "
    "Risk is the share of tested cases that are harmful, unknown or undecided. Its exact 95% interval counts each "
    "conversation as one cluster. "
    "A gap is the largest difference between two answers' log-probabilities of the first token, in nats."
)
FIT_LEGEND = (
    "A policy predicts a case if its gap from the warm answer is within the tolerance. "
    "An exact count is a case in which it reuses just as many tokens as the server reports."
)
CAVEAT = (
    "Rounding alone can part a warm answer from a cold one, even where two cold ones agree. "
    "The check-server command can prove a cache stale."
)


def findings(audit: ServerAudit) -> list[str]:
    """The answer, in a few sentences."""
    if not audit.tested:
        return [f"Not tested: the server read no history's cache in the {counted_cases(audit.n)} replayed."]
    warm, noise = audit.warm, audit.second_cold
    if warm.undecided == audit.tested:
        return [f"Nothing was decided: in all {counted_cases(audit.tested)}, the answers are cut alike or say nothing."]
    harm = f" ({warm.harmful} harmful, {warm.unknown} unknown)" if warm.flips.count else ""
    sentences = [
        f"The warm answer differs from the cold one in {warm.flips.count} of {counted_cases(audit.tested)}{harm}. "
        f"A second cold answer differs in {noise.flips.count}."
    ]
    return sentences + ([_explanation(audit.explanation)] if audit.explanation else [])


def cautions(audit: ServerAudit) -> list[str]:
    """What the figures leave out, or rest on."""
    untested = [case for case in audit.cases if not case.tested]
    counts = {
        "Not tested, since the server reused no token": sum(not case.seen_before for case in untested),
        "Not tested, since the server had seen the prompt before (restart it, and choose another --out)": sum(
            case.seen_before for case in untested
        ),
        "Counted for their flips, though the server reported no reuse of the history": sum(
            case.tested and (case.seen_before or not case.cached_tokens) for case in audit.cases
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
    header = ("answer", "flips", "harmful", "harmless", "unknown", "undecided", "risk", "median gap", "largest gap")
    kinds = (("warm", audit.warm), ("second cold", audit.second_cold)) if audit.tested else ()
    return text_table(header, (_comparison_row(*kind) for kind in kinds))


def fit_table(explanation: Explanation) -> TextTable:
    n = explanation.compared
    rows = (
        (fit.policy, f"{fit.predicted}/{n}", f"{fit.exact_counts}/{n}", _nats(fit.median_gap), _nats(fit.largest_gap))
        for fit in explanation.fits
    )
    return text_table(("policy", "predicts", "exact count", "median gap", "largest gap"), rows)


def worst_first(cases: Iterable[ReplayResult]) -> list[ReplayResult]:
    order = ("harmful", "unknown", "undecided", "harmless", "none")
    return sorted(cases, key=lambda case: (order.index(_outcome(case.warm)[0]), not case.tested, -(case.warm.gap or 0)))


def cases_table(cases: Iterable[ReplayResult]) -> TextTable:
    rows = (
        (
            case.case,
            f"{case.cached_tokens or 0} of {case.prompt_tokens or '?'}",
            *(_outcome(case.warm) if case.tested else (NOT_TESTED, "")),
            *_outcome(case.second_cold),
        )
        for case in cases
    )
    return text_table(("case", "cached tokens", "warm flip", "gap", "second cold flip", "gap"), rows)


def flips_table(cases: Iterable[ReplayResult]) -> TextTable:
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


def _comparison_row(name: str, result: Comparison) -> tuple[object, ...]:
    return (
        name,
        f"{result.flips.count}/{result.flips.n}",
        result.harmful,
        result.harmless,
        result.unknown,
        result.undecided,
        risk_text(result.risk),
        _nats(result.median_gap),
        _nats(result.largest_gap),
    )


def _outcome(outcome: Outcome) -> tuple[str, str]:
    return outcome.harm or ("undecided" if outcome.undecided else "none"), _nats(outcome.gap)


def _nats(gap: float | None) -> str:
    """Gaps run from rounding to several nats."""
    return "" if gap is None else f"{gap:.{2 if gap >= 0.1 else 3 if gap >= 0.01 else 5}f}"
