"""Attention masks for packed and padded passes, built on the model's device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from kvsplice.interventions.job import Ids, Masking


def attention_masks(
    distance: torch.Tensor, masking: Masking, dtype: torch.dtype
) -> torch.Tensor | dict[str, torch.Tensor]:
    """The model's `attention_mask`: one [rows, 1, new, past + new] tensor, or one for each type of layer.

    `distance` [rows, new, past + new] is how far back each column lies in a token's own context,
    and negative for columns outside it. Where query heads differ, it and the mask are [rows, heads, new, past + new].
    """
    seen = distance >= 0
    limited = {}
    if masking["window"] is not None:
        limited["sliding_attention"] = seen & (distance < masking["window"])
    if masking["chunk"] is not None:
        # The farthest column is the context's first, so its distance is the token's own index.
        limited["chunked_attention"] = seen & (distance <= distance.amax(-1, keepdim=True) % masking["chunk"])
    if masking["per_layer_type"]:
        return {kind: additive(allowed, dtype) for kind, allowed in {"full_attention": seen, **limited}.items()}
    return additive(limited.get("sliding_attention", seen), dtype)


def additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Zero where `allowed`. Eager attention would add a boolean mask as 0 and 1."""
    mask = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
    mask.masked_fill_(~allowed, torch.finfo(dtype).min)
    return mask[:, None] if mask.dim() == 3 else mask


def by_query_head(
    distance: torch.Tensor, stand_ins: list[tuple[Ids, list[int], list[int]]], query_heads: int
) -> torch.Tensor:
    """`distance` [new, columns] as [query_heads, new, columns], with some heads seeing stand-ins for some columns."""
    by_head = distance.repeat(query_heads, 1, 1)
    for heads, usual, instead in stand_ins:
        for head in heads:
            by_head[head][:, instead] = distance[:, usual]
            by_head[head][:, usual] = -1
    return by_head
