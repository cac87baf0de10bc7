"""The policies that ship with kvsplice. Each one's docstring is its entry in the glossary."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from kvsplice.conversation.places import shifted
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.states import Carry, Span, State
from kvsplice.policies.cache import Cache, Request, Served
from kvsplice.policies.note import changed_sentences, noted_message
from kvsplice.policies.passages import blocks_inside, llama_cpp_reuse
from kvsplice.policies.policy import Policy

Tokens = Annotated[int, Field(ge=0, le=999_999)]

# The first layer whose keys depend on other tokens than their own.
_CHECK_LAYER = 1


class Recompute(Policy):
    """Encodes everything afresh. Its answer is the reference."""

    def serve(self, cache: Cache, request: Request) -> Served:
        return Served(cache, request, request.transcript.visible_layout, State(request.ids), prefix=0)


class Prefix(Policy):
    """Reuses only the text before the first edit, so nothing is stale."""

    def serve(self, cache: Cache, request: Request) -> Served:
        return cache.reuse(request)


class KeepAll(Policy):
    """Keeps the old cache whole, so that the model never sees the edit."""

    def serve(self, cache: Cache, request: Request) -> Served:
        transcript, held = request.transcript, cache.conversation.layout
        first_new, ids = transcript.new_from, held.ids + transcript.new_turns
        places = held.places + shifted(request.turns[first_new:], len(held.ids) - transcript.new_start)
        prompt = held.prompt.with_messages([*held.messages, *request.messages[first_new:]])
        layout = replace(held, prompt=prompt, ids=ids[:-1], places=places, last_token=ids[-1:])
        state = cache.conversation.state.then(transcript.new_turns)
        return Served(cache, request, layout, state, min(len(cache.ids), len(ids) - 1), keeps_old_text=True)


class KeepDownstream(Policy):
    """Encodes the edited tokens, and keeps the old cache of the unchanged tokens after them."""

    def serve(self, cache: Cache, request: Request) -> Served:
        return cache.reuse(request, cache.unchanged(request))


class KeepReplies(Policy):
    """Keeps the old cache of the assistant's unchanged turns only, as in the study."""

    def serve(self, cache: Cache, request: Request) -> Served:
        return cache.reuse(request, blocks_inside(cache.unchanged(request), request.transcript.replies))


class KeepRecurrent(Policy):
    """On a hybrid, encodes all from the first edit on again, but does not rewind the recurrent state."""

    def obstacle(self, model: Architecture) -> str:
        return "" if model.mixers else "this model has no recurrent layers"

    def serve(self, cache: Cache, request: Request) -> Served:
        held, prefix = cache.conversation.state, cache.prefix(request)
        # A reply only ever replaces what follows the body, so nothing goes back to a state from before such an edit.
        earlier_carries = () if prefix < request.transcript.body else held.prefix(prefix).carries
        spans = (Span(0, prefix, held, 0),) if held.holders[:prefix].any() else ()
        state = State(request.ids, spans, carries=(*earlier_carries, Carry(prefix, held)))
        return Served(cache, request, request.transcript.visible_layout, state, prefix)


class Note(Policy):
    """As keep-downstream, but the last message has a note that quotes what changed."""

    @property
    def rule(self) -> str:
        # Folders that record no rule for this name hold a note that quoted whole messages.
        return super().rule or "quotes what changed"

    def serve(self, cache: Cache, request: Request) -> Served:
        unrepaired = cache.reuse(request, cache.unchanged(request))
        if changes := changed_sentences(cache, request):
            return unrepaired.with_last_message(noted_message(request, changes))
        if unrepaired.reused_positions:
            return unrepaired.did_nothing("It found no new text to quote, so it is keep-downstream here.")
        return unrepaired


class Window(Policy):
    """As keep-downstream, but also encodes the given number of tokens after each edit."""

    tokens: Tokens

    def serve(self, cache: Cache, request: Request) -> Served:
        return cache.reuse(request, [block.after(self.tokens) for block in cache.unchanged(request)])


class LlamaCpp(Policy):
    """Follows llama.cpp's --cache-reuse: after a deletion, it keeps matches of at least the given length."""

    name = "llama.cpp"
    tokens: Tokens

    def obstacle(self, model: Architecture) -> str:
        cause = "llama.cpp's rule moves only keys and values, and this model also has a recurrent state"
        return cause if model.mixers else ""

    def is_switched_off(self, model: Architecture) -> bool:
        """llama.cpp moves no K/V on a model with a sliding window or chunks."""
        return bool(model.masking["window"] or model.masking["chunk"])

    def serve(self, cache: Cache, request: Request) -> Served:
        if self.is_switched_off(request.transcript.chat.checkpoint.architecture):
            return cache.reuse(request)
        # llama.cpp has no setting that leaves moved keys at their old positions.
        return cache.reuse(request, llama_cpp_reuse(cache.ids, request.ids, self.tokens), rotate=True)


class LlamaCppSwaFull(LlamaCpp):
    """As llama.cpp, where the server is run with --swa-full on a model with a sliding window."""

    name = "llama.cpp-swa-full"

    def is_switched_off(self, model: Architecture) -> bool:
        return False


class Chunks(Policy):
    """Reuses each passage wherever it has moved, and encodes the given number of its first tokens."""

    tokens: Tokens

    def serve(self, cache: Cache, request: Request) -> Served:
        return cache.reuse(request, [passage.after(self.tokens) for passage in cache.passages(request)])


class Alone(Policy):
    """Takes each unchanged paragraph's cache from encoding it by itself, and encodes its first tokens in place."""

    tokens: Tokens

    def serve(self, cache: Cache, request: Request) -> Served:
        paragraphs, prefix = cache.paragraphs(request), cache.prefix(request)
        openings = (range(max(prefix, p.visible), p.after(self.tokens).visible) for p in paragraphs)
        state = cache.reuse(request, paragraphs, alone=True)
        return state.recompute(position for opening in openings for position in opening)


class CacheBlend(Policy):
    """Reuses each passage, and encodes the given percentage of their tokens: those whose keys deviate most."""

    name = "cacheblend"
    percent: Annotated[int, Field(ge=0, le=100)]

    def obstacle(self, model: Architecture) -> str:
        if model.mixers:
            return "CacheBlend's rule repairs only keys and values, and this model also has a recurrent state"
        return "" if _CHECK_LAYER in model.kv_layers else "this model's second layer has no keys to compare"

    def serve(self, cache: Cache, request: Request) -> Served:
        # Keys at other positions would differ for that reason alone.
        stale = cache.reuse(request, cache.passages(request), rotate=True)
        positions = stale.reused_positions
        if not (positions and self.percent):
            return stale
        stored_keys, _ = stale.kv(_CHECK_LAYER, positions)
        fresh_keys, _ = cache.reuse(request).kv(_CHECK_LAYER, positions)
        deviation = (fresh_keys - stored_keys).square().sum(dim=(0, 2))  # [tokens]
        count = max(1, len(positions) * self.percent // 100)
        most_deviant = deviation.argsort(descending=True, stable=True)[:count].tolist()
        return stale.recompute(positions[place] for place in most_deviant)


BUILT_IN: dict[str, type[Policy]] = {
    kind.name: kind
    for kind in (
        Recompute,
        Prefix,
        KeepAll,
        KeepDownstream,
        KeepReplies,
        KeepRecurrent,
        Note,
        Window,
        LlamaCpp,
        LlamaCppSwaFull,
        Chunks,
        Alone,
        CacheBlend,
    )
}
