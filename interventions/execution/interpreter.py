"""Runs a job's steps in order, on an nnsight model. Like `splice.py`, all of `execution/` is shipped to NDIF."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.decoding import decode
from kvsplice.interventions.execution.layout import find_layout, find_mixers, require_shapes
from kvsplice.interventions.execution.partial import overwrite_part, steer
from kvsplice.interventions.execution.reading import cache_distance, divergence, read_cache, read_distribution
from kvsplice.interventions.execution.rope import rotate_keys
from kvsplice.interventions.execution.snapshots import load_snapshot, read_snapshot, take_snapshots
from kvsplice.interventions.splice import overwrite, prefill

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvsplice.interventions.execution.state import Bank, CacheLayout, Execution
    from kvsplice.interventions.job import Job, LoadCache, Output, Report


def execute(
    model: Any,
    job: Job,
    report: Report | None = None,
    unobserved: Callable[[], Any] | None = None,
    layout: CacheLayout | None = None,
) -> Output:
    """Run a job, and return what its steps have read.

    Args:
        model: an nnsight model, here or on a server.
        report: hears of each answer that is ready before the job ends.
        unobserved: opens a context round the passes over idle tokens, which belong to no conversation.
        layout: that of the model's cache, if an earlier job has found it.
    """
    unobserved = unobserved or torch.no_grad
    operations: dict[str, Any] = {
        "prefill": prefill,
        "overwrite": overwrite,
        "rotate_keys": rotate_keys,
        "overwrite_part": overwrite_part,
        "steer": steer,
        "load_cache": load_cache,
        "read_cache": read_cache,
        "read_distribution": read_distribution,
        "cache_distance": cache_distance,
        "load_snapshot": load_snapshot,
        "read_snapshot": read_snapshot,
    }
    with torch.no_grad():
        run = begin(model, layout or find_layout(model, job["mixers"]), job, report)
        for step in job["steps"]:
            if step["op"] in operations:
                operations[step["op"]](run, step)
            elif step["op"] == "take_snapshots":
                with unobserved():
                    take_snapshots(run, step)
            elif step["op"] != "decode":
                raise ValueError(f"unknown step {step['op']!r}")
        for name, reference in job["divergences"]:
            run["output"]["divergences"].append(divergence(run["distributions"][name], run["distributions"][reference]))

        # Decoding takes longest, so all other answers are reported before it.
        if report and job["generations"]:
            report(run["output"], [])
        for step in job["steps"]:
            if step["op"] == "decode":
                decode(run, step)
    return run["output"]


def begin(model: Any, layout: CacheLayout, job: Job, report: Report | None) -> Execution:
    """A job's banks and its empty output. The bank of snapshots has one place more, which `NO_SLOT` indexes."""
    require_shapes(layout, job["cache_shapes"])
    bank = job["kept_bank"]
    if bank is None:
        bank = {
            layer: {name: zeroed(sample, job["slots"] + 1) for name, sample in samples.items()}
            for layer, samples in layout["sample"].items()
        }
    else:
        grow(bank, layout["sample"], job["slots"])
    snapshots = {
        layer: {name: state.new_zeros(job["snapshots"] + 1, *state.shape[1:]) for name, state in states.items()}
        for layer, states in layout["sample_states"].items()
    }
    output: Output = {
        "dtype": str(layout["dtype"]).removeprefix("torch."),
        "cache_name": layout["cache_name"],
        "finite": True,
        "traces": 0,
        "scores": [0.0] * job["scores"],
        "top_tokens": {},
        "generations": [{"ids": [], "truncated": False, "log_probs": []} for _ in range(job["generations"])],
        "divergences": [],
        "distances": [],
        "tensors": [None] * job["tensors"],
    }
    return {
        "model": model,
        "layout": layout,
        "job": job,
        "report": report,
        "bank": bank,
        "mixers": find_mixers(model, job["mixers"]),
        "snapshots": snapshots,
        "distributions": {},
        "output": output,
    }


def zeroed(sample: torch.Tensor, slots: int) -> torch.Tensor:
    return sample.new_zeros(len(sample), slots, sample.shape[2])


def grow(bank: Bank, sample: Bank, slots: int) -> None:
    """Give a kept bank at least so many slots. New ones are left untouched, so a CPU lends no memory for them yet."""
    for layer, samples in sample.items():
        # Slot 0 pads batches, so it must never hold NaN.
        tensors = bank.setdefault(layer, {name: zeroed(tensor, 1) for name, tensor in samples.items()})
        for name, held in tensors.items():
            heads, size, width = held.shape
            if size < slots:
                grown = held.new_empty(heads, slots, width)
                grown[:, :size] = held
                tensors[name] = grown


def load_cache(run: Execution, step: LoadCache) -> None:
    """Put K/V that were computed earlier in their slots."""
    slots, tokens = torch.tensor(step["writes"]), torch.tensor(step["tokens"])
    for layer, held_tensors in enumerate(step["layers"]):
        for tensor, held in zip(run["bank"].get(layer, {}).values(), held_tensors, strict=True):
            tensor[:, slots] = held[:, tokens].to(tensor.device, tensor.dtype)
