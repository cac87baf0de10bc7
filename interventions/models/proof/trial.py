"""Proves the engine on a config, by putting the same short conversations to it and to the reference splice."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from typing import Any

import nnsight
import torch
from kvsplice.interventions.backends.optional_kernels import optional_kernels, without_kernels
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.execution import interpreter
from kvsplice.interventions.execution.caches import kv_layers_of
from kvsplice.interventions.limits import GIB, Limits
from kvsplice.interventions.models.architecture import HEADS_AND_HALVES, MOVED_KEYS, Architecture, LayerCache, Proof
from kvsplice.interventions.models.proof.mixers import locate_mixers, recurrent_layers
from kvsplice.interventions.models.proof.reading import (
    RECURRENT_LAYERS,
    Findings,
    context_limit,
    describe,
    layer_kinds,
    mask_forms,
)
from kvsplice.interventions.models.proof.reference import HybridReference, Reference
from kvsplice.interventions.models.proof.rotary import find_ropes
from kvsplice.interventions.models.proof.shrinking import CHUNK, VOCABULARY, WINDOW, random_model, shrink
from kvsplice.interventions.queries import Closing, Generate, Generation, Query, Score
from kvsplice.interventions.states import Ids, State, with_stale_reply

# Far enough for slow rotary frequencies to show.
_FAR_POSITION = 997
_TOKEN = (1,)
# By shrunk config, so that models which differ only in size share one proof.
PROVED: dict[str, Findings] = {}

TOLERANCE = 1e-3
# A comparison counts only if leaving the splice out would fail it this many times over.
_MARGIN = 10
# The reply lies past a window and a chunk, and the last token still sees it.
_OPENING, _REPLY, _TURN, _SHIFT, _DECODED = CHUNK + 2, 4, 3, 2, 2
_SHORT = WINDOW - 2


def prove(config: Any, *, anew: bool = False) -> Findings:
    """Raises `KvspliceError`, saying what differed, unless the engine matches plain transformers."""
    tiny = shrink(config)
    key = tiny.to_json_string(use_diff=False)
    if anew:
        PROVED.pop(key, None)
    if key not in PROVED:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            model = random_model(tiny)
            with without_kernels(optional_kernels(model)):
                PROVED[key] = _try(model)
    return PROVED[key]


def _try(model: Any) -> Findings:
    comparisons = Comparisons(model)
    at_zero = comparisons.reference.cache_of(_TOKEN)
    mixers = locate_mixers(model, recurrent_layers(at_zero)) if comparisons.is_hybrid else {}
    shapes = {
        index: (layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3])
        for index, layer in kv_layers_of(at_zero).items()
    }
    if not shapes or (len(shapes) < len(at_zero.layers) and not mixers):
        raise KvspliceError("its layers do not all keep per-token keys and values, or a state that the engine knows")
    cache = tuple(LayerCache(*shapes.get(i, (0, 0, 0)), mixer=mixers.get(i)) for i in range(len(at_zero.layers)))
    findings = _find_masks(model, comparisons, cache)

    lacks = {}
    try:
        findings = _with_moved_keys(model, comparisons, findings, at_zero)
    except KvspliceError as error:
        lacks[MOVED_KEYS] = str(error)
    if getattr(model.config.get_text_config(), "kv_lora_rank", None) and any(layer.heads == 1 for layer in cache):
        lacks[HEADS_AND_HALVES] = "its cache holds one compressed vector for all of them"
    capabilities = tuple(name for name in (MOVED_KEYS, HEADS_AND_HALVES) if name not in lacks)
    return replace(findings, proof=Proof(findings.proof.gaps, capabilities, lacks))


def _find_masks(model: Any, comparisons: Comparisons, cache: tuple[LayerCache, ...]) -> Findings:
    """The first form of mask under which every required comparison passes. Otherwise, the likeliest's failure."""
    failures = []
    for form in mask_forms(model.config.get_text_config()):
        findings = Findings(form, cache, Proof())
        try:
            gaps = comparisons.required(describe(model, findings))
            for gap in gaps.values():
                _require_close(gap, comparisons.tolerance)
        except Exception as error:  # A model that takes another form of mask can raise anything.
            failures.append(error)
        else:
            return replace(findings, proof=Proof({name: gap.nats for name, gap in gaps.items()}))
    raise failures[0]


