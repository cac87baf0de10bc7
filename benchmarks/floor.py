"""The floor: the time of a model's linear layers alone, in full passes, with the products that kvsplice uses."""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from kvsplice.interventions.backends.cpu_kernels import products_for
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.models.checkpoint import Checkpoint

from benchmarks.commands import JobCount

_REPEATS = 3


@dataclass(frozen=True)
class Floor:
    """Seconds for one token through the decoder, and for one token's logits."""

    token: float
    logits: float

    def seconds(self, jobs: list[JobCount]) -> float:
        return sum(job.tokens * self.token + job.logits * self.logits for job in jobs)


def measure_floor(checkpoint: Checkpoint, dtype: str, device: str) -> Floor:
    backend = LocalBackend.load(checkpoint, dtype, device)
    module, tokens = backend.module, backend.limits.pass_tokens
    inner = [part for part in module.get_decoder().modules() if isinstance(part, torch.nn.Linear)]
    with torch.inference_mode(), products_for(dtype) if device == "cpu" else nullcontext():
        return Floor(*(_best_seconds(parts, tokens) / tokens for parts in (inner, [module.get_output_embeddings()])))


def _best_seconds(parts: list[torch.nn.Linear], tokens: int) -> float:
    inputs = {part.in_features: torch.randn(tokens, part.in_features).to(part.weight) for part in parts}
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        for part in parts:
            output = torch.nn.functional.linear(inputs[part.in_features], part.weight)
        output[0, 0].item()  # Waits for a GPU.
        times.append(time.perf_counter() - started)
    return min(times)
