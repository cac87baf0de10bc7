"""Each policy's right answers on the suite against its share of the computation, from stored rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple, get_args

from kvsplice.audit.cases import Kind
from kvsplice.audit.rows import AnswerRow, AuditRows, CaseRow
from kvsplice.audit.suite.cases import suite_digest
from kvsplice.audit.tally import over_cases
from kvsplice.policies.names import EXACT, KEEP_ALL, PREFIX, RECOMPUTE
from kvsplice.prereg.comparison import COMPARISON, read_comparison_plan
from kvsplice.stats.bootstrap import Clusters, Values, mean
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.rates import rate
from kvsplice.store.checks import check_summary
from kvsplice.store.manifest import Manifest
from kvsplice.store.model import ModelFolder

KINDS: tuple[Kind, ...] = get_args(Kind)
# What stands in the place of a policy that is to be tried first.
NONE_SUFFICES, TOO_FEW = "NONE-SUFFICES", "TOO-FEW-CASES"


@dataclass(frozen=True)
class Standing:
    """One policy, over some cases that count. Intervals take each scenario as one cluster."""

    computation: Estimate
    """The mean share of a full recomputation that it spends, on computing tokens and on choosing them."""
    follows_edit: Estimate
    """The rate of right answers where the edit changes the answer."""
    keeps_answer: Estimate
    """The rate of right answers where it should change nothing."""
    idle: int
    """In how many of the cases it did nothing of its own."""


@dataclass(frozen=True)
class Ranking:
    """The policies on one kind of edit, or on all."""

    cases: int
    counted: int
    """In how many of them the old text gives the old answer, and the new text the new one."""
    policies: dict[str, Standing]
    try_first: str
    """The cheapest policy that is right often enough, by the registered rule, or NONE-SUFFICES or TOO-FEW-CASES."""


@dataclass(frozen=True)
class Comparison:
    overall: Ranking
    kinds: dict[str, Ranking]
    mass: float | None
    """The median probability of a case's two answers together, with a recomputed cache."""
    near_ties: int
    """How many of the policies' answers, in the cases that count, lie within the noise floor of a tie."""
    departures: list[str]
    """How the run departs from its registry entry, which makes it exploratory."""


class _Trial(NamedTuple):
    """A case of the suite, with its answers by policy."""

    case: CaseRow
    answers: Mapping[str, AnswerRow]

    @property
    def changes_answer(self) -> bool:
        return bool(self.case.suite and self.case.suite.old_answer not in self.case.expected)

    @property
    def counts(self) -> bool:
        """`keep-all` holds the old text, so its answer is the control."""
        old = self.answers.get(KEEP_ALL)
        return bool(
            old and self.case.suite and _margin(old, self.case.suite.old_answer) > 0 and self.margin(RECOMPUTE) > 0
        )

    def margin(self, policy: str) -> float:
        """The log-odds of the right answer. A tie, which bfloat16 often gives, is not right."""
        return _margin(self.answers[policy], self.case.expected[0])

    def computation(self, policy: str) -> float:
        row = self.answers[policy]
        assert row.reused_tokens is not None
        return (row.tokens - row.reused_tokens + (row.choosing_tokens or 0)) / self.answers[RECOMPUTE].tokens


def compare(run: ModelFolder, records: AuditRows, answers: Mapping[str, Mapping[str, AnswerRow]]) -> Comparison | None:
    """`answers` are by case and policy. It is None unless some are of the suite's cases."""
    trials = [_Trial(records.cases[name], rows) for name, rows in answers.items() if records.cases[name].suite]
    if not trials:
        return None
    of_kind = {kind: [t for t in trials if t.case.suite and t.case.suite.kind == kind] for kind in KINDS}
    scores = [trial.answers[RECOMPUTE].choice_log_probs for trial in trials]
    masses = [sum(map(math.exp, by_choice.values())) for by_choice in scores if by_choice]
    margins = [t.margin(label) for t in trials if t.counts for label in t.answers if label not in (*EXACT, KEEP_ALL)]
    return Comparison(
        overall=_ranking(trials),
        kinds={kind: _ranking(own) for kind, own in of_kind.items()},
        mass=median(masses) if masses else None,
        near_ties=sum(abs(margin) <= (check_summary(run).noise_floor or 0) for margin in margins),
        departures=_departures(run.manifest, trials),
    )


def _margin(row: AnswerRow, answer: str) -> float:
    """It is NaN where the choices were not scored."""
    others = dict(row.choice_log_probs or {})
    return others.pop(answer) - max(others.values()) if others else math.nan


def _ranking(trials: Sequence[_Trial]) -> Ranking:
    counted = [trial for trial in trials if trial.counts]
    labels = dict.fromkeys(label for trial in counted for label in trial.answers if label != KEEP_ALL)
    policies = {label: _standing(label, [t for t in counted if label in t.answers]) for label in labels}
    # One that lacks some cases, as in an unfinished run, cannot be held against the others.
    whole = {label: standing for label, standing in policies.items() if standing.computation.n == len(counted)}
    has_enough = sum(trial.changes_answer for trial in counted) >= read_comparison_plan().min_cases
    return Ranking(len(trials), len(counted), policies, _try_first(whole) if has_enough else TOO_FEW)


def _standing(policy: str, trials: Sequence[_Trial]) -> Standing:
    def over(statistic: Callable[[Values, Clusters], Estimate], values: Iterable[float | None]) -> Estimate:
        return over_cases(statistic, values, [str(trial.case.conversation) for trial in trials])

    right = [(trial.changes_answer, trial.margin(policy) > 0) for trial in trials]
    return Standing(
        computation=over(partial(mean, limits=(0, math.inf)), (trial.computation(policy) for trial in trials)),
        follows_edit=over(rate, (is_right if changes else None for changes, is_right in right)),
        keeps_answer=over(rate, (None if changes else is_right for changes, is_right in right)),
        idle=sum(trial.answers[policy].idle is not None for trial in trials),
    )


def _try_first(policies: Mapping[str, Standing]) -> str:
    least = read_comparison_plan().min_right
    costs = {label: standing.computation.value or 0 for label, standing in policies.items()}
    sufficient = [
        label
        for label, standing in policies.items()
        if label not in EXACT
        and costs[label] < costs.get(PREFIX, 1)
        and all((right.count or 0) >= least * right.n for right in (standing.follows_edit, standing.keeps_answer))
    ]
    return min(sufficient, key=costs.__getitem__, default=NONE_SUFFICES)


def _departures(manifest: Manifest, trials: Sequence[_Trial]) -> list[str]:
    plan, settings = read_comparison_plan(), manifest.audit
    assert settings
    registered = {RECOMPUTE, KEEP_ALL, *plan.policies}
    found = {
        "the entry has changed since this run recorded it": manifest.registry.get(COMPARISON) != plan.hash,
        "it lacks some of the registered cases": suite_digest(trial.case.digest for trial in trials) != plan.cases,
        "its policies are not the registered ones": any(set(trial.answers) != registered for trial in trials),
        f"layout {settings.layout}, where {plan.layout} is registered": settings.layout != plan.layout,
        "moved keys are not rotated": settings.moved_keys != plan.moved_keys,
    }
    return [reason for reason, holds in found.items() if holds]
