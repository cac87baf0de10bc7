"""The nnsight traces: capture K/V from source passes, overwrite spans with them, read the probes.

`execute` runs a job compiled by `plan.py`. Every layer's K/V are captured from each pass into a
bank of slots; `overwrite` fills a span's slots from its source's; later passes attend to those.

This file runs unchanged on NDIF, where values read from the model are copies and weights are
absent. So it imports only torch, takes and returns plain values, reads dtype and devices from
activations, and always takes the cache back from the output instead of trusting an update in place.

The bank is, per layer, a (keys, values) pair of [kv_heads, slots, head_dim] on that layer's device.
"""

from __future__ import annotations

from typing import Any

import torch


def execute(model: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Run the job's steps. Only scalars and token ids are returned."""
    with torch.no_grad():
        run = start(model, job)
        for step in job["steps"]:
            if step["op"] == "encode":
                encode(run, step)
            elif step["op"] == "overwrite":
                overwrite(run, step)
            elif step["op"] == "decode":
                decode(run, step)
            else:
                compare(run, step)
        for ours, theirs in job["divergences"]:
            # Normalised again in float64: float32's error in the total would read as a divergence of 1e-7.
            other, reference = (run["distributions"][name].double().log_softmax(-1) for name in (ours, theirs))
            divergence = (reference.exp() * (reference - other)).sum()
            run["output"]["divergences"].append(max(divergence.item(), 0.0))
    output: dict[str, Any] = run["output"]
    return output


def traced(model: Any, inputs: dict[str, Any]) -> Any:
    """One forward pass. A tensor `logits_to_keep` also stops nnsight from rebuilding the mask."""
    captured = []
    # A server's nnsight rejects a dict as `attention_mask`, so that travels under another name.
    renamed = isinstance(inputs.get("attention_mask"), dict)
    if renamed:
        inputs = {"masks" if name == "attention_mask" else name: value for name, value in inputs.items()}
    with model.trace(**inputs, use_cache=True):
        if renamed:
            args, kwargs = model.inputs
            kwargs["attention_mask"] = kwargs.pop("masks")
            model.inputs = args, kwargs
        captured.append(model.output)
    return captured.pop()


def start(model: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Learn the cache's class, argument name, shapes, dtype and devices from a one-token pass."""
    zero = torch.zeros(1, 1, dtype=torch.long)
    output = traced(model, {"input_ids": zero, "position_ids": zero, "logits_to_keep": zero[0]})
    cache_name = "cache" if "cache" in output else "past_key_values"
    cache = output[cache_name]
    bank = [
        [sample.new_zeros(sample.shape[1], job["slots"] + 1, sample.shape[3]) for sample in pair]
        for pair in [(layer.keys, layer.values) for layer in cache.layers]
    ]
    dtype = bank[0][1].dtype
    return {
        "model": model,
        "job": job,
        "bank": bank,
        "cache_name": cache_name,
        "cache_class": type(cache),
        "dtype": dtype,
        "shares_memory": False,
        "distributions": {},
        "output": {
            "dtype": str(dtype).removeprefix("torch."),
            "finite": True,
            "scores": [0.0] * job["scores"],
            "generations": [None] * job["generations"],
            "divergences": [],
            "distances": [],
        },
    }


def gather_cache(run: dict[str, Any], slots: torch.Tensor) -> Any:
    """A new cache holding the bank's `slots` [rows, past]; a pass on it cannot alter the bank.

    It is built without a config, so that no layer crops to a sliding window: masks do that.
    """
    cache = run["cache_class"]()
    if slots.numel():
        for layer, (keys, values) in enumerate(run["bank"]):
            cache.update(keys[:, slots].transpose(0, 1), values[:, slots].transpose(0, 1), layer)
    return cache


def reserve_cache(run: dict[str, Any], slots: torch.Tensor, room: int) -> Any:
    """As `gather_cache`, but with `room` more tokens a row set aside, so that a step copies nothing.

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


def retire(cache: Any, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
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


def forward(run: dict[str, Any], inputs: dict[str, Any], cache: Any, distance: torch.Tensor) -> Any:
    """Logits [rows, kept, vocab] and the grown cache.

    `distance` [rows, new, past + new] is how far back each column lies in a token's own context,
    and negative for columns outside it.
    """
    job = run["job"]
    mask: Any = additive(run, distance >= 0)
    if job["window"] is not None:
        windowed = additive(run, (distance >= 0) & (distance < job["window"]))
        mask = {"full_attention": mask, "sliding_attention": windowed} if job["mask_per_layer_type"] else windowed
    output = traced(run["model"], {**inputs, "attention_mask": mask, run["cache_name"]: cache})
    run["shares_memory"] = output[run["cache_name"]] is cache
    return output["logits"], output[run["cache_name"]]


def additive(run: dict[str, Any], allowed: torch.Tensor) -> torch.Tensor:
    """A [rows, 1, new, past + new] mask. Eager attention would add a boolean one as 0 and 1."""
    mask = torch.zeros(allowed.shape, dtype=run["dtype"])
    return mask.masked_fill_(~allowed, torch.finfo(run["dtype"]).min)[:, None]


def encode(run: dict[str, Any], step: dict[str, Any]) -> None:
    """One packed pass over a forest of tokens: capture its K/V, and read logits where asked."""
    past, new = len(step["reads"]), len(step["ids"])
    distance = torch.full((new, past + new), -1, dtype=torch.int32)
    for first, length, context in step["runs"]:
        columns = torch.tensor([*context, *range(past + first, past + first + length)])
        order = torch.arange(len(columns), dtype=torch.int32)
        distance[first : first + length, columns] = order[len(context) :, None] - order
    inputs = {
        "input_ids": torch.tensor([step["ids"]]),
        "position_ids": torch.tensor([step["positions"]]),
        "logits_to_keep": torch.tensor([row for row, _, _ in step["readouts"]], dtype=torch.long),
    }
    cache = gather_cache(run, torch.tensor([step["reads"]], dtype=torch.long))
    logits, cache = forward(run, inputs, cache, distance[None])

    if step["kept"]:
        slots, columns = torch.tensor(step["writes"]), torch.tensor(step["kept"]) + past
        for (keys, values), layer in zip(run["bank"], cache.layers, strict=True):
            keys[:, slots] = layer.keys[0][:, columns]
            values[:, slots] = layer.values[0][:, columns]

    for row, (_, wanted, name) in zip(logits[0], step["readouts"], strict=True):
        log_probs = row.float().log_softmax(-1)
        for (_, index), score in zip(wanted, log_probs[[token for token, _ in wanted]].tolist(), strict=True):
            run["output"]["scores"][index] = score
        if name is not None:
            run["distributions"][name] = log_probs


def overwrite(run: dict[str, Any], step: dict[str, Any]) -> None:
    """The splice: give a span's slots the keys and values captured from its source."""
    span, source = torch.tensor(step["writes"]), torch.tensor(step["reads"])
    layers = range(len(run["bank"])) if step["layers"] is None else step["layers"]
    for layer in layers:
        keys, values = run["bank"][layer]
        heads = torch.tensor(range(len(keys)) if step["heads"] is None else step["heads"], dtype=torch.long)[:, None]
        if step["keys"]:
            stale = keys[heads, source]
            if step["moves"]:
                stale = rotated(stale, step["moves"], run["job"]["frequencies"][layer])
            keys[heads, span] = stale
        if step["values"]:
            values[heads, span] = values[heads, source]


def rotated(keys: torch.Tensor, moves: list[tuple[int, int]], frequencies: list[float]) -> torch.Tensor:
    """Cached `keys` [heads, tokens, head_dim], turned from each old position to its new one."""
    half = len(frequencies)
    # The model rounds position × frequency to float32, so the turn is the gap between rounded angles.
    angles = (torch.tensor(moves, dtype=torch.float32)[:, :, None] * torch.tensor(frequencies)).double()
    turn = angles[:, 1] - angles[:, 0]
    cos, sin = turn.cos().float().to(keys.device), turn.sin().float().to(keys.device)
    first, second, rest = keys.float().split([half, half, keys.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(keys.dtype)


def decode(run: dict[str, Any], step: dict[str, Any]) -> None:
    """Greedy decoding of many left-padded rows at once, retiring those that finish."""
    rows = [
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
            "logits_to_keep": torch.tensor([0]),
        }
        back = torch.arange(width + taken, -1, -1)
        reach = torch.tensor([[row["context"] + taken] for row in live])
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
        run["output"]["generations"][row["index"]] = {key: row[key] for key in ("ids", "truncated", "log_probs")}


def advance(row: dict[str, Any], token: int, logits: torch.Tensor) -> None:
    """Move one row on, given the argmax `token` of its latest `logits` [vocab]."""
    if row["phase"] == "closing" and not row["feed"]:
        row["log_probs"] = logits.float().log_softmax(-1)[list(row["closing"][2])].tolist()
        row["phase"] = "done"
    if row["phase"] != "writing":
        return
    natural, forced, _, only_after = row["closing"] or ((), (), (), ())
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


def compare(run: dict[str, Any], step: dict[str, Any]) -> None:
    """Per layer, the largest relative distance between two spans' keys, or their values."""
    ours, theirs = torch.tensor(step["reads"]).chunk(2)
    distances = []
    for pair in run["bank"]:
        gaps = [(x[:, ours].float() - x[:, theirs].float()).norm() / x[:, theirs].float().norm() for x in pair]
        distances.append(torch.stack(gaps).max().item())
    run["output"]["distances"].append(distances)
