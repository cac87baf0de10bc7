"""The arguments that `model_inputs` hands out, and the transformers cache among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvsplice.api.questions import Asking, answer_all
from kvsplice.conversation.conversation import Conversation
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.execution.caches import set_recurrent_states
from kvsplice.interventions.queries import CacheRead, Query, SnapshotRead
from kvsplice.interventions.states import State


class ProbeCache(DynamicCache):  # type: ignore[misc]
    """A cache that refuses to take its probe twice, since the second pass would read the first one's K/V too.

    Decoding on from it is allowed.
    """

    def __init__(self, filled: DynamicCache, probe_tokens: int) -> None:
        self.__dict__.update(vars(filled))
        self._cached_tokens, self._probe_tokens = self.get_seq_length(), probe_tokens

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if key_states.shape[-2] == self._probe_tokens and self.get_seq_length(layer_idx) > self._cached_tokens:
            raise KvspliceError(
                "These inputs have been used, and their cache has grown. Call model_inputs for each pass."
            )
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A server has no kvsplice, and changes only its own copy, so it gets a plain cache."""
        return DynamicCache, (), vars(self)


def batched_inputs(engine: Engine, probed: Sequence[tuple[Conversation, str | None]]) -> dict[str, Any]:
    """A row for each conversation and probe, padded on the left, so that all end in the last column.

    Padding inside a row would upset a sliding window. So where probes differ in length, the cache has the start of the
    longer ones.
    """
    if not probed:
        raise KvspliceError("A batch needs at least one state.")
    states = [conversation.probed(text) for conversation, text in probed]
    cached_lengths = [len(conversation.state.ids) for conversation, _ in probed]
    probe_lengths = {len(state.ids) - cached for state, cached in zip(states, cached_lengths, strict=True)}
    if len(probe_lengths) > 1 and engine.is_hooked():
        raise KvspliceError(
            "model_inputs_all would put the start of the longer probes through your hook as a pass of its own. "
            "Give probes of one token length, call model_inputs for each state, or add the hook afterwards."
        )
    new = min(probe_lengths)
    width, model = max(len(state.ids) for state in states), engine.architecture

    def reading(state: State) -> Asking[Any]:
        length = len(state.ids) - new
        queries: list[Query] = [CacheRead(state, range(length), model.kv_layers)]
        if carried := [carry.source for carry in state.carries if carry.index == length]:
            queries.append(SnapshotRead(carried[-1], len(carried[-1].ids)))
        elif model.mixers:
            queries.append(SnapshotRead(state, length))
        return Asking(queries, tuple)

    def stacked(tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack([torch.nn.functional.pad(x, (0, 0, width - new - x.shape[1], 0)) for x in tensors])

    rows = answer_all(engine, map(reading, states))
    # Made with a config, an attention-only model's cache would crop to its windows.
    cache = DynamicCache(config=probed[0][0].layout.chat.checkpoint.config if model.mixers else None)
    for layer, by_row in zip(model.kv_layers, zip(*(row[0] for row in rows), strict=True), strict=True):
        keys, values, *_ = map(stacked, zip(*by_row, strict=True))
        cache.update(keys, values, layer)
    for layer in model.mixers:
        snapshots = [row[1][layer] for row in rows]
        batched = {name: torch.cat([snapshot[name] for snapshot in snapshots]) for name in snapshots[0]}
        set_recurrent_states(cache.layers[layer], batched, width - new)
    device = cache.layers[model.kv_layers[0]].keys.device
    lengths = torch.tensor([[len(state.ids)] for state in states], device=device)
    return {
        "input_ids": torch.tensor([state.ids[-new:] for state in states], device=device),
        "position_ids": lengths + torch.arange(-new, 0, device=device),
        "attention_mask": (torch.arange(width, device=device) >= width - lengths).long(),
        engine.cache_name: ProbeCache(cache, new),
    }
