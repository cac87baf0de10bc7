"""How a model writes tool calls, learnt by having its chat template write some."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvsplice.interventions.models.renderer import Message, calling
from rapidfuzz.distance import Postfix

_NAME, _NEXT, _PROSE, _ID = "zfirst", "zsecond", "Zprose", "callidnr"
_KEYS = ("zkeya", "zkeyb")
_VALUES: dict[bool, tuple[Any, Any]] = {True: ("zvaluea", "zvalueb"), False: (7310001, 7310002)}
_WORD = r"[\w.\-]+"


class Call(NamedTuple):
    name: str
    arguments: Any


@dataclass(frozen=True)
class _Ending:
    """Patterns for what follows a call: the reply's end, or the next call up to its name."""

    last: str
    more: str


@dataclass(frozen=True)
class _ValueSyntax:
    """Patterns around one argument's value: from its key to it, and from it to the next key or the call's end."""

    before: str
    between: str
    ending: _Ending


@dataclass(frozen=True)
class CallSyntax:
    """Patterns in which white space is free. Without `values`, the arguments are one JSON object."""

    opening: str
    """Up to the first call's name."""
    after_name: str
    ending: _Ending
    """Of the JSON object, or else of a call without arguments."""
    values: dict[bool, _ValueSyntax]
    """By whether the value is text."""
    closer: str
    """The text that ends a reply's last call."""

    def read(self, text: str, is_text: Callable[[str, str], bool]) -> tuple[str, list[Call]] | None:
        """The prose before the calls, and the calls. None if a call begins, and the rest does not keep to the syntax.

        `is_text` says whether a tool's argument is declared to be text.
        """
        if not (opened := re.search(self.opening, text)):
            return text, []
        calls: list[Call] = []
        position = opened.end()
        while position < len(text) or not calls:
            name = re.compile(_WORD).match(text, position)
            found = name and self._arguments(text, name.end(), name[0], is_text)
            if not (name and found):
                return None
            arguments, position = found
            calls.append(Call(name[0], arguments))
        return text[: opened.start()], calls

    def _arguments(
        self, text: str, start: int, name: str, is_text: Callable[[str, str], bool]
    ) -> tuple[Any, int] | None:
        """The arguments of the call whose name ends at `start`, and the position after it, if they parse."""
        if self.values and (ended := _ending(self.ending).match(text, start)):
            return {}, ended.end()
        if not (after_name := re.compile(self.after_name).match(text, start)):
            return None
        if not self.values:
            with suppress(ValueError, RecursionError):
                arguments, end = json.JSONDecoder().raw_decode(text, after_name.end())
                return (arguments, ended.end()) if (ended := _ending(self.ending).match(text, end)) else None
            return None
        arguments, position = {}, after_name.end()
        while key := re.compile(_WORD).match(text, position):
            if key[0] in arguments or not (found := next(self._values(text, key.end()), None)):
                break
            value_text, is_quoted, after = found
            arguments[key[0]] = value_text if is_quoted or is_text(name, key[0]) else _value(value_text)
            if after["ended"] is not None:
                return arguments, after.end()
            position = after.end()
        return None

    def _values(self, text: str, start: int) -> Iterator[tuple[str, bool, re.Match[str]]]:
        """Each way to read the value after a key: its text, whether it is marked as text, and what follows it."""
        marks_text = self.values[True] != self.values[False]
        next_key = rf"(?={_WORD}(?:{self.values[True].before}|{self.values[False].before}))"
        for as_text, syntax in self.values.items():
            if not (begun := re.compile(syntax.before).match(text, start)):
                continue
            ends = re.compile(f"(?P<ended>{_ending(syntax.ending).pattern})|{syntax.between}{next_key}")
            position = begun.end()
            while position <= len(text) and (after := ends.search(text, position)):
                value_text = text[begun.end() : after.start()]
                if as_text or all(value_text.count(pair[0]) == value_text.count(pair[1]) for pair in ("[]", "{}")):
                    yield value_text, as_text and marks_text, after
                position = after.start() + 1


def learn_call_syntax(write: Callable[[Message], str]) -> CallSyntax | None:
    """None if the template shows no calls, or not in a way that can be read back.

    `write` gives what the model would write for a reply, without any reasoning or its final stop token.
    """

    def written(arguments: Mapping[str, Any]) -> tuple[str, str]:
        return write(calling((_NAME, arguments))), write(calling((_NAME, arguments), (_NEXT, arguments)))

    def ending(texts: tuple[str, str], last_part: str) -> _Ending:
        final, more = (text.partition(last_part)[2] for text in texts)
        # A template that shows only one call a turn does not say what stands between two.
        return _Ending(
            _pattern(final), _pattern(more.partition(_NEXT)[0]) if _NEXT in more else _pattern(final + opening)
        )

    samples = {as_text: written(dict(zip(_KEYS, values, strict=True))) for as_text, values in _VALUES.items()}
    sample = samples[True][0]
    if not all(part in sample for part in (_NAME, *_KEYS, *_VALUES[True])):
        return None
    opening, _, rest = sample.partition(_NAME)
    after_prose = write(calling((_NAME, {}), content=_PROSE)).partition(_PROSE)[2]
    if _NAME in after_prose:
        opening = _common_end(opening, after_prose.partition(_NAME)[0])
    if not opening.strip():
        return None
    closer = _common_end(samples[True][0], samples[False][0]).strip()
    as_json = re.search(_pattern(json.dumps(dict(zip(_KEYS, _VALUES[True], strict=True)))), rest)
    if as_json:
        after_name = _pattern(rest[: as_json.start()])
        return CallSyntax(_pattern(opening), after_name, ending(samples[True], as_json[0].strip()), {}, closer)
    values = {}
    for as_text, (first, second) in _VALUES.items():
        before, _, after = samples[as_text][0].partition(_KEYS[0])[2].partition(str(first))
        # White space next to a value may be the value's own, so there it has to be the template's to the letter.
        values[as_text] = _ValueSyntax(
            _pattern(before, exact_end=True),
            _pattern(after.partition(_KEYS[1])[0]),
            ending(samples[as_text], str(second)),
        )
    after_name = _pattern(rest.partition(_KEYS[0])[0])
    return CallSyntax(_pattern(opening), after_name, ending(written({}), _NAME), values, closer)


def _common_end(one: str, other: str) -> str:
    return one[len(one) - Postfix.similarity(one, other) :]


def _pattern(text: str, *, exact_end: bool = False) -> str:
    """`text` with any white space between its words and signs, and any name or id in place of the samples'."""
    parts = (_WORD if part == _NAME or _ID in part else re.escape(part) for part in re.findall(r"\w+|\S", text))
    end = f"(?:{re.escape(text[len(text.rstrip()) :])})?" if exact_end else r"\s*+"
    return "".join(rf"\s*+{part}" for part in parts) + end


def _ending(ending: _Ending) -> re.Pattern[str]:
    return re.compile(rf"{ending.last}\Z|{ending.more}(?={_WORD})")


def _value(value_text: str) -> Any:
    """As JSON or as Python spells it, or else as it stands."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(value_text.strip()), allow_nan=False))
    return value_text
