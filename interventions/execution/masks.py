"""Attention masks for packed and padded passes, built on the model's device.

Masks are made from `distances`, which say how far back each column lies in a token's own conversation. A sliding
window can then be applied, however the columns of many conversations are mixed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Tokens
    from kvsplice.interventions.job import Masking, Prefill

UNSEEN = -1


def packed_distances(step: Prefill, query_heads: int, device: torch.device) -> torch.Tensor | None:
    """The distances of a packed pass, as [1, 1, new, columns], or [1, query_heads, new, columns] if heads differ.

    A causal pass has none, so that it takes the model's plain kernel.
    """
    if step["is_causal"]:
        return None
    cached, new = len(step["reads"]), len(step["ids"])
    distances = torch.full((new, cached + new), UNSEEN, dtype=torch.int32, device=device)
    for branch in step["branches"]:
        first, end = branch["first"], branch["first"] + branch["length"]
        columns = torch.tensor([*branch["prefix"], *range(cached + first, cached + end)], device=device)
        order = torch.arange(len(columns), dtype=torch.int32, device=device)
        distances[first:end, columns] = order[len(branch["prefix"]) :, None] - order
    if not step["readers"]:
        return distances[None, None]

    by_head = distances.repeat(query_heads, 1, 1)
    for readers in step["readers"]:
        for head in readers["heads"]:
            by_head[head][:, readers["instead"]] = distances[:, readers["usual"]]
            by_head[head][:, readers["usual"]] = UNSEEN
    return by_head[None]


def padded_distances(prefix_lengths: list[int], cached: int, new: int, device: torch.device) -> torch.Tensor:
    """The distances of a batch whose prefixes are padded on the left to `cached`, as [batch, 1, new, columns]."""
    offsets = torch.arange(new, device=device)[:, None]
    distances = cached + offsets - torch.arange(cached + new, device=device)
    farthest = torch.tensor(prefix_lengths, device=device)[:, None, None] + offsets
    return torch.where(distances <= farthest, distances, UNSEEN)[:, None]


def padded_to_a_safe_length(tokens: Tokens) -> Tokens:
    """With one idle token more, if there are 32n + 1. No other token sees it.

    On CUDA, with one K/V head, torch before 2.14.1 gives the last of so many tokens the first one's mask
    (pytorch/pytorch 191937).
    """
    new = tokens["ids"].shape[1]
    if new == 1 or new % 32 != 1:
        return tokens
    distances = tokens["distances"]
    if distances is not None:
        distances = torch.nn.functional.pad(distances, (0, 1, 0, 1), value=UNSEEN)
        distances[..., -1, -1] = 0
    return {
        "ids": torch.cat([tokens["ids"], tokens["ids"][:, -1:]], dim=1),
        "positions": torch.cat([tokens["positions"], tokens["positions"][:, -1:]], dim=1),
        "distances": distances,
    }


def attention_masks(
    distances: torch.Tensor, masking: Masking, dtype: torch.dtype
) -> torch.Tensor | dict[str, torch.Tensor]:
    """The model's `attention_mask`: a tensor in the shape of `distances`, or one for each type of layer."""
    seen = distances >= 0
    by_type = {"full_attention": seen}
    if masking["window"] is not None:
        by_type["sliding_attention"] = seen & (distances < masking["window"])
    if masking["chunk"] is not None:
        # The farthest column is the conversation's first, so its distance is the token's own index.
        index_in_chunk = distances.amax(-1, keepdim=True) % masking["chunk"]
        by_type["chunked_attention"] = seen & (distances <= index_in_chunk)
    if masking["per_layer_type"]:
        return {layer_type: additive(allowed, dtype) for layer_type, allowed in by_type.items()}
    return additive(by_type.get("sliding_attention", seen), dtype)


def additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Zero where `allowed`, and the lowest number elsewhere. Eager attention would add a boolean mask as 0 and 1."""
    mask = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
    return mask.masked_fill_(~allowed, torch.finfo(dtype).min)
