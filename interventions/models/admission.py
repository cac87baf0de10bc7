"""Decides, before any weights load, whether the engine can splice a model correctly."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvsplice.interventions.errors import KvspliceError, first_line, refuse_broken_companion
from kvsplice.interventions.models.architecture import Architecture

_STATELESS_LAYERS = {"mlp", "moe"}
_NO_ATTENTION = "it has no attention layers, and so no keys and values to splice"


def admit(config: Any, name: str, *, anew: bool = False) -> Architecture:
    """The model's architecture, once the engine is proved on it. `config` is left as it is.

    A process proves models that differ only in size once, unless `anew`.
    Raises `KvspliceError`, with the cause, for a model that cannot be spliced correctly.
    """
    from kvsplice.interventions.backends.optional_kernels import optional_kernels, without_kernels
    from kvsplice.interventions.models.proof.mixers import recurrent_bytes
    from kvsplice.interventions.models.proof.reading import describe, skeleton, without_quantisation
    from kvsplice.interventions.models.proof.trial import prove

    try:
        config = without_quantisation(config)
        _refuse_by_config(config.get_text_config())
        model = skeleton(config)
        if not hasattr(config.get_text_config().per_layer_config[0], "num_attention_heads"):
            raise KvspliceError(_NO_ATTENTION)
        found = describe(model, prove(config, anew=anew))
        if not found.mixers:
            return found
        with without_kernels(optional_kernels(model)):
            return replace(found, recurrent_bytes=recurrent_bytes(model, found.mixers))
    except KvspliceError as error:
        raise KvspliceError(f"{name} cannot be spliced: {error}.") from None
    except Exception as error:  # An unknown architecture's own code can raise anything.
        refuse_broken_companion(error)
        raise KvspliceError(
            f"{name} cannot be spliced: the engine could not be proved on a tiny model of its architecture, "
            f"{config.model_type} ({type(error).__name__}: {first_line(error)})."
        ) from error


def _refuse_by_config(text: Any) -> None:
    """These would fail the proof too, but it could not name the cause."""
    from kvsplice.interventions.models.proof.reading import ATTENTION_LAYERS, RECURRENT_LAYERS, layer_kinds

    kinds = layer_kinds(text)
    if others := sorted(kinds - ATTENTION_LAYERS - RECURRENT_LAYERS - _STATELESS_LAYERS):
        raise KvspliceError(
            f"it has {' and '.join(others)} layers, and the engine knows only recurrent layers, and full, sliding and "
            "chunked attention"
        )
    if kinds and not kinds & {*ATTENTION_LAYERS, "hybrid"}:
        raise KvspliceError(_NO_ATTENTION)
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise KvspliceError("its attention is not causal")
