"""Draws the conditions of a scenario's first stage.

Trials come in pairs that share their follow-up but for its nonce, so that their log-probabilities can be compared.
Each condition takes its values in fixed shares and in random order, so that every scenario meets them all.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from kvsplice.servers.conditions import AFTERWARDS, SHORTEST_PASSAGE, Conditions, Field, Streamed, Tools
from kvsplice.servers.scenarios import ABANDONED, SCENARIOS

Value = TypeVar("Value")
Range = tuple[float, float] | None
"""A value is drawn from it on a log scale. None leaves the condition at its default."""

MOST_GENERATED, _EARLY_HANG_UP, _LATEST_HANG_UP = 160, 16, 64
MOST_REPEATS = 3
# Twice the smallest block in common use, so that a lead of up to this length takes the parting point all through one.
_NEAR = 32
_OVERLAPS = (0.05, 2.0)
_TOOLS: dict[Tools, int] = {"none": 7, "declared": 3, "called": 2}
_FIELDS: dict[Field, int] = {"reply": 4, "tool result": 3, "tool call": 2, "tool description": 3}
_STREAMED: dict[Streamed, int] = {"neither": 12, "history": 2, "follow-up": 3, "both": 7}
# By whether the server has replicas. None is for one that does not show it.
_REPEATS = {
    False: {0: 10, 1: 1, 2: 1},
    None: {0: 16, 1: 1, 2: 4, MOST_REPEATS: 3},
    True: {0: 9, 2: 13, MOST_REPEATS: 2},
}
OF_ONE_TRIAL = ("word_first", "generated_tokens", "hang_up_after", "streamed", "overlap", "interposed", "repeats")
"""The conditions that the two trials of a pair need not share."""
_NEEDS_ROOM = (
    "passage_tokens",
    "lead_tokens",
    "gap_tokens",
    "kept_tokens",
    "longer_by",
    "tools",
    "generated_tokens",
    "hang_up_after",
)


class Scope(NamedTuple):
    """What a server may be sent."""

    passage_tokens: int
    longest_tokens: int
    """0 where the context has no room for more than a plain trial."""
    tools: bool = True
    streams: bool = True
    hang_ups: bool = True
    has_replicas: bool | None = None


def first_stage(scenario: str, trials: int, scope: Scope, seed: int) -> list[Conditions]:
    """The conditions of each of an even number of `trials`. They depend on nothing but the arguments."""
    rng = random.Random(f"{seed} {scenario}")
    shared = [conditions for conditions in _shared_by_pairs(scenario, trials // 2, scope, rng) for _ in range(2)]
    hang_ups: dict[Range, int] = {
        None: 0 if scenario == ABANDONED else 6,
        (1, _EARLY_HANG_UP): 1,
        (_EARLY_HANG_UP, _LATEST_HANG_UP): 1,
    }
    overlaps: dict[Range, int] = {None: 7, _OVERLAPS: 1}
    if scenario == "concurrent":
        overlaps = {_OVERLAPS: 3, (AFTERWARDS, AFTERWARDS): 1}
    own: dict[str, Sequence[object]] = {
        "word_first": _in_shares({False: 1, True: 1}, trials, rng),
        "generated_tokens": _counts({None: 4, (1, _NEAR): 1, (_NEAR, MOST_GENERATED): 1}, trials, rng),
        "hang_up_after": _counts(hang_ups, trials, rng),
        "streamed": _in_shares(_STREAMED, trials, rng),
        "overlap": [value and round(value, 2) for value in _from_ranges(overlaps, trials, rng)],
        "interposed": _in_shares({False: 7, True: 1}, trials, rng),
        "repeats": _in_shares(_REPEATS[scope.has_replicas], trials, rng),
    }
    ruled_out = [
        *SCENARIOS[scenario].ignores,
        *(name for name in ("numbered", "edited_field", "kept_tokens") if name not in SCENARIOS[scenario].takes),
        *(() if scope.longest_tokens else _NEEDS_ROOM),
        *(() if scope.tools else ("tools", "edited_field")),
        *(() if scope.streams else ("streamed", "hang_up_after")),
        # Repeats take that share of the requests.
        *(("interposed",) if scope.has_replicas else ()),
        *(() if scope.hang_ups or scenario == ABANDONED else ("hang_up_after",)),
    ]
    return [
        conditions.but(**{name: values[index] for name, values in own.items()}).without(*ruled_out)
        for index, conditions in enumerate(shared)
    ]


def _shared_by_pairs(scenario: str, pairs: int, scope: Scope, rng: random.Random) -> list[Conditions]:
    """A length is drawn for the whole history, and then shared out among its parts."""
    usual, longest = scope.passage_tokens, max(scope.longest_tokens, scope.passage_tokens)
    ranges = {
        "short": (min(SHORTEST_PASSAGE, usual), usual),
        "middling": (usual, longest),
        "longest": (max(usual, 0.75 * longest), longest),
    }
    sizes = _in_shares({"short": 2, "middling": 8, "longest": 2}, pairs, rng)
    columns = (
        [_log_uniform(ranges[size], rng) for size in sizes],
        _in_shares({False: 3, True: 1}, pairs, rng),
        _in_shares({"none": 7, "near": 3, "far": 2}, pairs, rng),
        _in_shares({False: 2, True: 1}, pairs, rng),
        _in_shares({False: 1, True: 1}, pairs, rng),
        _in_shares(_TOOLS, pairs, rng),
        _in_shares(_FIELDS, pairs, rng),
        _in_shares({False: 1, True: 2}, pairs, rng),
    )
    drawn = []
    for length, has_long_lead, gap_is, is_longer, numbered, tools, field, keeps in zip(*columns, strict=True):
        lead = rng.uniform(0.3, 0.9) * length if has_long_lead else rng.randrange(_NEAR)
        far = max(_NEAR, (length - lead) / 2)
        gap = {"none": 0, "near": _log_uniform((1, _NEAR), rng), "far": _log_uniform((_NEAR, far), rng)}[gap_is]
        kept = rng.uniform(0.2, 0.8) * (length - lead) if keeps and "kept_tokens" in SCENARIOS[scenario].takes else 0
        passage = max(min(SHORTEST_PASSAGE, usual), (length - lead - max(gap, kept)) / SCENARIOS[scenario].passages)
        longer_by = _log_uniform((4, max(_NEAR, longest - length)), rng) if is_longer else 0
        drawn.append(
            Conditions(
                passage_tokens=round(passage),
                lead_tokens=round(lead),
                gap_tokens=round(gap),
                kept_tokens=max(0, round(kept)),
                longer_by=round(longer_by),
                numbered=numbered,
                tools=tools,
                edited_field=field,
            )
        )
    return drawn


def _in_shares(weights: Mapping[Value, int], count: int, rng: random.Random) -> list[Value]:
    """`count` values in random order, each as often as its weight says."""
    urn = [value for value, weight in weights.items() for _ in range(weight)]
    values = [urn[int((index + 0.5) * len(urn) / count)] for index in range(count)]
    rng.shuffle(values)
    return values


def _from_ranges(weights: Mapping[Range, int], count: int, rng: random.Random) -> list[float | None]:
    return [_log_uniform(bounds, rng) if bounds else None for bounds in _in_shares(weights, count, rng)]


def _counts(weights: Mapping[Range, int], count: int, rng: random.Random) -> list[int | None]:
    return [round(value) if value else None for value in _from_ranges(weights, count, rng)]


def _log_uniform(bounds: tuple[float, float], rng: random.Random) -> float:
    low, high = bounds
    return float(low * (high / low) ** rng.random())
