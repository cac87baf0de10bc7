"""What the engine must know of a model. `admission.py` finds it, before any weights load."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.job import Masking, Mixer, Rope
from kvsplice.interventions.states import Ids, Part, State, Vector

MOVED_KEYS, HEADS_AND_HALVES = "moved_keys", "heads_and_halves"


@dataclass(frozen=True)
class Proof:
    """How the engine compared with plain transformers, on a tiny random model of the same config."""

    # By comparison, the largest difference in any token's log-probability, in nats.
    gaps: dict[str, float] = field(default_factory=dict, hash=False)
    # MOVED_KEYS: keys can be rotated to other positions. HEADS_AND_HALVES: heads, keys and values splice apart.
    capabilities: tuple[str, ...] = ()
    # For each capability that is absent, the cause.
    lacks: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps of each token. `rope` is `None` if that holds no rotary position.

    In a hybrid, a layer may have no `heads`, and may have a recurrent `mixer`, for which each token's input is kept.
    """

    heads: int
    key_width: int
    value_width: int
    rope: Rope | None = field(default=None, hash=False)
    mixer: Mixer | None = field(default=None, hash=False)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_width, self.value_width


@dataclass(frozen=True)
class RecurrentBytes:
    """What one conversation needs in a hybrid's recurrent layers."""

    state: int = 0
    """Of all the layers together."""
    least_work: int = 0
    work_a_token: int = 0
    """While one layer runs. A scan pads a short text to a whole chunk, hence the least."""


