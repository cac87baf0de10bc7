"""Runs the last layer's MLP only for the tokens whose logits are read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def last_mlp(module: Any) -> torch.nn.Module | None:
    """The last layer's MLP, if its only weights are those of plain linear layers. Experts and adapters are left be."""
    layers = getattr(module.get_decoder(), "layers", None)
    mlp = getattr(layers[-1], "mlp", None) if layers else None
    if not isinstance(mlp, torch.nn.Module):
        return None
    weighted = [part for part in mlp.modules() if list(part.parameters(recurse=False))]
    plain = all(type(part) is torch.nn.Linear and part in mlp.children() for part in weighted)
    return mlp if weighted and plain else None


@contextmanager
def only_where_read(module: Any, mlp: torch.nn.Module, cached_layers: int) -> Iterator[None]:
    """While active, a packed pass of `module` skips `mlp` for its other tokens, once it has cached all their K/V.

    The skipped tokens get NaN. Were any logit to depend on them, the job would be refused, not answered wrongly.
    """
    skipping = _Skipping(cached_layers)
    with (
        module.register_forward_pre_hook(skipping.begin_pass, with_kwargs=True),
        mlp.register_forward_pre_hook(skipping.narrow),
        mlp.register_forward_hook(skipping.restore),
    ):
        try:
            yield
        finally:
            skipping.inputs = {}


class _Skipping:
    def __init__(self, cached_layers: int) -> None:
        self.inputs: dict[str, Any] = {}
        self._layers = cached_layers
        self._columns = 0
        self._narrowed = False

    def begin_pass(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        cache = _cache_in(kwargs)
        self.inputs = {}
        read = kwargs.get("logits_to_keep")
        if cache is not None and isinstance(read, list) and len(read) < kwargs["input_ids"].shape[1]:
            self.inputs = kwargs
            self._columns = cache.get_seq_length() + kwargs["input_ids"].shape[1]

    def narrow(self, mlp: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor] | None:
        has_every_token = bool(self.inputs) and len(args) == 1 and args[0].shape[:-1] == self.inputs["input_ids"].shape
        self._narrowed = has_every_token and self._all_cached()
        return (args[0][:, self.inputs["logits_to_keep"]],) if self._narrowed else None

    def restore(self, mlp: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        if not self._narrowed:
            return None
        whole = output.new_full((*self.inputs["input_ids"].shape, output.shape[-1]), torch.nan)
        whole[:, self.inputs["logits_to_keep"]] = output
        return whole

    def _all_cached(self) -> bool:
        lengths = [layer.get_seq_length() for layer in _cache_in(self.inputs).layers]
        return lengths == [self._columns] * self._layers


def _cache_in(arguments: dict[str, Any]) -> Any:
    """Releases of transformers differ in the argument's name."""
    return arguments.get("cache", arguments.get("past_key_values"))
