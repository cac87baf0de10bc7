"""Proves the engine on a config, and finds what the config does not say."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import HEADS_AND_HALVES, MOVED_KEYS, LayerCache, Proof
from kvsplice.interventions.models.proof.comparisons import Comparisons, Gap
from kvsplice.interventions.models.proof.reading import Findings, context_limit, describe, mask_forms
from kvsplice.interventions.models.proof.rotary import find_turnings
from kvsplice.interventions.models.proof.shrinking import random_model, shrink

# Far enough for slow rotary frequencies to show.
_FAR_POSITION = 997
_TOKEN = (1,)
# By shrunk config, so that models which differ only in size share one proof.
PROVED: dict[str, Findings] = {}


def prove(config: Any) -> Findings:
    """Raises `KvspliceError`, saying what differed, unless the engine matches plain transformers."""
    tiny = shrink(config)
    key = tiny.to_json_string(use_diff=False)
    if key not in PROVED:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            PROVED[key] = _try(random_model(tiny))
    return PROVED[key]


def _try(model: Any) -> Findings:
    comparisons = Comparisons(model)
    at_zero = comparisons.reference.cache_of(_TOKEN)
    if not at_zero.layers or any(layer.keys is None for layer in at_zero.layers):
        raise KvspliceError("its layers do not all keep per-token keys and values")
    cache = tuple(LayerCache(kv.keys.shape[1], kv.keys.shape[3], kv.values.shape[3]) for kv in at_zero.layers)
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
    turnings = find_turnings(model, at_zero, comparisons.reference.cache_of(_TOKEN, position), position)
    cache = tuple(replace(layer, turning=turning) for layer, turning in zip(findings.cache, turnings, strict=True))
    gap = comparisons.moved_keys(describe(model, Findings(findings.masks, cache, Proof(capabilities=(MOVED_KEYS,)))))
    _require_close(gap, comparisons.tolerance)
    return Findings(findings.masks, cache, Proof({**findings.proof.gaps, MOVED_KEYS: gap.nats}))


def _require_close(gap: Gap, tolerance: float) -> None:
    if not gap.nats <= tolerance:
        raise KvspliceError(
            f"on a tiny model of its config, the engine differs from plain transformers by {gap.nats:.2g} nats "
            f"on {gap.subject} (the tolerance is {tolerance:.2g})"
        )
