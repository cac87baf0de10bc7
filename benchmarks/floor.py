"""The floor: the time of a model's linear layers alone, in passes of their best length."""

from __future__ import annotations

import time
from dataclasses import dataclass

import torch
from kvsplice.interventions.backends.cpu_kernels import describe_products, products_for
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.models.checkpoint import Checkpoint

from benchmarks.commands import JobCount

_REPEATS, _LENGTHS = 2, (384, 1024)


@dataclass(frozen=True)
class Floor:
    """Seconds for one token through the decoder, and for one token's logits."""

    token: float
    logits: float

    def seconds(self, jobs: list[JobCount]) -> float:
        return sum(job.tokens * self.token + job.logits * self.logits for job in jobs)


def measure_floors(checkpoint: Checkpoint, dtype: str, device: str) -> dict[str, Floor]:
    """By whose products they are."""
    module = LocalBackend.load(checkpoint, dtype, device).module
    inner = [part for part in module.get_decoder().modules() if isinstance(part, torch.nn.Linear)]

    @torch.inference_mode()
    def floor() -> Floor:
        groups = (inner, [module.get_output_embeddings()])
        return Floor(*(min(_best_seconds(parts, tokens) / tokens for tokens in _LENGTHS) for parts in groups))

    floors = {"torch's own linear layers": floor()}
    if device == "cpu" and not describe_products(dtype).startswith("default"):
        with products_for(dtype):
            floors["kvsplice's linear layers"] = floor()
    return floors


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
