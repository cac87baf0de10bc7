"""Finds where a model's cache holds positions, by caching one token at two of them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.job import Turning
from kvsplice.interventions.splice import turned

_RELATIVE_ERROR = 1e-3


def find_turnings(model: Any, at_zero: Any, moved: Any, position: int) -> list[Turning | None]:
    """Per layer, the turning that takes the cache `at_zero` to the one `moved` to `position`.

    A lone token attends only to itself, so under rotary positions nothing else differs between the two.
    """
    tables = {tuple(buffer.tolist()) for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    turnings: list[Turning | None] = []
    for index, (old, new) in enumerate(zip(at_zero.layers, moved.layers, strict=True)):
        if getattr(old, "keys", None) is None:
            turnings.append(None)
            continue
        before, after = (old.keys[0], old.values[0]), (new.keys[0], new.values[0])
        changed = [tensor for tensor in (0, 1) if _error(before[tensor], after[tensor]) > _RELATIVE_ERROR]
        if not changed:
            turnings.append(None)
            continue
        if not tables:
            raise KvspliceError("it has no rotary positions that the engine can read")
        tensor = changed[0]
        fits = [
            (_error(turned(before[tensor], [(0, position)], turning), after[tensor]), turning)
            for turning in _layouts(tensor, before[tensor].shape[-1], sorted(tables))
        ]
        error, best = min(fits, key=lambda fit: fit[0], default=(1.0, None))
        if len(changed) > 1 or error > _RELATIVE_ERROR:
            raise KvspliceError(f"no rotary layout that the engine knows explains the keys of layer {index}")
        turnings.append(best)
    return turnings


def _layouts(tensor: int, width: int, tables: list[tuple[float, ...]]) -> Iterator[Turning]:
    """Rotated coordinates lead or end a head, in halves or interleaved, and turn either way."""
    for table, interleaved, sign in product(tables, (False, True), (1, -1)):
        unrotated = width - 2 * len(table)
        for offset in sorted({0, unrotated}) if unrotated >= 0 else ():
            frequencies = tuple(sign * frequency for frequency in table)
            yield {"tensor": tensor, "offset": offset, "interleaved": interleaved, "frequencies": frequencies}


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours - theirs).norm() / theirs.norm())
