"""The comparison of policies on the suite, in sentences and one table."""

from __future__ import annotations

from kvsplice.audit.suite.comparison import NONE_SUFFICES, TOO_FEW, Comparison, Ranking, Standing
from kvsplice.documents.document import Block, Finding, Sentence, TextTable, headed, sentences, text_table
from kvsplice.documents.formats import bounds, listed
from kvsplice.policies.names import PREFIX, RECOMPUTE
from kvsplice.prereg.comparison import read_comparison_plan
from kvsplice.stats.estimate import Estimate

KIND_WORDS = {
    "rule": "a field that a rule turns on",
    "document": "a document's fact",
    "tool": "a tool's result",
    "order": "the order of passages",
}
_LEGEND = (
    "Computation is the share of a full recomputation, with what a policy spends on choosing its tokens. An answer is "
    "the likelier of two words. `follows the edit` counts right answers where the edit changes the answer, and the "
    "next columns part those by kind of edit. `keeps the answer` counts them where it should not. Brackets hold 95% "
    "intervals, in which the cases of one scenario count as one. prefix is right by construction.\n"
)
_LEAST_MASS = 0.5


def comparison_blocks(comparison: Comparison) -> list[Block]:
    has_advice = any(ranking.try_first != TOO_FEW for ranking in comparison.kinds.values())
    answer = [*sentences(advice(comparison), "answer"), *sentences(_cautions(comparison), "caution")]
    return [
        Finding("finding" if has_advice else "no-finding", answer),
        *headed("Right answers against computation", comparison_table(comparison), Sentence(_LEGEND, "note")),
    ]


def advice(comparison: Comparison) -> list[str]:
    """A sentence for each kind of edit."""
    return [f"After an edit of {KIND_WORDS[kind]}, {_advice(ranking)}." for kind, ranking in comparison.kinds.items()]


def comparison_table(comparison: Comparison) -> TextTable:
    """From the cheapest policy on."""

    def row(label: str, standing: Standing) -> list[object]:
        by_kind = (ranking.policies.get(label) for ranking in comparison.kinds.values())
        return [
            label,
            f"{standing.computation.value:.0%} {_percent_interval(standing.computation)}".strip(),
            f"{_count(standing.follows_edit)} {_percent_interval(standing.follows_edit)}".strip(),
            *(_count(own.follows_edit) if own else "" for own in by_kind),
            f"{_count(standing.keeps_answer)} {_percent_interval(standing.keeps_answer)}".strip(),
            standing.idle or "",
        ]

    ordered = sorted(comparison.overall.policies.items(), key=lambda pair: pair[1].computation.value or 0)
    header = ("policy", "computation", "follows the edit", *comparison.kinds, "keeps the answer", "did nothing")
    return text_table(header, (row(label, standing) for label, standing in ordered if label != RECOMPUTE))


def _advice(ranking: Ranking) -> str:
    if ranking.try_first == TOO_FEW:
        return f"nothing can be advised, since too few cases count ({ranking.counted} of {ranking.cases})"
    if ranking.try_first == NONE_SUFFICES:
        least = read_comparison_plan().min_right
        return f"recompute from the edit on: no cheaper policy is right in {least:.0%} of the cases"
    best = ranking.policies[ranking.try_first]
    return (
        f"try {ranking.try_first} first: it follows {best.follows_edit.count} of {best.follows_edit.n} edits "
        f"{_percent_interval(best.follows_edit)}, for {best.computation.value:.0%} of the computation, where "
        f"{PREFIX} takes {ranking.policies[PREFIX].computation.value:.0%}"
    )


def _cautions(comparison: Comparison) -> list[str]:
    overall, mass = comparison.overall, comparison.mass
    cautions = [
        f"Of the {overall.cases} model-written cases, {overall.counted} count for this model: those in which the old "
        "text gives the old answer, and the new text the new one. Each policy named is the best of several on these "
        "same cases, so confirm it on your own."
    ]
    if mass is None:
        cautions.append("This model thinks before it answers, so the two answers of a case cannot be scored.")
    elif mass < _LEAST_MASS:
        cautions.append(f"The model mostly opens with neither word: their median probability together is {mass:.2f}.")
    if comparison.near_ties:
        cautions.append(f"Rounding alone could turn {comparison.near_ties} of the policies' answers, which nearly tie.")
    if comparison.departures:
        cautions.append(f"This is exploratory: {listed(comparison.departures)}.")
    return cautions


def _count(right: Estimate) -> str:
    return f"{right.count}/{right.n}" if right.n else ""


def _percent_interval(estimate: Estimate) -> str:
    lo, hi = bounds(estimate, "" if estimate.count is None else "exact_")
    return "" if lo is None else f"[{lo:.0%}, {hi:.0%}]"
