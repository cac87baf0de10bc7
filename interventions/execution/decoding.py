"""Decoding of many left-padded rows at once, on top of the bank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.drafting import decode_by_drafts
from kvsplice.interventions.execution.guessing import follow_drafts
from kvsplice.interventions.execution.passes import forward, gather_cache, states_in, with_kv
from kvsplice.interventions.execution.writing import advance, begun

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvsplice.interventions.execution.state import Execution, Progress
    from kvsplice.interventions.job import Decode, Encode


def decode(run: Execution, step: Decode, encode: Callable[[Execution, Encode], None]) -> None:
    """`encode` runs a packed pass."""
    reads = iter(step["reads"])
    rows = [begun(row, [next(reads) for _ in range(row["context"] + bool(row["draft"]))]) for row in step["rows"]]
    for row in (row for row in rows if row["prefilled"]):
        log_probs = run["distributions"][row["first"]]
        advance(row, int(log_probs.argmax()), log_probs)
    follow_drafts(run, step, rows, encode)
    publish(run, [row for row in rows if row["phase"] == "done"])
    if not (rows := [row for row in rows if row["phase"] != "done"]):
        return
    width = max(row["context"] for row in rows)
    slots = torch.tensor([[0] * (width - row["context"]) + row["slots"] for row in rows], dtype=torch.long)
    # Rows with a context follow a pass, which has shown whether the model shares our memory.
    if width and not run["shares_memory"]:
        decode_by_drafts(run, rows, slots)
        publish(run, rows)
    else:
        decode_by_steps(run, rows, slots)


def publish(run: Execution, rows: list[Progress]) -> None:
    """Put finished rows in the output."""
    for row in rows:
        generation = run["output"]["generations"][row["index"]]
        generation.update({"ids": row["ids"], "truncated": row["truncated"], "log_probs": row["log_probs"]})
    if rows and run["report"]:
        run["report"](run["output"], [row["index"] for row in rows])


def decode_by_steps(run: Execution, rows: list[Progress], slots: torch.Tensor) -> None:
    """One pass a token for all rows, retiring those that finish. `slots` [rows, past] holds their contexts."""
    width, cache = slots.shape[1], gather_cache(run, slots[:, :1], [row["snapshot"] for row in rows])
    if width:
        reserve_cache(run, cache, slots, max(row["max_steps"] for row in rows))
    live, taken = rows, 0
    while live:
        inputs = {
            "input_ids": torch.tensor([row["feed"][:1] for row in live]),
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
        publish(run, [row for row in live if row["phase"] == "done"])
        live = retire(run, cache, live)
    for layer in with_kv(cache).values() if width else ():
        # The layer and its `update` refer to each other, which would keep the buffers alive.
        del layer.update


def retire(run: Execution, cache: Any, rows: list[Progress]) -> list[Progress]:
    """The unfinished rows. Later ones move into finished ones' places, so that little is copied."""
    count = sum(row["phase"] != "done" for row in rows)
    gaps = [index for index in range(count) if rows[index]["phase"] == "done"]
    movers = [index for index in range(count, len(rows)) if rows[index]["phase"] != "done"]
    if count == len(rows):
        return rows

    def remaining(tensor: torch.Tensor) -> torch.Tensor:
        if gaps:
            tensor[gaps] = tensor[movers]
        return tensor[:count]

    for layer in with_kv(cache).values():
        layer.keys, layer.values = remaining(layer.keys), remaining(layer.values)
    for layer in (cache.layers[index] for index in run["mixers"]):
        for (kind, index), state in states_in(layer).items():
            getattr(layer, f"{kind}_states")[index] = remaining(state)
    moved = dict(zip(gaps, movers, strict=True))
    return [rows[moved.get(index, index)] for index in range(count)]


def reserve_cache(run: Execution, cache: Any, slots: torch.Tensor, room: int) -> None:
    """Fill `cache` with the bank's `slots` [rows, past], with `room` more tokens a row, so that a step copies nothing.

    This needs the model to share our memory, which a sandbox does not: `forward` has seen which.
    """
    rows, width = slots.shape
    for layer, pair in zip(with_kv(cache).values(), run["bank"].values(), strict=True):
        buffers = [bank.new_empty(rows, len(bank), width + room, bank.shape[2]) for bank in pair]
        for buffer, bank in zip(buffers, pair, strict=True):
            buffer[:, :, :width] = bank[:, slots].transpose(0, 1)
        layer.keys, layer.values = (buffer[:, :, :width] for buffer in buffers)
        layer.update = appending(layer, buffers)


def appending(layer: Any, buffers: list[torch.Tensor]) -> Any:
    """A cache layer's `update` that writes into `buffers` [rows, kv_heads, columns, head_dim]."""

    def update(keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        length = layer.keys.shape[2] + 1
        layer.keys, layer.values = (buffer[: len(keys), :, :length] for buffer in buffers)
        layer.keys[:, :, -1:], layer.values[:, :, -1:] = keys, values
        return layer.keys, layer.values

    return update
