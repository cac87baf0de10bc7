"""What some work would cost, found by running it on a backend that computes nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

from kvsplice.interventions.effect_maps import Question
from kvsplice.interventions.engine import SILENT, Engine, Listener
from kvsplice.interventions.job import CacheRead, DecodeRow, Generation, Job, Output
from kvsplice.interventions.limits import GIB, Limits, job_bytes
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.runner.handle import ModelHandle


class ModelCost(TypedDict):
    """What `--dry-run --json` prints. The counts are upper bounds."""

    model: str
    dtype: str
    encoded_tokens: int
    decoded_tokens: int
    jobs: int
    remote: bool
    weights_gib: float
    # The weights, and the largest job beside them.
    peak_memory_gib: float
    weights_fit: bool


class CountingBackend:
    """A backend that only counts. Every generation runs to its cap, so the counts are upper bounds."""

    def __init__(self, architecture: Architecture, limits: Limits) -> None:
        self.architecture = architecture
        self.limits = limits
        self.jobs = self.encoded = self.decoded = self.peak = 0

    def execute(self, job: Job, listener: Listener = SILENT) -> Output:
        rows = [row for step in job["steps"] if step["op"] == "decode" for row in step["rows"]]
        reads = {step["place"]: step for step in job["steps"] if step["op"] == "read_cache"}
        prefills = [step for step in job["steps"] if step["op"] == "prefill"]
        self.jobs += 1
        self.encoded += sum(len(step["ids"]) for step in prefills)
        self.decoded += sum(row["max_steps"] for row in rows)
        self.peak = max(self.peak, job_bytes(self.architecture, self.limits.dtype, job))
        return {
            "dtype": self.limits.dtype,
            "cache_name": "",
            "finite": True,
            "traces": 0,
            "scores": [0.0] * job["scores"],
            "top_tokens": {readout["name"]: 0 for step in prefills for readout in step["readouts"]},
            "generations": [self._placeholder(row) for row in sorted(rows, key=lambda row: row["index"])],
            "divergences": [0.0] * len(job["divergences"]),
            "distances": [],
            "tensors": [self._noise(reads[place]) if place in reads else {} for place in range(job["tensors"])],
        }

    def gradients(self, cache: list[list[Any]], question: Question, cache_name: str) -> list[list[Any]]:
        """The backward pass is counted as one more forward pass, since it skips the weights' gradients."""
        self.encoded += 2 * sum(len(question.probe + start) for start in {ids[:-1] for ids in question.answers})
        return cache

    def describe(self) -> dict[str, Any]:
        return {"backend": "dry run"}

    def _noise(self, step: CacheRead) -> list[list[Any]]:
        """Not zeros, on which policies that choose tokens by their K/V would choose alike, and so share work."""
        import torch

        drawn = partial(torch.rand, generator=torch.Generator().manual_seed(self.jobs))
        shapes = map(self.architecture.shapes_read, step["layers"])
        return [[drawn(heads, len(step["reads"]), width) for heads, width in layer] for layer in shapes]

    def _placeholder(self, row: DecodeRow) -> Generation:
        # Rows differ from their first token on, so that no sharing is counted on.
        ids = [(100 + row["index"]) % self.architecture.vocabulary] * row["max_tokens"]
        return {
            "ids": ids,
            "truncated": True,
            "log_probs": [0.0] * len(row["closing"]["candidates"]) if row["closing"] else [],
        }


def estimate_cost(handle: ModelHandle, work: Callable[[Engine], None]) -> ModelCost:
    architecture, limits = handle.checkpoint.architecture, handle.planned_limits
    weights, fits = handle.checkpoint.weight_bytes(limits.dtype), limits.memory > 0
    # Without room for any batch, the engine would split the work into single measurements.
    tally = CountingBackend(architecture, limits if fits else Limits(limits.dtype, GIB))
    work(Engine(architecture, tally))
    return {
        "model": handle.checkpoint.name,
        "dtype": limits.dtype,
        "encoded_tokens": tally.encoded,
        "decoded_tokens": tally.decoded,
        "jobs": tally.jobs,
        "remote": handle.options.remote,
        "weights_gib": weights / GIB,
        "peak_memory_gib": (weights + limits.packed_bytes + tally.peak) / GIB,
        "weights_fit": fits,
    }
