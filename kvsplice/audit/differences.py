"""What changed between a cache and the visible transcript, and whether the user or the template changed it."""

from __future__ import annotations

from collections.abc import Iterable

from kvsplice.audit.alignment import gaps, joined, pair_turns
from kvsplice.audit.rendering import cut_into_turns
from kvsplice.audit.rows import Difference
from kvsplice.audit.transcript import Alignment, Transcript
from kvsplice.interventions.states import Ids

# Cached tokens, and the tokens that took their place.
Change = tuple[Ids, Ids]


def differences(transcript: Transcript) -> list[Difference]:
    """Turns that only follow the cache's end are no difference."""
    by_template, by_user = _by_cause(transcript)
    decode = transcript.chat.decode
    return [
        *(Difference(cause="template", cached=decode(old), visible=decode(new)) for old, new in by_template),
        *(Difference(cause="user", cached=decode(old), visible=decode(new)) for old, new in by_user),
    ]


def _by_cause(transcript: Transcript) -> tuple[list[Change], list[Change]]:
    changes = _changes(transcript, transcript.cached, transcript.alignment)
    closing: list[Change] = [(transcript.reopened, ())] if transcript.reopened else []
    history = transcript.as_cached(transcript.cached_side.as_history)
    if history != transcript.cached:
        from_history = _changes(transcript, history, transcript.align(history))
        if _size(from_history) < _size(changes):
            return closing + _made_by_becoming_history(transcript, history), from_history
    return closing, changes


def _changes(transcript: Transcript, cached: Ids, alignment: Alignment) -> list[Change]:
    last = alignment.blocks[-1]
    end = last.visible_end
    if last.cached_end < len(cached):
        # The cache's end is gone, and what stands in its place may be a summary of it.
        last_turn = transcript.visible_turns[-1]
        end = last_turn.start if last_turn.start > end else max(end, last_turn.stop)
    return _between(gaps(alignment.blocks, len(cached), end), cached, transcript.visible)


def _made_by_becoming_history(transcript: Transcript, history: Ids) -> list[Change]:
    chat, cached = transcript.chat, transcript.cached
    pairs = pair_turns(cached, history, cut_into_turns(chat, cached), cut_into_turns(chat, history))
    blocks = joined([block for pair in pairs for block in pair.blocks])
    return _between(gaps(blocks, len(cached), len(history)), cached, history)


def _between(stretches: Iterable[tuple[range, range]], old: Ids, new: Ids) -> list[Change]:
    return [(old[gone.start : gone.stop], new[come.start : come.stop]) for gone, come in stretches]


def _size(changes: list[Change]) -> int:
    return sum(len(old) + len(new) for old, new in changes)
