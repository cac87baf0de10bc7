"""Applies a policy to a request, and follows the cache that it leaves to the next."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import cache as remembered
from typing import Any

from rapidfuzz.distance import Prefix

from kvsplice.conversation.conversation import Conversation
from kvsplice.conversation.history import first_new_message
from kvsplice.conversation.messages import Prompt
from kvsplice.conversation.places import position_map
from kvsplice.conversation.transcript import Transcript
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.queries import CacheRead
from kvsplice.interventions.states import State
from kvsplice.policies.cache import Cache, Reader, Request, Served
from kvsplice.policies.names import EXACT, RECOMPUTE, Named, read_policy
from kvsplice.user_code import UsersCodeFailed, running


class NeedsTheModel(BaseException):
    """A policy reads K/V, and no weights are loaded. It is no Exception, so that it passes through a user's code."""

    def __init__(self, state: State) -> None:
        self.state = state


def no_model(read: CacheRead) -> Any:
    raise NeedsTheModel(read.state)


def reader_on(engine: Engine) -> Reader:
    """Policies that share it share their reads."""
    return remembered(lambda read: engine.run([read], keep=True)[0])


def serve(
    named: Named,
    transcript: Transcript,
    held: Conversation | None = None,
    *,
    rotate: bool = True,
    read: Reader = no_model,
) -> Served:
    """What a server with this policy would answer the transcript's request from.

    Args:
        held: what the server holds. By default it is the transcript's cached side, computed afresh.
        rotate: whether keys that land at another position are rotated for it.
        read: how a policy that chooses its tokens by their K/V gets them.
    """
    policy, request = read_policy(named), Request(transcript)
    cache = Cache(held or Conversation.of(transcript.cached_layout), read, rotate=rotate)
    if policy.name != RECOMPUTE and request.ids[: len(cache.ids)] == cache.ids:
        return cache.reuse(request)
    with nullcontext() if policy.is_built_in else running(f"The policy {policy.label}"):
        served = policy.serve(cache, request)
    if not (isinstance(served, Served) and served.cache is cache):
        raise UsersCodeFailed(
            f"The policy {policy.label} gave a {type(served).__name__}. It must give a state that it has just made "
            "with cache.reuse."
        )
    if policy.name not in EXACT and not (served.idle or served.reused > served.prefix or served.stale):
        return served.did_nothing("It reused nothing beyond the common prefix.")
    return served


def served_from(
    held: Conversation, request: Prompt, policy: Named, new_from: int | None, *, rotate: bool, read: Reader
) -> Conversation:
    """What `serve` gives for a request that meets `held`. By default, which of its messages are new is inferred."""
    if held.layout.pending:
        held = held.then([])
    if new_from is None:
        new_from = first_new_message(held.layout.messages, request.messages)
    transcript = Transcript.between(held.layout, request, new_from)
    return serve(policy, transcript, held.continued_as(transcript.cached_layout), rotate=rotate, read=read).conversation


def cache_left(served: Served, earlier: Transcript, later: Transcript) -> Conversation | None:
    """What `later` meets: the state that answered `earlier`, with the reply on top. None if nothing in it is stale."""
    if not served.stale:
        return None
    if served.keeps_old_text:
        # Its tokens are not the transcript's, but it ends in the same generation prompt.
        kept = len(served.state.ids) - (len(earlier.visible) - earlier.body)
        reply = later.cached[position_map(earlier.visible, later.cached)(earlier.body) :]
    else:
        kept = Prefix.similarity(served.state.ids, later.cached)
        reply = later.cached[kept:]
    if kept <= served.stale[0][0]:
        return None
    state, layout = (served.read_out or served.state).prefix(kept).then(reply), later.cached_layout
    alike = Prefix.similarity(state.ids, layout.ids)
    places = tuple(place if place is not None and place.stop <= alike else None for place in layout.places)
    return Conversation.of(replace(layout, ids=state.ids, places=places), state)
