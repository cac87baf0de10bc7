"""Greedy decoding of many left-padded rows at once, on top of the bank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.passes import forward, gather_cache

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Progress, Run
    from kvsplice.interventions.job import Decode


def decode(run: Run, step: Decode) -> None:
    """Decode the step's rows together, retiring those that finish."""
    rows: list[Progress] = [
        {**row, "ids": [], "feed": [row["token"]], "phase": "writing", "truncated": False, "log_probs": []}
        for row in step["rows"]
    ]
    width = max(row["context"] for row in rows)
    slots = torch.zeros(len(rows), width, dtype=torch.long)
    contexts = torch.tensor(step["reads"], dtype=torch.long).split([row["context"] for row in rows])
    for index, context in enumerate(contexts):
        slots[index, width - len(context) :] = context
    reserved = run["shares_memory"] and width > 0
    cache = reserve_cache(run, slots, max(row["max_steps"] for row in rows)) if reserved else gather_cache(run, slots)

    live, taken = rows, 0
    while live:
        inputs = {
            "input_ids": torch.tensor([[row["feed"].pop(0)] for row in live]),
            "position_ids": torch.tensor([[row["position"] + taken] for row in live]),
            "logits_to_keep": 1,
        }
        back = torch.arange(width + taken, -1, -1, device=run["device"])
        reach = torch.tensor([[row["context"] + taken] for row in live], device=run["device"])
        logits, cache = forward(run, inputs, cache, torch.where(back <= reach, back, -1)[:, None])
        taken += 1
        top, tokens = logits[:, 0].max(-1)
        run["output"]["finite"] &= bool(top.isfinite().all())
        for index, (row, token) in enumerate(zip(live, tokens.tolist(), strict=True)):
            advance(row, token, logits[index, 0])
        live = retire(cache, live)
    for layer in cache.layers if reserved else ():
        # The layer and its `update` refer to each other, which would keep the buffers alive.
        del layer.update
    for row in rows:
        generation = run["output"]["generations"][row["index"]]
        generation.update({"ids": row["ids"], "truncated": row["truncated"], "log_probs": row["log_probs"]})


def advance(row: Progress, token: int, logits: torch.Tensor) -> None:
    """Move one row on, given the argmax `token` of its latest `logits` [vocab]."""
    natural, forced, candidates, only_after = row["closing"] or ((), (), (), ())
    if row["phase"] == "closing" and not row["feed"]:
        row["log_probs"] = logits.float().log_softmax(-1)[list(candidates)].tolist()
        row["phase"] = "done"
    if row["phase"] != "writing":
        return
    primed = not only_after or (bool(row["ids"]) and row["ids"][-1] in only_after)
    closed = primed and token in natural[:1]
    stopped = closed or token in row["stops"]
    if not stopped:
        row["ids"].append(token)
        row["feed"].append(token)
        row["truncated"] = len(row["ids"]) == row["max_tokens"]
    if stopped or row["truncated"]:
        row["phase"] = "closing" if row["closing"] else "done"
        row["feed"].extend(natural if closed else forced)


def retire(cache: Any, rows: list[Progress]) -> list[Progress]:
    """The unfinished rows. Later ones move into finished ones' places, so that little is copied."""
    count = sum(row["phase"] != "done" for row in rows)
    gaps = [index for index in range(count) if rows[index]["phase"] == "done"]
    movers = [index for index in range(count, len(rows)) if rows[index]["phase"] != "done"]
    for layer in cache.layers if count < len(rows) else ():
        if gaps:
            layer.keys[gaps], layer.values[gaps] = layer.keys[movers], layer.values[movers]
        layer.keys, layer.values = layer.keys[:count], layer.values[:count]
    moved = dict(zip(gaps, movers, strict=True))
    return [rows[moved.get(index, index)] for index in range(count)]


def reserve_cache(run: Run, slots: torch.Tensor, room: int) -> Any:
    """A cache of the bank's `slots` [rows, past], with `room` more tokens a row, so that a step copies nothing.

    This needs the model to share our memory, which a sandbox does not: `forward` has seen which.
    """
    cache, (rows, width) = gather_cache(run, slots[:, :1]), slots.shape
    for layer, pair in zip(cache.layers, run["bank"], strict=True):
        buffers = [bank.new_empty(rows, len(bank), width + room, bank.shape[2]) for bank in pair]
        for buffer, bank in zip(buffers, pair, strict=True):
            buffer[:, :, :width] = bank[:, slots].transpose(0, 1)
        layer.keys, layer.values = (buffer[:, :, :width] for buffer in buffers)
        layer.update = appending(layer, buffers)
    return cache


def appending(layer: Any, buffers: list[torch.Tensor]) -> Any:
    """A cache layer's `update` that writes into `buffers` [rows, kv_heads, columns, head_dim]."""

    def update(keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        length = layer.keys.shape[2] + 1
        layer.keys, layer.values = (buffer[: len(keys), :, :length] for buffer in buffers)
        layer.keys[:, :, -1:], layer.values[:, :, -1:] = keys, values
        return layer.keys, layer.values

    return update
