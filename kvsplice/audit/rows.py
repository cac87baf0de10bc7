"""What a simulated audit stores in a run folder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat, SerializerFunctionWrapHandler, model_serializer

from kvsplice.audit.cases import Case, SuiteLabel
from kvsplice.audit.judge import Flip, Judge, is_for_a_judge, settled, stored_verdict
from kvsplice.audit.scoring import Harm, Judgement, Rubric, Written
from kvsplice.audit.tally import BAD_FLIPS, AnswerOutcome
from kvsplice.conversation.messages import Prompt
from kvsplice.conversation.transcript import CacheEnd
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.replies import Said
from kvsplice.policies.names import RECOMPUTE, policy_order
from kvsplice.store.folder import Folder, Table


class SparseRow(BaseModel):
    """A stored row. A field that is None is left out of the JSON."""

    model_config = ConfigDict(frozen=True)

    @model_serializer(mode="wrap")
    def _without_none(self, serialise: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in serialise(self).items() if value is not None}


class Difference(SparseRow):
    cause: Literal["user", "template"]
    """The template's own are those that it makes when a turn becomes history, such as dropping its reasoning."""
    cached: str
    visible: str
    """The text that took the place of `cached`."""


class CaseSource(BaseModel):
    """A case's two sides as messages, from which its states can be made again."""

    cached: Prompt
    visible: Prompt
    cache_end: CacheEnd
    follows: str | None
    """The id of the case whose request left the cache that this one meets."""

    @classmethod
    def of(cls, case: Case, follows: str | None) -> CaseSource:
        return cls(
            cached=case.prompt("cached"), visible=case.prompt("visible"), cache_end=case.cache_end, follows=follows
        )


class CaseRow(SparseRow):
    """All that `show` and the report need of a case, so that neither loads a tokenizer."""

    case: str | int
    digest: str
    """Of the case as it was read. Another case under the same id is refused."""
    expected: list[str]
    new_from: int
    """The index of the first new visible message."""
    differences: list[Difference]
    tool_calls_ignored: bool
    """Whether the template leaves out the case's tool calls."""
    visible_tokens: list[str]
    """The text of each token of the prompt."""
    keep_all_tokens: list[str]
    """The same, of the cache followed by the new turns."""
    cached_tokens: list[str] | None = None
    """The same, of the cache alone. Where it is None, `keep_all_tokens` stand for it."""
    unchanged: list[tuple[int, int, int]]
    """Each stretch that both sides hold: its cached start, its visible start and its length."""
    notes: list[str] = []
    """Sentences on where the audit's prompt or scoring departs from a server's."""
    opens_trace: bool = False
    """Whether the prompt ends inside a reasoning trace."""
    conversation: str | None = None
    """Cases of one conversation share this, and count as one cluster in every interval."""
    lineage: str | None = None
    """In a log, a digest of the earlier cases whose staleness this one may inherit."""
    source: CaseSource | None = None
    suite: SuiteLabel | None = None


class AnswerRow(SparseRow):
    """One case under one policy."""

    case: str | int
    policy: str
    text: str
    """The greedy answer."""
    said: Said
    """Its answer and its calls, as the checkpoint's format gives them."""
    token_ids: list[int]
    truncated: bool
    """Whether the answer was cut at the limit of tokens."""
    differs: bool = False
    """Whether it is a flip from the answer of `recompute`."""
    harm: Harm | None = None
    """Of a flip."""
    judged_by: str | None = None
    """The user's judge, if its verdict is what `harm` gives."""
    inherited: bool | None = None
    """True if its request only adds to the cache, so that all its stale tokens are from earlier edits."""
    undecided: bool = False
    """Whether it agrees with the answer of `recompute` only as far as the cap, or neither says anything."""
    kl: FiniteFloat
    """KL(recompute ‖ policy) of the first token, in nats."""
    correct: bool | None = None
    """Whether it makes an expected call, or mentions an expected answer."""
    choice: str | None = None
    """The likeliest of the case's choices."""
    choice_log_probs: dict[str, float] | None = None
    choice_correct: bool | None = None
    tokens: int
    """The length of the state that was answered from."""
    stale_tokens: int
    stale: list[tuple[int, int]]
    """The stale positions, as (start, end) pairs."""
    reused_tokens: int | None = None
    """How many tokens came from the cache, the common prefix included."""
    saved_tokens: int
    """How many fewer tokens it encodes than a prefix cache does, less `choosing_tokens`."""
    choosing_tokens: FiniteFloat | None = None
    """What the policy spent on reading K/V to choose its tokens, counted in tokens that pass through every layer."""
    idle: str | None = None
    """If the policy did nothing of its own in this case, a sentence that says why."""
    texts: tuple[str, str, str] | None = None
    """Where it holds the turns of earlier requests, as `keep-all` may: its text before, in and after the stale part."""
    ending: str | None = None
    """Where the policy has rewritten the last message, as `note` does: its text after the last stale stretch."""

    @property
    def is_test(self) -> bool:
        """With nothing stale the state is the reference's, and without an edit the policy had nothing to decide."""
        return self.stale_tokens > 0 and not self.inherited

    @property
    def tested(self) -> bool:
        """Whether it counts in the policy's rates. A bad flip is never set aside."""
        return self.is_test or (self.stale_tokens > 0 and self.harm in BAD_FLIPS)

    def outcome(self, reference: AnswerRow) -> AnswerOutcome:
        cut = self.truncated or reference.truncated
        return AnswerOutcome(self.harm, self.undecided, cut, self.is_test, self.judged_by)

    @property
    def written(self) -> Written:
        return Written(self.text, self.said, self.truncated, self.choice)

    def rubric(self, case: CaseRow) -> Rubric:
        return Rubric(case.expected, list(self.choice_log_probs or ()))

    def judged(self, case: CaseRow, reference: AnswerRow, folder: Folder) -> AnswerRow:
        """With all that follows from the texts, the case's `expected` and a judge's verdict worked out anew."""
        rubric, ours, theirs = self.rubric(case), self.written, reference.written
        is_compared = self.stale_tokens > 0 or self.text != reference.text
        verdict = stored_verdict(folder, self.case, self.policy, case.digest)
        (harm, undecided), judged_by = settled(rubric, ours, theirs, verdict) if is_compared else (Judgement(), None)
        return self.model_copy(
            update={
                "differs": harm is not None,
                "harm": harm,
                "judged_by": judged_by,
                "inherited": True if self.stale_tokens and case.lineage and not case.differences else None,
                "undecided": undecided,
                "correct": rubric.correct(ours),
                "choice_correct": rubric.choice_correct(ours),
            }
        )


