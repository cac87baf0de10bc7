"""Moves cached keys to other positions. A model caches its keys after RoPE has rotated them for where they stood."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Move, Rope, RotateKeys


def rotate_keys(run: Execution, step: RotateKeys) -> None:
    """Rotate the keys in some slots, in every layer that has RoPE."""
    slots = torch.tensor(step["writes"])
    for layer, rope in enumerate(run["job"]["ropes"]):
        if rope:
            keys = run["bank"][layer][rope["tensor"]]
            keys[:, slots] = rotated(keys[:, slots], step["moves"], rope)


def rotated(keys: torch.Tensor, moves: list[Move], rope: Rope) -> torch.Tensor:
    """Cached keys as they would be at other positions.

    Args:
        keys: [kv_heads, tokens, head_dim].
        moves: each token's old position and its new one.
        rope: which coordinates the model rotates, and how fast.
    """
    # The model rounds position × frequency to float32, so the rotation is the gap between rounded angles.
    positions = torch.tensor(moves, dtype=torch.float32)
    angles = (positions[:, :, None] * torch.tensor(rope["frequencies"])).double()
    rotation = angles[:, 1] - angles[:, 0]  # [tokens, pairs]
    cos = rotation.cos().float().to(keys.device)
    sin = rotation.sin().float().to(keys.device)

    start, pairs = rope["offset"], len(rope["frequencies"])
    end = start + 2 * pairs
    if rope["interleaved"]:
        first, second = slice(start, end, 2), slice(start + 1, end, 2)
    else:
        first, second = slice(start, start + pairs), slice(start + pairs, end)
    x, y = keys[..., first].float(), keys[..., second].float()
    result = keys.clone()
    result[..., first] = x * cos - y * sin
    result[..., second] = y * cos + x * sin
    return result
