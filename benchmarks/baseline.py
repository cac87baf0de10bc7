"""The careful nnsight script that a researcher would write: `python -m benchmarks.baseline TASK ANSWERS`.

It is for Llama-like models and Qwen3.5, and is given its token ids ready-made by `task.py`. Replies are generated in
one batch. Per item there is one batched capture of the source passes, one batched trace per cell for the choices, and
one batched `generate` for the free text. Logits are computed at the last position only.
"""

from __future__ import annotations

import sys
from contextlib import nullcontext
from functools import partial
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import nnsight
import torch
from kvsplice.interventions.backends.cpu_kernels import has_native, products_for
from kvsplice.interventions.backends.local import without_cudnn_attention
from kvsplice.interventions.private import module_of
from transformers import AutoModelForCausalLM

from benchmarks.task import Gaps, ItemTask, Row, Task


class Baseline:
    """On the nnsight `model`, or else on the task's, which it loads."""

    def __init__(self, task: Task, model: Any = None) -> None:
        # The weights must keep `requires_grad`. Without it, torch multiplies a batch's last positions by the
        # output layer one row at a time, and so reads the model's largest matrix once for each row.
        options = {"dtype": task.dtype, "device_map": task.device, "use_kernels": False}
        load = partial(AutoModelForCausalLM.from_pretrained, task.model, **options)
        self.model, self.task = nnsight.NNsight(load()) if model is None else model, task
        self.module = module_of(self.model)
        layers = self.model.model.layers
        if "linear_attention" in getattr(self.module.config, "layer_types", ()):
            self.projections = [layer.input_layernorm for layer in layers]
        else:
            self.projections = [part for layer in layers for part in (layer.self_attn.k_proj, layer.self_attn.v_proj)]
        self.greedy = {"do_sample": False, "eos_token_id": task.stops, "pad_token_id": task.stops[0]}
        self.greedy |= {"output_logits": True, "return_dict_in_generate": True}

    @torch.no_grad()
    def run(self) -> Gaps:
        """Going on from kvsplice's replies keeps the later work the same."""
        task = self.task
        lent = task.device == "cpu" and (task.same_products or not has_native(task.dtype))
        # With cuDNN's attention, the script would spend its time on a GPU building a plan for each new shape.
        with products_for(task.dtype) if lent else nullcontext(), without_cudnn_attention():
            batch, _ = self._padded([item.prompt for item in task.items])
            replies = self.module.generate(**batch, max_new_tokens=task.reply_tokens, **self.greedy)
            gaps = Gaps(texts=self._margins(replies, [item.reply for item in task.items]), choices=[])
            for item in task.items:
                sources = self._capture(item)
                for rows in item.choices:
                    gaps.choices += self._score(item, rows, sources)
                if item.texts:
                    gaps.texts += self._generate(item, sources)
        return gaps

    def _capture(self, item: ItemTask) -> list[torch.Tensor]:
        """Each projection's output at the reply, as [sources, reply, width]."""
        captured = []
        with self.model.trace(**self._padded(item.sources)[0], logits_to_keep=1, use_cache=False):
            for projection in self.projections:
                captured.append(projection.output[:, -len(item.reply) :])
        return captured

    def _overwrite(self, item: ItemTask, rows: list[Row], pads: list[int], sources: list[torch.Tensor]) -> None:
        for projection, source in zip(self.projections, sources, strict=True):
            output = projection.output
            for index, (row, pad) in enumerate(zip(rows, pads, strict=True)):
                output[index, pad + row.start : pad + row.start + len(item.reply)] = source[row.source]

    def _score(self, item: ItemTask, rows: list[Row], sources: list[torch.Tensor]) -> list[float]:
        batch, pads = self._padded([row.ids for row in rows])
        positions, kept = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0), []
        with self.model.trace(**batch, position_ids=positions, logits_to_keep=1, use_cache=False):
            self._overwrite(item, rows, pads, sources)
            kept.append(self.model.output.logits[:, -1].float())
        options = [logits[row.options].tolist() for row, logits in zip(rows, kept[0], strict=True)]
        return [abs(first - second - row.log_odds) for row, (first, second) in zip(rows, options, strict=True)]

    def _generate(self, item: ItemTask, sources: list[torch.Tensor]) -> list[float | None]:
        (batch, pads), kept = self._padded([row.ids for row in item.texts]), []
        with self.model.trace(**batch, fn="generate", max_new_tokens=self.task.text_tokens, **self.greedy) as tracer:
            self._overwrite(item, item.texts, pads, sources)
            kept.append(tracer.result)
        return self._margins(kept[0], [row.text for row in item.texts])

    def _padded(self, rows: list[list[int]]) -> tuple[dict[str, Any], list[int]]:
        """A left-padded batch, and each row's padding."""
        width, device = max(map(len, rows)), self.module.device
        pads = [width - len(row) for row in rows]
        ids = torch.tensor([[0] * pad + row for pad, row in zip(pads, rows, strict=True)], device=device)
        mask = torch.tensor([[0] * pad + [1] * (width - pad) for pad in pads], device=device)
        return {"input_ids": ids, "attention_mask": mask}, pads

    def _margins(self, generated: Any, expected: list[list[int]]) -> list[float | None]:
        """By how many nats each row's token led the expected one where their texts part; None if they never do."""
        stops, margins = self.task.stops, []
        for index, tokens in enumerate(generated.sequences[:, -len(generated.logits) :].tolist()):
            text = takewhile(lambda token: token not in stops, tokens)
            steps = zip_longest(text, expected[index], generated.logits)
            partings = (
                float(logits[index].max() - logits[index, stops if theirs is None else [theirs]].max())
                for ours, theirs, logits in steps
                if ours != theirs
            )
            margins.append(next(partings, None))
        return margins


if __name__ == "__main__":
    given, answers = map(Path, sys.argv[1:])
    answers.write_text(Baseline(Task.model_validate_json(given.read_bytes())).run().model_dump_json())
