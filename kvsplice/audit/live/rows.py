"""What a server audit stores: its settings, its cases and their replays, and a model's predictions of them."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Self

from pydantic import FiniteFloat

from kvsplice.audit.live.gaps import top_gap
from kvsplice.audit.scoring import Rubric, Written
from kvsplice.client.replies import Candidate, Reply
from kvsplice.conversation.history import without_trace
from kvsplice.conversation.messages import Function, Prompt
from kvsplice.interventions.models.call_syntax import Call
from kvsplice.interventions.models.replies import Said
from kvsplice.store.folder import Folder, Table
from kvsplice.store.server import Frozen, ServerFolder, ServerHeader

# A model has an identity and splice checks of its own, so its predictions are in a run folder inside the server's.
MODEL_FOLDER = "server_predictions"
# In nats. It is three times the most that was seen between a cold and a warm answer of a sound server in bfloat16.
LARGEST_ROUNDING = 1.0


class ReplaySettings(Frozen):
    """What all of a folder's replays have in common."""

    url: str
    served_model: str
    max_tokens: int


class ServedAnswer(Frozen):
    text: str
    """Any reasoning in think tags, then the answer, then a line of JSON for each tool call."""
    said: Said
    """The answer and the calls, as the server took them apart."""
    cut: bool
    first_tokens: list[Candidate]
    """The likeliest first tokens, best first. Empty where the server gives no log-probabilities."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """Both as the server reports them."""
    fingerprint: str | None

    @classmethod
    def of(cls, reply: Reply) -> Self:
        calls = [Function(name=call.name, arguments=call.arguments).model_dump() for call in reply.tool_calls]
        answer = "\n".join(filter(None, [reply.text, *(json.dumps(call, ensure_ascii=False) for call in calls)]))
        closing = "</think>" if answer or not reply.cut else ""
        return cls(
            text=f"<think>{reply.reasoning}{closing}{answer}" if reply.reasoning else answer,
            said=Said(reply.text.strip(), tuple(Call(**call) for call in calls)),
            cut=reply.cut,
            first_tokens=list(reply.top_log_probs[0]) if reply.top_log_probs else [],
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            fingerprint=reply.fingerprint,
        )

    @property
    def written(self) -> Written:
        """A server without a reasoning parser leaves the trace in the answer."""
        return Written(self.text, replace(self.said, answer=without_trace(self.said.answer)), self.cut)

    def gap_from(self, other: ServedAnswer) -> float | None:
        """Between their first tokens' log-probabilities. None if the server gives none."""
        return top_gap(self.first_tokens, other.first_tokens)


class Control(Frozen):
    """The visible side, answered twice. Each time, the cache held only what the history has in common with it."""

    history_tokens: int | None
    """The length of the request that filled that cache."""
    first: ServedAnswer
    second: ServedAnswer
    parting_gap: float | None
    """Between the first answer and the cold one, at the token where they part, if they are seen to."""


class SentCase(Frozen):
    """A replayed case's transcript, in the format in which it was sent."""

    case: str | int
    cached: Prompt
    visible: Prompt


class Replay(Frozen):
    """One case's answers."""

    case: str | int
    digest: str
    """Of the case as it was read. Another case under the same id is refused."""
    conversation: str | None = None
    """Cases of one conversation share this."""
    sent: str
    """When it began, in UTC, as ISO 8601."""
    expected: list[str]
    choices: list[str]
    unsent: list[str]
    """What the logged request held that the replay leaves out, such as `tool_choice`."""
    ends_in_new_turn: bool
    """Whether the turn to answer is nowhere in the history, so that the history cannot have cached it."""
    history_tokens: int | None
    warm: ServedAnswer
    """Straight after the history."""
    cold: ServedAnswer
    second_cold: ServedAnswer
    reset_seen: bool = False
    """Whether a reset command was seen to empty the cache. That stands in for a count that the server does not give."""
    control: Control | None = None
    edit_unread: bool = False
    """Whether the edit lies in reasoning or template variables that the server was not seen to read."""

    @property
    def answers(self) -> dict[str, ServedAnswer]:
        """By kind."""
        controls = {"control": self.control.first, "second_control": self.control.second} if self.control else {}
        return {"warm": self.warm, **controls, "cold": self.cold, "second_cold": self.second_cold}

    @property
    def rubric(self) -> Rubric:
        return Rubric(self.expected, self.choices)

    @property
    def sound_control(self) -> Control | None:
        """None unless it read only its own history, and differs from the cold answer by no more than rounding.

        A server that spoils every cache would otherwise agree with its own control.
        """
        if not (control := self.control):
            return None
        reused = max(answer.cached_tokens or 0 for answer in (control.first, control.second))
        if control.history_tokens is not None and reused > control.history_tokens:
            return None
        if max(control.first.gap_from(self.cold) or 0, control.parting_gap or 0) > LARGEST_ROUNDING:
            return None
        is_harmed = self.rubric.judge(control.first.written, self.cold.written).harm == "harmful"
        return None if is_harmed and control.parting_gap is None else control

    @property
    def seen_before(self) -> bool:
        """Whether the server held this very prompt, as after an earlier audit. It reuses all but the last token."""
        reused, length = self.warm.cached_tokens, self.warm.prompt_tokens
        return bool(self.ends_in_new_turn and reused and length and length - 1 <= reused <= length)

    @property
    def read_the_history(self) -> bool:
        if self.edit_unread:
            return False
        reused = self.warm.cached_tokens
        return self.reset_seen if reused is None else bool(reused) and not self.seen_before


class PolicyGap(Frozen):
    gap: FiniteFloat
    """The largest difference from the warm answer's log-probabilities, in nats."""
    reused_tokens: int
    stale: bool
    """Whether it keeps a stale token."""


class Prediction(Frozen):
    """A local model's predictions of one replay. A later row of the same replay adds policies."""

    case: str | int
    sent: str
    """That of the replay."""
    cold_gap: FiniteFloat
    """The largest difference between the fresh model's log-probabilities and the cold answer's, in nats."""
    policies: dict[str, PolicyGap]
    obstacle: str | None = None
    """Why nothing could be compared, in which case the two fields above say nothing."""


REPLAYS = Table("server_replays.jsonl", Replay.model_validate, lambda replay: str(replay.case))
SENT_CASES = Table("server_cases.jsonl", SentCase.model_validate, lambda row: str(row.case))
PREDICTIONS = Table(
    "predictions.jsonl", Prediction.model_validate, lambda row: (str(row.case), row.sent, *row.policies)
)


class ReplayFolder(ServerFolder[ReplaySettings]):
    HEADER, ROWS, SHAPE, HOLDS = "server_audit.json", REPLAYS, ServerHeader[ReplaySettings], "server audit"

    def predictions(self, run: Folder) -> dict[str, Prediction]:
        """By case, with all the policies that were run on its stored replay."""
        merged: dict[str, Prediction] = {}
        for row in run[PREDICTIONS].values():
            name = str(row.case)
            if name in self[REPLAYS] and self[REPLAYS][name].sent == row.sent:
                first = merged.get(name, row)
                merged[name] = first.model_copy(update={"policies": first.policies | row.policies})
        return merged
