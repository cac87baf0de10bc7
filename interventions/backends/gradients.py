"""The gradient of an answer's log-odds with respect to the cached keys and values."""

from __future__ import annotations

from typing import Any

import torch
from kvsplice.interventions.effect_maps import Question
from kvsplice.interventions.states import Ids
from torch import Tensor
from transformers import DynamicCache


def log_odds_gradients(
    module: Any, cache: list[list[Tensor]], question: Question, cache_name: str
) -> list[list[Tensor]]:
    """One backward pass. No weight's own gradient is touched.

    Args:
        cache: each layer's keys and values, as [kv_heads, tokens, width]. The result has the same shapes.
        cache_name: the model's argument for its cache.
    """
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [[tensor.clone().requires_grad_() for tensor in tensors] for tensors in cache]
        # Answers that differ only in their last token share one forward pass.
        by_start = {
            start: _log_probs(module, leaves, question.probe, start, cache_name)
            for start in dict.fromkeys(answer[:-1] for answer in question.answers)
        }
        first, second = (by_start[answer[:-1]][range(len(answer)), answer].sum() for answer in question.answers)
        flat = torch.autograd.grad(first - second, [tensor for tensors in leaves for tensor in tensors])
    return [list(flat[start : start + 2]) for start in range(0, len(flat), 2)]


def _log_probs(module: Any, layers: list[list[Tensor]], probe: Ids, start: Ids, cache_name: str) -> Tensor:
    """After the probe and after each token of the answer's `start`, as [1 + len(start), vocab]."""
    # Without a config no layer is cropped, and the model's own mask still applies its window.
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(layers):
        cache.update(keys[None], values[None], layer)
    ids = torch.tensor([probe + start], device=module.device)
    positions = layers[0][0].shape[1] + torch.arange(ids.shape[1], device=module.device)[None]
    inputs = {"input_ids": ids, "position_ids": positions, "logits_to_keep": 1 + len(start), cache_name: cache}
    log_probs: Tensor = module(**inputs, use_cache=True).logits[0].float().log_softmax(-1)
    return log_probs
