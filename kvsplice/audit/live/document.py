"""The document of an audit on a live server."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher

from rapidfuzz.distance import Prefix

from kvsplice.audit.live.explanation import Explanation, PolicyFit
from kvsplice.audit.live.result import ReplayResult, ServerAudit, Staleness
from kvsplice.audit.live.rows import SentCase
from kvsplice.audit.live.task import ReplayCost
from kvsplice.audit.tally import OUTCOMES
from kvsplice.audit.tally_blocks import (
    NOT_TESTED,
    ONE_CONVERSATION,
    RISK,
    TALLY_COLUMNS,
    audit_finding,
    counted_cases,
    has_no_interval,
    on_settling,
    tally_cells,
    worst_cases,
)
from kvsplice.client.verdict import ServerVerdict
from kvsplice.conversation.messages import Prompt
from kvsplice.documents.checks import check_alarms, check_notes
from kvsplice.documents.document import Block, Details, Document, Sentence, TextTable, headed, text_table
from kvsplice.documents.formats import listed

FIT_LEGEND = (
    "A policy predicts a case if its gap from the warm answer is within the tolerance. "
    "An exact count is a case in which it reuses just as many tokens as the server reports."
)
_LEGEND = (
    "A warm answer reads the cache of the case's history. Its reference is the control, which reads a cache of only "
    "what the history has in common with the edited transcript. A cold answer reads no cache. A flip is a greedy "
    "answer that differs from its reference. A second answer is held to the first of its kind, which shows noise, and "
    f"the control is held to the cold answer, which shows rounding. {RISK} A gap is the largest difference between two "
    "answers' log-probabilities of the first token, in nats.\n"
)
# How many characters are quoted before the start of an edit, and of any one text.
_BEFORE_EDIT, _QUOTED_CHARACTERS = 40, 240
_LISTED_FLIPS = 4


def replay_document(audit: ServerAudit) -> Document:
    cases = _worst_first(audit)
    blocks: list[Block] = [
        audit_finding(audit.gate, findings(audit), cautions(audit), tested=bool(audit.tested)),
        *headed("The answers that changed", _flips_table(cases[:_LISTED_FLIPS])),
        *([Details("Every flip", [_flips_table(cases)])] if (audit.warm.flips.count or 0) > _LISTED_FLIPS else []),
        *headed("Warm answers, beside the server's own noise and rounding", comparison_table(audit)),
        Sentence(_LEGEND, "note"),
        *worst_cases(_cases_table(cases), "--json"),
    ]
    if found := audit.explanation:
        blocks += headed("Which simulated policy predicts the server", fit_table(found))
        blocks.append(Sentence(f"The simulated model is {found.model}. {FIT_LEGEND}", "note"))
        blocks += [*check_alarms(found.checks), *check_notes(found.checks)] if found.fits or found.checks.failed else []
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
    warm, staleness = audit.warm, _staleness(audit.staleness)
    if not audit.tested:
        return staleness or [f"Not tested: no edit met its history's cache in the {counted_cases(audit.n)} replayed."]
    if warm.undecided == audit.tested:
        cut = f"Nothing was decided: in all {counted_cases(audit.tested)}, the answers are cut alike or say nothing."
        return [*staleness, cut]
    repeated, noise = ("control", audit.second_control) if audit.control.flips.n else ("cold answer", audit.second_cold)
    harm = f" ({warm.harmful} harmful, {warm.unknown} unknown)" if warm.flips.count else ""
    changed = [str(case.case) for case in _worst_first(audit) if case.warm.harm]
    others = [f"{len(changed) - _LISTED_FLIPS} more"] if len(changed) > _LISTED_FLIPS else []
    named = f" The warm answer changed in {listed([*changed[:_LISTED_FLIPS], *others])}." if changed else ""
    sentences = [
        *staleness,
        f"The warm answer differs from its reference in {warm.flips.count} of {counted_cases(audit.tested)}{harm}. "
        f"A second {repeated} differs from the first in {noise.flips.count}.{named}",
    ]
    sentences += [_story(case) for case in _worst_first(audit)[:1] if case.warm.harm]
    return sentences + ([_explanation(audit.explanation)] if audit.explanation else [])


def _staleness(found: Staleness) -> list[str]:
    if found.verdict is ServerVerdict.UNTESTED:
        return []
    reads = "answers from a stale cache" if found.stale_cases else "was not shown to answer from a stale cache"
    return [
        f"{found.verdict.value}: the server {reads}. In {len(found.stale_cases) or 'none'} of "
        f"{counted_cases(found.compared)}, its log-probabilities after the edit are over {_nats(found.tolerance)} nats "
        f"from a right cache's. Right answers differ by up to {_nats(found.rounding)}."
    ]


def cautions(audit: ServerAudit) -> list[str]:
    """What the figures leave out, or rest on."""
    untested = [case for case in audit.cases if not (case.tested or case.edit_unread) and case.is_edit is not False]
    held_to_cold = [case for case in audit.cases if case.tested and case.reference_kind == "cold"]
    counts = {
        "Not tested, since they only add to what the cache holds": audit.appends
        + sum(not case.tested and case.is_edit is False for case in audit.cases),
        "Not tested, since the server was not seen to read their reasoning or chat_template_kwargs": sum(
            case.edit_unread and not case.tested for case in audit.cases
        ),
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
        "Held to the cold answer, since the control read another cache or is too far from it": sum(
            case.control is not None for case in held_to_cold
        ),
        "Held to the cold answer, from which rounding alone can part a warm one, since no control is stored": sum(
            case.control is None for case in held_to_cold
        ),
        "Stored without their transcripts, so that some may be no edits": sum(c.is_edit is None for c in audit.cases),
        f"Unfinished, at --max-tokens {audit.settings.max_tokens} or by the server's own doing": audit.warm.cut,
        "Undecided, since the answers agree only as far as they ran, or say nothing": audit.warm.undecided,
        "Asked for, but not replayed": audit.missing,
        "Skipped as bad": len(audit.skipped),
        **Counter(f"Replayed without {what}" for case in audit.cases for what in case.unsent),
    }
    if audit.explanation:
        counts |= {f"Not compared with the model, since {why}": n for why, n in audit.explanation.left_out.items()}
    sentences = [ONE_CONVERSATION] if has_no_interval([audit.warm]) else []
    sentences += [f"{what}: {counted_cases(count)}." for what, count in counts.items() if count]
    if len(audit.fingerprints) > 1:
        sentences.append(f"The server gave {len(audit.fingerprints)} different fingerprints, so it may have changed.")
    return sentences + on_settling([audit.warm])


def comparison_table(audit: ServerAudit) -> TextTable:
    kinds = {
        "warm": audit.warm,
        "second control": audit.second_control,
        "control to cold": audit.control,
        "second cold": audit.second_cold,
    }
    rows = (
        (name, f"{of_kind.flips.count}/{of_kind.flips.n}", *tally_cells(of_kind), _nats(of_kind.largest_gap))
        for name, of_kind in kinds.items()
        if of_kind.flips.n
    )
    return text_table(("answer", "flips", *TALLY_COLUMNS, "largest gap"), rows)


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
            (noise := case.second_control or case.second_cold).name,
            _nats(noise.gap),
        )
        for case in cases
    )
    return text_table(("case", "cached tokens", "warm flip", "warm gap", "repeat's flip", "repeat's gap"), rows)


def _flips_table(cases: Iterable[ReplayResult]) -> TextTable:
    rows = (
        (case.case, *_edit(case.transcript), repr(case.reference), repr(case.warm.text))
        for case in cases
        if case.warm.harm
    )
    return text_table(("case", "removed", "put in its place", "question", "right answer", "warm answer"), rows)


def _story(case: ReplayResult) -> str:
    """What was edited, what was asked, and what came back."""
    removed, added, question = _edit(case.transcript)
    edit = (
        f"{removed} became {added}"
        if removed and added
        else f"{removed} was removed"
        if removed
        else f"{added} was added"
    )
    setting = f"In {case.case}, {edit}. Asked {question}," if question else f"In {case.case},"
    warm, right = (_quoted(text) or "nothing" for text in (case.warm.text, case.reference))
    return f"{setting} the server answered {warm}, where a right cache gives {right}."


def _edit(transcript: SentCase | None) -> tuple[str, str, str]:
    """The first text that the edit removes, what stands in its place, and the turn to be answered."""
    if not transcript:
        return "", "", ""
    old, new = (_lines(side) for side in (transcript.cached, transcript.visible))
    changes = [
        change for change in SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if change[0] != "equal"
    ]
    _, start, end, new_start, new_end = changes[0] if changes else ("", 0, 0, 0, 0)
    removed, added = " ".join(old[start:end]), " ".join(new[new_start:new_end])
    # In a long turn, the words that differ must not be folded away.
    shared = max(0, Prefix.similarity(removed, added) - _BEFORE_EDIT)
    sides = (("…" if shared else "") + text[shared:] for text in (removed, added))
    removed, added = map(_quoted, sides)
    return removed, added, _quoted(transcript.visible.messages[-1]["content"])


def _lines(prompt: Prompt) -> list[str]:
    def as_json(value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if value else ""

    turns = (
        f"{turn.get('reasoning_content', '')} {turn['content']} {as_json(turn.get('tool_calls'))}"
        for turn in prompt.messages
    )
    return [line for line in map(str.strip, (as_json(prompt.variables), as_json(prompt.tools), *turns)) if line]


def _quoted(text: str) -> str:
    line = " ".join(text.split())
    return f"“{line[:_QUOTED_CHARACTERS]}{'…' if line[_QUOTED_CHARACTERS:] else ''}”" if line else ""


def _explanation(found: Explanation) -> str:
    if found.checks.failed:
        return f"The splice checks failed on {found.model}, so no policy is named."
    if not found.fits:
        return f"No case could be compared with {found.model}, so no policy is named."
    best, cases = found.fits[0], counted_cases(found.compared)
    blocks = f", in whole blocks of {found.block_tokens}," if found.block_tokens > 1 else ""
    counts = f"Its count of reused tokens{blocks} is exact in {best.exact_counts}."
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
