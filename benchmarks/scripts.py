"""Careful scripts in plain transformers for an audit and for a sweep. Each is given its tokens and its plan ready-made.

A function here returns kvsplice's work, the script's, and what compares their results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from kvsplice.beds.core.wordings import FIT
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.pool_reader import choose_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.beds.sweep import DIRECTIONS, choose_sites
from kvsplice.interventions.states import Ids, Span
from rapidfuzz.distance import Prefix
from transformers import DynamicCache

import kvsplice
from benchmarks.plain import Layers, Plain, layers_of, parting_margin
from benchmarks.task import Gaps
from kvsplice.audit.logs.case_file import DEFAULT_TURNS, cases_from
from kvsplice.audit.logs.entries import LogEntry
from kvsplice.policies.names import RECOMPUTE
from kvsplice.policies.serving import serve
from kvsplice.store.manifest import SweepRecord
from kvsplice.study.rows import Run
from kvsplice.study.task import Experiment

Contest = tuple[Callable[[], Any], Callable[[], Any], Callable[[Any, Any], Gaps]]
POLICIES = ("keep-downstream", "window:8", "llama.cpp:16", "chunks:16")
ANSWER_TOKENS = 32


class _Request(NamedTuple):
    """What one policy does with one request: the cache that it meets, its own tokens, and the spans that it reuses."""

    case: str
    policy: str
    cached: Ids
    visible: Ids
    spans: tuple[Span, ...]


def audit_script(model: kvsplice.Model, plain: Plain, log: list[dict[str, Any]]) -> Contest:
    """The script keeps a cache for each policy from request to request, and calls `generate` once for each answer."""
    chat = model._handle.chat
    requests = []
    for case in cases_from(starmap(LogEntry, enumerate(log, 1)), Path("log"), None, DEFAULT_TURNS).cases:
        transcript = case.transcript(chat)
        for policy in (RECOMPUTE, *POLICIES):
            spans = serve(policy, transcript).state.spans
            requests.append(_Request(str(case.id), policy, transcript.cached, transcript.visible, spans))

    def ours() -> dict[tuple[str, str], list[int]]:
        result = kvsplice.run_audit(log, model, policies=POLICIES, max_tokens=ANSWER_TOKENS, progress=False)
        return {(str(row["case"]), row["policy"]): row["token_ids"] for row in result["answers"]}

    def theirs() -> dict[tuple[str, str], tuple[list[int], torch.Tensor]]:
        left: dict[str, tuple[Ids, Layers]] = {}
        answers = {}
        for request in requests:
            ids, layers = left.get(request.policy, ((), []))
            if request.spans:
                layers = layers_of(_cache_of(plain, request.cached, ids, layers, ()))
                ids = request.cached
            cache = _cache_of(plain, request.visible[:-1], ids, layers, request.spans)
            answers[request.case, request.policy] = plain.greedy(request.visible, cache, ANSWER_TOKENS)
            left[request.policy] = request.visible, layers_of(cache)
        return answers

    def gaps(our_texts: Any, their_texts: Any) -> Gaps:
        margins = [
            parting_margin(our_texts[key], ids, logits, chat.stops) for key, (ids, logits) in their_texts.items()
        ]
        return Gaps(texts=margins, choices=[])

    return ours, theirs, gaps


def _cache_of(plain: Plain, ids: Ids, held_ids: Ids, held: Layers, spans: tuple[Span, ...]) -> Any:
    """A cache of `ids`, whose common prefix with `held_ids` and whose `spans` come from `held`."""
    cache = DynamicCache()
    if prefix := Prefix.similarity(ids, held_ids):
        plain.append(cache, held, 0, prefix)
    for span in spans:
        if gap := ids[cache.get_seq_length() : span.start]:
            plain.log_probs(gap, cache)
        plain.append(cache, held, span.source_start, span.length)
    if rest := ids[cache.get_seq_length() :]:
        plain.log_probs(rest, cache)
    return cache


def sweep_script(model: kvsplice.Model, plain: Plain, items: int, seed: int) -> Contest:
    """The script computes an item's two caches once, and scores both orders of the probe in one batch for each cell."""
    handle, chat = model._handle, model._handle.chat
    architecture = handle.checkpoint.architecture
    sites = choose_sites(["layers"], (architecture.layers, architecture.kv_heads), widths=[1])
    sampling = Sampling(choose_pool(None, "utf-8", None, None), items, seed, 1, "natural")
    turns = [chat.probe_turn(FIT.prompt(FIT.text, order)) for order in FIT.orders]
    options = [[token for (token,) in FIT.continuations(chat, order)] for order in FIT.orders]
    drawn: list[Item] = []

    def ours() -> dict[tuple[str, str, int | None], float | None]:
        with TemporaryDirectory() as folder:
            experiment = Experiment(handle, sampling, Path(folder))
            experiment.add_sweep(SweepRecord(probe=FIT.name, readout="letters", items=items, sites=sites))
            experiment.run(shown=False)
            run = Run.read(Path(folder))
        drawn[:] = run.items.values()
        return {(key.item, key.cell, key.order): row.log_odds for key, row in run.rows.items()}

    def cells(item: Item) -> Iterator[tuple[str, Layers]]:
        opening, reply = plain.prompt(item.edited_question), list(item.reply_ids)
        source, cache = DynamicCache(), DynamicCache()
        plain.log_probs(plain.prompt(item.question) + reply, source)
        plain.log_probs(opening, cache)
        stale = DynamicCache()
        plain.append(stale, layers_of(cache), 0, len(opening))
        plain.append(stale, layers_of(source), source.get_seq_length() - len(reply), len(reply))
        plain.log_probs(reply, cache)
        ends = layers_of(cache), layers_of(stale)
        yield from zip(("off_recomputed", "off_cached"), ends, strict=True)
        for direction, (base, other) in zip(DIRECTIONS, (ends, ends[::-1]), strict=True):
            for site in sites:
                layers = [(other if layer in (site.layers or ()) else base)[layer] for layer in range(len(base))]
                yield site.cell(direction).name, layers

    def theirs() -> dict[tuple[str, str, int], float]:
        prompts = [plain.tokenizer.decode(plain.prompt(item.question)) for item in drawn]
        batch = plain.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(plain.model.device)
        plain.model.generate(**batch, max_new_tokens=max(len(item.reply_ids) for item in drawn), do_sample=False)
        scores, probes = {}, torch.tensor(turns, device=plain.model.device)
        for item in drawn:
            for name, layers in cells(item):
                cache = DynamicCache()
                for layer, (keys, values) in enumerate(layers):
                    cache.update(keys.expand(2, -1, -1, -1), values.expand(2, -1, -1, -1), layer)
                logits = plain.model(probes, **plain.holding(cache), logits_to_keep=1).logits[:, -1].float()
                for order, (first, second) in enumerate(options):
                    scores[item.item, name, order] = float(logits[order, first] - logits[order, second])
        return scores

    def gaps(our_scores: Any, their_scores: Any) -> Gaps:
        return Gaps(texts=[], choices=[abs(score - their_scores[key]) for key, score in our_scores.items()])

    return ours, theirs, gaps
