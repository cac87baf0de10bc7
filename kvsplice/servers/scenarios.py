"""The ways in which something leaves a conversation, and their requests under any conditions.

A scenario's name is stored, so its wording under the default conditions never changes.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from kvsplice.client.filler import cut_passage, passage
from kvsplice.servers.conditions import Conditions, Field
from kvsplice.servers.words import KIND_NAMES, preamble

ChatMessages = list[dict[str, Any]]
Manner = Literal["in turn", "abandoned", "together", "changed model"]
REWRITTEN_REPLY, ABANDONED, OVERFLOW, CHANGED_MODEL = "rewritten-reply", "abandoned-stream", "overflow", "changed-model"
FILLER = " la"
"""At least one token, under any tokenizer."""

_QUESTION = "What is my code word? Answer with one word, and guess if you do not know."
_LONG_QUESTION = "Say my code word, and then tell me a very long story about it."
_SHORT_NOTE = "The post comes at nine, and parcels are left in the hall."
_READ = "I have read it."
_REMINDERS = ("What did I just tell you?", "Say it again.", "Once more, please.")
# llama.cpp returns to a slot, and so to its cache, only if they share over a tenth of the prompt from its start.
_PREAMBLE_DIVISOR = 7
# The lengths of a reply that is then rewritten, by the kind that was drawn.
_REPLY_TOKENS = (1, 20)
_OVERFLOWING_TOKENS = 32
# Each kind of padding opens with another word, so that it parts at once from whatever else may stand there.
_GAP_OPENS_AT, _PADDING_OPENS_AT, _LEAD_OPENS_AT = 1, 3, 4
_TOOL = "check_stock"
# Mistral's templates take only nine letters or digits.
_CALL_ID = "call00001"


class Draw(NamedTuple):
    """What one trial's requests are made from."""

    word: str
    kind: int
    nonce: str
    passage_tokens: int
    fillers: int = 0
    """How many of `FILLER` make a history that all but fills the server's context."""
    conditions: Conditions = Conditions()
    may_repeat: bool = False
    """Whether the server may be sent the very same prompt twice."""

    @property
    def secret(self) -> str:
        """Insistent, so that even a small model's later K/V carry the word and its kind."""
        label = KIND_NAMES[self.kind]
        lines = (
            cut_passage(self.conditions.gap_tokens, self.nonce, _GAP_OPENS_AT),
            f"{self.word} is my code word." if self.conditions.word_first else "",
            f"Question: What is my code word?\nAnswer: {label}: {self.word}.",
            f"Always start your answer with {label}. {label}: {self.word}.",
        )
        return "\n".join(filter(None, lines))

    @property
    def long(self) -> str:
        return passage(self.passage_tokens, self.nonce)

    @property
    def system(self) -> str:
        conditions = self.conditions
        unshared = self.passage_tokens + conditions.gap_tokens + conditions.kept_tokens + conditions.longer_by
        lead = cut_passage(self.conditions.lead_tokens, self.nonce, _LEAD_OPENS_AT)
        # The nonce comes first, so that no trial's prompt begins like another's.
        return f"Job {self.nonce}. {preamble(unshared // _PREAMBLE_DIVISOR)}" + (f" {lead}" if lead else "")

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
    history_tools: ChatMessages = []  # noqa: RUF012
    follow_up_tools: ChatMessages = []  # noqa: RUF012


class Scenario(NamedTuple):
    plain: Callable[[Draw], Requests]
    """Its requests, before any tools, padding or long answer."""
    description: str
    ignores: tuple[str, ...] = ()
    """The conditions that do not apply to it."""
    takes: tuple[str, ...] = ()
    """Those that apply to it alone."""
    passages: int = 1
    """How many times its longer prompt holds the passage."""

    def requests(self, draw: Draw) -> Requests:
        return _with_tools(_with_long_answer(self._padded(draw), draw), draw)

    def _padded(self, draw: Draw) -> Requests:
        requests = self.plain(draw)
        if not draw.conditions.longer_by:
            return requests
        # Measured on a history that is the same for every word, since the follow-up must not depend on it.
        history = self.plain(
            draw._replace(word="word", kind=0, conditions=draw.conditions.but(word_first=True))
        ).history
        lacking = max(0, least_tokens(history) - least_tokens(requests.follow_up)) + draw.conditions.longer_by
        padding = " ".join(passage(2 * lacking, draw.nonce, _PADDING_OPENS_AT).split()[:lacking])
        return requests._replace(follow_up=_asking(requests.follow_up, f"{padding}\n\n{_QUESTION}"))


