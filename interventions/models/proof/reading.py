"""Reads an `Architecture` from a config. The tiny model and the real one are read by the same code."""

from __future__ import annotations

import copy
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.job import Masking
from kvsplice.interventions.models.architecture import Architecture, LayerCache, Proof, model_class
from kvsplice.interventions.private import attention_of

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT_LAYERS = {"conv", "hybrid", "linear_attention", "mamba"}


def layer_kinds(text: Any) -> set[str]:
    return set(getattr(text, "layer_types", None) or ())


@dataclass(frozen=True)
class MaskForm:
    """Which of a config's limits on attention the engine's masks apply, and how the model takes them."""

    window: bool = False
    chunk: bool = False
    per_layer_type: bool = False


@dataclass(frozen=True)
class Findings:
    """What a config does not say, and a tiny model of it shows."""

    masks: MaskForm
    cache: tuple[LayerCache, ...]
    proof: Proof


def without_quantisation(config: Any) -> Any:
    """A copy. How weights are stored does not change how a model attends."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def skeleton(config: Any) -> Any:
    """The model's modules, with no weights, set to the attention that the engine will use."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    if model_class(config) is AutoModelForCausalLM and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise KvspliceError(f"its architecture, {config.model_type}, is not a causal language model")
    # SDPA has no logit soft-capping: older transformers releases drop it without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with torch.device("meta"):
        # Left to choose, transformers takes SDPA if the model has it, and eager attention if not.
        return model_class(config).from_config(
            copy.deepcopy(config), attn_implementation="eager" if capped else None, dtype=torch.float32
        )


def mask_forms(text: Any) -> list[MaskForm]:
    """The forms that a model of this config may take, the likeliest first."""
    kinds = layer_kinds(text)
    windowed = [MaskForm(window=True)] if getattr(text, "sliding_window", None) else []
    if kinds & {"sliding_attention", "chunked_attention"}:
        return [MaskForm("sliding_attention" in kinds, "chunked_attention" in kinds, True), *windowed, MaskForm()]
    return [MaskForm(), *windowed] if kinds else [*windowed, MaskForm()]


def describe(model: Any, findings: Findings) -> Architecture:
    """The architecture of `model`, which may be a skeleton."""
    text = model.config.get_text_config()
    layers = list(text.per_layer_config)
    context, cause = context_limit(text)
    masking: Masking = {
        "window": text.sliding_window if findings.masks.window else None,
        "chunk": text.attention_chunk_size if findings.masks.chunk else None,
        "per_layer_type": findings.masks.per_layer_type,
    }
    return Architecture(
        heads=max(layer.num_attention_heads for layer in layers),
        head_dim=max(getattr(layer, "qk_head_dim", None) or head_dim(layer) for layer in layers),
        hidden_size=text.hidden_size,
        mlp_size=max(map(_mlp_size, layers)),
        vocabulary=text.vocab_size,
        parameters=model.num_parameters(),
        context=context,
        context_cause=cause,
        pass_columns=_column_limit(text),
        masking=masking,
        attention=attention_of(text),
        # The tiny model has two heads wherever the real one has several.
        cache=tuple(
            replace(cache, heads=_kv_heads(layer)) if cache.heads > 1 else cache
            for cache, layer in zip(findings.cache, layers, strict=False)
        ),
        proof=findings.proof,
    )


def head_dim(layer: Any) -> int:
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)


def context_limit(text: Any) -> tuple[int, str | None]:
    """The most tokens in a state, and the cause if the model itself allows more."""
    limits: list[tuple[int, str | None]] = [(getattr(text, "max_position_embeddings", None) or sys.maxsize, None)]
    for rope in rope_settings(getattr(text, "rope_parameters", None)):
        if rope.get("rope_type") == "longrope":
            cause = "past that its longrope scaling switches frequencies, and cached keys do not follow"
            limits.append((rope["original_max_position_embeddings"], cause))
    if columns := _column_limit(text):
        limits.append((columns, "past that it scales attention by a token's place in the batch"))
    return min(limits, key=lambda limit: limit[0])


def rope_settings(parameters: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A config's rotary settings, whether it has one set or one for each type of layer."""
    return [parameters, *(value for value in parameters.values() if isinstance(value, dict))] if parameters else []


def _column_limit(text: Any) -> int | None:
    """Temperature tuning counts a pass's columns as positions. It does nothing before `floor_scale`."""
    return text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", None) else None


def _kv_heads(layer: Any) -> int:
    named = getattr(layer, "num_key_value_heads", None) or getattr(layer, "num_kv_heads", None)
    return int(named or layer.num_attention_heads)


def _mlp_size(layer: Any) -> int:
    size = getattr(layer, "intermediate_size", None) or 4 * layer.hidden_size
    return int(max(size) if isinstance(size, list) else size)
