"""Takes, loads and reads snapshots of a hybrid's recurrent state."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from kvsplice.interventions.execution.caches import empty_cache, recurrent_states_of, snapshot_states
from kvsplice.interventions.splice import forward

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution, Tokens
    from kvsplice.interventions.job import LoadSnapshot, SnapshotRead, TakeSnapshots


def take_snapshots(run: Execution, step: TakeSnapshots) -> None:
    """By a pass of one idle token a row, in which the recurrent layers get their inputs from the bank instead."""
    rows = len(step["starts"])
    slots = torch.tensor(step["reads"]).view(rows, -1)

    def replay_inputs() -> None:
        for layer, mixer in run["mixers"].items():
            inputs = run["bank"][layer]["inputs"][0][slots]
            nothing = torch.zeros_like(inputs[:, :1])
            mixer["norm"].output = inputs
            mixer["path"].output = nothing
            if "beside" in mixer:
                mixer["beside"].skip((nothing, None))

    zeros = torch.zeros(rows, 1, dtype=torch.long)
    distances = torch.zeros(rows, 1, 1, 1, dtype=torch.int32, device=run["layout"]["device"])
    idle: Tokens = {"ids": zeros, "positions": zeros, "distances": distances}
    _, cache, _ = forward(run, idle, empty_cache(run, step["starts"], 0), logits_at=[], intervene=replay_inputs)
    for layer, snapshots in run["snapshots"].items():
        for name, states in recurrent_states_of(cache.layers[layer]).items():
            snapshots[name][step["snapshots"]] = states


def load_snapshot(run: Execution, step: LoadSnapshot) -> None:
    for layer, snapshots in run["snapshots"].items():
        for name, states in snapshots.items():
            states[step["snapshots"]] = step["states"][layer][name].to(states.device)


def read_snapshot(run: Execution, step: SnapshotRead) -> None:
    states = {layer: snapshot_states(run, layer, step["starts"]) for layer in run["mixers"]}
    run["output"]["tensors"][step["place"]] = states