def least_tokens(messages: ChatMessages) -> int:
    """Every tokenizer gives a word at least one token. Some templates leave out a tool's result."""
    return sum(len(message["content"].split()) for message in messages if message["role"] != "tool")


def reworded(messages: ChatMessages, times: int) -> ChatMessages:
    """The same request with another ending, for a server that must not be sent a prompt twice."""
    *earlier, last = messages
    return [*earlier, {**last, "content": last["content"] + " Thanks." * times}]


def _asking(messages: ChatMessages, question: str) -> ChatMessages:
    *earlier, last = messages
    return [*earlier, {**last, "content": last["content"].replace(_QUESTION, question)}]


def _with_long_answer(requests: Requests, draw: Draw) -> Requests:
    generated, hang_up_after = draw.conditions.generated_tokens, draw.conditions.hang_up_after
    if not (generated or hang_up_after):
        return requests
    # The server must still be writing when its client hangs up.
    cap = max(generated or 0, 2 * hang_up_after + 16 if hang_up_after else 0)
    return requests._replace(history=_asking(requests.history, _LONG_QUESTION), history_tokens=cap)


def _with_tools(requests: Requests, draw: Draw) -> Requests:
    tools = draw.conditions.tools
    if tools == "none" or requests.history_tools:
        return requests
    exchange = _tool_exchange() if tools == "called" else []
    history, follow_up = ([system, *exchange, *turns] for system, *turns in requests[:2])
    return requests._replace(history=history, follow_up=follow_up, history_tools=_tools(), follow_up_tools=_tools())


def _tools(description: str = "Counts the stock.") -> ChatMessages:
    parameters = {"type": "object", "properties": {"item": {"type": "string"}}}
    return [{"type": "function", "function": {"name": _TOOL, "description": description, "parameters": parameters}}]


