"""Between users' tensors and numbers, and the engine's parts and vectors."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import Vector

Indices = int | Iterable[int] | None


def indices(chosen: Indices, what: str) -> tuple[int, ...] | None:
    """One number or several, in order. None stands for all."""
    if chosen is None:
        return None
    try:
        return tuple(sorted(set(map(operator.index, chosen if isinstance(chosen, Iterable) else [chosen]))))
    except TypeError:
        raise KvspliceError(f"{what} are whole numbers, such as 3 or range(8, 16).") from None


def as_vectors(by_layer: Mapping[int, Any], scale: float) -> tuple[Vector, ...]:
    """Each layer has a tensor for its values, or a (keys, values) tuple in which either may be None."""
    import torch

    if not isinstance(by_layer, Mapping):
        raise KvspliceError("The vectors are a dictionary from each layer to a tensor, or to a (keys, values) tuple.")
    vectors = []
    for layer, given in by_layer.items():
        pair = given if isinstance(given, tuple) and len(given) == 2 else (None, given)
        for tensor, addition in enumerate(pair):
            if addition is None:
                continue
            numbers = torch.as_tensor(addition).detach().cpu().float() * scale
            if numbers.dim() not in (2, 3) or not numbers.isfinite().all():
                raise KvspliceError(
                    f"The vector for layer {layer} must be finite, and [heads, width] or [heads, tokens, width]."
                )
            vectors.append(
                Vector.of(operator.index(layer), tensor, numbers.reshape(len(numbers), -1, numbers.shape[-1]).numpy())
            )
    return tuple(vectors)
