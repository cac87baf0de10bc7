"""What a check's trials covered, and what they did not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kvsplice.servers.rows import CheckSettings, Trial
from kvsplice.servers.scenarios import least_tokens
from kvsplice.servers.words import named


@dataclass(frozen=True)
class Covered:
    least_tokens: int
    most_tokens: int
    """With `least_tokens`, the prompts' lengths as the server counts them, or else in words."""
    most_generated: int
    """The most tokens that a history's answer is known to have had."""
    latest_hang_up: int
    """The most tokens after which the client hung up. 0 if it never did."""
    streamed: bool
    tools: bool
    most_repeats: int
    overlapped: bool
    cache_seen_by: Literal["counts", "time"] | None
    """What shows that the cache was in use."""
    left_out: dict[str, str]
    """By condition, why no trial had it."""


def covered(trials: Sequence[Trial], settings: CheckSettings) -> Covered:
    fit, conditions = settings.fit, [trial.conditions for trial in trials]
    lengths = [count for trial in trials for count in (trial.history_tokens, trial.prompt_tokens) if count]
    if not lengths or (fit and not fit.counted):
        lengths = [least_tokens(messages) for trial in trials for messages in settings.requests(trial)[:2]]
        if heard := _longest_heard(trials, settings):
            lengths = [min(length, heard) for length in lengths]
    is_counted = bool(fit and fit.reuses) or any(trial.cached_tokens for trial in trials)
    return Covered(
        least_tokens=min(lengths),
        most_tokens=max(lengths),
        most_generated=max(trial.generated_tokens or 0 for trial in trials),
        latest_hang_up=max(min(trial.conditions.hang_up_after or 0, trial.generated_tokens or 0) for trial in trials),
        streamed=any(own.streamed != "neither" for own in conditions),
        tools=any(own.tools != "none" or own.edited_field != "reply" for own in conditions),
        most_repeats=max(own.repeats for own in conditions),
        overlapped=any(own.overlap for own in conditions),
        cache_seen_by="counts" if is_counted else "time" if fit and fit.reuses_by_time else None,
        left_out=_left_out(settings),
    )


def _longest_heard(trials: Sequence[Trial], settings: CheckSettings) -> int | None:
    """Without counts, a server may cut prompts unseen. Up to this length, every scenario's word came back."""
    longest: dict[str, int] = {}
    for trial in trials:
        if named(trial.control, [trial.word]):
            length = least_tokens(settings.requests(trial).history)
            longest[trial.scenario] = max(length, longest.get(trial.scenario, 0))
    return min(longest.values(), default=None)


def _left_out(settings: CheckSettings) -> dict[str, str]:
    fit = settings.fit
    if not fit or settings.longest_tokens is None:
        return {"other lengths and conditions": "this check drew none: run a new one"}
    left_out = {}
    if not fit.longest_tokens:
        left_out["longer prompts, long answers and tools"] = "the server's context has no room for them"
    elif fit.longest_tokens < settings.longest_tokens:
        left_out["longer prompts"] = "the server cuts or refuses them"
    if fit.longest_tokens and not fit.tool_choice:
        left_out["tools"] = "the server refuses them"
    if not fit.streams:
        left_out["streams"] = "the server refuses to stream"
    if not settings.takes_risks:
        left_out["hanging up in other scenarios, and prompts that are repeated exactly"] = (
            "the model may be a hybrid, whose server they can bring down: --risky sends them"
        )
    return left_out
