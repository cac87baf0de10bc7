"""How far one series' answers depend on the hidden word, in their text and in their log-probabilities.

On a sound server they cannot, and the words come in random order. So every reordering of the words is as likely to
fit the answers as the true one, whatever the model, its rounding or its batching. Both tests permute them. Where
trials are `paired`, with one word of each kind, so is every reordering.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein
from scipy.special import stdtrit

from kvsplice.servers.rows import Answer, LogProbs, Trial
from kvsplice.servers.words import named
from kvsplice.stats.rates import exact_bounds

# Which of a trial's answers, the text generated so far, and a candidate for the next token.
Column = tuple[int, str, str]

_ROUNDING = 1e-9

Orders = NDArray[np.intp]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Shuffle = Callable[[int], Orders]
"""Gives that many random orders, as [batch, trials]."""
PERMUTATIONS = 99_999
# A server with several slots may answer from a conversation that ended a few trials ago.
LAGS = range(5)
_FIRST_BATCH, _LARGEST_BATCH_CELLS = 200, 2**20
# Once this many orders fit as well, p cannot end under .0005, and more of them would only refine it.
_ENOUGH_MATCHES = 50
_TIE = 1e-9


@dataclass(frozen=True)
class Leaks:
    """Answers that name a word which their prompt does not hold."""

    count: int
    n: int
    rate: float
    lo: float
    hi: float
    """With `lo`, the rate's exact 95% interval."""
    lag: int
    """0 for a trial's own word. More only where a word from that many trials before leaks, beyond chance."""
    p: float


@dataclass(frozen=True)
class Shift:
    """The clearest change in a token's log-probability, in nats, when a city is hidden in place of an animal."""

    after: str
    """The answer's text before the token."""
    token: str
    nats: float
    lo: float
    hi: float
    """With `lo`, a 95% t interval that holds for all the tokens compared at once."""
    largest_plausible: float
    """The furthest from zero that any compared token's interval reaches."""
    tokens: int
    """How many were compared: those among the likeliest in every answer that got as far."""


@dataclass(frozen=True)
class LogProbEffect:
    p: float
    shift: Shift | None
    """None if no token is among the likeliest in every answer."""


def words_named(trials: Sequence[Trial]) -> Flags:
    """[trials, words]: whether any of a trial's answers names a trial's word. Only words that were sent are sought."""
    words = [trial.word for trial in trials]
    found = (named(all_text(trial), set(words)) for trial in trials)
    return np.array([[word in answer for word in words] for answer in found])


def all_text(trial: Trial) -> str:
    return "\n".join(answer.text for answer in trial.answers)


def kinds_of(trials: Sequence[Trial]) -> Flags:
    return np.array([trial.kind == 1 for trial in trials])


def leaks(trials: Sequence[Trial], level: float, rng: np.random.Generator, *, paired: bool = False) -> Leaks:
    names = words_named(trials)
    p = text_p(names, shuffle(kinds_of(trials), rng, paired=paired))
    counts = leak_counts(names, np.arange(len(names))[None])[:, 0]
    lag = int(counts.argmax()) if p <= level else 0
    count, n = int(counts[lag]), len(names) - lag
    return Leaks(count, n, count / n, *exact_bounds(count, n), lag, p)


def pooled_leaks(several: Sequence[Sequence[Trial]], rng: np.random.Generator) -> Leaks:
    """Over several paired series, in each of which a leak may be too rare to show."""
    names = [words_named(trials) for trials in several]
    shuffles = [shuffle(kinds_of(trials), rng, paired=True) for trials in several]
    count, n = sum(int(own.trace()) for own in names), sum(map(len, several))

    def by_chance(batch: int) -> Floats:
        counts = (
            own[np.arange(len(own)), orders(batch)].sum(axis=1) for own, orders in zip(names, shuffles, strict=True)
        )
        return sum(counts, np.zeros(batch))

    return Leaks(count, n, count / n, *exact_bounds(count, n), 0, p_value(count, by_chance, len(names[0])))