@dataclass(frozen=True)
class Architecture:
    """A model's sizes, masks and cache layout, as the proof found them.

    Where layers differ, `head_dim` and `mlp_size` are the largest.
    """

    heads: int
    head_dim: int
    hidden_size: int
    mlp_size: int
    vocabulary: int
    parameters: int
    # The most tokens in a state, and the cause if that is fewer than the model's config allows.
    context: int
    context_cause: str | None
    # The most tokens in one packed pass, for a model that takes positions from a pass's columns.
    pass_columns: int | None
    masking: Masking = field(hash=False)
    # transformers' `attn_implementation`.
    attention: str
    # A hybrid's every layer, or else those that keep K/V. Any after them read theirs.
    cache: tuple[LayerCache, ...]
    proof: Proof
    recurrent_bytes: RecurrentBytes = RecurrentBytes()

    @cached_property
    def mixers(self) -> dict[int, Mixer]:
        """By layer. Only a hybrid has any."""
        return {index: layer.mixer for index, layer in enumerate(self.cache) if layer.mixer}

    @property
    def kv_layers(self) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.cache) if layer.heads)

    @property
    def keeping_layers(self) -> tuple[int, ...]:
        """Those that keep K/V or a recurrent state. A hybrid's layer may be only an MLP."""
        return tuple(index for index, layer in enumerate(self.cache) if layer.heads or layer.mixer)

    def shapes_read(self, layer: int) -> list[tuple[int, int]]:
        """The heads and width of each tensor that a read of `layer` gives."""
        cached, shapes = self.cache[layer], []
        if cached.heads:
            shapes += [(cached.heads, cached.key_width), (cached.heads, cached.value_width)]
        if cached.mixer:
            shapes.append((1, self.hidden_size))
        return shapes

    @property
    def layers(self) -> int:
        return len(self.cache)

    @property
    def kv_heads(self) -> int:
        """The most that any layer has."""
        return max(layer.heads for layer in self.cache)

    @property
    def has_one_kv_head(self) -> bool:
        """Whether all the query heads of some layer share their keys."""
        return any(layer.heads == 1 for layer in self.cache)

    @property
    def moves_keys(self) -> bool:
        return MOVED_KEYS in self.proof.capabilities

    def admit(self, state: State, room: int = 0) -> None:
        """Refuse a state, with `room` more tokens to come, that this model cannot hold."""
        self._admit_without_sources(state, room)
        seen, waiting = set(), state.sources
        while waiting:
            if (source := waiting.pop()) not in seen:
                seen.add(source)
                self._admit_without_sources(source)
                waiting += source.sources

    def _admit_without_sources(self, state: State, room: int = 0) -> None:
        length = state.first_position + len(state.ids) + room
        if length > self.context:
            cause = f" here, since {self.context_cause}" if self.context_cause else ""
            raise KvspliceError(f"This needs {length:,} tokens; the model's context holds {self.context:,}{cause}.")
        self.admit_tokens(state.ids, "A state")
        for span in state.spans:
            self._admit_part(span.part)
        for steering in state.steering:
            for vector in steering.vectors:
                self._admit_vector(vector, steering.length)
        if state.readers:
            _check_range("Query head", state.readers.heads, self.heads)
        if state.carries:
            self.require_hybrid("A recurrent state cannot be kept")

    def require_hybrid(self, consequence: str) -> None:
        if not self.mixers:
            raise KvspliceError(f"{consequence}: this model has no recurrent layers.")

    def require_kv(self, layers: tuple[int, ...]) -> None:
        """Refuse `layers` unless one of them keeps keys and values."""
        self.admit_layers(layers)
        if layers and not any(self.cache[layer].heads for layer in layers):
            kind = "is recurrent" if self.cache[layers[0]].mixer else "has no attention"
            raise KvspliceError(
                f"Layer {layers[0]} {kind}, so it has no keys, values or heads. "
                f"The layers with attention are {', '.join(map(str, self.kv_layers))}."
            )

    def admit_layers(self, layers: tuple[int, ...]) -> None:
        _check_range("Layer", layers, self.layers)

    def admit_tokens(self, ids: Ids, what: str) -> None:
        if not ids:
            raise KvspliceError(f"{what} needs at least one token.")
        _check_range("Token", (min(ids), max(ids)), self.vocabulary)

    def ropes(self) -> list[Rope | None]:
        """How each layer's keys are moved. Refuses a model on which that is not proved."""
        self._require(MOVED_KEYS, "cached keys cannot be moved")
        return [layer.rope for layer in self.cache]

    def _admit_part(self, part: Part) -> None:
        _check_range("Layer", part.layers, self.layers)
        if part.divides_a_layer:
            self._require(HEADS_AND_HALVES, "heads, keys and values cannot be spliced apart")
            self.require_kv(part.layers or ())
        if part.heads is not None:
            _check_range("K/V head", part.heads, self.kv_heads)
            for layer in self.kv_layers:
                if part.layers is None or layer in part.layers:
                    _check_range("K/V head", part.heads, self.cache[layer].heads, f"layer {layer}")

    def _admit_vector(self, vector: Vector, tokens: int) -> None:
        self._admit_part(Part(layers=(vector.layer,), keys=False))
        heads, *widths = self.cache[vector.layer].shape
        if vector.shape not in {(heads, count, widths[vector.tensor]) for count in (1, tokens)}:
            raise KvspliceError(
                f"A vector for layer {vector.layer} must have the shape [{heads}, {widths[vector.tensor]}] or "
                f"[{heads}, {tokens}, {widths[vector.tensor]}], which is K/V heads, tokens and width."
            )

    def _require(self, capability: str, consequence: str) -> None:
        if capability not in self.proof.capabilities:
            raise KvspliceError(f"This model's {consequence}: {self.proof.lacks[capability]}.")


def _check_range(what: str, indices: tuple[int, ...] | None, count: int, owner: str = "this model") -> None:
    for index in indices or ():
        if not 0 <= index < count:
            raise KvspliceError(f"{what} {index} is out of range: {owner} has 0 to {count - 1}.")


def model_class(config: Any) -> Any:
    """The transformers auto class that builds or loads this config's model, with any vision tower that it has."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    composite = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if composite else AutoModelForCausalLM
