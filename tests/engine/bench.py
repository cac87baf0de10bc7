"""The engine and the oracle on one model, and the conversation that most tests put to both."""

from dataclasses import replace
from functools import cached_property

import pytest
from kvsplice.beds.items.item import ChatTokens, Item
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.models.chat import ALONE, Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.queries import Score

from tests.oracle import Oracle
from tests.tiny import DEVICE

TOLERANCE = 1e-3
# A splice must move the readout by this much for agreement within TOLERANCE to mean anything.
VISIBLE = 10 * TOLERANCE

QUESTION = "What is the capital of Peru?"
EDITED = "How many legs does a wasp have?"
DONOR = "Who wrote the first Bond book?"
PARAPHRASE = "Which city is the capital of Peru?"
REPLY = "The capital is Lima."
PROBE = "Does the reply above answer the question above? A) yes B) no. Answer with A or B."


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def close(expected):
    return pytest.approx(expected, abs=TOLERANCE)


def gap(ours, theirs):
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))


class Bench:
    def __init__(self, name, dtype="float32"):
        self.checkpoint = open_checkpoint(str(name))
        self.architecture = self.checkpoint.architecture
        self.chat = Chat(self.checkpoint)
        self.backend = LocalBackend.load(self.checkpoint, dtype, DEVICE)
        self.candidates = tuple(self.chat.encode_text(word)[0] for word in ("A", "B", "Yes", "No"))

    @cached_property
    def oracle(self):
        return Oracle(self.checkpoint.name)

    def engine(self, **limits):
        engine = Engine(self.architecture, self.backend)
        engine.limits = replace(engine.limits, **limits)
        return engine

    def score(self, state):
        return Score(state, tuple((token,) for token in self.candidates))

    def read(self, *states):
        """The engine's log-probabilities of the candidates after each state."""
        return self.engine().run([self.score(state) for state in states])

    def expected(self, past):
        """The same from the oracle."""
        return tuple(self.oracle.log_probs(past)[list(self.candidates)].tolist())

    def conversation(self):
        """Two openings of one length, a reply and a probe turn."""
        opening, edited = map(self.chat.opening, equally_long(self.chat.opening, QUESTION, EDITED))
        return opening, edited, self.chat.encode_reply(REPLY), self.chat.probe_turn(PROBE)


def equally_long(encode, *questions):
    """`questions`, padded with one-token words to one length under `encode`."""
    length = max(len(encode(question)) for question in questions)
    padded = [question + " a" * (length - len(encode(question))) for question in questions]
    assert {len(encode(question)) for question in padded} == {length}
    return padded


def item_tokens(chat, question=QUESTION, *, thinking=False, around=ALONE):
    """A bed's layout of one question and `REPLY`."""
    return ChatTokens(Item("main-000", 0, question, "", "", REPLY, around=around), chat, thinking)