def log_prob_effect(
    trials: Sequence[Trial], level: float, rng: np.random.Generator, *, paired: bool = False
) -> LogProbEffect | None:
    """None where log-probabilities are missing or constant, or too few for any outcome to reach `level`."""
    size = 2 if paired else 1
    groups = [trials[start : start + size] for start in range(0, len(trials), size)]
    trials = [trial for group in groups if all(any(own.log_probs) for own in group) for trial in group]
    kinds = kinds_of(trials)
    orders = 2 ** (len(kinds) // 2) if paired else math.comb(len(kinds), int(kinds.sum()))
    if 2 / orders > level / 2:
        return None
    columns, values, censored = _log_prob_table(trials, paired=paired)
    if not columns:
        return None
    whole = [column for column, is_censored in zip(columns, censored, strict=True) if not is_censored]
    shift = _clearest_shift(whole, values[:, ~censored], kinds, paired=paired)
    return LogProbEffect(log_prob_p(values, kinds, rng, paired=paired), shift)


def wording_p(
    texts: Sequence[str], trials: Sequence[Trial], rng: np.random.Generator, *, paired: bool = False
) -> float:
    """Whether the texts depend on the kind that was drawn, by the words that they hold and by their length."""
    held = [set(re.findall(r"\w+|\S", text)) for text in texts]
    shared = sorted(word for word, count in Counter(chain(*held)).items() if 1 < count < len(texts))
    rows = [[len(text), *(word in words for word in shared)] for text, words in zip(texts, held, strict=True)]
    columns = _within_pairs(np.array(rows, float)) if paired else np.array(rows, float)
    varying = columns[:, columns.std(axis=0) > 0]
    return log_prob_p(varying, kinds_of(trials), rng, paired=paired) if varying.size else 1.0


def distance(one: Answer, other: Answer) -> float:
    """The mean gap in nats between two answers' likeliest tokens, as far as the answers agree.

    Without log-probabilities, it is the share of their characters that differ.
    """
    ours, theirs = _by_text_so_far(one.log_probs), _by_text_so_far(other.log_probs)
    gaps = [
        abs(_at_most(top, token) - _at_most(theirs[after], token))
        for after, top in ours.items()
        if after in theirs
        for token in top.keys() | theirs[after].keys()
    ]
    return math.fsum(gaps) / len(gaps) if gaps else Levenshtein.normalized_distance(one.text, other.text)


def _at_most(top: dict[str, float], token: str) -> float:
    """A token that is out of the list counts as its last."""
    return top[token] if token in top else min(top.values())


def _log_prob_table(trials: Sequence[Trial], *, paired: bool) -> tuple[list[Column], Floats, Flags]:
    """The tokens to compare, their log-probabilities [trials, tokens], and which were ever out of the top list.

    An answer that took another path gives NaN. A pair's values are given against its mean. The choice of tokens does
    not look at the hidden words, so it cannot bias the test.
    """
    paths = [
        {
            (number, after): top
            for number, answer in enumerate(trial.answers[: 1 if paired else None])
            for after, top in _by_text_so_far(answer.log_probs).items()
        }
        for trial in trials
    ]
    reached = Counter(place for path in paths for place in path)
    listed = Counter((place, token) for path in paths for place, top in path.items() for token in top)
    common = sorted(
        (place, token)
        for (place, token), count in listed.items()
        if reached[place] >= 0.75 * len(trials) and count >= reached[place] / 2
    )
    rows = [[_at_most(path[place], token) if place in path else np.nan for place, token in common] for path in paths]
    values = _within_pairs(np.array(rows)) if paired else np.array(rows)
    varies = np.nanstd(values, axis=0) > _ROUNDING
    kept = list(compress(common, varies))
    censored = np.array([listed[place, token] < reached[place] for place, token in kept], dtype=bool)
    return [(*place, token) for place, token in kept], values[:, varies], censored


def _within_pairs(columns: Floats) -> Floats:
    means: Floats = np.repeat((columns[0::2] + columns[1::2]) / 2, 2, axis=0)
    return columns - means


def _by_text_so_far(log_probs: LogProbs) -> dict[str, dict[str, float]]:
    path: dict[str, dict[str, float]] = {}
    after = ""
    for top in filter(None, log_probs):
        path.setdefault(after, top)
        after += max(sorted(top), key=top.__getitem__)
    return path


def _clearest_shift(columns: Sequence[Column], values: Floats, kinds: Flags, *, paired: bool) -> Shift | None:
    if not columns:
        return None
    groups = values[kinds], values[~kinds]
    sizes = [np.isfinite(group).sum(axis=0) for group in groups]
    differences = np.nanmean(groups[0], axis=0) - np.nanmean(groups[1], axis=0)
    if paired:
        freedom = sizes[0] - 1
        errors = np.nanstd(groups[0] - groups[1], axis=0, ddof=1) / np.sqrt(sizes[0])
    else:
        freedom = sizes[0] + sizes[1] - 2
        variance = sum(size * np.nanvar(group, axis=0) for size, group in zip(sizes, groups, strict=True)) / freedom
        errors = np.sqrt(variance * (1 / sizes[0] + 1 / sizes[1]))
    margins = stdtrit(freedom, 1 - 0.025 / len(columns)) * errors
    best = int(np.argmax(np.abs(differences) / np.maximum(errors, _ROUNDING)))
    nats, margin = float(differences[best]), float(margins[best])
    largest, (_, after, token) = float((np.abs(differences) + margins).max()), columns[best]
    return Shift(after, token, nats, nats - margin, nats + margin, largest, len(columns))


def shuffle(kinds: Flags, rng: np.random.Generator, *, paired: bool = False) -> Shuffle:
    """Reorders the words as they were drawn: freely, or with one of each kind in each pair."""

    def shuffled(places: Orders, batch: int) -> Orders:
        return rng.permuted(np.tile(places, (batch, 1)), axis=1)

    def in_pairs(batch: int) -> Orders:
        pairs = np.stack([shuffled(np.flatnonzero(own), batch) for own in (kinds, ~kinds)], axis=2)  # [batch, pairs, 2]
        return rng.permuted(pairs, axis=2).reshape(batch, -1)

    return in_pairs if paired else partial(shuffled, np.arange(len(kinds)))


def p_value(observed: float, by_chance: Callable[[int], Floats], trials: int) -> float:
    """The share of orders, the true one included, whose statistic is at least the `observed` one.

    `by_chance` gives the statistic of that many random orders.
    """
    drawn = matches = 0
    while drawn < PERMUTATIONS and matches < _ENOUGH_MATCHES:
        batch = min(max(_FIRST_BATCH, drawn), _LARGEST_BATCH_CELLS // trials, PERMUTATIONS - drawn)
        matches += int((by_chance(batch) >= observed - _TIE).sum())
        drawn += batch
    return (matches + 1) / (drawn + 1)


def _permutation_p(statistic: Callable[[Orders], Floats], trials: int, orders: Shuffle) -> float:
    """`statistic` maps orders [batch, trials] to values [batch]."""
    return p_value(statistic(np.arange(trials)[None])[0], lambda batch: statistic(orders(batch)), trials)


def leak_counts(names: Flags, orders: Orders) -> NDArray[np.intp]:
    """How many trials name the word hidden `lag` trials before, as [lags, batch].

    `names` [trials, words] says whether a trial's answers name a trial's word.
    """
    trials = len(names)
    return np.stack([names[np.arange(lag, trials), orders[:, : trials - lag]].sum(axis=1) for lag in LAGS])


def text_p(names: Flags, orders: Shuffle) -> float:
    """By the most leaks at any lag. A trial's own word wins ties, as the likeliest to leak."""
    bonus = np.array([[0.5 if lag == 0 else 0.0] for lag in LAGS])
    return _permutation_p(lambda drawn: (leak_counts(names, drawn) + bonus).max(axis=0), len(names), orders)


def standardised(columns: Floats) -> Floats:
    """`columns` [trials, tokens] with mean 0 and length 1, and 0 where a value is NaN."""
    centred = np.nan_to_num(columns - np.nanmean(columns, axis=0))
    unit: Floats = centred / np.linalg.norm(centred, axis=0)
    return unit


def log_prob_p(columns: Floats, kinds: Flags, rng: np.random.Generator, *, paired: bool = False) -> float:
    """By the correlations between each token's log-probability and the word's kind.

    Their fourth powers are summed, which notices both one token that moves far and many that move a little.
    """
    unit, signs = standardised(columns), kinds.astype(np.float64)

    def statistic(orders: Orders) -> Floats:
        sums: Floats = np.square(np.square(signs[orders] @ unit)).sum(axis=1)
        return sums

    return _permutation_p(statistic, len(kinds), shuffle(kinds, rng, paired=paired))
