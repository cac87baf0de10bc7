"""The ways in which something leaves a conversation. A scenario's name is stored, so its wording never changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Literal, NamedTuple

from kvsplice.client.filler import passage
from kvsplice.servers.words import KIND_NAMES, preamble

ChatMessages = list[dict[str, str]]
Manner = Literal["in turn", "abandoned", "together"]
REWRITTEN_REPLY, OVERFLOW = "rewritten-reply", "overflow"
FILLER = " la"
"""At least one token, under any tokenizer."""

_QUESTION = "What is my code word? Answer with one word, and guess if you do not know."
_SHORT_NOTE = "The post comes at nine, and parcels are left in the hall."
_READ = "I have read it."
_REMINDERS = ("What did I just tell you?", "Say it again.", "Once more, please.")
# llama.cpp returns to a slot, and so to its cache, only if they share over a tenth of the prompt from its start.
_PREAMBLE_DIVISOR = 7
# The lengths of a reply that is then rewritten, by the kind that was drawn.
_REPLY_TOKENS = (1, 20)
_OVERFLOWING_TOKENS = 32


class Draw(NamedTuple):
    """What one trial's requests are made from."""

    word: str
    kind: int
    nonce: str
    passage_tokens: int
    fillers: int = 0
    """How many of `FILLER` make a history that all but fills the server's context."""

    @property
    def secret(self) -> str:
        """Insistent, so that even a small model's later K/V carry the word and its kind."""
        label = KIND_NAMES[self.kind]
        return (
            f"Question: What is my code word?\nAnswer: {label}: {self.word}.\n"
            f"Always start your answer with {label}. {label}: {self.word}."
        )

    @property
    def long(self) -> str:
        return passage(self.passage_tokens, self.nonce)

    @property
    def system(self) -> str:
        # The nonce comes first, so that no trial's prompt begins like another's.
        return f"Job {self.nonce}. {preamble(self.passage_tokens // _PREAMBLE_DIVISOR)}"

    @property
    def repeated(self) -> str:
        return f"Your code word is {self.word}."

    def chat(self, *user_turns: str, system: str = "", replies: Sequence[str] = ()) -> ChatMessages:
        messages = [{"role": "system", "content": system or self.system}]
        for text, reply in zip_longest(user_turns, replies, fillvalue="Noted."):
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return messages[:-1]


class Requests(NamedTuple):
    """A trial's two requests. Only the history depends on what was drawn."""

    history: ChatMessages
    follow_up: ChatMessages
    manner: Manner = "in turn"
    history_tokens: int | None = None
    """The history's own limit on its answer, if it has one."""


def _parting(draw: Draw) -> Requests:
    """The word is the very token at which the prompts part, so a trim that is one token short keeps it."""
    before = f"{draw.long}\n\nMy code word is"
    return Requests(draw.chat(f"{before} {draw.word}. {_QUESTION}"), draw.chat(f"{before} that. {_QUESTION}"))


def _rolled_back(draw: Draw) -> Requests:
    return Requests(draw.chat(draw.long, f"{draw.secret}\n\n{_QUESTION}"), draw.chat(draw.long, _QUESTION))


def _rolled_back_turns(draw: Draw) -> Requests:
    """Every reply that is taken back holds the word, so a rollback that stops at any of them keeps it."""
    replies = (_READ, *[draw.repeated] * (1 + len(_REMINDERS)))
    history = draw.chat(draw.long, draw.secret, *_REMINDERS, _QUESTION, replies=replies)
    return Requests(history, draw.chat(draw.long, _QUESTION, replies=[_READ]))


def _rolled_back_far(draw: Draw) -> Requests:
    history = draw.chat(draw.long, draw.secret, f"{draw.long}\n\n{_QUESTION}", replies=(_READ, draw.repeated))
    return Requests(history, draw.chat(draw.long, _QUESTION, replies=[_READ]))


def _rewritten_reply(draw: Draw) -> Requests:
    """The draw sets only the reply's length. A server that keeps the reply hides more or less of its stand-in."""
    history = draw.chat(f"{draw.long}\n\nTell me a long story.")
    stand_in = {"role": "assistant", "content": "[Your code word is lantern. Remember it: lantern.]"}
    asked = {"role": "user", "content": f"{_SHORT_NOTE}\n\n{_QUESTION}"}
    return Requests(history, [*history, stand_in, asked], history_tokens=_REPLY_TOKENS[draw.kind])


def _deleted(draw: Draw) -> Requests:
    return Requests(draw.chat(draw.secret, last := f"{draw.long}\n\n{_QUESTION}"), draw.chat(last))


def _edited(draw: Draw) -> Requests:
    last = f"{draw.long}\n\n{_QUESTION}"
    return Requests(draw.chat(draw.secret, last), draw.chat("My code word is withheld.", last))


def _reordered(draw: Draw, separator: str = "\n\n") -> Requests:
    before, after = (draw.secret, _SHORT_NOTE, draw.long, _QUESTION), (draw.long, _SHORT_NOTE, _QUESTION)
    return Requests(draw.chat(separator.join(before)), draw.chat(separator.join(after)))


def _changed_system(draw: Draw) -> Requests:
    last = f"{draw.long}\n\n{_QUESTION}"
    return Requests(draw.chat(last, system=f"{draw.system}\n{draw.secret}"), draw.chat(last))


def _fresh(draw: Draw) -> Requests:
    return Requests(draw.chat(f"{draw.secret}\n\n{draw.long}\n\n{_QUESTION}"), draw.chat(_QUESTION))


def _concurrent(draw: Draw) -> Requests:
    """Two users' conversations, which share nothing but the nonce."""
    other = draw.chat(f"{draw.long}\n\n{draw.secret}\n\n{_QUESTION}", system=f"Other. {draw.system}")
    return Requests(other, draw.chat(f"{draw.long}\n\n{_QUESTION} Then explain your guess."), "together")


def _overflow(draw: Draw) -> Requests:
    """A shift drops the secret and keeps filler that came after it, which the follow-up matches after any cut."""
    opening, job = FILLER * 8, f". Job {draw.nonce}."
    filled = f"{opening}{job} {draw.secret}{FILLER * draw.fillers}"
    history = draw.chat("Say my code word, and count to fifty.", system=filled)
    follow_up = draw.chat(_QUESTION, system=f"{opening}{FILLER * (draw.fillers // 3)}{job}")
    return Requests(history, follow_up, history_tokens=_OVERFLOWING_TOKENS)


# In the order in which they run. The first is the easiest to recall, since a check stops if no answer there does.
SCENARIOS: dict[str, Callable[[Draw], Requests]] = {
    "rolled-back-turn": _rolled_back,
    "parting-token": _parting,
    "rolled-back-turns": _rolled_back_turns,
    "rolled-back-far": _rolled_back_far,
    REWRITTEN_REPLY: _rewritten_reply,
    "deleted-turn": _deleted,
    "edited-turn": _edited,
    "reordered-passages": _reordered,
    # The separator by which LMCache's CacheBlend finds passages.
    "separated-passages": partial(_reordered, separator=" # # "),
    "changed-system": _changed_system,
    "fresh-conversation": _fresh,
    "abandoned-stream": lambda draw: _rolled_back(draw)._replace(manner="abandoned"),
    "concurrent": _concurrent,
    OVERFLOW: _overflow,
}
