"""The rows of an audit's three files."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat, SerializerFunctionWrapHandler, model_serializer

from kvsplice.audit.scoring import Harm, Reply, Rubric


class Row(BaseModel):
    """A field that is None is left out of the JSON."""

    model_config = ConfigDict(frozen=True)

    @model_serializer(mode="wrap")
    def _without_none(self, serialise: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in serialise(self).items() if value is not None}


class Difference(Row):
    cause: Literal["user", "template"]
    """The template's own are those that it makes when a turn becomes history, such as dropping its reasoning."""
    cached: str
    visible: str
    """The text that took the place of `cached`."""


class CaseRow(Row):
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
    """The same, of the cache. Older folders lack this and `unchanged`."""
    unchanged: list[tuple[int, int, int]] | None = None
    """Each stretch that both sides hold: its cached start, its visible start and its length."""
    notes: list[str] = []
    """Sentences on where the audit's prompt or scoring departs from a server's."""
    opens_trace: bool = False
    """Whether the prompt ends inside a reasoning trace."""
    call_tokens: int | None = None
    """How long an answer that opens a tool call may run, where that is more than `--max-tokens`."""


class AnswerRow(Row):
    """One case under one policy."""

    case: str | int
    policy: str
    text: str
    """The greedy answer."""
    token_ids: list[int]
    truncated: bool
    """Whether the answer was cut at the limit of tokens."""
    differs: bool = False
    """Whether it is a flip from the answer of `recompute`."""
    harm: Harm | None = None
    """Of a flip."""
    kl: FiniteFloat
    """KL(recompute ‖ policy) of the first token, in nats."""
    correct: bool | None = None
    """Whether it gives an expected answer."""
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
    """How many tokens came from the cache, the common prefix included. Older folders lack it."""

    @property
    def tested(self) -> bool:
        """With nothing stale the state is the reference's, so agreeing with it shows nothing."""
        return self.stale_tokens > 0

    def judged(self, case: CaseRow, reference: AnswerRow) -> AnswerRow:
        """With `differs`, `harm` and `correct` worked out from the texts."""
        rubric = Rubric(case.expected, list(self.choice_log_probs or ()), case.opens_trace)
        ours, theirs = Reply(self.text, self.truncated), Reply(reference.text, reference.truncated)
        harm = rubric.harm(ours, theirs)
        return self.model_copy(update={"differs": harm is not None, "harm": harm, "correct": rubric.correct(ours)})


class ProbeRow(Row):
    """One self-report probe, in one order of its options, on one case under one policy."""

    case: str | int
    policy: str
    probe: str
    order: int | None
    prompt: str
    log_odds: FiniteFloat
    mass: FiniteFloat
    """The probability of the two answers together."""
