"""Attention that leaves out the columns which a block of rows cannot see.

A packed pass holds many conversations, so most of its mask is closed. The blocks are read from the mask that
the model itself gives to torch, and a closed column's weight is exactly zero, so nothing here depends on the model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Smaller blocks see fewer columns, but gather their keys more often.
_BLOCK_ROWS = 48
# A pass has a mask for each type of layer: full, sliding and chunked.
_MASKS_KEPT = 3
# The widened K/V of so few conversations stay in the processor's cache. Those of a whole decoding batch do not.
_WIDENED_TOGETHER = 4


class _Block(NamedTuple):
    rows: slice
    columns: torch.Tensor
    # [1, 1 or heads, rows, columns]
    mask: torch.Tensor


class VisibleAttention:
    """Stands in for torch's `scaled_dot_product_attention`, which is `attend`. `widened` multiplies in float32."""

    def __init__(self, attend: Callable[..., torch.Tensor], *, widened: bool) -> None:
        self._attend, self._widened = attend, widened
        self._known: list[tuple[torch.Tensor, list[_Block]]] = []

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        *rest: Any,
        **options: Any,
    ) -> torch.Tensor:
        """`query` is [batch, heads, rows, width], and `key` and `value` are [batch, heads, columns, width]."""
        attend, dtype = self._attend, query.dtype
        if self._widened and attn_mask is not None and _large_batch(query, key, value, attn_mask):
            parts = zip(*(x.split(_WIDENED_TOGETHER) for x in (query, key, value, attn_mask)), strict=True)
            return torch.cat([self(q, k, v, mask, *rest, **options) for q, k, v, mask in parts])
        plain = not rest and not options.get("is_causal")
        blocks = self._blocks(attn_mask) if plain and attn_mask is not None and _packed(query, key, attn_mask) else []
        query, key, value = map(self._operand, (query, key, value))
        if not blocks:
            mask = None if attn_mask is None else self._operand(attn_mask)
            return attend(query, key, value, mask, *rest, **options).to(dtype)
        # Token-major, so that a column is gathered in one piece, and the model's transpose copies nothing.
        key, value = (x[0].transpose(0, 1).contiguous() for x in (key, value))
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[2], dtype=dtype).transpose(1, 2)
        for rows, columns, mask in blocks:
            keys, values = (x.index_select(0, columns).transpose(0, 1)[None] for x in (key, value))
            output[:, :, rows] = attend(query[:, :, rows], keys, values, mask, **options)
        return output

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if self._widened and tensor.is_floating_point() else tensor

    def _blocks(self, mask: torch.Tensor) -> list[_Block]:
        """Layers share their masks, so each is divided once. It is known by its values, which a model might edit."""
        for known, blocks in self._known:
            if (known.dtype, known.device) == (mask.dtype, mask.device) and torch.equal(known, mask):
                return blocks
        blocks = _divide(self._operand(mask), closed=torch.finfo(mask.dtype).min)
        self._known = [(mask.clone(), blocks), *self._known[: _MASKS_KEPT - 1]]
        return blocks


def _large_batch(*tensors: torch.Tensor) -> bool:
    """Whether each has an entry of its own for every conversation, and there are too many to widen together."""
    return all(x.dim() == 4 and len(x) == len(tensors[0]) > _WIDENED_TOGETHER for x in tensors)


def _packed(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor) -> bool:
    """Whether this is one long row of tokens, under an additive mask that has an entry for every pair."""
    if not (query.dim() == key.dim() == mask.dim() == 4 and len(query) == len(key) == len(mask) == 1):
        return False
    rows, columns = query.shape[2], key.shape[2]
    return rows > _BLOCK_ROWS and mask.is_floating_point() and mask.shape[2:] == (rows, columns)


def _divide(mask: torch.Tensor, closed: float) -> list[_Block]:
    """No blocks if some row sees nothing, since torch then spreads its attention over every column."""
    seen = ~(mask[0] <= closed)
    if not seen.any(-1).all():
        return []
    blocks = []
    for start in range(0, mask.shape[2], _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        columns = seen[:, rows].flatten(0, 1).any(0).nonzero()[:, 0]
        blocks.append(_Block(rows, columns, mask[:, :, rows][..., columns]))
    return blocks
