"""The splice: capture K/V from source passes, overwrite spans with them, read the probes.

`execute` runs a job compiled by `plan.py`. Every layer's K/V are captured from each nnsight trace into
a bank of slots; `overwrite` fills a span's slots from its source's; later passes attend to those.

This file and `execution/` run unchanged on NDIF, where values read from the model are copies and
weights are absent. So they import only torch and each other's functions, take and return plain
values, read dtype and devices from activations, and always take the cache back from the output
instead of trusting an update in place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.decoding import decode
from kvsplice.interventions.execution.masks import by_query_head
from kvsplice.interventions.execution.passes import forward, gather_cache, start, traced
from kvsplice.interventions.execution.reading import compare, divergence, read, read_attention

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Add, Encode, Job, Load, Output, Overwrite, Report, Turning

__all__ = ["execute", "traced", "turned"]


def execute(model: Any, job: Job, report: Report | None = None) -> Output:
    """Run the job's steps on an nnsight model. `report` hears of each answer that is ready before the job ends."""
    with torch.no_grad():
        run = start(model, job, report)
        for step in job["steps"]:
            if step["op"] == "encode":
                encode(run, step)
            elif step["op"] == "overwrite":
                overwrite(run, step)
            elif step["op"] == "add":
                add(run, step)
            elif step["op"] == "load":
                load(run, step)
            elif step["op"] == "read":
                read(run, step)
            elif step["op"] == "compare":
                compare(run, step)
            elif step["op"] != "decode":
                raise ValueError(f"unknown step {step['op']!r}")
        for pair in job["divergences"]:
            run["output"]["divergences"].append(divergence(*(run["distributions"][name] for name in pair)))
        if report and job["generations"]:
            report(run["output"], [])
        # No step reads what decoding writes, and it takes longest, so it comes last.
        for step in job["steps"]:
            if step["op"] == "decode":
                decode(run, step)
    return run["output"]


def encode(run: Execution, step: Encode) -> None:
    """One packed pass over a forest of tokens: capture its K/V, and read logits where asked."""
    past, new, device = len(step["reads"]), len(step["ids"]), run["device"]
    distance = torch.full((new, past + new), -1, dtype=torch.int32, device=device)
    for first, length, context in step["runs"]:
        columns = torch.tensor([*context, *range(past + first, past + first + length)], device=device)
        order = torch.arange(len(columns), dtype=torch.int32, device=device)
        distance[first : first + length, columns] = order[len(context) :, None] - order
    inputs: dict[str, Any] = {
        "input_ids": torch.tensor([step["ids"]]),
        "position_ids": torch.tensor([step["positions"]]),
        "logits_to_keep": [row for row, _, _ in step["readouts"]],
    }
    cache = gather_cache(run, torch.tensor([step["reads"]], dtype=torch.long))
    if step["attended"]:
        inputs["output_attentions"] = True
    seen = by_query_head(distance, step["stand_ins"], run["job"]["query_heads"]) if step["stand_ins"] else distance
    logits, cache = forward(run, inputs, cache, seen[None])
    if step["attended"]:
        read_attention(run, step, distance)

    if step["kept"]:
        slots, columns = torch.tensor(step["writes"]), torch.tensor(step["kept"]) + past
        for (keys, values), layer in zip(run["bank"], cache.layers, strict=True):
            keys[:, slots] = layer.keys[0][:, columns]
            values[:, slots] = layer.values[0][:, columns]

    if step["tops"]:
        top, tokens = (found.tolist() for found in logits[0].max(-1))
        run["output"]["finite"] &= all(abs(top[place]) < float("inf") for place, _ in step["tops"])
        run["output"]["top_tokens"].update({name: tokens[place] for place, name in step["tops"]})
    for row, (_, wanted, name) in zip(logits[0], step["readouts"], strict=True):
        if not wanted and name is None:
            continue
        log_probs = row.float().log_softmax(-1)
        for (_, index), score in zip(wanted, log_probs[[token for token, _ in wanted]].tolist(), strict=True):
            run["output"]["scores"][index] = score
        if name is not None:
            run["distributions"][name] = log_probs


def overwrite(run: Execution, step: Overwrite) -> None:
    """The splice: give a span's slots the keys and values captured from its source."""
    span, source = torch.tensor(step["writes"]), torch.tensor(step["reads"])
    layers = range(len(run["bank"])) if step["layers"] is None else step["layers"]
    for layer in layers:
        pair = run["bank"][layer]
        heads = torch.tensor(range(len(pair[0])) if step["heads"] is None else step["heads"], dtype=torch.long)[:, None]
        turning = run["job"]["turnings"][layer] if step["moves"] else None
        for index, wanted in enumerate((step["keys"], step["values"])):
            if not wanted:
                continue
            stale = pair[index][heads, source]
            if step["moves"] and turning and turning["tensor"] == index:
                stale = turned(stale, step["moves"], turning)
            if step["share"] != 1:
                stale = torch.lerp(pair[index][heads, span].float(), stale.float(), step["share"]).to(stale.dtype)
            pair[index][heads, span] = stale


def add(run: Execution, step: Add) -> None:
    """Steering: add vectors to the keys or values in a span's slots."""
    span = torch.tensor(step["writes"])
    for layer, index, numbers in step["vectors"]:
        bank = run["bank"][layer][index]
        bank[:, span] = (bank[:, span].float() + torch.tensor(numbers, device=bank.device)).to(bank.dtype)


def load(run: Execution, step: Load) -> None:
    """Put K/V that were computed earlier in their slots."""
    span, tokens = torch.tensor(step["writes"]), torch.tensor(step["tokens"])
    for banks, pair in zip(run["bank"], step["layers"], strict=True):
        for bank, held in zip(banks, pair, strict=True):
            bank[:, span] = held[:, tokens].to(bank.device, bank.dtype)


def turned(keys: torch.Tensor, moves: list[tuple[int, int]], turning: Turning) -> torch.Tensor:
    """Cached `keys` [heads, tokens, width], turned from each old position to its new one."""
    # The model rounds position × frequency to float32, so the turn is the gap between rounded angles.
    angles = (torch.tensor(moves, dtype=torch.float32)[:, :, None] * torch.tensor(turning["frequencies"])).double()
    turn = angles[:, 1] - angles[:, 0]
    cos, sin = turn.cos().float().to(keys.device), turn.sin().float().to(keys.device)
    begin, pairs = turning["offset"], len(turning["frequencies"])
    end = begin + 2 * pairs
    if turning["interleaved"]:
        first, second = slice(begin, end, 2), slice(begin + 1, end, 2)
    else:
        first, second = slice(begin, begin + pairs), slice(begin + pairs, end)
    x, y = keys[..., first].float(), keys[..., second].float()
    result = keys.clone()
    result[..., first], result[..., second] = x * cos - y * sin, y * cos + x * sin
    return result