class ProbeRow(SparseRow):
    """One self-report probe, in one order of its options, on one case under one policy."""

    case: str | int
    policy: str
    probe: str
    order: int | None
    prompt: str
    log_odds: FiniteFloat
    mass: FiniteFloat
    """The probability of the two answers together."""


CASES = Table("audit_cases.jsonl", CaseRow.model_validate, lambda row: str(row.case))
ANSWERS = Table("audit.jsonl", AnswerRow.model_validate, lambda row: (str(row.case), row.policy))
PROBE_ROWS = Table(
    "audit_probes.jsonl", ProbeRow.model_validate, lambda row: (str(row.case), row.policy, row.probe, row.order)
)


class AuditRows:
    """An audit's tables. Answers are judged from their text as they are read, so every folder is scored alike."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.cases: dict[str, CaseRow] = folder[CASES]
        self.probes: dict[tuple[str, str, str, int | None], ProbeRow] = folder[PROBE_ROWS]
        self.answers: dict[tuple[str, str], AnswerRow] = dict(folder[ANSWERS])
        self._judge(list(self.answers.values()))

    @property
    def policies(self) -> list[str]:
        return sorted({policy for _, policy in self.answers}, key=policy_order)

    def require_answers(self) -> None:
        if not self.answers:
            raise KvspliceError(f"{self.folder.path} holds no audit's answers: {ANSWERS.file} is missing or empty.")

    def answers_of(self, name: str | int, policies: Sequence[str]) -> dict[str, AnswerRow]:
        """By policy, of those that the case has."""
        return {policy: row for policy in policies if (row := self.answers.get((str(name), policy)))}

    def add_answers(self, rows: list[AnswerRow]) -> None:
        self.folder.add(ANSWERS, self._judge(rows))

    def take_expected(self, cases: Sequence[Case]) -> None:
        """Give the stored cases their present `expected`, and mend any stored judgement that no longer holds."""
        is_outdated = any(row.harm not in (None, self.answers[key].harm) for key, row in self.folder[ANSWERS].items())
        if take_expected(self.folder, CASES, cases) or is_outdated:
            self.folder.correct(ANSWERS, self._judge(list(self.answers.values())))

    def put_to(self, judge: Judge, cases: Sequence[Case], policies: Sequence[str]) -> None:
        """Have the user's judge settle these cases' flips."""
        flips = []
        for case in cases:
            stored, rows = self.cases.get(str(case.id)), self.answers_of(case.id, policies)
            for row in (row for row in rows.values() if row.differs):
                assert stored
                ours, theirs = row.written, rows[RECOMPUTE].written
                if is_for_a_judge(row.rubric(stored), ours, theirs):
                    flips.append(Flip(case, row.policy, ours, theirs))
        if judge.settle(self.folder, flips):
            self.folder.correct(ANSWERS, self._judge(list(self.answers.values())))

    def _judge(self, rows: list[AnswerRow]) -> list[AnswerRow]:
        self.answers.update(((str(row.case), row.policy), row) for row in rows)
        judged, path = [], self.folder.path
        for row in rows:
            case, reference = self.cases.get(str(row.case)), self.answers.get((str(row.case), RECOMPUTE))
            if not case:
                raise KvspliceError(
                    f"{path / CASES.file} is missing, or lacks the case {row.case!r} of {ANSWERS.file}."
                )
            if not reference:
                raise KvspliceError(f"{path / ANSWERS.file} lacks the {RECOMPUTE} row of the case {row.case!r}.")
            judged.append(row.judged(case, reference, self.folder))
            self.answers[str(row.case), row.policy] = judged[-1]
        return judged


def take_expected(folder: Folder, table: Table[Any], cases: Sequence[Case]) -> bool:
    """Give a table's rows their cases' present `expected`, and say whether any had another."""
    changed = [
        row.model_copy(update={"expected": case.expected, "digest": case.digest})
        for case in cases
        if (row := folder[table].get(str(case.id))) and row.expected != case.expected
    ]
    folder.correct(table, changed)
    return bool(changed)
