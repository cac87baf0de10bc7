"""Decides, before any weights load, whether the engine can splice a model correctly."""

from __future__ import annotations

from typing import Any

from kvsplice.interventions.errors import KvspliceError, first_line
from kvsplice.interventions.models.architecture import Architecture

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}
_RECURRENT = "it is recurrent or hybrid, so its layers do not all keep per-token keys and values"


def admit(config: Any, name: str) -> Architecture:
    """The model's architecture, once the engine is proved on it. `config` is left as it is.

    Raises `KvspliceError`, with the cause, for a model that cannot be spliced correctly.
    """
    from kvsplice.interventions.models.proof.reading import describe, skeleton, without_quantisation
    from kvsplice.interventions.models.proof.trial import prove

    try:
        config = without_quantisation(config)
        _refuse_by_config(config.get_text_config())
        model = skeleton(config)
        if not hasattr(config.get_text_config().per_layer_config[0], "num_attention_heads"):
            raise KvspliceError(_RECURRENT)
        return describe(model, prove(config))
    except KvspliceError as error:
        raise KvspliceError(f"{name} cannot be spliced: {error}.") from None
    except Exception as error:  # An unknown architecture's own code can raise anything.
        raise KvspliceError(
            f"{name} cannot be spliced: the engine could not be proved on a tiny model of its architecture, "
            f"{config.model_type} ({type(error).__name__}: {first_line(error)})."
        ) from error


def _refuse_by_config(text: Any) -> None:
    """These would fail the proof too, but it could not name the cause."""
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if others & _RECURRENT_LAYERS:
        raise KvspliceError(_RECURRENT)
    if others:
        raise KvspliceError(f"it has {min(others)} layers, and the engine masks only full, sliding and chunked ones")
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise KvspliceError("its attention is not causal")
