"""The same short conversations, put to the engine and to the reference splice."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

import nnsight
import torch
from kvsplice.interventions import splice
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import GIB, Limits
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.models.proof.reference import Reference
from kvsplice.interventions.models.proof.shrinking import CHUNK, VOCABULARY, WINDOW
from kvsplice.interventions.queries import Closing, Generate, Generation, Query, Score
from kvsplice.interventions.states import Ids, State, with_stale_reply

TOLERANCE = 1e-3
# A comparison counts only if leaving the splice out would fail it this many times over.
_MARGIN = 10
# The reply lies past a window and a chunk, and the last token still sees it.
_OPENING, _REPLY, _TURN, _SHIFT, _DECODED = CHUNK + 2, 4, 3, 2, 2
_SHORT = WINDOW - 2


@dataclass(frozen=True)
class Gap:
    """The largest difference in a log-probability, in nats, and what was being compared."""

    nats: float
    subject: str


class Comparisons:
    """`tolerance` is `TOLERANCE`, or less for a model whose log-probabilities spread over less than a nat."""

    def __init__(self, model: Any) -> None:
        self.reference = Reference(model)
        self._model = nnsight.NNsight(model)
        self._every_token = tuple(range(min(VOCABULARY, model.config.get_text_config().vocab_size)))
        draw = random.Random(0)
        source, visible, reply, turn = (
            tuple(draw.choices(self._every_token[1:], k=length)) for length in (_OPENING, _OPENING, _REPLY, _TURN)
        )
        self._stale = with_stale_reply(visible, source, reply).then(turn)
        self._moved = with_stale_reply(visible + turn[:_SHIFT], source, reply).then(turn)
        self._plain = self.reference.plain(self._stale.ids)
        self.tolerance = TOLERANCE * min(1.0, float(self._plain[-1].std()))

    def required(self, architecture: Architecture) -> dict[str, Gap]:
        """The comparisons that admit a model."""
        stale, short = self._stale, State(self._stale.ids[:_SHORT])
        closing = Closing((1,), (1,), self._every_token)
        # This branch comes first, so that foreign columns lie between the others' first tokens and the rest.
        branch = State(stale.ids[:2] + (0,) * _OPENING)
        scores = [self._score(state) for state in (branch, short, State(stale.ids), stale)]
        generations = [Generate(state, _DECODED, (), closing) for state in (short, stale)]
        _, within, past, spliced, after_short, after_stale = self._run(architecture, [*scores, *generations])

        expected_short = self.reference.plain(short.ids + after_short.ids + closing.forced)[_SHORT - 1 :]
        expected = self.reference.spliced(stale.then(after_stale.ids + closing.forced))[_TURN - 1 :]
        if not _gap(expected[0], self._plain[-1]) > _MARGIN * self.tolerance:
            raise KvspliceError("a stale cache changes nothing in a tiny model of its config, so no splice is proved")
        decoding = max(_decoding_gap(after_short, expected_short), _decoding_gap(after_stale, expected))
        return {
            "short_text": Gap(_gap(within, self._plain[_SHORT - 1]), "a short text in a packed pass"),
            "past_windows": Gap(_gap(past, self._plain[-1]), "a text longer than its attention windows"),
            "splice": Gap(_gap(spliced, expected[0]), "a spliced span"),
            "decoding": Gap(decoding, "decoding in a batch"),
        }

    def moved_keys(self, architecture: Architecture) -> Gap:
        [ours] = self._run(architecture, [self._score(self._moved)])
        return Gap(_gap(ours, self.reference.spliced(self._moved)[-1]), "a span whose keys were moved")

    def _score(self, state: State) -> Score:
        return Score(state, tuple((token,) for token in self._every_token))

    def _run(self, architecture: Architecture, queries: list[Query]) -> list[Any]:
        plan = Plan(architecture, queries)
        return plan.answers(splice.execute(self._model, plan.job(Limits("float32", GIB))))


def _gap(ours: tuple[float, ...] | torch.Tensor, theirs: torch.Tensor) -> float:
    return float((torch.as_tensor(ours) - theirs).abs().max())


def _decoding_gap(generation: Generation, expected: torch.Tensor) -> float:
    """`expected` [tokens, vocab] starts where decoding does. Each token should be the reference's likeliest."""
    ids: Ids = generation.ids
    shortfalls = [float(row.max() - row[token]) for token, row in zip(ids, expected, strict=False)]
    return max([_gap(generation.log_probs, expected[-1]), *shortfalls])
