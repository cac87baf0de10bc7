"""K/V as the user's tensors: those that are read from states, and the vectors that steer them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kvsplice.api.arguments import Indices, indices
from kvsplice.api.questions import Asking
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.queries import CacheRead
from kvsplice.interventions.states import State, Vector

if TYPE_CHECKING:
    from torch import Tensor

KeysAndValues = dict[int, tuple["Tensor", "Tensor"]]
"""By layer, keys and values of [kv_heads, tokens, head_dim]."""


def keys_and_values(
    model: Architecture, state: State, positions: Sequence[int], layers: Indices
) -> Asking[KeysAndValues]:
    """The K/V of `state` at `positions`, in float32 on the CPU. By default, of every layer that has any."""
    chosen = indices(layers, "layers", model.layers)
    chosen = model.kv_layers if chosen is None else chosen
    for layer in chosen:
        model.require_kv((layer,))

    def read(answers: list[Any]) -> KeysAndValues:
        # Cloned, since a tensor from inference mode could not be changed or trained with.
        return {
            layer: (keys.cpu().float().clone(), values.cpu().float().clone())
            for layer, (keys, values, *_) in zip(chosen, answers[0], strict=True)
        }

    return Asking([CacheRead(state, tuple(positions), chosen)], read)


def as_vectors(by_layer: Mapping[int, Any], scale: float) -> tuple[Vector, ...]:
    """Each layer has a tensor for its values, or a (keys, values) tuple in which either may be None."""
    if not isinstance(by_layer, Mapping):
        raise KvspliceError("The vectors are a dictionary from each layer to a tensor, or to a (keys, values) tuple.")
    vectors = []
    for layer, given in by_layer.items():
        if isinstance(layer, bool) or not hasattr(layer, "__index__"):
            raise KvspliceError(f"The vectors' keys are the numbers of layers, and {layer!r} is not one.")
        keys_and_values = given if isinstance(given, tuple) and len(given) == 2 else (None, given)
        for tensor, addition in enumerate(keys_and_values):
            if addition is not None:
                vectors.append(_vector(operator.index(layer), tensor, addition, scale))
    return tuple(vectors)


def _vector(layer: int, tensor: int, addition: Any, scale: float) -> Vector:
    import torch

    numbers = torch.as_tensor(addition).detach().cpu().float() * scale
    if numbers.dim() not in (2, 3) or not numbers.isfinite().all():
        raise KvspliceError(
            f"The vector for layer {layer} must be finite, and [heads, width] or [heads, tokens, width]."
        )
    by_token = numbers if numbers.dim() == 3 else numbers[:, None]
    return Vector.of(layer, tensor, by_token.numpy())
