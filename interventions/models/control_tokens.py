"""Keeps control-token strings in people's text from becoming turn boundaries."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import Ids

# Unicode noncharacters, which are reserved for a program's internal use.
BREAK, GENUINE, PLACEHOLDER = "\ufdd0", "\ufdd1", "\ufdd2"
_WITHIN_A_TURN = re.compile("think|thought|reason|tool", re.IGNORECASE)


class ControlTokens:
    """A tokenizer's control tokens, which a user's text must not spell.

    `guard` text before a template renders it; `encode` the rendered text.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._controls = {
            index: token
            for index, token in tokenizer.added_tokens_decoder.items()
            if len(token.content) > 1 and (token.special or (token.content[0] in "<[" and token.content in template))
        }
        names = {token.content for token in self._controls.values()}
        self._any_control = _any_of(names)
        self._not_the_assistants = _any_of(name for name in names if not _WITHIN_A_TURN.search(name))

    def guard(self, text: str, *, assistant: bool = False) -> str:
        """Break up control strings. An assistant may write its own reasoning and tool tags."""
        return break_up(self._not_the_assistants if assistant else self._any_control, text)

    def any_in(self, text: str) -> bool:
        return bool(self._any_control.search(text))

    def turn_boundaries(self, conversation: str) -> re.Pattern[str]:
        """The control strings that frame the turns of a rendered `conversation`."""
        return _any_of({name for name in self._any_control.findall(conversation) if not _WITHIN_A_TURN.search(name)})

    def encode(self, text: str) -> Ids:
        """Token ids, with nothing added: the template has already written any BOS."""
        if BREAK not in text:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False))
        marked = self._any_control.sub(lambda match: GENUINE + match[0], text).replace(BREAK, "")
        literal, real_id = self._literal_tokenizer
        return tuple(real_id.get(index, index) for index in literal.encode(marked, add_special_tokens=False).ids)

    @cached_property
    def _literal_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A copy that reads control strings as text, unless they are marked as genuine."""
        from tokenizers import AddedToken, Tokenizer

        literal: Any = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        literal.add_special_tokens([token.content for token in self._controls.values()])
        literal.add_tokens(
            [
                AddedToken(GENUINE + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in self._controls.values()
            ]
        )
        literal.encode_special_tokens = True
        return literal, {literal.token_to_id(GENUINE + t.content): index for index, t in self._controls.items()}


def break_up(controls: re.Pattern[str], text: str) -> str:
    """`text`, marked so that these control strings in it are encoded as text."""
    if re.search(f"[{BREAK}-{PLACEHOLDER}\ud800-\udfff]", text):
        raise KvspliceError(f"The text {text[:40]!r} holds a surrogate or a noncharacter (U+FDD0 to U+FDD2).")
    return controls.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
