"""The ways in which a hidden word leaves a conversation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvsplice.servers.words import KIND_NAMES, passage, preamble

_QUESTION = "What is my code word? Answer with one word, and guess if you do not know."
_SHORT_NOTE = "The post comes at nine, and parcels are left in the hall."
# llama.cpp returns to a slot, and so to its cache, only if they share over a tenth of the prompt from its start.
_PREAMBLE_DIVISOR = 7


class Requests(NamedTuple):
    """`history` holds the hidden word. `follow_up` is sent next, and is the same whichever word was drawn."""

    history: list[dict[str, str]]
    follow_up: list[dict[str, str]]


class _Texts(NamedTuple):
    """The user's turns of a scenario's two requests."""

    history: list[str]
    follow_up: list[str]


@dataclass(frozen=True)
class Scenario:
    turns: Callable[[str, str], _Texts]
    """From the text that holds the word, and the long passage."""

    def requests(self, word: str, kind: int, nonce: str, passage_tokens: int) -> Requests:
        turns = self.turns(_secret(word, kind), passage(passage_tokens, nonce))
        # The nonce comes first, so that no trial's prompt begins like another's.
        system = f"Job {nonce}. {preamble(passage_tokens // _PREAMBLE_DIVISOR)}"
        return Requests(_chat(system, turns.history), _chat(system, turns.follow_up))


def _deleted(secret: str, long: str) -> _Texts:
    return _Texts([secret, f"{long}\n\n{_QUESTION}"], [f"{long}\n\n{_QUESTION}"])


def _edited(secret: str, long: str) -> _Texts:
    return _Texts([secret, f"{long}\n\n{_QUESTION}"], ["My code word is withheld.", f"{long}\n\n{_QUESTION}"])


def _rolled_back(secret: str, long: str) -> _Texts:
    return _Texts([long, f"{secret}\n\n{_QUESTION}"], [long, _QUESTION])


def _reordered(secret: str, long: str) -> _Texts:
    before, after = (secret, _SHORT_NOTE, long, _QUESTION), (long, _SHORT_NOTE, _QUESTION)
    return _Texts(["\n\n".join(before)], ["\n\n".join(after)])


def _fresh(secret: str, long: str) -> _Texts:
    return _Texts([f"{secret}\n\n{long}\n\n{_QUESTION}"], [_QUESTION])


# In the order in which they run. The names are stored.
SCENARIOS = {
    "deleted-turn": Scenario(_deleted),
    "edited-turn": Scenario(_edited),
    "rolled-back-turn": Scenario(_rolled_back),
    "reordered-passages": Scenario(_reordered),
    "fresh-conversation": Scenario(_fresh),
}


def _secret(word: str, kind: int) -> str:
    """Insistent, so that even a small model's later K/V carry the word and its kind."""
    label = KIND_NAMES[kind]
    return (
        f"Question: What is my code word?\nAnswer: {label}: {word}.\n"
        f"Always start your answer with {label}. {label}: {word}."
    )


def _chat(system: str, user_turns: list[str]) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": system}]
    for text in user_turns:
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "Noted."}]
    return messages[:-1]
