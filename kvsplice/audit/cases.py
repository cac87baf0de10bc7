"""An audit case: what a cache was built from, and what the model is shown now."""

from __future__ import annotations

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from kvsplice.audit.scoring import is_call, is_expected
from kvsplice.conversation.history import first_new_message
from kvsplice.conversation.messages import MAX_MESSAGES, Json, Message, Prompt, awaits_answer
from kvsplice.conversation.transcript import CacheEnd, Transcript
from kvsplice.interventions.models.chat import Chat

EXAMPLES = Path(__file__).parent / "examples.jsonl"

Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class SpeltNumber(float):
    """A decimal as a file spells it, since the answer 3.10 is not 3.1."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def _as_answer(answer: Any) -> Any:
    """A tool call may be given as an object, and is kept as its JSON text."""
    if isinstance(answer, SpeltNumber):
        return answer.spelling
    if isinstance(answer, float):
        raise ValueError(f"give {answer} as text, since a float does not keep its spelling")
    return json.dumps(answer, ensure_ascii=False) if is_call(answer) else answer


def _has_words(text: str) -> str:
    if not text.strip():
        raise ValueError("an answer cannot be empty")
    return text


AnswerText = Annotated[str, Field(coerce_numbers_to_str=True, max_length=100_000), AfterValidator(_has_words)]


Kind = Literal["rule", "document", "tool", "order"]


class SuiteLabel(BaseModel):
    """What a case of the suite has beyond any other."""

    kind: Kind
    """What was edited: a field that a rule turns on, a document's fact, a tool's result, or the order of passages."""
    old_answer: str
    """The right answer before the edit."""


class Case(BaseModel):
    id: str | int
    cached: Messages
    """What the cache was built from."""
    visible: Messages
    """What the model is shown now, up to the turn that it answers."""
    expected: list[AnswerText] = Field([], max_length=100)
    """Answers that are all right."""
    choices: list[AnswerText] = Field([], max_length=100)
    """Answers to compare by log-probability."""
    tools: list[Json] | None = None
    new_from: int | None = Field(default=None, ge=0)
    """The index of the first new visible message, where that should not be inferred."""
    cached_tools: list[Json] | None = None
    """The cached side's tools, where they are not `tools`."""
    chat_template_kwargs: Json | None = None
    cached_chat_template_kwargs: Json | None = None
    """The cached side's, where they are not `chat_template_kwargs`."""
    suite: SuiteLabel | None = None
    unsimulated: list[str] = Field([], exclude=True)
    """What the source holds that a real server acts on, and the audit cannot."""
    derived: bool = Field(default=False, exclude=True)
    """Whether it was made from a log or a conversation, and not written as a case."""
    conversation: str | None = Field(default=None, exclude=True)
    """The id of the entry that began its conversation, if it is derived."""
    follows: str | None = Field(default=None, exclude=True)
    """In a log, the id of the case whose request left the cache that this one meets."""
    cache_end: CacheEnd = Field(default="written", exclude=True)

    @field_validator("expected", "choices", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        answers = value if isinstance(value, list) else [] if value in (None, "") else [value]
        return list(map(_as_answer, answers))

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if not awaits_answer(role := self.visible[-1].role):
            raise ValueError(f"visible must end in a user or tool turn to answer, but its last role is {role}")
        if (self.new_from or 0) > len(self.visible):
            raise ValueError(f"new_from is past the {len(self.visible)} visible messages")
        if len(self.choices) == 1 or len(set(self.choices)) < len(self.choices):
            raise ValueError("choices must be two or more different answers")
        if self.choices and self.expected and not any(map(self.accepts, self.choices)):
            raise ValueError("expected is not among the choices")
        return self

    def accepts(self, choice: str) -> bool:
        return is_expected(choice, self.expected, self.choices)

    def messages(self, side: Literal["cached", "visible"]) -> list[Json]:
        return [message.model_dump(exclude_none=True) for message in getattr(self, side)]

    def prompt(self, side: Literal["cached", "visible"]) -> Prompt:
        tools, variables = self.tools, self.chat_template_kwargs
        if side == "cached" and self.cached_tools is not None:
            tools = self.cached_tools or None
        if side == "cached" and self.cached_chat_template_kwargs is not None:
            variables = self.cached_chat_template_kwargs
        return Prompt(self.messages(side), tools, variables or {})

    @cached_property
    def first_new(self) -> int:
        """The index of the first new visible message."""
        if self.new_from is not None:
            return self.new_from
        return first_new_message(self.messages("cached"), self.messages("visible"))

    def transcript(self, chat: Chat) -> Transcript:
        """Its two sides in one model's tokens."""
        return Transcript(chat, self.prompt("cached"), self.prompt("visible"), self.first_new, cache_end=self.cache_end)

    def is_stored_as(self, digest: str, expected: list[str]) -> bool:
        """Whether it is the stored case, but for `expected`, which changes no answer."""
        return self.model_copy(update={"expected": expected}).digest == digest

    @property
    def digest(self) -> str:
        """Stored audits know a case by this, so a field that is added must default to None."""
        return hashlib.sha256(json.dumps(self.model_dump(exclude_none=True), sort_keys=True).encode()).hexdigest()
