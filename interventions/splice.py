"""The splice: capture K/V from source passes, overwrite spans with them, read the probes.

`execute` runs a job compiled by `plan.py`. Every layer's K/V are captured from each nnsight trace into
a bank of slots; `overwrite` fills a span's slots from its source's; later passes attend to those.
For a hybrid's recurrent layer, a slot holds the token's input instead: see `execution/recurrence.py`.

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
from kvsplice.interventions.execution.passes import banks_of, forward, gather_cache, start, traced
from kvsplice.interventions.execution.reading import compare, divergence, read, read_attention
from kvsplice.interventions.execution.recurrence import load_snapshot, mix_by_path, read_snapshot, recall

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Add, Encode, Job, Load, Output, Overwrite, Report, Turning

__all__ = ["execute", "traced", "turned"]


def execute(model: Any, job: Job, report: Report | None = None, unobserved: Callable[[], Any] | None = None) -> Output:
    """Run the job's steps on an nnsight model.

    `report` hears of each answer that is ready before the job ends. `unobserved` opens a context round the passes
    over idle tokens, which belong to no conversation.
    """
    unobserved = unobserved or torch.no_grad
    with torch.no_grad():
        with unobserved():
            run = start(model, job, report)
        actions: dict[str, Any] = {
            "encode": encode,
            "overwrite": overwrite,
            "add": add,
            "load": load,
            "read": read,
            "compare": compare,
            "load snapshot": load_snapshot,
            "read snapshot": read_snapshot,
        }
        for step in job["steps"]:
            if step["op"] in actions:
                actions[step["op"]](run, step)
            elif step["op"] == "recall":
                with unobserved():
                    recall(run, step)
            elif step["op"] != "decode":
                raise ValueError(f"unknown step {step['op']!r}")
        for pair in job["divergences"]:
            run["output"]["divergences"].append(divergence(*(run["distributions"][name] for name in pair)))
        if report and job["generations"]:
            report(run["output"], [])
        # No step reads what decoding writes, and it takes longest, so it comes last.
        for step in job["steps"]:
            if step["op"] == "decode":
                decode(run, step, encode)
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
    logits, cache = forward(run, inputs, cache, seen[None], lambda: mix_by_path(run, step))
    if step["attended"]:
        read_attention(run, step, distance)

    if step["kept"]:
        slots, columns = torch.tensor(step["writes"]), torch.tensor(step["kept"]) + past
        for layer, (keys, values) in run["bank"].items():
            keys[:, slots] = cache.layers[layer].keys[0][:, columns]
            values[:, slots] = cache.layers[layer].values[0][:, columns]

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
    for layer in sorted({*run["bank"], *run["inputs"]}) if step["layers"] is None else step["layers"]:
        turning = run["job"]["turnings"][layer] if step["moves"] else None
        wanted = [step["keys"], step["values"]] * (layer in run["bank"]) + [step["inputs"]]
        for index, bank in enumerate(banks_of(run, layer)):
            if not wanted[index]:
                continue
            chosen = range(len(bank)) if step["heads"] is None else step["heads"]
            heads = torch.tensor(chosen, dtype=torch.long)[:, None]
            stale = bank[heads, source]
            if step["moves"] and turning and turning["tensor"] == index:
                stale = turned(stale, step["moves"], turning)
            if step["share"] != 1:
                stale = torch.lerp(bank[heads, span].float(), stale.float(), step["share"]).to(stale.dtype)
            bank[heads, span] = stale


def add(run: Execution, step: Add) -> None:
    """Steering: add vectors to the keys or values in a span's slots."""
    span = torch.tensor(step["writes"])
    for layer, index, numbers in step["vectors"]:
        bank = run["bank"][layer][index]
        bank[:, span] = (bank[:, span].float() + torch.tensor(numbers, device=bank.device)).to(bank.dtype)


def load(run: Execution, step: Load) -> None:
    """Put K/V that were computed earlier in their slots."""
    span, tokens = torch.tensor(step["writes"]), torch.tensor(step["tokens"])
    for layer, tensors in enumerate(step["layers"]):
        for bank, held in zip(banks_of(run, layer), tensors, strict=True):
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
