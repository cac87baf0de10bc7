"""What a job reads into its output: scores, cached tensors, attention, and distances."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import CacheDistance, CacheRead, Distribution, Prefill


def read_logits(run: Execution, step: Prefill, logits: torch.Tensor) -> None:
    """Take what each of a pass's readouts asks for from its row of `logits` [readouts, vocab]."""
    output = run["output"]
    if any(readout["wants_top"] for readout in step["readouts"]):
        top_logits, top_tokens = logits.max(-1)
        output["finite"] &= bool(top_logits.isfinite().all())
        for readout, token in zip(step["readouts"], top_tokens.tolist(), strict=True):
            if readout["wants_top"]:
                output["top_tokens"][readout["name"]] = token

    for readout, row in zip(step["readouts"], logits, strict=True):
        if not (readout["scores"] or readout["keeps_distribution"]):
            continue
        log_probs = row.float().log_softmax(-1)
        scores = log_probs[[token for token, _ in readout["scores"]]].tolist()
        for (_, place), score in zip(readout["scores"], scores, strict=True):
            output["scores"][place] = score
        if readout["keeps_distribution"]:
            run["distributions"][readout["name"]] = log_probs


def read_cache(run: Execution, step: CacheRead) -> None:
    """Copy out some slots' keys and values, each [kv_heads, tokens, width], on their layer's device."""
    slots = torch.tensor(step["reads"])
    by_layer = [[tensor[:, slots] for tensor in run["bank"].get(layer, {}).values()] for layer in step["layers"]]
    run["output"]["tensors"][step["place"]] = by_layer


def read_distribution(run: Execution, step: Distribution) -> None:
    run["output"]["tensors"][step["place"]] = run["distributions"][step["name"]].cpu()


def read_attention(
    run: Execution, step: Prefill, attentions: list[torch.Tensor], distances: torch.Tensor | None
) -> None:
    """Sum each attended token's attention over regions of its conversation, as [layers, query_heads, regions].

    Args:
        attentions: each layer's weights, as [1, query_heads, new, columns].
        distances: those of the pass's `Tokens`.
    """
    if step["attended"] and not attentions:
        raise ValueError("the model returns no attention weights, which only eager attention has")
    for attended in step["attended"]:
        assert distances is not None, "a pass whose attention is read is never left to the causal mask"
        token = attended["token"]
        # A column that only some heads read stands at the same distance as the one that it replaces.
        back = distances[0, :, token].amax(0).cpu()
        index = torch.where(back >= 0, back.max() - back, -1)
        in_region = torch.stack([(start <= index) & (index < stop) for start, stop in attended["regions"]], dim=1)
        by_layer = [weights[0, :, token, : len(index)].cpu().float() @ in_region.float() for weights in attentions]
        run["output"]["tensors"][attended["place"]] = torch.stack(by_layer)


def cache_distance(run: Execution, step: CacheDistance) -> None:
    """Per layer, the largest relative distance between two spans' keys, their values or their inputs."""
    slots, reference_slots = torch.tensor(step["reads"]).chunk(2)
    distances = []
    for bank in run["bank"].values():
        gaps = []
        for tensor in bank.values():
            reference = tensor[:, reference_slots].float()
            gaps.append((tensor[:, slots].float() - reference).norm() / reference.norm())
        distances.append(torch.stack(gaps).max().item())
    run["output"]["distances"].append(distances)


def divergence(log_probs: torch.Tensor, reference: torch.Tensor) -> float:
    """KL(reference ‖ log_probs), both [vocab]."""
    # Normalised again in float64, which not every device has: float32's error in the total would read as 1e-7.
    log_probs = log_probs.cpu().double().log_softmax(-1)
    reference = reference.cpu().double().log_softmax(-1)
    return max((reference.exp() * (reference - log_probs)).sum().item(), 0.0)
