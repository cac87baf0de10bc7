"""Shrinks a model's own config to a tiny random model that attends and caches as the real one does.

Every layer stays, and so does the width of each head, so that the tiny model has the real one's pattern of
layers and its rotary frequencies. Windows shrink until a short text passes them.
"""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.proof.reading import head_dim, rope_settings, skeleton

VOCABULARY, WINDOW, CHUNK, SWITCH = 64, 7, 11, 32
_HEADS, _HIDDEN_SIZE, _MOST_PARAMETERS = 2, 64, 200_000_000
# The most that a setting may be, by its name.
_CEILINGS = {
    r"vocab_size.*": VOCABULARY,
    r"(.*_)?(window|window_size|window_length)|index_topk": WINDOW,
    r"attention_chunk_size": CHUNK,
    r"floor_scale": SWITCH,
    r"num_(attention|key_value|kv)_heads": _HEADS,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|d_ff|dff|q_lora_rank|hidden_size_per_layer_input": 32,
    # Every token goes to every expert, so that rounding cannot send it to another.
    r"(num|num_local|n_routed|moe_num)_experts|(num_)?experts_per_tok(en)?|top_k_experts|moe_(k|topk)": 2,
    r"n_groups?|topk_group|mamba_n_groups|linear_num_key_heads": 1,
    r"mamba_(n|num)_heads|linear_num_value_heads": _HEADS,
    r"linear_(key|value)_head_dim|mamba_head_dim|mamba_d_ssm|mamba_dt_rank": 16,
    r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 8,
    r"(bos|eos|pad)_token_id": 0,
}
_RECURRENCE = {"A_log": -3.0, "dt_bias": 0.0}
_ALL_EXPERTS = ("num_experts_per_tok", "experts_per_token", "top_k_experts")


def shrink(config: Any) -> Any:
    """A tiny config of the same kind. Only the language model's part of it is shrunk."""
    text = config.get_text_config()
    settings = _lowered(text.to_dict())
    for name in ("_name_or_path", "architectures", "dtype", "transformers_version"):
        settings.pop(name, None)
    first = text.per_layer_config[0]
    # Many models work out a head's width from the hidden size.
    derived = first.num_attention_heads * head_dim(first) == first.hidden_size
    hidden = _HEADS * head_dim(first) if derived else _HIDDEN_SIZE
    for name, value in {"hidden_size": hidden, "num_attention_heads": _HEADS}.items():
        settings[text.attribute_map.get(name, name)] = value
    settings |= {name: 2 for name in _ALL_EXPERTS if settings.get(name)}
    if "mamba_d_head" in settings:
        settings["mamba_d_head"] = "auto"
    settings["initializer_range"] = hidden**-0.5
    for rope in rope_settings(settings.get("rope_parameters")):
        if rope.get("rope_type") == "longrope":
            for holder in (rope, settings):
                holder["original_max_position_embeddings"] = SWITCH
    tiny_text = type(text)(**settings)
    if text is config:
        return tiny_text
    tiny = copy.deepcopy(config)
    tiny.name_or_path = ""
    setattr(tiny, next(name for name in config.sub_configs if getattr(config, name) is text), tiny_text)
    return tiny


def random_model(tiny: Any) -> Any:
    """The language model of a shrunk config, on the CPU in float32, with the same weights each time."""
    model = skeleton(tiny)
    wrapped = tiny.get_text_config() is not tiny
    if wrapped:
        _drop_all_but(model, {model.get_decoder(), model.get_output_embeddings()})
    if model.num_parameters() > _MOST_PARAMETERS:
        raise KvspliceError(f"its architecture, {tiny.model_type}, has sizes that the proof cannot shrink")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model = _with_language_model(model) if wrapped else type(model)(model.config)
    for module in model.modules():
        # A scale made for trained weights leaves random attention too flat to show a fault, or too sharp to repeat.
        if isinstance(getattr(module, "scaling", None), float) and hasattr(module, "head_dim"):
            module.scaling = module.head_dim**-0.5
    for name, weight in model.requires_grad_(False).named_parameters():
        # As drawn, a recurrent state takes in too little, or forgets it too soon, to show a fault.
        if (value := _RECURRENCE.get(name.rpartition(".")[2])) is not None:
            weight.fill_(value)
    return model.float().eval()


def _with_language_model(wrapper: Any) -> Any:
    """Gives a skeleton's decoder and output layer real weights."""
    decoder = wrapper.get_decoder()
    path = next(path for path, module in wrapper.named_modules() if module is decoder)
    wrapper.set_submodule(path, type(decoder)(decoder.config))
    wrapper.get_output_embeddings().to_empty(device="cpu").reset_parameters()
    return wrapper


def _lowered(settings: dict[Any, Any]) -> dict[Any, Any]:
    lowered = {}
    for name, value in settings.items():
        ceiling = next((most for pattern, most in _CEILINGS.items() if re.fullmatch(pattern, str(name))), None)
        if isinstance(value, dict):
            value = _lowered(value)
        elif ceiling is not None and isinstance(value, list):
            value = [_at_most(each, ceiling) for each in value]
        elif ceiling is not None:
            value = _at_most(value, ceiling)
        lowered[name] = value
    return lowered


def _at_most(value: Any, ceiling: int) -> Any:
    return min(value, ceiling) if type(value) is int else value


def _drop_all_but(module: torch.nn.Module, kept: set[torch.nn.Module]) -> None:
    """Removes vision and audio towers, which text never reaches."""
    for name, child in module.named_children():
        if kept.isdisjoint(child.modules()):
            setattr(module, name, torch.nn.Identity())
        elif child not in kept:
            _drop_all_but(child, kept)
