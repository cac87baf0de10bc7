"""The words that a trial hides, and the text that surrounds them."""

from __future__ import annotations

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from kvsplice.client.filler import repeated_to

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


def draw_word(used: Sequence[str], trials: int, *, paired: bool = False) -> tuple[str, Literal[0, 1]]:
    """The next word and its kind, such that a series' words come in random order and half are of each kind.

    If they are `paired`, each two trials have one of each kind. Every such order of the words is equally likely, which
    is all that the permutation tests assume.
    """
    quotas = (trials // 2, trials - trials // 2)
    left = [quota - sum(word in words for word in used) for quota, words in zip(quotas, KINDS, strict=True)]
    kind: Literal[0, 1]
    if paired and len(used) % 2:
        kind = 1 if used[-1] in KINDS[0] else 0
    else:
        kind = 0 if _RANDOM.randrange(sum(left)) < left[0] else 1
    copies = math.ceil(quotas[kind] / len(KINDS[kind]))
    urn = Counter(KINDS[kind] * copies) - Counter(used)
    return _RANDOM.choice(list(urn.elements())), kind


def preamble(tokens: int) -> str:
    """System text of at least `tokens` tokens."""
    return repeated_to(tokens, _INSTRUCTIONS)


def named(text: str, words: Iterable[str]) -> set[str]:
    """Those of `words` that stand in `text`, in any case."""
    present = set(re.findall("[a-z]+", text.lower()))
    return {word for word in words if word.lower() in present}
