"""Decodes many left-padded rows at once, on top of the bank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.caches import gathered, kv_layers_of, recurrent_states_of
from kvsplice.interventions.execution.masks import padded_distances
from kvsplice.interventions.execution.rows import advance, begin_rows, prefix_slots, unfinished
from kvsplice.interventions.execution.speculation import decode_by_drafts, follow_given_drafts
from kvsplice.interventions.splice import forward, gather_cache

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution, Row, Tokens
    from kvsplice.interventions.job import Decode


def decode(run: Execution, step: Decode) -> None:
    """Write each row's text into the output."""
    rows = begin_rows(run, step)
    follow_given_drafts(run, step, rows)
    publish_finished(run, rows)
    rows = unfinished(rows)
    # Rows with a prefix follow a pass, which has shown whether the model shares our memory.
    if any(row["slots"] for row in rows) and not run["layout"]["shares_memory"]:
        decode_by_drafts(run, rows)
        publish_finished(run, rows)
    elif rows:
        decode_by_steps(run, rows)


def publish_finished(run: Execution, rows: list[Row]) -> None:
    """Put the finished rows in the output, and report them."""
    finished = [row for row in rows if row["phase"] == "done"]
    for row in finished:
        generation = run["output"]["generations"][row["index"]]
        generation.update({"ids": row["ids"], "truncated": row["truncated"], "log_probs": row["log_probs"]})
    if finished and run["report"]:
        run["report"](run["output"], [row["index"] for row in finished])


def decode_by_steps(run: Execution, rows: list[Row]) -> None:
    """One pass for each token of all the rows. Those that finish leave the batch."""
    slots = prefix_slots(rows)
    longest_prefix = slots.shape[1]
    cache = gather_cache(run, slots[:, :1], [row["snapshot"] for row in rows])
    if longest_prefix:
        reserve_cache(run, cache, slots, room=max(row["max_steps"] for row in rows))

    steps = 0
    while rows:
        lengths = [len(row["slots"]) + steps for row in rows]
        tokens: Tokens = {
            "ids": torch.tensor([row["feed"][:1] for row in rows]),
            "positions": torch.tensor([[row["position"] + steps] for row in rows]),
            "distances": padded_distances(lengths, longest_prefix + steps, 1, run["layout"]["device"]),
        }
        logits, cache, _ = forward(run, tokens, cache, logits_at=[0])
        steps += 1
        top_logits, top_tokens = logits[:, 0].max(-1)
        run["output"]["finite"] &= bool(top_logits.isfinite().all())
        for index, (row, likeliest) in enumerate(zip(rows, top_tokens.tolist(), strict=True)):
            advance(row, likeliest, logits[index, 0])
        publish_finished(run, rows)
        rows = drop_finished(run, cache, rows)

    if longest_prefix:
        for layer in kv_layers_of(cache).values():
            # The layer and its `update` refer to each other, which would keep the buffers alive.
            del layer.update


def drop_finished(run: Execution, cache: Any, rows: list[Row]) -> list[Row]:
    """Take the finished rows out of the batch and its cache. Later rows fill their places, so little is copied."""
    count = len(unfinished(rows))
    if count == len(rows):
        return rows
    gaps = [index for index in range(count) if rows[index]["phase"] == "done"]
    fillers = [index for index in range(count, len(rows)) if rows[index]["phase"] != "done"]

    def remaining(tensor: torch.Tensor) -> torch.Tensor:
        if gaps:
            tensor[gaps] = tensor[fillers]
        return tensor[:count]

    for layer in kv_layers_of(cache).values():
        layer.keys, layer.values = remaining(layer.keys), remaining(layer.values)
    for layer in (cache.layers[index] for index in run["mixers"]):
        for (kind, index), state in recurrent_states_of(layer).items():
            getattr(layer, f"{kind}_states")[index] = remaining(state)
    filled_by = dict(zip(gaps, fillers, strict=True))
    return [rows[filled_by.get(index, index)] for index in range(count)]


def reserve_cache(run: Execution, cache: Any, slots: torch.Tensor, room: int) -> None:
    """Fill `cache` with the bank's `slots` [rows, cached], with `room` more tokens a row, so that no step copies it.

    This needs the model to share our memory, which a sandbox does not.
    """
    cached = slots.shape[1]
    with_room = torch.nn.functional.pad(slots, (0, room))
    for index, layer in kv_layers_of(cache).items():
        bank = run["bank"][index]
        buffers = [gathered(bank["keys"], with_room), gathered(bank["values"], with_room)]
        layer.keys, layer.values = (buffer[:, :, :cached] for buffer in buffers)
        layer.update = update_in_place(layer, buffers)


def update_in_place(layer: Any, buffers: list[torch.Tensor]) -> Any:
    """A cache layer's `update` that writes one token into `buffers` [rows, kv_heads, columns, head_dim]."""

    def update(keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        length = layer.keys.shape[2] + 1
        layer.keys, layer.values = (buffer[: len(keys), :, :length] for buffer in buffers)
        layer.keys[:, :, -1:], layer.values[:, :, -1:] = keys, values
        return layer.keys, layer.values

    return update
