"""Dull text of a given length, to send to a server."""

from __future__ import annotations

import random
from collections.abc import Iterable
from itertools import cycle

_RANDOM = random.SystemRandom()
_SENTENCES = (
    "The workshop opens at eight and closes when the last job is done.",
    "Tools go back on the wall above the long bench.",
    "The blue cabinet holds screws, nails and spare hinges.",
    "Wet paint is left to dry in the room at the back.",
    "Orders for timber are placed on the first day of each month.",
    "A van comes twice a week to collect finished chairs and tables.",
    "The saw must be unplugged before its blade is changed.",
    "Dust is swept up at noon and again in the evening.",
    "Visitors sign the book by the door and wear a badge.",
    "Glue keeps best on the low shelf, away from the heater.",
    "The roof was mended last spring and has stayed dry since.",
    "Each job has a card that lists its parts and its price.",
    "Short ends of wood are saved in a box for small repairs.",
    "The kettle may be used by anyone who fills it again.",
    "New staff spend a week watching before they use a machine.",
    "Bills are paid on the day that they arrive.",
    "The yard gate is kept shut while the van is being loaded.",
    "A broken tool is marked with red tape and set aside.",
    "Drawings are stored flat in the wide drawers under the window.",
    "The lights over the stairs turn off after ten minutes.",
    "Brushes are washed in the deep sink and hung up to dry.",
    "Whoever leaves last checks the windows and locks the door.",
)


def new_nonce() -> str:
    return f"{_RANDOM.randrange(10**8):08}"


def passage(tokens: int, nonce: str, first_sentence: int = 0) -> str:
    """Dull text of at least `tokens` tokens, since tokenizers give each word and each full stop one or more.

    The nonce recurs, so that a cache which finds chunks by their content cannot serve another trial's.
    """
    sentences = (*_SENTENCES[:6], f"The stock list is number {nonce}.", *_SENTENCES[6:])
    return repeated_to(tokens, sentences[first_sentence:] + sentences[:first_sentence])


def cut_passage(tokens: int, nonce: str, first_sentence: int = 0) -> str:
    """A passage that may end in the middle of a sentence, so that it can have any length."""
    return " ".join(passage(tokens, nonce, first_sentence).split()[:tokens])


def repeated_to(tokens: int, source: Iterable[str]) -> str:
    """The sentences of `source`, over and over, until they have at least `tokens` tokens."""
    sentences, endless = [], cycle(source)
    while tokens > 0:
        sentences.append(next(endless))
        tokens -= len(sentences[-1].split()) + 1
    return " ".join(sentences)
