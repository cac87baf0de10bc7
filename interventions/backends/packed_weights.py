"""Copies of a model's linear weights in oneDNN's own layout, which a CPU would otherwise make anew for every product.

With few tokens, as in a probe or a decoding step, that takes as long as the product itself.
"""

from __future__ import annotations

import torch
from kvsplice.interventions.private import can_pack_weights, onednn_packed

PackedWeights = dict[int, torch.Tensor]
"""By the `id` of a weight, which must outlive it and never change."""

# A smaller weight is multiplied in less time than oneDNN takes to prepare for a new shape.
LARGE_WEIGHT = 2**16
# The copies are made only where they take at most this share of the memory that jobs may use.
_SHARE_OF_SPARE = 0.25


def packed_bytes(weight_bytes: int, spare_bytes: int) -> int:
    """What the copies of so many bytes of weights take at most. It is 0 where none are made."""
    return weight_bytes if can_pack_weights() and weight_bytes <= _SHARE_OF_SPARE * spare_bytes else 0


def pack_weights(module: torch.nn.Module) -> PackedWeights:
    """Of its plain linear layers. A subclass of a tensor, such as a quantised weight, has its own kernel."""
    weights = (part.weight for part in module.modules() if type(part) is torch.nn.Linear)
    return {
        id(weight): onednn_packed(weight.detach())
        for weight in weights
        if type(weight) is torch.nn.Parameter and weight.numel() >= LARGE_WEIGHT
    }
