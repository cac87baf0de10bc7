"""What a job reads beside scores: cached tensors, attention, and distances between caches or distributions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from kvsplice.interventions.execution.passes import banks_of

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Compare, Encode, Read


def read(run: Execution, step: Read) -> None:
    """Copies of some slots' keys and values, each [kv_heads, tokens, width], on their layer's device."""
    slots = torch.tensor(step["reads"])
    run["output"]["tensors"][step["place"]] = [[x[:, slots] for x in banks_of(run, layer)] for layer in step["layers"]]


def read_attention(run: Execution, step: Encode, distance: torch.Tensor) -> None:
    """Sum the last pass's attention over regions of each attended row's context.

    `distance` [new, columns] is how far back each column lies in a row's own context.
    """
    weights, run["attentions"] = run["attentions"], []
    if not weights:
        raise ValueError("the model returns no attention weights, which only eager attention has")
    for row, place, regions in step["attended"]:
        back = distance[row].cpu()
        index = torch.where(back >= 0, back.max() - back, -1)
        within = torch.stack([(start <= index) & (index < stop) for start, stop in regions], dim=1).float()
        run["output"]["tensors"][place] = torch.stack([layer[0, :, row].cpu().float() @ within for layer in weights])


def compare(run: Execution, step: Compare) -> None:
    """Per layer, the largest relative distance between two spans' keys, their values or their inputs."""
    ours, theirs = torch.tensor(step["reads"]).chunk(2)
    distances = []
    for layer in sorted({*run["bank"], *run["inputs"]}):
        banks = banks_of(run, layer)
        gaps = [(x[:, ours].float() - x[:, theirs].float()).norm() / x[:, theirs].float().norm() for x in banks]
        distances.append(torch.stack(gaps).max().item())
    run["output"]["distances"].append(distances)


def divergence(log_probs: torch.Tensor, reference: torch.Tensor) -> float:
    """KL(reference ‖ log_probs), both [vocab]."""
    # Normalised again in float64, which not every device has: float32's error in the total would read as 1e-7.
    ours, theirs = (x.cpu().double().log_softmax(-1) for x in (log_probs, reference))
    return max((theirs.exp() * (theirs - ours)).sum().item(), 0.0)
