"""Judges an answer against the reference answer and the expected ones. A flip is harmless only where that is shown."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kvsplice.beds.core.classify import undressed
from kvsplice.interventions.models.call_syntax import Call
from kvsplice.interventions.models.replies import Said
from kvsplice.transcripts.history import THOUGHTS
from kvsplice.transcripts.messages import Function

Harm = Literal["harmful", "harmless", "unknown"]

_FENCE = re.compile(r"```[^\s`]*\n(.*)```", re.DOTALL)
_PAIRS = ("**", "__", "``", '""', "''", "“”", "‘’", "«»", "「」")

_DASHES = str.maketrans("−–‐", "---")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_NUMBER = re.compile(r"[-+]?[$€£¥]?\d+(\.\d+)?")
# What makes a number part of another: a sign, a decimal point, a fraction, a time, a range or a date.
_NUMBER_BEFORE = re.compile(r"(?:(?<!\w)[-.][$€£¥]?|\d[-.,:/⁄])\Z")
_NUMBER_AFTER = re.compile(r"[-.,:/⁄]\d")
# In these scripts a word's neighbours, or its endings, stand right against it.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# As an English word, "A" or "I" leads on to another word. As a label, it ends a phrase or is said to be something.
_AS_A_LABEL = r"(?<![\w'’]){}(?![\w'’+#]|-\w)(?! +(?!is\b|was\b|and\b|or\b|because\b)\w)"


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


def mentions(text: str, expected: str) -> bool:
    """Case, quotes, Markdown and thousands separators do not count."""
    wanted, folded = _fold(expected), _fold(text)
    if wanted in ("a", "i"):
        return folded == wanted or bool(re.search(_AS_A_LABEL.format(wanted.upper()), text.replace("_", " ")))
    return any(_stands_alone(folded, *match.span()) for match in re.finditer(_pattern(wanted), folded))


def _fold(text: str) -> str:
    return _THOUSANDS.sub("", undressed(text.translate(_DASHES)))


def _pattern(wanted: str) -> str:
    """A number may gain trailing zeros, as a price does. It may not lose them: version 3.10 is not 3.1."""
    if not _NUMBER.fullmatch(wanted):
        return re.escape(wanted)
    wanted = wanted.removesuffix(".0")
    return re.escape(wanted) + ("0*" if "." in wanted else r"(?:\.0{1,2}(?!\d))?")


def _stands_alone(text: str, start: int, end: int) -> bool:
    if start == end:
        return False
    before, first, last, after = text[max(0, start - 3) : start], text[start], text[end - 1], text[end : end + 2]
    if _joins(before[-1:], first) or _joins(last, after[:1]):
        return False
    if (first.isdigit() and _NUMBER_BEFORE.search(before)) or (last.isdigit() and _NUMBER_AFTER.match(after)):
        return False
    if first == "-" and before[-1:].isalnum() and not _is_unspaced(before[-1]):
        return False
    return not (last.isalpha() and after.startswith(("+", "#")))


def _joins(left: str, right: str) -> bool:
    """Whether two characters side by side belong to one word."""
    return all(
        character and unicodedata.category(character)[0] in "LMN" and not _is_unspaced(character)
        for character in (left, right)
    )


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)
