"""Makes and reads transformers' cache objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import CacheLayout, Execution


def new_cache(layout: CacheLayout) -> Any:
    """A cache that holds nothing. It has no config, so no layer crops to a sliding window: masks do that."""
    cache = layout["cache_class"]()
    cache.layers.extend(layer_class() for layer_class in layout["layer_classes"])
    return cache


def empty_cache(run: Execution, snapshots: list[int] | None, length: int) -> Any:
    """A cache without K/V. A hybrid's has the state of each of `snapshots` as a row, after `length` tokens."""
    cache = new_cache(run["layout"])
    if snapshots:
        for layer in run["mixers"]:
            set_recurrent_states(cache.layers[layer], snapshot_states(run, layer, snapshots), length)
    return cache


def gathered(tensor: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The `slots` [batch, tokens] of a bank's `tensor` [heads, slots, width], as [batch, heads, tokens, width]."""
    heads, size, width = tensor.shape
    # Whole rows of a matrix are copied several times as fast as slices along a middle dimension.
    first_rows = torch.arange(0, heads * size, size, device=tensor.device)
    rows = slots.to(tensor.device)[:, None, :] + first_rows[:, None]
    return tensor.view(-1, width).index_select(0, rows.flatten()).view(*rows.shape, width)


def set_layer(cache: Any, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Make these the K/V of an empty layer of `cache`. Its own `update` would copy them."""
    cache.update(keys[:, :, :1], values[:, :, :1], layer)
    cache.layers[layer].keys, cache.layers[layer].values = keys, values


def kv_layers_of(cache: Any) -> dict[int, Any]:
    """A cache's layers that hold keys and values, by index."""
    return {index: layer for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None}


def recurrent_states_of(layer: Any) -> dict[tuple[str, int], torch.Tensor]:
    """The recurrent states that a cache's layer holds, by kind and index."""
    found = {}
    for kind in ("conv", "recurrent"):
        for index, state in getattr(layer, f"{kind}_states").items():
            if state is not None:
                found[kind, index] = state
    return found


def set_recurrent_states(layer: Any, states: dict[tuple[str, int], torch.Tensor], length: int) -> None:
    """Give an empty layer of a cache the recurrent `states` that follow `length` tokens."""
    for (kind, index), state in states.items():
        getattr(layer, f"update_{kind}_state")(state, index)
    # Some releases of transformers count the tokens there, and `generate` reads that.
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def snapshot_states(run: Execution, layer: int, snapshots: list[int]) -> dict[tuple[str, int], torch.Tensor]:
    """Copies of a layer's recurrent states, with a row for each of `snapshots`."""
    return {name: states[snapshots] for name, states in run["snapshots"][layer].items()}


def movable_tensors(cache: Any) -> torch.nn.ParameterList:
    """The cache's own tensors, in a form that follows a pass from GPU to GPU.

    A sandbox delivers every tensor to the first GPU. accelerate then moves each layer's arguments to
    that layer's GPU, but not a cache. It does move a module, whose parameters move in place.
    """
    tensors = []
    for layer in kv_layers_of(cache).values():
        layer.keys = torch.nn.Parameter(layer.keys, requires_grad=False)
        layer.values = torch.nn.Parameter(layer.values, requires_grad=False)
        tensors += [layer.keys, layer.values]
    return torch.nn.ParameterList(tensors)