def _with_moved_keys(model: Any, comparisons: Comparisons, findings: Findings, at_zero: Any) -> Findings:
    position = min(_FAR_POSITION, context_limit(model.config.get_text_config())[0] - 1)
    ropes = find_ropes(model, at_zero, comparisons.reference.cache_of(_TOKEN, position), position)
    cache = tuple(replace(layer, rope=rope) for layer, rope in zip(findings.cache, ropes, strict=True))
    gap = comparisons.moved_keys(describe(model, Findings(findings.masks, cache, Proof(capabilities=(MOVED_KEYS,)))))
    _require_close(gap, comparisons.tolerance)
    return Findings(findings.masks, cache, Proof({**findings.proof.gaps, MOVED_KEYS: gap.nats}))


def _require_close(gap: Gap, tolerance: float) -> None:
    if not gap.nats <= tolerance:
        raise KvspliceError(
            f"on a tiny model of its config, the engine differs from plain transformers by {gap.nats:.2g} nats "
            f"on {gap.subject} (the tolerance is {tolerance:.2g})"
        )


@dataclass(frozen=True)
class Gap:
    """The largest difference in a log-probability, in nats, and what was being compared."""

    nats: float
    subject: str


class Comparisons:
    """The engine against the reference, on one tiny model.

    `tolerance` is `TOLERANCE`, or less for a model whose log-probabilities spread over less than a nat.
    """

    def __init__(self, model: Any) -> None:
        self.is_hybrid = bool(layer_kinds(model.config.get_text_config()) & RECURRENT_LAYERS)
        self.reference = (HybridReference if self.is_hybrid else Reference)(model)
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
        other_probe = stale.prefix(stale.spliced_length).then((0,))
        scores = [self._score(state) for state in (branch, short, State(stale.ids), other_probe, stale)]
        generations = [Generate(state, _DECODED, (), closing) for state in (short, stale)]
        _, within, past, _, packed, after_short, after_stale = self._run(architecture, [*scores, *generations])
        # Alone, its passes take the model's own causal mask.
        [alone] = self._run(architecture, [self._score(stale)])

        expected_short = self.reference.plain(short.ids + after_short.ids + closing.forced)[_SHORT - 1 :]
        expected = self.reference.spliced(stale.then(after_stale.ids + closing.forced))[_TURN - 1 :]
        if not _gap(expected[0], self._plain[-1]) > _MARGIN * self.tolerance:
            raise KvspliceError("a stale cache changes nothing in a tiny model of its config, so no splice is proved")
        decoding = max(_decoding_gap(after_short, expected_short), _decoding_gap(after_stale, expected))
        gaps = {
            "short_text": Gap(_gap(within, self._plain[_SHORT - 1]), "a short text in a packed pass"),
            "past_windows": Gap(_gap(past, self._plain[-1]), "a text longer than its attention windows"),
            "splice": Gap(max(_gap(packed, expected[0]), _gap(alone, expected[0])), "a spliced span"),
            "decoding": Gap(decoding, "decoding in a batch"),
        }
        if self.is_hybrid:
            # These texts are too short to be worth a snapshot otherwise.
            [resumed] = self._run(architecture, [self._score(stale)], snapshot_worth=1)
            subject = "several tokens at once on top of a stored recurrent state"
            gaps["snapshots"] = Gap(_gap(resumed, expected[0]), subject)
        return gaps

    def moved_keys(self, architecture: Architecture) -> Gap:
        [ours] = self._run(architecture, [self._score(self._moved)])
        return Gap(_gap(ours, self.reference.spliced(self._moved)[-1]), "a span whose keys were moved")

    def _score(self, state: State) -> Score:
        return Score(state, tuple((token,) for token in self._every_token))

    def _run(self, architecture: Architecture, queries: list[Query], **limits: Any) -> list[Any]:
        plan = Plan(architecture, queries)
        return plan.answers(interpreter.execute(self._model, plan.job(Limits("float32", GIB, **limits))))


def _gap(ours: tuple[float, ...] | torch.Tensor, theirs: torch.Tensor) -> float:
    return float((torch.as_tensor(ours) - theirs).abs().max())


def _decoding_gap(generation: Generation, expected: torch.Tensor) -> float:
    """`expected` [tokens, vocab] starts where decoding does. Each token should be the reference's likeliest."""
    ids: Ids = generation.ids
    shortfalls = [float(row.max() - row[token]) for token, row in zip(ids, expected, strict=False)]
    return max([_gap(generation.log_probs, expected[-1]), *shortfalls])
