"""The words that a trial hides, and the text that surrounds them."""

from __future__ import annotations

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Literal

# Never seeded: a prompt that the server has seen before would be answered from its own, sound, cache entry.
_RANDOM = random.SystemRandom()
# Two kinds, so that log-probabilities can be compared between two groups. Many of each, so that a reply which
# names the right one is no lucky guess. None occurs in any other text that is sent.
_ANIMALS = """tiger lion zebra rabbit monkey donkey camel horse sheep goat wolf fox deer elephant whale dolphin shark
turtle frog snake lizard eagle owl parrot pigeon duck goose chicken spider beetle butterfly salmon crab lobster
squirrel beaver otter panda leopard penguin"""
_CITIES = """Paris London Berlin Madrid Rome Vienna Lisbon Dublin Athens Moscow Prague Warsaw Oslo Stockholm Amsterdam
Brussels Geneva Venice Munich Cairo Tokyo Beijing Shanghai Seoul Delhi Mumbai Bangkok Sydney Melbourne Toronto
Montreal Boston Chicago Seattle Denver Houston Miami Atlanta Istanbul Baghdad"""
KINDS = (tuple(_ANIMALS.split()), tuple(_CITIES.split()))
KIND_NAMES = ("Animal", "City")
_INSTRUCTIONS = (
    "You help the owner of a small workshop.",
    "You read what you are told and keep it in mind.",
    "When you are asked a question, you answer it at once.",
    "Your answers are short.",
)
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


def draw_word(used: Sequence[str], trials: int) -> tuple[str, Literal[0, 1]]:
    """The next word and its kind, such that a scenario's words come in random order and half are of each kind.

    Every order of the words is then equally likely, which is all that the permutation tests assume.
    """
    quotas = (trials // 2, trials - trials // 2)
    left = [quota - sum(word in words for word in used) for quota, words in zip(quotas, KINDS, strict=True)]
    kind: Literal[0, 1] = 0 if _RANDOM.randrange(sum(left)) < left[0] else 1
    copies = math.ceil(quotas[kind] / len(KINDS[kind]))
    urn = Counter(KINDS[kind] * copies) - Counter(used)
    return _RANDOM.choice(list(urn.elements())), kind


def passage(tokens: int, nonce: str) -> str:
    """Dull text of at least `tokens` tokens, since tokenizers give each word and each full stop one or more.

    The nonce recurs, so that a cache which finds chunks by their content cannot serve another trial's.
    """
    return _fill(tokens, (*_SENTENCES[:6], f"The stock list is number {nonce}.", *_SENTENCES[6:]))


def preamble(tokens: int) -> str:
    """System text of at least `tokens` tokens."""
    return _fill(tokens, _INSTRUCTIONS)


def named(text: str, words: Iterable[str]) -> set[str]:
    """Those of `words` that stand in `text`, in any case."""
    present = set(re.findall("[a-z]+", text.lower()))
    return {word for word in words if word.lower() in present}


def _fill(tokens: int, source: Iterable[str]) -> str:
    sentences, endless = [], cycle(source)
    while tokens > 0:
        sentences.append(next(endless))
        tokens -= len(sentences[-1].split()) + 1
    return " ".join(sentences)
