"""Learns a model's cache from a pass of one token, since a server's weights and config cannot be read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.caches import kv_layers_of, new_cache, recurrent_states_of
from kvsplice.interventions.splice import trace

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Bank, CacheLayout
    from kvsplice.interventions.job import Mixer


def find_layout(model: Any, mixers: dict[int, Mixer]) -> CacheLayout:
    """The cache's class, argument name, shapes, dtype and devices. `mixers` are a hybrid's recurrent layers."""
    zero = torch.zeros(1, 1, dtype=torch.long)
    one_token = {"input_ids": zero, "position_ids": zero}
    modules, recurrent_inputs = find_mixers(model, mixers), {}

    def read_recurrent_inputs() -> None:
        for layer, mixer in modules.items():
            recurrent_inputs[layer] = mixer["norm"].output

    output = trace(model, one_token, read_recurrent_inputs)
    cache_name = "cache" if "cache" in output else "past_key_values"
    cache = output[cache_name]
    kv_layers = kv_layers_of(cache)

    sample: Bank = {layer: {} for layer in sorted({*kv_layers, *mixers})}
    for layer, cached in kv_layers.items():
        sample[layer]["keys"], sample[layer]["values"] = cached.keys[0], cached.values[0]
    for layer, inputs in recurrent_inputs.items():
        sample[layer]["inputs"] = inputs
    devices = [tensor.device for tensors in sample.values() for tensor in tensors.values()]
    layout: CacheLayout = {
        "sample": sample,
        "sample_states": {layer: recurrent_states_of(cache.layers[layer]) for layer in modules},
        "kv_layers": list(kv_layers),
        "cache_name": cache_name,
        "cache_class": type(cache),
        "layer_classes": layer_classes(cache, mixers),
        "dtype": sample[min(kv_layers)]["values"].dtype,
        "device": devices[0],
        "sharded": len(set(devices)) > 1,
        "shares_memory": False,
    }
    if mixers and layout["sharded"]:
        given = new_cache(layout)
        if trace(model, {**one_token, cache_name: given})[cache_name] is not given:
            raise ValueError("a sandbox cannot reach the recurrent layers of a hybrid that is spread over several GPUs")
    return layout


def layer_classes(cache: Any, mixers: dict[int, Mixer]) -> list[Any]:
    """The class of each layer of a hybrid's cache. Attention layers get the plain one, which crops to no window."""
    if not mixers:
        return []
    plain = type(cache)().layer_class_to_replicate
    only_attention = set(kv_layers_of(cache)) - set(mixers)
    return [plain if index in only_attention else type(layer) for index, layer in enumerate(cache.layers)]


def find_mixers(model: Any, mixers: dict[int, Mixer]) -> dict[int, dict[str, Any]]:
    """The modules that `mixers` name, wherever this model keeps its decoder."""
    if not mixers:
        return {}
    modules = dict(model.named_modules())
    first = mixers[min(mixers)]["path"]
    decoder = next(path.removesuffix(first) for path in modules if path.endswith("." + first))
    return {
        layer: {role: modules[f"{decoder}{path}"] for role, path in mixers[layer].items() if path}
        for layer in sorted(mixers)
    }


def require_shapes(layout: CacheLayout, expected: list[tuple[int, int, int]]) -> None:
    """Refuse a cache whose layers lack the `expected` heads, key width and value width, if any are expected."""
    samples = [layout["sample"][layer] for layer in layout["kv_layers"]]
    shapes = [(len(sample["keys"]), sample["keys"].shape[2], sample["values"].shape[2]) for sample in samples]
    if expected and expected != shapes:
        raise ValueError(
            "this model's cache is not laid out as its config says, so keys cannot be moved or spliced apart. "
            "It may be split by head over GPUs, or run by another release of transformers"
        )
