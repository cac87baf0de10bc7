"""What the engine must know of a model, read from its config before any weights load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import Ids, State

# Each of these is tested against a plain-transformers splice. Others may attend, cache or rotate
# in ways that a packed mask would silently get wrong.
SUPPORTED = (
    "gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral",
    "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip
_ONE_WINDOW_FOR_ALL_LAYERS = ("mistral", "mixtral", "phi3", "qwen3_moe")
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    mlp_size: int
    vocabulary: int
    parameters: int
    context: int
    window: int | None
    mask_per_layer_type: bool
    attention: str
    frequencies: tuple[tuple[float, ...], ...] | None

    def admit(self, state: State, room: int = 0) -> None:
        """Refuse a state, with `room` more tokens to come, that this model cannot hold."""
        length = state.first_position + len(state.ids) + room
        if length > self.context:
            raise KvspliceError(f"This needs {length:,} tokens; the model's context holds {self.context:,}.")
        self.admit_tokens(state.ids, "A state")
        for span in state.spans:
            self.admit(span.source)
            _check_range("Layer", span.part.layers, self.layers)
            _check_range("K/V head", span.part.heads, self.kv_heads)

    def admit_tokens(self, ids: Ids, what: str) -> None:
        if not ids:
            raise KvspliceError(f"{what} needs at least one token.")
        _check_range("Token", (min(ids), max(ids)), self.vocabulary)

    def rotary_frequencies(self) -> tuple[tuple[float, ...], ...]:
        if self.frequencies is None:
            raise KvspliceError("This model has no rotary positions, so its cached keys cannot be moved.")
        return self.frequencies


def _check_range(what: str, indices: tuple[int, ...] | None, count: int) -> None:
    for index in indices or ():
        if not 0 <= index < count:
            raise KvspliceError(f"{what} {index} is out of range: this model has 0 to {count - 1}.")


def model_class(config: Any) -> Any:
    """The transformers auto class that builds or loads this config's language model."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM


def read_architecture(config: Any, name: str) -> Architecture:
    """Raises `KvspliceError` for a model that cannot be spliced correctly."""
    import torch

    text = config.get_text_config()
    layer_types = list(getattr(text, "layer_types", None) or [])
    if reason := _obstacle(config.model_type, text, layer_types):
        raise KvspliceError(f"{name} cannot be spliced: {reason}.")
    with torch.device("meta"):
        skeleton = model_class(config).from_config(config, attn_implementation="eager")
    mixed = "sliding_attention" in layer_types and config.model_type not in _ONE_WINDOW_FOR_ALL_LAYERS
    windowed = mixed or config.model_type in _ONE_WINDOW_FOR_ALL_LAYERS
    heads = text.num_attention_heads
    return Architecture(
        layers=text.num_hidden_layers,
        heads=heads,
        kv_heads=getattr(text, "num_key_value_heads", None) or heads,
        head_dim=getattr(text, "head_dim", None) or text.hidden_size // heads,
        hidden_size=text.hidden_size,
        mlp_size=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
        vocabulary=text.vocab_size,
        parameters=skeleton.num_parameters(),
        context=text.max_position_embeddings,
        window=text.sliding_window if windowed else None,
        mask_per_layer_type=mixed,
        # SDPA has no logit soft-capping: older transformers releases drop it without a word.
        attention="eager" if getattr(text, "attn_logit_softcapping", None) else "sdpa",
        frequencies=_frequencies(skeleton, text, layer_types),
    )


def _obstacle(model_type: str, text: Any, layer_types: list[str]) -> str | None:
    other_layers = set(layer_types) - {"full_attention", "sliding_attention"}
    if other_layers or any(word in model_type for word in ("mamba", "rwkv", "recurrent")):
        return "it is recurrent or hybrid, so its layers do not all keep per-token keys and values"
    if model_type not in SUPPORTED:
        return f"its architecture, {model_type}, is not among those tested ({', '.join(SUPPORTED)})"
    if getattr(text, "use_bidirectional_attention", False):
        return "its attention is not causal"
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in _LENGTH_DEPENDENT_ROPE:
            return f"its {settings['rope_type']} rotary scaling depends on what else is in a batch"
    return None


def _frequencies(skeleton: Any, text: Any, layer_types: list[str]) -> tuple[tuple[float, ...], ...] | None:
    """Per layer, the rotary frequencies from the model's own class; empty where a layer has none."""
    classes = [type(module) for name, module in skeleton.named_modules() if name.endswith("rotary_emb")]
    if not classes:
        return None
    buffers = dict(classes[0](text).named_buffers())
    rotates = getattr(text, "no_rope_layers", None) or [True] * text.num_hidden_layers
    return tuple(
        tuple(buffers["inv_freq" if "inv_freq" in buffers else f"{layer_types[layer]}_inv_freq"].tolist())
        if rotates[layer]
        else ()
        for layer in range(text.num_hidden_layers)
    )
