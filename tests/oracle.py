"""An independent cache splice in plain transformers: one sequence at a time, with no custom masks.

It imports nothing from the project. A `Past` is never changed: each operation returns a new one.
"""

import inspect
from dataclasses import dataclass

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, DynamicCache


@dataclass(frozen=True)
class Past:
    """Per layer, (keys, values) of [1, kv_heads, tokens, head_dim]; `logits` follow a fresh last token."""

    ids: tuple = ()
    layers: tuple = ()
    logits: object = None
    first_position: int = 0


class Oracle:
    def __init__(self, model_name):
        name = str(model_name)
        config = AutoConfig.from_pretrained(name)
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        saved_class = getattr(transformers, config.architectures[0])
        self.model = saved_class.from_pretrained(name, dtype=torch.float32, attn_implementation=attention).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self._cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    def prefill(self, ids, first_position=0):
        return self.extend(Past(first_position=first_position), ids)

    @torch.no_grad()
    def extend(self, past, ids):
        """Encode `ids` fresh on top of `past`."""
        if not ids:
            return past
        logits, layers = self._forward(past, ids, logits_to_keep=1)
        return Past((*past.ids, *ids), layers, logits[-1], past.first_position)

    def _forward(self, past, ids, logits_to_keep):
        # Without a config no layer is cropped; the model's own mask still applies its window.
        cache = DynamicCache()
        for index, (keys, values) in enumerate(past.layers):
            cache.update(keys.clone(), values.clone(), index)
        positions = past.first_position + len(past.ids) + torch.arange(len(ids))
        inputs = {"input_ids": torch.tensor([list(ids)]), "position_ids": positions[None], self._cache_name: cache}
        logits = self.model(**inputs, use_cache=True, logits_to_keep=logits_to_keep).logits[0]
        return logits, tuple((layer.keys, layer.values) for layer in cache.layers)

    def append(self, past, source, start, length):
        """`past`, then the K/V that `source` holds for `length` tokens from `start`, exactly as they are."""
        span = slice(start, start + length)
        layers = [tuple(x[:, :, span] for x in pair) for pair in source.layers]
        if past.layers:
            layers = [
                (torch.cat([keys, new_keys], 2), torch.cat([values, new_values], 2))
                for (keys, values), (new_keys, new_values) in zip(past.layers, layers, strict=True)
            ]
        return Past(past.ids + source.ids[span], tuple(layers), None, past.first_position)

    def overwrite(
        self, past, start, source, source_start, length, *, layers=None, heads=None, keys=True, values=True, share=1
    ):
        """Cache surgery: move part of a span's K/V `share` of the way to its source's, and leave all else frozen."""
        copy = tuple(tuple(x.clone() for x in pair) for pair in past.layers)
        for layer in range(len(copy)) if layers is None else layers:
            for ours, theirs, wanted in zip(copy[layer], source.layers[layer], (keys, values), strict=True):
                for head in range(ours.shape[1]) if heads is None else heads:
                    if wanted:
                        held = ours[0, head, start : start + length]
                        held[:] = (1 - share) * held + share * theirs[0, head, source_start : source_start + length]
        return Past(past.ids, copy, None, past.first_position)

    def read_by_one_head(self, past, other, ids, layer, head):
        """`ids` on top of `past`, where one query head alone reads `other`, which differs only in its `layer`.

        Such a head puts out what it would if its whole layer read `other`.
        """
        projection, seen = self.model.model.layers[layer].self_attn.o_proj, []
        with projection.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
            self.extend(other, ids)
        width = projection.in_features // self.model.config.num_attention_heads
        columns = slice(head * width, (head + 1) * width)

        def patch(module, inputs):
            inputs[0][..., columns] = seen[0][..., columns]

        with projection.register_forward_pre_hook(patch):
            return self.extend(past, ids)

    def spliced(self, ids, spans, rotate=True):
        """`ids`, where each (start, length, source_ids, source_start) of `spans` is stale and the rest is fresh.

        A moved span's keys come from running its source at shifted positions, not from rotating them.
        """
        # Everything starts late enough that no source runs at negative positions, where some models give NaN.
        first = max([0, *(source_start - start for start, _, _, source_start in spans if rotate)])
        past = Past(first_position=first)
        for start, length, source_ids, source_start in sorted(spans):
            past = self.extend(past, ids[len(past.ids) : start])
            source = self.prefill(source_ids, first_position=first + start - source_start if rotate else 0)
            past = self.append(past, source, source_start, length)
        return self.extend(past, ids[len(past.ids) :])

    def cell(self, visible_opening, source_opening, reply, turn=()):
        """The reply's K/V as computed after `source_opening`, shown after `visible_opening`, then `turn`."""
        span = (len(visible_opening), len(reply), (*source_opening, *reply), len(source_opening))
        return self.spliced((*visible_opening, *reply, *turn), [span])

    def log_probs(self, past):
        return past.logits.log_softmax(-1)

    def log_odds(self, past, first, second):
        return (past.logits[first] - past.logits[second]).item()

    def score(self, past, continuation):
        """The log-probability of a sequence of ids."""
        total = self.log_probs(past)[continuation[0]].item()
        return total + self.score(self.extend(past, continuation[:1]), continuation[1:]) if continuation[1:] else total

    @torch.no_grad()
    def shortfall(self, past, ids):
        """The most nats by which one of `ids` lies below the top token at its place. It is 0 for a greedy text."""
        later, _ = self._forward(past, ids, logits_to_keep=len(ids))
        logits = torch.cat([past.logits[None], later[:-1]])
        return (logits.max(-1).values - logits[range(len(ids)), list(ids)]).max().item()

    def greedy(self, past, max_tokens, stops=()):
        """The argmax ids, without the stop token."""
        return self._decode(past, max_tokens, stops)[0]

    def think(self, past, max_tokens, stops, natural, forced):
        """A greedy trace, and the past once it is closed: by `natural` if it stopped on that one's first id."""
        ids, stop, past = self._decode(past, max_tokens, stops)
        return ids, self.extend(past, natural if stop == natural[0] else forced)

    def _decode(self, past, max_tokens, stops):
        ids = ()
        while len(ids) < max_tokens:
            token = past.logits.argmax().item()
            if token in stops:
                return ids, token, past
            ids, past = (*ids, token), self.extend(past, (token,))
        return ids, None, past

    def opening(self, question, layout="as-generated"):
        """The ids before the reply."""
        if layout == "as-generated":
            return self.encode(self.render(question))
        return self.encode(self.render(question, "SENTINEL", "probe").partition("SENTINEL")[0].rstrip(" "))

    def tail(self, probe, thinking=False):
        """The ids after the reply: its end-of-turn token, the probe turn and the generation prompt."""
        return self.encode(self.render("question", "SENTINEL", probe, thinking=thinking).partition("SENTINEL")[2])

    def encode(self, text):
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def render(self, *turns, thinking=False):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=thinking,
            date_string="26 Jul 2024",
        )
