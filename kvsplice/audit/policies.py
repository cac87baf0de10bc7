"""Cache-reuse policies, each a way to write a state."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvsplice.audit.transcript import Transcript
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import Span, State

RECOMPUTE, KEEP_ALL, KEEP_DOWNSTREAM, KEEP_REPLIES = NAMED = (
    "recompute",
    "keep-all",
    "keep-downstream",
    "keep-replies",
)
DEFAULT_POLICIES = (*NAMED, "window:4", "window:16", "window:64")
MAX_POLICIES = 64


class Served(NamedTuple):
    """`stale` holds the state's stale positions, as (start, end) pairs."""

    state: State
    stale: list[tuple[int, int]]


def window_of(policy: str) -> int | None:
    """How many tokens a policy recomputes after each edit, if it is of that kind."""
    match = re.fullmatch(r"window:([0-9]{1,6})", policy)
    return int(match[1]) if match else 0 if policy == KEEP_DOWNSTREAM else None


def read_policies(texts: Iterable[str]) -> list[str]:
    """Names, which may be joined by commas. The reference always comes first."""
    policies = [RECOMPUTE]
    for name in (name.replace(" ", "").lower() for text in texts for name in text.split(",")):
        if name not in NAMED and window_of(name) is None:
            raise KvspliceError(f"Unknown policy {name!r}: use {', '.join(NAMED)} or window:N.")
        policies.append(name if name in NAMED else f"window:{window_of(name)}")
    if len(policies) > MAX_POLICIES:
        raise KvspliceError(f"That is more than the limit of {MAX_POLICIES} policies.")
    return list(dict.fromkeys(policies))


def serve(policy: str, transcript: Transcript, *, rotate: bool = True) -> Served:
    """The state that a server with this policy would answer from.

    Before the first difference the cache is right, so those tokens count as fresh under every policy.
    """
    cached, visible = transcript.cached, transcript.visible
    if policy == RECOMPUTE or visible[: len(cached)] == cached:
        return Served(State(visible), [])
    if policy == KEEP_ALL:
        return Served(State(cached + transcript.new_turns), [(transcript.identical, len(cached))])
    if policy == KEEP_REPLIES:
        kept = [
            block.within(reply.start, reply.stop) for block in transcript.downstream for reply in transcript.replies
        ]
    else:
        kept = [block.within(block.visible + (window_of(policy) or 0), len(visible)) for block in transcript.downstream]
    source = State(cached)
    spans = tuple(Span(b.visible, b.length, source, b.cached, rotate=rotate) for b in kept if b.length)
    return Served(State(visible, spans), [(span.start, span.start + span.length) for span in spans])
