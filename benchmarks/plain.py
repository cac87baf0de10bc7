"""The plain transformers code that a user would write in place of each Python call. It reuses its caches with care."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

Layers = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, as [1, kv_heads, tokens, head_dim]."""


class Plain:
    """A Llama-like model, and the few things that the scripts do with its cache."""

    def __init__(self, name: str, dtype: str, device: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, device_map=device, use_kernels=False
        ).eval()
        self._cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    def holding(self, cache: Any) -> dict[str, Any]:
        """The model's argument for its cache, whose name differs between releases of transformers."""
        return {self._cache_name: cache}

    def prompt(self, *turns: str) -> list[int]:
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def log_probs(self, ids: Sequence[int], cache: Any) -> torch.Tensor:
        """Of the token after `ids`, which are added to `cache`."""
        inputs = torch.tensor([list(ids)], device=self.model.device)
        logits: torch.Tensor = self.model(inputs, **self.holding(cache), logits_to_keep=1).logits
        return logits[0, -1].float().log_softmax(-1)

    def spliced(self, question: str, visible: str, reply: str) -> Any:
        """The cache of `visible`, with the K/V that `reply` has after `question`."""
        source, cache = DynamicCache(), DynamicCache()
        opening, reply_ids = self.prompt(question), self.encode(reply)
        self.log_probs(opening + reply_ids, source)
        self.log_probs(self.prompt(visible), cache)
        self.append(cache, layers_of(source), len(opening), len(reply_ids))
        return cache

    def append(self, cache: Any, source: Layers, start: int, length: int) -> None:
        """Add some tokens' K/V to `cache`, with their keys rotated for where they land."""
        shift = cache.get_seq_length() - start
        sample = torch.zeros(1, device=self.model.device)
        cos, sin = self.model.model.rotary_emb(sample, torch.tensor([[shift]], device=self.model.device))
        for layer, (keys, values) in enumerate(source):
            keys, values = keys[:, :, start : start + length], values[:, :, start : start + length]
            if shift:
                keys = apply_rotary_pos_emb(keys.float(), keys.float(), cos, sin)[1].to(keys.dtype)
            cache.update(keys, values, layer)

    def probed(self, cache: Any, ids: Sequence[int]) -> torch.Tensor:
        """The log-probabilities after `ids`, of which `cache` holds the start. It is left as it was."""
        held = cache.get_seq_length()
        log_probs = self.log_probs(ids[held:], cache)
        cache.crop(held - len(ids))
        return log_probs

    def greedy(self, ids: Sequence[int], cache: Any, max_tokens: int) -> tuple[list[int], torch.Tensor]:
        """The tokens that `generate` writes after `ids`, its stop token included, and their logits [tokens, vocab]."""
        inputs = torch.tensor([list(ids)], device=self.model.device)
        written = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            **self.holding(cache),
            max_new_tokens=max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return written.sequences[0, len(ids) :].tolist(), torch.cat(written.logits).float()


def layers_of(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def parting_margin(
    ours: Sequence[int], theirs: Sequence[int], logits: torch.Tensor, stops: Sequence[int]
) -> float | None:
    """By how many nats the script's token led ours where the two texts part. None if they never do."""
    for step, token in enumerate(theirs):
        wanted = [ours[step]] if step < len(ours) else list(stops)
        if token not in wanted:
            return float(logits[step].max() - logits[step, wanted].max())
    return None
