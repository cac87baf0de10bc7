"""Finds how a model applies RoPE to its cache, by caching one token at two positions."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.execution.rope import rotated
from kvsplice.interventions.job import BankTensor, Rope

_RELATIVE_ERROR = 1e-3
_TENSORS: tuple[BankTensor, ...] = ("keys", "values")


def find_ropes(model: Any, at_zero: Any, moved: Any, position: int) -> list[Rope | None]:
    """Per layer, the RoPE that takes the cache `at_zero` to the one `moved` to `position`, or None if it has none.

    A lone token attends only to itself, so under rotary positions nothing else differs between the two.
    """
    tables = {tuple(buffer.tolist()) for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    ropes: list[Rope | None] = []
    for index, (old, new) in enumerate(zip(at_zero.layers, moved.layers, strict=True)):
        names = _TENSORS if getattr(old, "keys", None) is not None else ()
        changed = [name for name in names if _error(getattr(old, name), getattr(new, name)) > _RELATIVE_ERROR]
        if not changed:
            ropes.append(None)
            continue
        if not tables:
            raise KvspliceError("it has no rotary positions that the engine can read")
        before, after = getattr(old, changed[0])[0], getattr(new, changed[0])[0]
        fits = [
            (_error(rotated(before, [(0, position)], rope), after), rope)
            for rope in _candidates(changed[0], before.shape[-1], sorted(tables))
        ]
        error, best = min(fits, key=lambda fit: fit[0], default=(1.0, None))
        if len(changed) > 1 or error > _RELATIVE_ERROR:
            raise KvspliceError(f"no rotary layout that the engine knows explains the keys of layer {index}")
        ropes.append(best)
    return ropes


def _candidates(tensor: BankTensor, width: int, tables: list[tuple[float, ...]]) -> Iterator[Rope]:
    """Every layout that is known: rotated coordinates lead or end a head, in halves or interleaved, either way."""
    for table, interleaved, sign in product(tables, (False, True), (1, -1)):
        unrotated = width - 2 * len(table)
        if unrotated < 0:
            continue
        frequencies = tuple(sign * frequency for frequency in table)
        for offset in sorted({0, unrotated}):
            yield {"tensor": tensor, "offset": offset, "interleaved": interleaved, "frequencies": frequencies}


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
