"""The careful nnsight script that a researcher would write, for Llama-like models.

It shares only the token layout with kvsplice. Replies are generated in one batch. Per item there is
one batched capture of the three source passes, one batched trace per cell for the choices, and
one batched `generate` for the free text. Logits are computed at the last position only.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from typing import Any

import nnsight
import torch
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.measurement import Key
from kvsplice.beds.core.probes import Choice, FreeText
from kvsplice.beds.items.item import REPLY_TOKENS, Item
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids

ROLES = ("original", "edited", "donor")


@dataclass(frozen=True)
class Text:
    """Greedy `ids`, with the `logits` [steps, vocab] that they were chosen from."""

    ids: Ids
    logits: torch.Tensor
    stops: Ids

    def margin_over(self, other: Ids) -> float | None:
        """By how many nats this text's token led `other`'s where the two part; None if they never do."""
        for ours, theirs, logits in zip_longest(self.ids, other, self.logits):
            if ours != theirs:
                return float(logits.max() - logits[list(self.stops) if theirs is None else [theirs]].max())
        return None


class Baseline:
    def __init__(self, module: Any, chat: Chat) -> None:
        self.model = nnsight.NNsight(module)
        self.module, self.chat = module, chat
        attention = [layer.self_attn for layer in self.model.model.layers]
        self.projections = [projection for block in attention for projection in (block.k_proj, block.v_proj)]
        self.greedy = {"do_sample": False, "eos_token_id": list(chat.stops), "pad_token_id": chat.stops[0]}
        self.greedy |= {"output_logits": True, "return_dict_in_generate": True}

    @torch.inference_mode()
    def replies(self, items: Sequence[Item]) -> list[Text]:
        batch, _ = self._padded([self.chat.generation_prompt(item.question) for item in items])
        return self._texts(self.module.generate(**batch, max_new_tokens=REPLY_TOKENS, **self.greedy), batch)

    @torch.inference_mode()
    def measure(self, item: Item, design: Sequence[ProbedCell]) -> dict[Key, Any]:
        """Log-odds or texts, under kvsplice's keys."""
        chat, answers = self.chat, {}
        openings = {role: chat.opening(item.wording(role)) for role in ROLES}
        start = len(openings["original"])
        sources = self._capture([openings[role] + item.reply_ids for role in ROLES], start)

        def prepared(chosen: list[tuple[ProbedCell, Key]], prompts: list[str]) -> tuple[dict[str, Any], Any]:
            pairs = zip(chosen, prompts, strict=True)
            batch, pads = self._padded(
                [openings[a.cell.visible] + item.reply_ids + chat.probe_turn(p) for (a, _), p in pairs]
            )
            columns = pads[:, None] + start + torch.arange(len(item.reply_ids), device=pads.device)
            return batch, (torch.arange(len(chosen))[:, None], columns, [ROLES.index(a.cell.source) for a, _ in chosen])

        keyed = [(probed, key) for probed in design for key in probed.keys(item)]
        for cell in dict.fromkeys(probed.cell for probed in design if isinstance(probed.probe, Choice)):
            chosen = [
                (probed, key) for probed, key in keyed if probed.cell == cell and isinstance(probed.probe, Choice)
            ]
            probes = [(probed.probe, key[3]) for probed, key in chosen if isinstance(probed.probe, Choice)]
            logits = self._score(
                *prepared(chosen, [probe.prompt(probe.text, order) for probe, order in probes]), sources
            )
            for row, (_, key), (probe, order) in zip(logits.float(), chosen, probes, strict=True):
                (first,), (second,) = probe.continuations(chat, order)
                answers[key] = (row[first] - row[second]).item()
        if chosen := [(probed, key) for probed, key in keyed if isinstance(probed.probe, FreeText)]:
            texts = self._generate(*prepared(chosen, [probed.probe.text for probed, _ in chosen]), sources)
            answers |= {key: text for (_, key), text in zip(chosen, texts, strict=True)}
        return answers

    def _capture(self, rows: list[Ids], start: int) -> list[torch.Tensor]:
        """Each projection's output at the reply, as [sources, reply, width]."""
        captured = []
        with self.model.trace(**self._padded(rows)[0], logits_to_keep=1, use_cache=False):
            for projection in self.projections:
                captured.append(projection.output[:, start:])
        return captured

    def _score(self, batch: dict[str, Any], span: Any, sources: list[torch.Tensor]) -> Any:
        rows, columns, roles = span
        positions, logits = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0), []
        with self.model.trace(**batch, position_ids=positions, logits_to_keep=1, use_cache=False):
            for projection, source in zip(self.projections, sources, strict=True):
                projection.output[rows, columns] = source[roles]
            logits.append(self.model.output.logits[:, -1])
        return logits[0]

    def _generate(self, batch: dict[str, Any], span: Any, sources: list[torch.Tensor]) -> list[Text]:
        rows, columns, roles = span
        generated = []
        with self.model.trace(**batch, fn="generate", max_new_tokens=32, **self.greedy) as tracer:
            for projection, source in zip(self.projections, sources, strict=True):
                projection.output[rows, columns] = source[roles]
            generated.append(tracer.result)
        return self._texts(generated[0], batch)

    def _padded(self, rows: list[Ids]) -> tuple[dict[str, Any], torch.Tensor]:
        """A left-padded batch, and each row's padding."""
        width, device = max(map(len, rows)), self.module.device
        pads = torch.tensor([width - len(row) for row in rows], device=device)
        ids = torch.tensor([(0,) * (width - len(row)) + row for row in rows], device=device)
        return {"input_ids": ids, "attention_mask": (torch.arange(width, device=device) >= pads[:, None]).long()}, pads

    def _texts(self, generated: Any, batch: dict[str, Any]) -> list[Text]:
        new, stops = generated.sequences[:, batch["input_ids"].shape[1] :].tolist(), self.chat.stops
        return [
            Text(tuple(takewhile(lambda token: token not in stops, row)), logits, stops)
            for row, logits in zip(new, torch.stack(generated.logits, dim=1), strict=True)
        ]
