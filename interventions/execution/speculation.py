"""Speculative decoding: one pass verifies a draft of many tokens, and keeps it up to its first wrong one.

So a draft changes how many passes an answer takes, and never its text. Drafts have two sources. A query may bring one,
such as the reply that it is asked to copy. And behind a sandbox, where each trace copies the whole cache across a
socket, the model's own `generate` writes one in a single trace. The text then never depends on how `generate` masks, or
on a checkpoint's sampling settings.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.caches import movable_tensors
from kvsplice.interventions.execution.masks import padded_distances
from kvsplice.interventions.execution.rows import advance, copy_of, prefix_slots, unfinished, write
from kvsplice.interventions.splice import capture, forward, gather_cache

if TYPE_CHECKING:
    from collections.abc import Iterator

    from kvsplice.interventions.execution.state import Execution, Row, Tokens
    from kvsplice.interventions.job import Decode

# A verifying pass returns logits for every token, so rows share one only up to this many.
BATCH_TOKENS = 256


def verify(run: Execution, drafted: list[tuple[Row, list[int]]]) -> Any:
    """Put each row's drafted tokens through the model, and advance the row for as long as they are its own choice.

    Args:
        drafted: rows, each with all that `tokens_to_feed` gives for it.

    Returns:
        The pass's cache, which has the rows' left-padded prefixes, and then those tokens.
    """
    rows = [row for row, _ in drafted]
    slots, new = prefix_slots(rows), max(len(ids) for _, ids in drafted)
    # A row is padded by repeating its last token, so none of its own tokens sees the padding.
    offsets = torch.stack([torch.arange(new).clamp(max=len(ids) - 1) for _, ids in drafted])
    prefix_lengths = [len(row["slots"]) for row in rows]
    tokens: Tokens = {
        "ids": torch.tensor([ids + ids[-1:] * (new - len(ids)) for _, ids in drafted]),
        "positions": offsets + torch.tensor([[row["position"]] for row in rows]),
        "distances": padded_distances(prefix_lengths, slots.shape[1], new, run["layout"]["device"]),
    }
    cache = gather_cache(run, slots, [row["snapshot"] for row in rows])
    logits, cache, _ = forward(run, tokens, cache, logits_at=list(range(new)))

    top_logits, top_tokens = logits.max(-1)
    for index, (row, ids) in enumerate(drafted):
        likeliest = top_tokens[index].tolist()
        for offset in range(len(row["fed"]), len(ids)):
            if row["phase"] == "done" or row["feed"][0] != ids[offset]:
                break
            advance(row, likeliest[offset], logits[index, offset])
        run["output"]["finite"] &= bool(top_logits[index, : len(row["fed"])].isfinite().all())
    return cache


def tokens_to_feed(row: Row, draft: list[int]) -> list[int]:
    """All that the row would put through the model after its prefix, if the model went on to choose `draft`."""
    trial = copy_of(row)
    for token in draft:
        if trial["phase"] == "writing":
            write(trial, token)
    return [*row["fed"], *trial["feed"]][: row["max_steps"]]


def in_batches(drafted: list[tuple[Row, list[int]]]) -> list[list[tuple[Row, list[int]]]]:
    """Rows with similar numbers of tokens to verify."""
    batches: list[list[tuple[Row, list[int]]]] = []
    for row, ids in sorted(drafted, key=lambda pair: len(pair[1])):
        if not batches or (len(batches[-1]) + 1) * len(ids) > BATCH_TOKENS:
            batches.append([])
        batches[-1].append((row, ids))
    return batches


def follow_given_drafts(run: Execution, step: Decode, rows: list[Row]) -> None:
    """Move each row past all that its query's draft has right. A draft is tried only while the text has kept to it."""
    spare_slots = iter(step["spare"])
    while on_course := [row for row in unfinished(rows) if rest_of_draft(row)]:
        drafted = [(row, tokens_to_feed(row, rest_of_draft(row)[: step["pass_tokens"] - 1])) for row in on_course]
        for batch in in_batches(drafted):
            if run["mixers"]:
                accept_whole_drafts(run, batch)
            else:
                extend_prefixes(run, [row for row, _ in batch], verify(run, batch), spare_slots)


def rest_of_draft(row: Row) -> list[int]:
    """What the row's draft has after the text so far. It is empty if the text has left the draft."""
    draft, written = list(row["draft"]), len(row["ids"])
    return draft[written:] if draft[:written] == row["ids"] else []


