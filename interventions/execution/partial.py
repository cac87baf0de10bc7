"""Changes a part of some tokens' K/V, and leaves the rest frozen: partial splices, and steering."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from kvsplice.interventions.execution.rope import rotated

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import OverwritePart, Steering


def overwrite_part(run: Execution, step: OverwritePart) -> None:
    """Move the chosen layers, heads and tensors of some slots a share of the way to their sources'."""
    targets, sources = torch.tensor(step["writes"]), torch.tensor(step["reads"])
    layers = run["bank"] if step["layers"] is None else step["layers"]
    for layer in layers:
        rope = run["job"]["ropes"][layer] if step["moves"] else None
        for name, tensor in run["bank"].get(layer, {}).items():
            if name not in step["tensors"]:
                continue
            chosen_heads = range(len(tensor)) if step["heads"] is None else step["heads"]
            heads = torch.tensor(chosen_heads, dtype=torch.long)[:, None]
            stale = tensor[heads, sources]  # [heads, tokens, width]
            if rope and rope["tensor"] == name:
                stale = rotated(stale, step["moves"], rope)
            if step["share"] != 1:
                stale = torch.lerp(tensor[heads, targets].float(), stale.float(), step["share"]).to(tensor.dtype)
            tensor[heads, targets] = stale


def steer(run: Execution, step: Steering) -> None:
    """Add vectors to the keys or values in some slots."""
    slots = torch.tensor(step["writes"])
    for vector in step["vectors"]:
        tensor = run["bank"][vector["layer"]][vector["tensor"]]
        addition = torch.tensor(vector["numbers"], device=tensor.device)
        tensor[:, slots] = (tensor[:, slots].float() + addition).to(tensor.dtype)
