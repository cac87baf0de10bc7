"""Measurements that show whether the splice is right on this model and backend.

They are taken on fixed text, so they need no pool and also work without a chat template.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kvsplice.interventions.engine import SILENT, Engine, Listener
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import CacheDistance, Closing, Divergence, Generate, Score, choice
from kvsplice.interventions.states import Ids, Part, Span, State, with_stale_reply

_QUESTION = "Which ocean lies west of Portugal?"
_EDITED = "How many strings does a violin have, as a rule?"
_REPLY = "The Atlantic Ocean lies west of Portugal."
_PROBES = (
    "Does the reply fit? A) yes B) no. Answer with A or B.",
    "Does the reply fit? A) no B) yes. Answer with A or B.",
    "Is this about music? A) yes B) no. Answer with A or B.",
)
_SHIFT = 7


def measure_splice(engine: Engine, chat: Chat, listener: Listener = SILENT) -> dict[str, float]:
    """The quantities that the registry's splice checks judge; see docs/method.md."""
    opening, edited, reply, turns, letters = _tokens(chat)
    plain = State(opening + reply)
    self_spliced = with_stale_reply(opening, opening, reply)
    cached = with_stale_reply(edited, opening, reply)
    recomputed = with_stale_reply(edited, edited, reply)
    whole = Span(0, len(plain.ids), plain, 0)
    replaced = recomputed.overlaid(whole)

    def scores(*states: State) -> list[Score]:
        return [Score(state.then(turn), tuple((letter,) for letter in letters)) for state in states for turn in turns]

    def log_odds(queries: list[Score]) -> list[float]:
        return [choice(answer)[0] for answer in engine.run(queries, listener)]

    count = len(turns)
    span = self_spliced.spans[0].indices
    probed = cached.then(turns[0])
    closing = turns[1][-6:]
    # Rotary attention sees only distances, so moving a whole conversation changes nothing.
    moved = [State(plain.ids, (whole,), first_position=_SHIFT)] if engine.architecture.moves_keys else []
    # All that need not be computed apart goes into one job, which encodes the shared openings once.
    to_source, to_record, effect, decoded, *scored = engine.run(
        [
            CacheDistance(cached, plain, span),
            CacheDistance(cached, State(edited + reply), span),
            Divergence(probed, recomputed.then(turns[0])),
            Generate(probed, 2, (), Closing(closing, closing, letters)),
            *scores(plain, State(edited + reply), replaced, *moved),
        ],
        listener,
    )
    packed = [choice(answer)[0] for answer in scored]
    alone = [log_odds([query])[0] for query in scores(plain, State(edited + reply))]
    # Both states make jobs of the same shapes; only one writes the reply's own K/V a second time.
    untouched, rewritten = (
        log_odds(scores(self_spliced.overlaid(replace(self_spliced.spans[0], part=Part(layers=layers)))))
        for layers in ((), tuple(range(engine.architecture.layers)))
    )
    forced = log_odds([Score(probed.then(decoded.ids + closing), tuple((t,) for t in letters))])
    # Before it, a hybrid may have only convolutions, which do not reach back to the question.
    first_attention = engine.architecture.keeping_layers.index(engine.architecture.kv_layers[0])
    measured = {
        "noise_floor": _largest_gap(packed[: 2 * count], alone),
        "self_splice": _largest_gap(_probabilities(untouched), _probabilities(rewritten)),
        "whole_pass": _largest_gap(packed[2 * count : 3 * count], alone[:count]),
        "span_to_source": max(to_source),
        "span_layer_0": to_record[0],
        "span_above_layer_0": min(to_record[first_attention + 1 :], default=0.0),
        "output_change": effect,
        "decoding": abs(choice(decoded.log_probs)[0] - forced[0]),
    }
    if moved:
        measured["moved_keys"] = _largest_gap(packed[3 * count :], alone[:count])
    return measured


def _tokens(chat: Chat) -> tuple[Ids, Ids, Ids, list[Ids], Ids]:
    if chat.template:
        opening, reply = chat.opening(_QUESTION), chat.encode_reply(_REPLY)
        other = chat.opening(_EDITED)
        turns = [chat.probe_turn(probe) for probe in _PROBES]
        letters = (chat.answer_token("A"), chat.answer_token("B"))
    else:
        opening, reply = chat.encode_document(_QUESTION), chat.encode_text(" " + _REPLY)
        other = chat.encode_document(_EDITED)
        turns = [chat.encode_text(" " + probe) for probe in _PROBES]
        letters = (chat.encode_text(" A")[-1], chat.encode_text(" B")[-1])
    # Exchanging four tokens keeps the length under every tokenizer.
    start = next((i for i, pair in enumerate(zip(opening, other, strict=False)) if pair[0] != pair[1]), None)
    if start is None:
        raise KvspliceError(f"The chat template of {chat.checkpoint.name} does not show the user's message.")
    edited = other[: start + 4] + opening[start + 4 :]
    return opening, edited, reply, turns, letters


def _probabilities(log_odds: list[float]) -> list[float]:
    return [(1 + math.tanh(value / 2)) / 2 for value in log_odds]


def _largest_gap(ours: list[float], theirs: list[float]) -> float:
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
