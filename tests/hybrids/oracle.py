"""A hybrid's splice in plain transformers, by its definition: whole passes, with no cache, and hooks on the layers."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from transformers import DynamicCache

from tests.oracle import Oracle


@dataclass(frozen=True)
class Stale:
    """`length` tokens from `start` have the inputs of `source` from `source_start`, in all `modules` or else layers."""

    start: int
    length: int
    source: dict
    source_start: int
    modules: object = None


class Uncached(Oracle):
    @property
    def layers(self):
        return list(self.model.get_decoder().layers)

    def inputs(self, ids, spans=(), modules=None):
        """By module, its input as [1, tokens, hidden]."""
        return self._pass(ids, spans, modules or self.layers)[0]

    def after(self, ids, spans=(), modules=None):
        """Log-probabilities after each token."""
        return self._pass(ids, spans, modules or self.layers)[1]

    def reply_after(self, source, reply, start):
        return Stale(start, len(reply), self.inputs((*source, *reply)), len(source))

    def text(self, ids, spans, count):
        """The next `count` greedy tokens."""
        written = ()
        for _ in range(count):
            written += (self.after((*ids, *written), spans)[-1].argmax().item(),)
        return written

    @torch.no_grad()
    def _pass(self, ids, spans, modules):
        seen = {}

        def overwrite(module, args, kwargs):
            seen[module] = hidden = (args[0] if args else kwargs["hidden_states"]).clone()
            for span in spans:
                if span.modules is None or module in span.modules:
                    stale = span.source[module][:, span.source_start :]
                    hidden[:, span.start : span.start + span.length] = stale[:, : span.length]
            return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})

        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(overwrite, with_kwargs=True))
            logits = self.model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0]
        return seen, logits.log_softmax(-1)


class Unrewinding:
    """A server that cuts its K/V back to the common prefix, and leaves its recurrent state as it is."""

    def __init__(self, model):
        self.model, self.cache, self.ids = model, DynamicCache(config=model.config), ()

    @torch.no_grad()
    def read(self, ids):
        """Log-probabilities after the last of `ids`."""
        pairs = enumerate(zip(self.ids, ids, strict=False))
        kept = next((index for index, (old, new) in pairs if old != new), min(len(self.ids), len(ids) - 1))
        for layer in self.cache.layers:
            if getattr(layer, "keys", None) is not None:
                layer.keys, layer.values = layer.keys[:, :, :kept], layer.values[:, :, :kept]
        for position in range(kept, len(ids)):
            inputs = {"input_ids": torch.tensor([[ids[position]]]), "position_ids": torch.tensor([[position]])}
            logits = self.model(**inputs, cache=self.cache, use_cache=True).logits
        self.ids = tuple(ids)
        return logits[0, -1].log_softmax(-1)
