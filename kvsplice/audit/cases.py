"""Audit cases, read from JSONL in OpenAI's chat format."""

from __future__ import annotations

import hashlib
import json
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvsplice.audit.history import first_new_message
from kvsplice.beds.items.files import json_objects, read_text
from kvsplice.beds.items.text import normalise
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.entry import describe_mistakes

EXAMPLES = Path(__file__).parent / "examples.jsonl"
MAX_BYTES, MAX_CASES, MAX_MESSAGES, MAX_TOKENS = 200_000_000, 10_000, 500, 32_768


def _has_words(text: str) -> str:
    if not normalise(text):
        raise ValueError("an answer cannot be empty")
    return text


Answer = Annotated[str, Field(coerce_numbers_to_str=True, max_length=1_000), AfterValidator(_has_words)]


class Open(BaseModel):
    # Logs carry many more fields, and a template may print any of them.
    model_config = ConfigDict(extra="allow")


class Function(Open):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """OpenAI sends JSON text, which templates would quote a second time."""
        try:
            return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            return arguments


class ToolCall(Open):
    function: Function


class Message(Open):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[ToolCall] | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_templates_expect(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        if "content" not in message and not message.get("tool_calls"):
            raise ValueError("a message needs content or tool_calls")
        content = message.get("content")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise ValueError("only text content can be audited")
            content = "\n".join(part["text"] for part in content)
        role = str(message.get("role")).strip().lower()
        return {
            **message,
            "role": "system" if role == "developer" else role,
            "content": "" if content is None else content,
            "tool_calls": message.get("tool_calls") or None,
        }


class Case(BaseModel):
    """`expected` is an answer, or several that are all right. `choices` are compared by log-probability.

    `new_from` says which visible message is the first new one, where that should not be inferred.
    """

    id: str | int
    cached: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    visible: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    expected: list[Answer] = Field([], max_length=100)
    choices: list[Answer] = Field([], max_length=100)
    tools: list[dict[str, Any]] | None = None
    new_from: int | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _no_near_misses(cls, row: dict[str, Any]) -> dict[str, Any]:
        """Other keys are ignored, but a misspelt one would silently leave a case unscored."""
        for name in ("expected", "choices", "new_from"):
            if name not in row and (close := get_close_matches(name, row, 1, 0.68)):
                raise ValueError(f"unknown key {close[0]!r}: did you mean {name!r}?")
        return row

    @field_validator("expected", "choices", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [] if value in (None, "") else [value]

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if self.visible[-1].role not in ("user", "tool"):
            raise ValueError(
                f"visible must end in a user or tool turn to answer, not in a {self.visible[-1].role} turn"
            )
        if (self.new_from or 0) > len(self.visible):
            raise ValueError(f"new_from is past the {len(self.visible)} visible messages")
        if len(self.choices) == 1 or len(set(self.choices)) < len(self.choices):
            raise ValueError("choices must be two or more different answers")
        if self.choices and self.expected and not any(map(self.accepts, self.choices)):
            raise ValueError("expected is not among the choices")
        return self

    def accepts(self, choice: str) -> bool:
        return normalise(choice) in map(normalise, self.expected)

    def messages(self, side: Literal["cached", "visible"]) -> list[dict[str, Any]]:
        return [message.model_dump(exclude_none=True) for message in getattr(self, side)]

    @cached_property
    def first_new(self) -> int:
        """The index of the first new visible message."""
        if self.new_from is not None:
            return self.new_from
        return first_new_message(self.messages("cached"), self.messages("visible"))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(exclude_none=True), sort_keys=True).encode()).hexdigest()


def read_cases(path: Path) -> dict[str, Case]:
    """The file's cases, each under the words that say where it stands."""
    cases: dict[str, Case] = {}
    lines: dict[str, int] = {}
    for number, row in json_objects(read_text(path, MAX_BYTES), path):
        where = f"{path}, line {number}"
        if len(cases) == MAX_CASES:
            raise KvspliceError(f"{path} has more than the limit of {MAX_CASES:,} cases.")
        try:
            case = Case.model_validate({key.strip().lower(): value for key, value in row.items()})
        except ValidationError as error:
            raise KvspliceError(f"{where}: {describe_mistakes(error)}.") from None
        if (first := lines.setdefault(str(case.id), number)) != number:
            raise KvspliceError(f"{where}: the id {case.id!r} is already used on line {first}.")
        cases[where] = case
    if not cases:
        raise KvspliceError(f"{path} holds no cases.")
    return cases
