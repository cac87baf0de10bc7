"""Judges an answer against the reference answer and the expected ones. A flip is harmless only where that is shown."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvsplice.audit.history import THOUGHTS
from kvsplice.audit.mentions import mentions
from kvsplice.audit.messages import Function
from kvsplice.beds.core.matching import undressed
from kvsplice.interventions.models.call_syntax import Call
from kvsplice.interventions.models.replies import Said

Harm = Literal["harmful", "harmless", "unknown"]

_FENCE = re.compile(r"```[^\s`]*\n(.*)```", re.DOTALL)
_PAIRS = ("**", "__", "``", '""', "''", "“”", "‘’", "«»", "「」")


class Written(NamedTuple):
    """One reply."""

    text: str
    """All of it, reasoning and markup included."""
    said: Said
    cut: bool
    """Whether it reached the limit of tokens before its end."""


class Judgement(NamedTuple):
    harm: Harm | None = None
    """None unless it is a flip."""
    undecided: bool = False
    """Whether the two answers agree only as far as a cap let them run, or say nothing."""


@dataclass(frozen=True)
class Rubric:
    """How one case's replies are judged."""

    expected: Sequence[str] = ()
    choices: Sequence[str] = ()

    def correct(self, reply: Written) -> bool | None:
        """Whether it makes an expected call or mentions an expected answer. None where that cannot be told."""
        if self._is_expected(reply):
            return True
        if not self.expected or not reply.said.readable or (reply.cut and not reply.said.answer):
            return None
        return any(mentions(reply.said.answer, text) for text in self.expected if not _as_call(text))

    def judge(self, reply: Written, reference: Written) -> Judgement:
        if _is_open(reply, reference):
            return Judgement(undecided=True)
        ours, theirs = _calls(reply), _calls(reference)
        same_calls = bool(ours) and ours == theirs and not (reply.cut or reference.cut)
        if reply.text == reference.text or (same_calls and reply.said.answer == reference.said.answer):
            return Judgement()
        return Judgement("harmless" if same_calls or self._is_expected(reply) else self._harm(reply, reference))

    def _harm(self, reply: Written, reference: Written) -> Harm:
        """Of a flip that is no expected answer, and does not make the reference's calls."""
        if reply.cut:
            return "unknown"
        calls_differ = _calls(reply) != _calls(reference)
        if not (reference.cut or calls_differ) and _bare(reply.said.answer) == _bare(reference.said.answer):
            return "harmless"
        if not (reply.said.readable and reference.said.readable):
            return "unknown"
        right, was_right = self.correct(reply), self.correct(reference)
        if (was_right and not right) or (calls_differ and not reference.cut):
            return "harmful"
        mends = right and was_right is False and not reference.cut and self._is_shown_better(reply, reference)
        return "harmless" if mends else "unknown"

    def _is_shown_better(self, reply: Written, reference: Written) -> bool:
        """A reference that lacks the expected words may be right in others, and a reply that has them may deny them."""
        if _bare(reply.said.answer).casefold() in (_bare(text).casefold() for text in self.expected):
            return True
        return self._gives_a_wrong_choice(reference) and not self._gives_a_wrong_choice(reply)

    def _is_expected(self, reply: Written) -> bool:
        if reply.cut:
            return False
        calls, spellings = _calls(reply), {_bare(reply.text)}
        if not reply.said.calls:
            spellings.add(_bare(reply.said.answer))
        return any(_bare(text) in spellings or (calls and calls == _as_call(text)) for text in self.expected)

    def _gives_a_wrong_choice(self, reply: Written) -> bool:
        wrong = (choice for choice in self.choices if not is_expected(choice, self.expected, self.choices))
        return any(mentions(reply.said.answer, choice) for choice in wrong)


def is_risk(harm: Harm | None, undecided: bool) -> bool:
    return undecided or harm in ("harmful", "unknown")


def is_expected(choice: str, expected: Sequence[str], choices: Sequence[str]) -> bool:
    """Case does not count, unless it is what tells two choices apart."""
    spelling = undressed if len(set(map(undressed, choices))) == len(choices) else str.strip
    return spelling(choice) in map(spelling, expected)


def is_call(value: Any) -> bool:
    return (
        isinstance(value, dict) and isinstance(value.get("name"), str) and bool({"arguments", "parameters"} & {*value})
    )


def read_without_checkpoint(text: str, *, in_trace: bool = False) -> Said:
    """For a row that was stored as text alone. Only reasoning is told apart, and any calls stay text."""
    answer, ended = THOUGHTS.subn("", text)
    return Said("" if in_trace and not ended else answer.strip())


def _is_open(reply: Written, reference: Written) -> bool:
    """Whether nothing yet shows that the two agree, or that they differ."""
    if not any(one.said.answer or one.said.calls for one in (reply, reference)):
        return True
    if reply.cut and reply.text == reference.text:
        return True
    pairs = ((reply, reference), (reference, reply))
    return any(one.cut and not one.said.calls and other.said.answer.startswith(one.said.answer) for one, other in pairs)


def _calls(reply: Written) -> list[str]:
    """Spelt alike whatever their spacing and the order of their keys. Parallel calls may come in any order."""
    return sorted(map(_canonical, reply.said.calls)) or _as_call(reply.said.answer)


def _as_call(text: str) -> list[str]:
    """The one call that `text` is as a whole, in JSON, if it is one."""
    with suppress(ValueError, RecursionError):
        if is_call(value := json.loads(text)) and len({*value} - {"type", "id"}) == 2:
            function = Function(name=value["name"], arguments=value.get("arguments", value.get("parameters")))
            return [_canonical(Call(function.name, function.arguments))]
    return []


def _canonical(call: Call) -> str:
    return json.dumps(call, sort_keys=True)


def _bare(text: str) -> str:
    """Without extra white space, one final full stop, or Markdown and quotes around it."""
    text, has_stop = text.strip(), False
    while True:
        if fenced := _FENCE.fullmatch(text):
            text = fenced[1].strip()
        elif len(text) > 2 and text[0] + text[-1] in _PAIRS:
            text = text[1:-1].strip()
        elif not has_stop and len(text) > 1 and text.endswith((".", "。")):
            text, has_stop = text[:-1].rstrip(), True
        else:
            return re.sub(r"\s+", _as_space_or_indent, text)


def _as_space_or_indent(space: re.Match[str]) -> str:
    """In code and in YAML, an indent has meaning."""
    _, line_break, indent = space[0].rpartition("\n")
    return line_break + indent if line_break and indent else " "
