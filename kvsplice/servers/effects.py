"""How far one scenario's answers depend on the hidden word, in their text and in their log-probabilities.

On a sound server they cannot, and the words come in random order. So every reordering of the words is as likely to
fit the answers as the true one, whatever the model, its rounding or its batching. Both tests permute them.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from kvsplice.servers.rows import Trial
from kvsplice.servers.words import named
from kvsplice.stats.rates import exact_bounds

# The text generated so far, and a candidate for the next token.
Column = tuple[str, str]

_ROUNDING = 1e-9

Orders = NDArray[np.intp]
Floats = NDArray[np.float64]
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


def words_named(trials: Sequence[Trial]) -> NDArray[np.bool_]:
    """[answers, words]: whether a trial's answer names a trial's word. No word that was not sent is looked for."""
    words = [trial.word for trial in trials]
    found = (named(trial.answer, set(words)) for trial in trials)
    return np.array([[word in answer for word in words] for answer in found])


def leaks(names: NDArray[np.bool_], level: float, rng: np.random.Generator) -> Leaks:
    p = text_p(names, rng)
    counts = leak_counts(names, np.arange(len(names))[None])[:, 0]
    lag = int(counts.argmax()) if p <= level else 0
    count, n = int(counts[lag]), len(names) - lag
    return Leaks(count, n, count / n, *exact_bounds(count, n), lag, p)


def log_prob_effect(trials: Sequence[Trial], level: float, rng: np.random.Generator) -> LogProbEffect | None:
    """None where log-probabilities are missing, constant, or too few for any outcome to reach `level`."""
    trials = [trial for trial in trials if any(trial.log_probs)]
    kinds = np.array([trial.kind == 1 for trial in trials])
    if 2 / math.comb(len(kinds), int(kinds.sum())) > level / 2:
        return None
    columns, values, censored = _log_prob_table(trials)
    if not columns:
        return None
    whole = [column for column, is_censored in zip(columns, censored, strict=True) if not is_censored]
    return LogProbEffect(log_prob_p(values, kinds, rng), _clearest_shift(whole, values[:, ~censored], kinds))


def wording_p(texts: Sequence[str], trials: Sequence[Trial], rng: np.random.Generator) -> float:
    """Whether the texts depend on the kind that was drawn, by the words that they hold and by their length."""
    held = [set(re.findall(r"\w+|\S", text)) for text in texts]
    shared = sorted(word for word, count in Counter(chain(*held)).items() if 1 < count < len(texts))
    rows = [[len(text), *(word in words for word in shared)] for text, words in zip(texts, held, strict=True)]
    columns = np.array(rows, float)
    varying, kinds = columns[:, columns.std(axis=0) > 0], np.array([trial.kind == 1 for trial in trials])
    return log_prob_p(varying, kinds, rng) if varying.size else 1.0


def _log_prob_table(trials: Sequence[Trial]) -> tuple[list[Column], Floats, NDArray[np.bool_]]:
    """The tokens to compare, their log-probabilities [trials, tokens], and which were ever out of the top list.

    Such a token counts as the list's last. An answer that took another path gives NaN. The choice of tokens does
    not look at the hidden words, so it cannot bias the test.
    """
    paths = [_by_text_so_far(trial) for trial in trials]
    reached = Counter(after for path in paths for after in path)
    listed = Counter((after, token) for path in paths for after, top in path.items() for token in top)
    common = sorted(
        (after, token)
        for (after, token), count in listed.items()
        if reached[after] >= 0.75 * len(trials) and count >= reached[after] / 2
    )
    table = {
        (after, token): [
            path[after].get(token, min(path[after].values())) if after in path else np.nan for path in paths
        ]
        for after, token in common
    }
    columns = [column for column in common if np.nanstd(table[column]) > _ROUNDING]
    censored = np.array([listed[after, token] < reached[after] for after, token in columns], dtype=bool)
    return columns, np.array([table[column] for column in columns]).T, censored


def _by_text_so_far(trial: Trial) -> dict[str, dict[str, float]]:
    path: dict[str, dict[str, float]] = {}
    after = ""
    for top in filter(None, trial.log_probs):
        path.setdefault(after, top)
        after += max(sorted(top), key=top.__getitem__)
    return path


def _clearest_shift(columns: Sequence[Column], values: Floats, kinds: NDArray[np.bool_]) -> Shift | None:
    if not columns:
        return None
    groups = values[kinds], values[~kinds]
    sizes = [np.isfinite(group).sum(axis=0) for group in groups]
    differences = np.nanmean(groups[0], axis=0) - np.nanmean(groups[1], axis=0)
    freedom = sizes[0] + sizes[1] - 2
    variance = sum(size * np.nanvar(group, axis=0) for size, group in zip(sizes, groups, strict=True)) / freedom
    errors = np.sqrt(variance * (1 / sizes[0] + 1 / sizes[1]))
    margins = stdtrit(freedom, 1 - 0.025 / len(columns)) * errors
    best = int(np.argmax(np.abs(differences) / np.maximum(errors, _ROUNDING)))
    nats, margin = float(differences[best]), float(margins[best])
    largest = float((np.abs(differences) + margins).max())
    return Shift(*columns[best], nats, nats - margin, nats + margin, largest, len(columns))


def p_value(statistic: Callable[[Orders], Floats], trials: int, rng: np.random.Generator) -> float:
    """The share of orders, the true one included, whose statistic is at least the true order's.

    `statistic` maps orders [batch, trials] to values [batch].
    """
    identity = np.arange(trials)
    observed = statistic(identity[None])[0]
    drawn = matches = 0
    while drawn < PERMUTATIONS and matches < _ENOUGH_MATCHES:
        batch = min(max(_FIRST_BATCH, drawn), _LARGEST_BATCH_CELLS // trials, PERMUTATIONS - drawn)
        orders = rng.permuted(np.tile(identity, (batch, 1)), axis=1)
        matches += int((statistic(orders) >= observed - _TIE).sum())
        drawn += batch
    return (matches + 1) / (drawn + 1)


def leak_counts(names: NDArray[np.bool_], orders: Orders) -> NDArray[np.intp]:
    """How many answers name the word hidden `lag` trials before, as [lags, batch].

    `names` [answers, words] says whether a trial's answer names a trial's word.
    """
    trials = len(names)
    return np.stack([names[np.arange(lag, trials), orders[:, : trials - lag]].sum(axis=1) for lag in LAGS])


def text_p(names: NDArray[np.bool_], rng: np.random.Generator) -> float:
    """By the most leaks at any lag. A trial's own word wins ties, as the likeliest to leak."""
    bonus = np.array([[0.5 if lag == 0 else 0.0] for lag in LAGS])
    return p_value(lambda orders: (leak_counts(names, orders) + bonus).max(axis=0), len(names), rng)


def standardised(columns: Floats) -> Floats:
    """`columns` [trials, tokens] with mean 0 and length 1, and 0 where a value is NaN."""
    centred = np.nan_to_num(columns - np.nanmean(columns, axis=0))
    unit: Floats = centred / np.linalg.norm(centred, axis=0)
    return unit


def log_prob_p(columns: Floats, kinds: NDArray[np.bool_], rng: np.random.Generator) -> float:
    """By the correlations between each token's log-probability and the word's kind.

    Their fourth powers are summed, which notices both one token that moves far and many that move a little.
    """
    unit, signs = standardised(columns), kinds.astype(np.float64)
    return p_value(lambda orders: np.square(np.square(signs[orders] @ unit)).sum(axis=1), len(kinds), rng)