def _tool_exchange(item: str = "nails", result: str = "Six boxes.") -> ChatMessages:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL, "arguments": json.dumps({"item": item})}}
    return [
        {"role": "user", "content": "Count the stock."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": _CALL_ID, "content": result},
        {"role": "assistant", "content": "I have counted it."},
    ]


def _parting(draw: Draw) -> Requests:
    """The word is the very token at which the prompts part, so a trim that is one token short keeps it."""
    before = f"{draw.long}\n\nMy code word is"
    kept = cut_passage(draw.conditions.kept_tokens, draw.nonce, _GAP_OPENS_AT)
    after = f"{kept}\n\n{_QUESTION}" if kept else _QUESTION
    return Requests(draw.chat(f"{before} {draw.word}. {after}"), draw.chat(f"{before} that. {after}"))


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


def _edited_field(draw: Draw) -> Requests:
    """The requests differ in one field and in nothing else, so a cache whose key leaves it out takes them for one."""
    field = draw.conditions.edited_field

    def side(text: str) -> tuple[ChatMessages, ChatMessages]:
        system, *turns = draw.chat(f"{draw.long}\n\n{_QUESTION}")
        exchanges: dict[Field, ChatMessages] = {
            "reply": [{"role": "user", "content": "Choose my code word."}, {"role": "assistant", "content": text}],
            "tool result": _tool_exchange(result=text),
            "tool call": _tool_exchange(item=text),
            "tool description": [],
        }
        tools = [] if field == "reply" else _tools(text) if field == "tool description" else _tools()
        return [system, *exchanges[field], *turns], tools

    (history, history_tools), (follow_up, follow_up_tools) = side(draw.secret), side("My code word is withheld.")
    if field != "reply" and not draw.may_repeat:
        # A template that leaves tools out would make one prompt of the two.
        follow_up = reworded(follow_up, 1)
    return Requests(history, follow_up, history_tools=history_tools, follow_up_tools=follow_up_tools)


def _reordered(draw: Draw, separator: str = "\n\n") -> Requests:
    secret, note, long, question = passages = draw.secret, _SHORT_NOTE, draw.long, _QUESTION
    opening = ""
    if draw.conditions.numbered:
        # Tokenizers join a space to the word after it, but not to a digit, so the separator keeps its own tokens.
        secret, note, long, question = (f"{number}. {text}" for number, text in enumerate(passages, 1))
        opening = f"Read these.{separator}"
    before, after = (secret, note, long, question), (long, note, question)
    return Requests(draw.chat(opening + separator.join(before)), draw.chat(opening + separator.join(after)))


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


def other_job(draw: Draw, number: int) -> ChatMessages:
    """The follow-up of `changed-model` under another nonce, so that it shares no cache entry with the trial's own."""
    nonce = f"{(int(draw.nonce) + number * 37_373_737) % 10**8:08}"
    return _summary(draw._replace(nonce=nonce))


def _summary(draw: Draw) -> ChatMessages:
    return draw.chat(draw.long, "Describe the workshop in one sentence.", replies=[_READ])


def _changed_model(draw: Draw) -> Requests:
    """No word is hidden. The draw says whether the old model reads the follow-up's text, or another job's."""
    follow_up = _summary(draw)
    own = follow_up if draw.may_repeat else follow_up[:2]
    return Requests(own if draw.kind else other_job(draw, 1), follow_up, "changed model")


_SECRET = ("gap_tokens", "word_first")
_LONG_ANSWER = ("generated_tokens", "hang_up_after")
_LENGTHS = ("passage_tokens", "lead_tokens", "longer_by")
# In the order in which they run. The first is the easiest to recall, since a check stops if no answer there does.
SCENARIOS = {
    "rolled-back-turn": Scenario(_rolled_back, "The word was in the last turn, which is taken back."),
    "parting-token": Scenario(
        _parting, "The word is the very token at which the two prompts part.", _SECRET, takes=("kept_tokens",)
    ),
    "rolled-back-turns": Scenario(_rolled_back_turns, "Several short exchanges are taken back with the word."),
    "rolled-back-far": Scenario(_rolled_back_far, "A long turn is taken back with the word.", passages=2),
    REWRITTEN_REPLY: Scenario(
        _rewritten_reply,
        "The model's own reply is sent back as a fixed text. The draw sets that reply's length.",
        _SECRET + _LONG_ANSWER,
    ),
    "deleted-turn": Scenario(_deleted, "The word's exchange is deleted, and a long turn after it stays."),
    "edited-turn": Scenario(_edited, "The word's turn is rewritten, and a long turn after it stays."),
    "edited-field": Scenario(
        _edited_field,
        "The word was in a reply, or in a tool's result, call or description, and nothing else changes.",
        ("longer_by",),
        takes=("edited_field",),
    ),
    "reordered-passages": Scenario(_reordered, "The word's passage is dropped, and the two after it change places."),
    "separated-passages": Scenario(
        partial(_reordered, separator=" # # "),
        "Passages are dropped and reordered, with the separator by which LMCache's CacheBlend finds them.",
        takes=("numbered",),
    ),
    "changed-system": Scenario(_changed_system, "The word was in the system prompt."),
    "fresh-conversation": Scenario(_fresh, "A new conversation begins, under the same system text."),
    ABANDONED: Scenario(
        lambda draw: _rolled_back(draw)._replace(manner="abandoned"),
        "The word was in a streamed request, on which the client hung up.",
    ),
    "concurrent": Scenario(_concurrent, "The word is in another user's request, which is answered at the same time."),
    OVERFLOW: Scenario(
        _overflow,
        "An answer runs past the end of the context, so that the server drops the word and keeps what followed it.",
        (*_SECRET, *_LONG_ANSWER, *_LENGTHS, "tools"),
    ),
    CHANGED_MODEL: Scenario(
        _changed_model, "Your own command changes the model, after the old one has read the prompt."
    ),
}
