"""A hybrid's recurrent layers in a packed pass.

They ignore masks, so each is run apart from the pass, with a row for each path through it. The bank keeps each token's
input to them, and a splice overwrites that as it does K/V.

No intervention here touches a module's arguments. They hold the cache, which a sandbox would swap for a copy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.caches import set_recurrent_states, snapshot_states

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Path, Prefill


def run_recurrent_layers(run: Execution, step: Prefill) -> None:
    """Inside a pass's trace: capture each recurrent layer's inputs, and put its output on the paths in its place."""
    if not run["mixers"]:
        return
    stored = [token for token, slot in enumerate(step["writes"]) if slot >= 0]
    slots = [step["writes"][token] for token in stored]
    batches = [as_batch(paths, step) for paths in step["paths"]]
    for layer, mixer in run["mixers"].items():
        bank = run["bank"][layer]["inputs"][0]
        new_inputs = mixer["norm"].output[0]  # [new, hidden]
        inputs = torch.cat([bank[step["replayed"]], new_inputs])
        bank[slots] = new_inputs[stored]

        mixed: Any = None
        for batch in batches:
            cache = one_layer_cache(run, layer, batch["starts"])
            output = mixer["path"](inputs[batch["tokens"]], cache).flatten(0, 1)
            if mixed is None:
                mixed = output.new_zeros(new_inputs.shape)
            mixed[batch["new_tokens"]] = output[batch["places"]]
        mixer["path"].skip(mixed[None])


def one_layer_cache(run: Execution, layer: int, snapshots: list[int]) -> Any:
    """A cache in which only `layer` is real, and holds the states of `snapshots`."""
    cache = run["layout"]["cache_class"]()
    cache.layers.extend([run["layout"]["layer_classes"][layer]()] * (layer + 1))
    set_recurrent_states(cache.layers[layer], snapshot_states(run, layer, snapshots), 0)
    return cache


def as_batch(paths: list[Path], step: Prefill) -> dict[str, Any]:
    """Paths as the rows of a batch. Padding follows a row's last token, so it reaches no output that is used.

    Returns:
        `starts`, each row's snapshot; `tokens`, as [paths, longest]; `new_tokens`, those of the pass that the batch
        holds; and their `places` in the flattened batch.
    """
    replayed = len(step["replayed"])
    longest = max(len(path["tokens"]) for path in paths)
    rows, places = [], {}
    for row, path in enumerate(paths):
        tokens = path["tokens"]
        rows.append(tokens + tokens[-1:] * (longest - len(tokens)))
        for column, token in enumerate(tokens):
            if token >= replayed:
                places[token - replayed] = row * longest + column
    return {
        "starts": [step["starts"][path["start"]] for path in paths],
        "tokens": torch.tensor(rows),
        "new_tokens": torch.tensor(list(places)),
        "places": torch.tensor(list(places.values())),
    }
