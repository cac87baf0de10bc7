"""Greedy decoding behind a sandbox, where every trace copies the whole cache across a socket.

The model's own `generate` writes a draft in one trace, so the cache stays with the model from token to token. One pass
of ours then checks the draft, and keeps it up to the first token that is not the argmax. So the text never depends on
how `generate` masks, or on a checkpoint's sampling settings: a bad draft only costs time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.passes import forward, gather_cache, movable
from kvsplice.interventions.execution.writing import advance, foreseen

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution, Progress


def decode_by_drafts(run: Execution, rows: list[Progress], slots: torch.Tensor) -> None:
    """`slots` [rows, past] holds each row's context, padded on the left."""
    longest = max(row["max_tokens"] for row in rows)
    while live := [index for index, row in enumerate(rows) if row["phase"] != "done"]:
        writing = [index for index in live if rows[index]["phase"] == "writing" and not rows[index]["sampling"]]
        drafts = draft(run, [rows[index] for index in writing], slots[writing], longest) if writing else []
        drafted = dict(zip(writing, drafts, strict=True))
        plans = {index: foreseen(rows[index], drafted.get(index, [])) for index in live}
        before = {index: len(rows[index]["fed"]) for index in live}
        for batch in batches(plans):
            check(run, [rows[index] for index in batch], slots[batch], [plans[index] for index in batch])
        # Where drafts soon go wrong, long ones would make the work quadratic.
        longest = 4 * max(len(rows[index]["fed"]) - before[index] for index in live)


def draft(run: Execution, rows: list[Progress], slots: torch.Tensor, longest: int) -> list[list[int]]:
    """What `generate` adds to each row, up to `longest` tokens."""
    known = [[*row["fed"], *row["feed"]] for row in rows]
    past, new = slots.shape[1], max(map(len, known))
    ids, positions = torch.zeros(2, len(rows), new, dtype=torch.long)
    mask = torch.zeros(len(rows), past + new, dtype=torch.long)
    for index, (row, tokens) in enumerate(zip(rows, known, strict=True)):
        ids[index, -len(tokens) :] = torch.tensor(tokens)
        positions[index, -len(tokens) :] = torch.arange(len(tokens)) + row["position"]
        mask[index, past - row["context"] : past] = 1
        mask[index, -len(tokens) :] = 1
    stops = sorted({token for row in rows for token in row["stops"]})
    inputs = {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": mask,
        run["cache_name"]: gather_cache(run, slots, [row["snapshot"] for row in rows]),
        "max_new_tokens": min(longest, max(row["max_tokens"] - len(row["ids"]) for row in rows)),
        "eos_token_id": stops or None,
        "pad_token_id": 0,
    }
    sequences: list[list[int]] = generated(run, inputs)[:, new:].tolist()
    return sequences


def generated(run: Execution, inputs: dict[str, Any]) -> torch.Tensor:
    """The input ids and their greedy continuations, as [rows, tokens]."""
    model, cache_name, sharded, captured = run["model"], run["cache_name"], run["sharded"], []
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "return_dict_in_generate": False}
    caching = {"use_cache": True, "cache_implementation": None}
    # As in `traced`, an idle tensor keeps nnsight from rebuilding the mask. `generate` accepts one of this name.
    with model.trace(**inputs, **greedy, **caching, num_items_in_batch=torch.ones(1), fn="generate") as tracer:
        if sharded:
            args, kwargs = model.inputs
            model.inputs = args, {**kwargs, "cache_tensors": movable(kwargs[cache_name])}
        captured.append(tracer.result)
    run["output"]["traces"] += 1
    sequences: torch.Tensor = captured.pop()
    return sequences


def batches(plans: dict[int, list[int]], most_tokens: int = 256) -> list[list[int]]:
    """Rows of similar length. A checking pass returns logits for every token, so it has to be small."""
    groups: list[list[int]] = []
    for index in sorted(plans, key=lambda index: len(plans[index])):
        if not groups or (len(groups[-1]) + 1) * len(plans[index]) > most_tokens:
            groups.append([])
        groups[-1].append(index)
    return groups


def check(run: Execution, rows: list[Progress], slots: torch.Tensor, plans: list[list[int]]) -> None:
    """Put each row's plan through the model, and advance the row for as long as it keeps to the plan."""
    past, new, device = slots.shape[1], max(map(len, plans)), run["device"]
    # With one K/V head, torch before 2.14.1 masks the last of 32n + 1 tokens wrongly on CUDA.
    new += new > 1 and new % 32 == 1
    # Padding follows a row's last token, so no token of the row sees it.
    steps = [[min(step, len(plan) - 1) for step in range(new)] for plan in plans]
    inputs = {
        "input_ids": torch.tensor([[plan[step] for step in own] for plan, own in zip(plans, steps, strict=True)]),
        "position_ids": torch.tensor(steps) + torch.tensor([[row["position"]] for row in rows]),
        "logits_to_keep": new,
    }
    taken = torch.arange(new, device=device)[:, None]
    back = past + taken - torch.arange(past + new, device=device)
    reach = torch.tensor([[[row["context"]]] for row in rows], device=device) + taken
    cache = gather_cache(run, slots, [row["snapshot"] for row in rows])
    logits, _ = forward(run, inputs, cache, torch.where(back <= reach, back, -1))
    top, chosen = logits.max(-1)
    for index, (row, plan, tokens) in enumerate(zip(rows, plans, chosen.tolist(), strict=True)):
        for step in range(len(row["fed"]), len(plan)):
            if row["phase"] == "done" or row["feed"][0] != plan[step]:
                break
            advance(row, tokens[step], logits[index, step])
        run["output"]["finite"] &= bool(top[index, : len(row["fed"])].isfinite().all())
