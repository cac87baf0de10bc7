"""Scores an answer against the reference answer and the expected ones.

Only equality makes an answer safe. Reading its words tells harmful from unknown, and both count as a risk.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvsplice.beds.core.classify import undressed
from kvsplice.beds.core.mentions import mentions
from kvsplice.conversation.messages import Function
from kvsplice.interventions.models.call_syntax import Call
from kvsplice.interventions.models.replies import Said

Harm = Literal["harmful", "harmless", "unknown"]


class Written(NamedTuple):
    """One reply."""

    text: str
    """All of it, reasoning and markup included."""
    said: Said
    cut: bool
    """Whether it was stopped before its end, by the limit of tokens or by the server."""
    choice: str | None = None
    """The likeliest of the case's choices, where they were scored."""

    @property
    def answer(self) -> str:
        """With the white space around it, which in code has meaning. Line breaks after markup are the markup's."""
        if not self.said.answer:
            return ""
        before, _, after = self.text.rpartition(self.said.answer)
        markup = before.rstrip()
        indent = before[len(markup) :].lstrip("\n") if markup else before
        return indent + self.said.answer + after[: len(after) - len(after.lstrip())]


class Judgement(NamedTuple):
    harm: Harm | None = None
    """None unless it is a flip."""
    undecided: bool = False
    """Whether the two answers agree only as far as they were let run, or say nothing."""


@dataclass(frozen=True)
class Rubric:
    """How one case's replies are judged."""

    expected: Sequence[str] = ()
    choices: Sequence[str] = ()

    def correct(self, reply: Written) -> bool | None:
        """Whether it makes an expected call or mentions an expected answer. None where that cannot be told."""
        if self._is_expected(reply) or (not reply.cut and self._makes_an_expected_call(reply)):
            return True
        if not self.expected or not reply.said.readable or (reply.cut and not reply.said.answer):
            return None
        return any(mentions(reply.said.answer, text) for text in self.expected if not _as_call(text))

    def choice_correct(self, reply: Written) -> bool | None:
        return is_expected(reply.choice, self.expected, self.choices) if reply.choice and self.expected else None

    def judge(self, reply: Written, reference: Written) -> Judgement:
        same_choice = reply.choice == reference.choice
        if not (same_choice or self.choice_correct(reply)):
            return Judgement("harmful" if self.choice_correct(reference) else self._harm(reply, reference))
        if _is_open(reply, reference):
            return Judgement(undecided=True)
        if not (reply.cut or reference.cut) and says_the_same(reply, reference):
            return Judgement(None if same_choice else "harmless")
        return Judgement("harmless" if self._is_expected(reply) else self._harm(reply, reference))

    def _harm(self, reply: Written, reference: Written) -> Literal["harmful", "unknown"]:
        if reply.cut or not (reply.said.readable and reference.said.readable):
            return "unknown"
        loses_the_answer = self.correct(reference) and not self.correct(reply)
        changes_calls = not reference.cut and _calls(reply) != _calls(reference)
        return (
            "harmful" if loses_the_answer or (changes_calls and not self._makes_an_expected_call(reply)) else "unknown"
        )

    def _is_expected(self, reply: Written) -> bool:
        """Whether it is just an expected text, or just an expected call."""
        if reply.cut:
            return False
        if reply.text in self.expected:
            return True
        if reply.said.calls:
            return not reply.said.answer and self._makes_an_expected_call(reply)
        return reply.answer in self.expected or self._makes_an_expected_call(reply)

    def _makes_an_expected_call(self, reply: Written) -> bool:
        return bool(calls := _calls(reply)) and any(calls == _as_call(text) for text in self.expected)


def says_the_same(one: Written, other: Written) -> bool:
    """Whether they have the same text, and the same calls in the same order. Reasoning is no part of an answer."""
    ours, theirs = (list(map(_canonical, reply.said.calls)) for reply in (one, other))
    return one.answer == other.answer and ours == theirs


def is_expected(choice: str, expected: Sequence[str], choices: Sequence[str]) -> bool:
    """Case does not count, unless it is what tells two choices apart."""
    spelling = undressed if len(set(map(undressed, choices))) == len(choices) else str.strip
    return spelling(choice) in map(spelling, expected)


def is_call(value: Any) -> bool:
    return (
        isinstance(value, dict) and isinstance(value.get("name"), str) and bool({"arguments", "parameters"} & {*value})
    )


def _is_open(reply: Written, reference: Written) -> bool:
    """Whether nothing yet shows that the two agree, or that they differ."""
    if not any(one.said.answer or one.said.calls for one in (reply, reference)):
        return True
    if reply.cut and reply.text == reference.text:
        return True
    pairs = ((reply, reference), (reference, reply))
    return any(one.cut and not one.said.calls and other.said.answer.startswith(one.said.answer) for one, other in pairs)


def _calls(reply: Written) -> list[str]:
    """In their order. Some models write a call as their whole answer, without markup."""
    return list(map(_canonical, reply.said.calls)) or _as_call(reply.said.answer)


def _as_call(text: str) -> list[str]:
    """The one call that `text` is as a whole, in JSON, if it is one."""
    with suppress(ValueError, RecursionError):
        if is_call(value := json.loads(text)) and len({*value} - {"type", "id"}) == 2:
            function = Function(name=value["name"], arguments=value.get("arguments", value.get("parameters")))
            return [_canonical(Call(function.name, function.arguments))]
    return []


def _canonical(call: Call) -> str:
    """As its tool receives it, which is without the spacing of its JSON or the order of its keys."""
    return json.dumps(call, sort_keys=True)
