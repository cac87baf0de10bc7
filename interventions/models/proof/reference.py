"""A cache splice in plain transformers: one sequence at a time, under the model's own masks."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from kvsplice.interventions.states import Ids, State
from transformers import DynamicCache


class Reference:
    """The splice in plain transformers. It shares no code with the engine. Log-probabilities are [tokens, vocab]."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def plain(self, ids: Ids) -> torch.Tensor:
        """Log-probabilities after each token, with no cache at all."""
        logits: torch.Tensor = self._model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        return logits.log_softmax(-1)

    def spliced(self, state: State) -> torch.Tensor:
        """Log-probabilities after each token that follows the state's one whole span.

        A moved span is not rotated: its source is run again at the positions where it lands.
        """
        [span] = state.spans
        cache = self.cache_of(state.ids[: span.start])
        source = self.cache_of(span.source.ids, first_position=span.start - span.source_start)
        columns = slice(span.source_start, span.source_start + span.length)
        for index, layer in enumerate(source.layers):
            cache.update(layer.keys[:, :, columns], layer.values[:, :, columns], index)
        return self._extend(cache, state.ids[span.indices.stop :], span.indices.stop)

    def cache_of(self, ids: Ids, first_position: int = 0) -> Any:
        # Made without a config, so that it keeps the tokens that have left a window.
        cache = DynamicCache()
        self._extend(cache, ids, first_position)
        return cache

    def _extend(self, cache: Any, ids: Ids, first_position: int) -> torch.Tensor:
        positions = torch.arange(first_position, first_position + len(ids))[None]
        inputs = {"input_ids": torch.tensor([ids]), "position_ids": positions, self._cache_name: cache}
        logits: torch.Tensor = self._model(**inputs, use_cache=True).logits[0]
        return logits.log_softmax(-1)


class HybridReference(Reference):
    """The splice of a hybrid, with no cache: each layer's input at the span is overwritten with the source's."""

    def spliced(self, state: State) -> torch.Tensor:
        [span], layers = state.spans, self._model.get_decoder().layers
        inputs: dict[Any, torch.Tensor] = {}

        def keep(layer: Any, args: tuple[torch.Tensor, ...]) -> None:
            inputs[layer] = args[0][:, span.source_start : span.source_start + span.length]

        def overwrite(layer: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            return torch.cat([args[0][:, : span.start], inputs[layer], args[0][:, span.indices.stop :]], 1), *args[1:]

        for hook, ids in ((keep, span.source.ids), (overwrite, state.ids)):
            with ExitStack() as hooks:
                for layer in layers:
                    hooks.enter_context(layer.register_forward_pre_hook(hook))
                log_probs = self.plain(ids)
        return log_probs[span.indices.stop :]

    def cache_of(self, ids: Ids, first_position: int = 0) -> Any:
        cache = DynamicCache(config=self._model.config)
        self._extend(cache, ids, first_position)
        return cache
