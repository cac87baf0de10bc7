"""The arguments that `model_inputs` hands out, and the transformers cache among them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvsplice.api.conversation import Conversation
from kvsplice.api.questions import Asking, answer_all
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import CacheRead


class ProbeCache(DynamicCache):  # type: ignore[misc]
    """A cache that refuses to take its probe twice, since the second pass would read the first one's K/V too.

    `layers` has each layer's keys and values, as [rows, kv_heads, tokens, width]. Decoding on from it is allowed.
    """

    def __init__(self, layers: Sequence[Sequence[Tensor]], probe_tokens: int) -> None:
        super().__init__()
        for layer, (keys, values) in enumerate(layers):
            super().update(keys, values, layer)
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
    new = min(len(state.ids) - len(own.state.ids) for state, (own, _) in zip(states, probed, strict=True))
    width, layers = max(len(state.ids) for state in states), tuple(range(engine.architecture.layers))
    reads = (Asking([CacheRead(state, range(len(state.ids) - new), layers)], itemgetter(0)) for state in states)
    rows = answer_all(engine, reads)

    def stacked(tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack([torch.nn.functional.pad(x, (0, 0, width - new - x.shape[1], 0)) for x in tensors])

    cached = [[stacked(tensors) for tensors in zip(*pairs, strict=True)] for pairs in zip(*rows, strict=True)]
    device = cached[0][0].device
    lengths = torch.tensor([[len(state.ids)] for state in states], device=device)
    return {
        "input_ids": torch.tensor([state.ids[-new:] for state in states], device=device),
        "position_ids": lengths + torch.arange(-new, 0, device=device),
        "attention_mask": (torch.arange(width, device=device) >= width - lengths).long(),
        engine.cache_name: ProbeCache(cached, new),
    }
