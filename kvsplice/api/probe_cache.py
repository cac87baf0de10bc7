"""The transformers cache that `model_inputs` hands out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from kvsplice.interventions.errors import KvspliceError


class ProbeCache(DynamicCache):  # type: ignore[misc]
    """A cache that refuses to take its probe twice, since the second pass would read the first one's K/V too.

    `layers` has the keys and the values of each layer, as [kv_heads, tokens, width]. Decoding on from it is allowed.
    """

    def __init__(self, layers: Mapping[int, tuple[Tensor, Tensor]], probe_tokens: int) -> None:
        super().__init__()
        for layer, (keys, values) in layers.items():
            super().update(keys[None], values[None], layer)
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