def extend_prefixes(run: Execution, rows: list[Row], cache: Any, spare_slots: Iterator[int]) -> None:
    """Capture the K/V of the tokens that `verify` has accepted, so that they join each unfinished row's prefix."""
    first_column = max(len(row["slots"]) for row in rows)
    for index, row in enumerate(rows):
        if row["phase"] == "done":
            continue
        accepted = len(row["fed"])
        slots = [next(spare_slots) for _ in range(accepted)]
        capture(run, cache, first_column + torch.arange(accepted), torch.tensor(slots), row=index)
        row["slots"] = row["slots"] + slots
        row["position"] += accepted
        row["max_steps"] -= accepted
        row["fed"] = []


def accept_whole_drafts(run: Execution, drafted: list[tuple[Row, list[int]]]) -> None:
    """A recurrent state cannot go back to where a draft failed, so a hybrid's draft counts only if it ends its row."""
    trials = [(copy_of(row), ids) for row, ids in drafted]
    verify(run, trials)
    for (row, _), (trial, _) in zip(drafted, trials, strict=True):
        if trial["phase"] == "done":
            row.update(trial)
        row["draft"] = ()


def decode_by_drafts(run: Execution, rows: list[Row]) -> None:
    """Finish the rows behind a sandbox: `generate` drafts the greedy ones, and a pass verifies them."""
    longest = max(row["max_tokens"] for row in rows)
    while rows := unfinished(rows):
        greedy = [row for row in rows if row["phase"] == "writing" and not row["sampler"]]
        drafts = write_drafts(run, greedy, longest) if greedy else {}
        fed_before = [len(row["fed"]) for row in rows]
        for batch in in_batches([(row, tokens_to_feed(row, drafts.get(row["index"], []))) for row in rows]):
            verify(run, batch)
        # Where drafts soon go wrong, long ones would make the work quadratic.
        longest = 4 * max(len(row["fed"]) - before for row, before in zip(rows, fed_before, strict=True))


def write_drafts(run: Execution, rows: list[Row], longest: int) -> dict[int, list[int]]:
    """By each row's index, what `generate` adds to it, up to `longest` tokens."""
    slots = prefix_slots(rows)
    known = [[*row["fed"], *row["feed"]] for row in rows]
    cached, new = slots.shape[1], max(map(len, known))
    ids, positions = torch.zeros(2, len(rows), new, dtype=torch.long)
    mask = torch.zeros(len(rows), cached + new, dtype=torch.long)
    for index, (row, tokens) in enumerate(zip(rows, known, strict=True)):
        ids[index, -len(tokens) :] = torch.tensor(tokens)
        positions[index, -len(tokens) :] = torch.arange(len(tokens)) + row["position"]
        mask[index, cached - len(row["slots"]) : cached] = 1
        mask[index, -len(tokens) :] = 1
    stops = sorted({token for row in rows for token in row["stops"]})
    inputs = {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": mask,
        run["layout"]["cache_name"]: gather_cache(run, slots, [row["snapshot"] for row in rows]),
        "max_new_tokens": min(longest, max(row["max_tokens"] - len(row["ids"]) for row in rows)),
        "eos_token_id": stops or None,
        "pad_token_id": 0,
    }
    drafts = generated(run, inputs)[:, new:].tolist()
    return {row["index"]: draft for row, draft in zip(rows, drafts, strict=True)}


def generated(run: Execution, inputs: dict[str, Any]) -> torch.Tensor:
    """The input ids and their greedy continuations, as [rows, tokens]."""
    model, cache_name, sharded = run["model"], run["layout"]["cache_name"], run["layout"]["sharded"]
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "return_dict_in_generate": False}
    caching = {"use_cache": True, "cache_implementation": None}
    results = []
    # As in `splice.trace`, an idle tensor keeps nnsight from rebuilding the mask. `generate` accepts one of this name.
    with model.trace(**inputs, **greedy, **caching, num_items_in_batch=torch.ones(1), fn="generate") as tracer:
        if sharded:
            args, kwargs = model.inputs
            model.inputs = args, {**kwargs, "cache_tensors": movable_tensors(kwargs[cache_name])}
        results.append(tracer.result)
    run["output"]["traces"] += 1
    sequences: torch.Tensor = results.pop()
    return sequences
