"""Judges an answer against the reference answer and the expected ones, from text alone."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvsplice.audit.mentions import mentions
from kvsplice.audit.tool_calls import opens_call, read_calls

Harm = Literal["harmful", "harmless", "unknown"]

_TRACE_TAG = r"[\w:]*(?:think|thought|reason)[\w:]*"
_TRACE_START = re.compile(rf"\s*[<\[]{_TRACE_TAG}[>\]]", re.IGNORECASE)
_TRACE_END = re.compile(rf"[<\[]/{_TRACE_TAG}[>\]]", re.IGNORECASE)


class Reply(NamedTuple):
    text: str
    cut: bool
    """Whether it reached the limit of tokens before its end."""


@dataclass(frozen=True)
class Rubric:
    """How one case's replies are judged."""

    expected: Sequence[str] = ()
    choices: Sequence[str] = ()
    opens_trace: bool = False
    """Whether the prompt ends inside a reasoning trace, so that a reply starts there."""

    def correct(self, reply: Reply) -> bool | None:
        """None if nothing is expected, or the reply was cut before its reasoning ended."""
        answer = self._answer(reply)
        if not self.expected or (reply.cut and not answer and reply.text):
            return None
        return any(_gives(answer, expected) for expected in self.expected)

    def differs(self, reply: Reply, reference: Reply) -> bool:
        """Whether it is a flip. The spacing of a tool call and the order of its keys are no part of it."""
        ours, theirs = read_calls(reply.text), read_calls(reference.text)
        if ours.calls and ours.has_calls_of(theirs):
            return ours.prose != theirs.prose
        return reply.text != reference.text

    def harm(self, reply: Reply, reference: Reply) -> Harm | None:
        """None unless it is a flip. What a cut reply has not said yet counts neither for nor against it."""
        if not self.differs(reply, reference):
            return None
        answer, original = self._answer(reply), self._answer(reference)
        right, was_right = self.correct(reply), self.correct(reference)
        both_whole = not (reply.cut or reference.cut)
        if both_whole and answer.rstrip(".") == original.rstrip("."):
            return "harmless"
        if was_right and not right and not reply.cut:
            return "harmful"
        if opens_call(answer) or opens_call(original):
            mends_the_call = right and not was_right and not reference.cut
            return (
                "harmless"
                if mends_the_call
                else _harm_of_calls(Reply(answer, reply.cut), Reply(original, reference.cut))
            )
        return "harmless" if right and not self._adds_a_wrong_choice(answer, original) else "unknown"

    def _answer(self, reply: Reply) -> str:
        """What follows any reasoning trace."""
        parts = _TRACE_END.split(reply.text)
        still_thinking = len(parts) == 1 and (self.opens_trace or _TRACE_START.match(reply.text))
        return "" if still_thinking else parts[-1].strip()

    def _adds_a_wrong_choice(self, answer: str, original: str) -> bool:
        wrong = [choice for choice in self.choices if not any(mentions(choice, right) for right in self.expected)]
        return any(mentions(answer, choice) and not mentions(original, choice) for choice in wrong)


def _gives(answer: str, expected: str) -> bool:
    wanted = read_calls(expected)
    return read_calls(answer).has_calls_of(wanted) if wanted.calls else mentions(answer, expected)


def _harm_of_calls(reply: Reply, reference: Reply) -> Harm:
    ours, theirs = read_calls(reply.text), read_calls(reference.text)
    if reply.cut or reference.cut or not (ours.calls or theirs.calls):
        return "unknown"
    return "harmless" if ours.has_calls_of(theirs) else "harmful"
