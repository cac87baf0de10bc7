"""A hybrid's recurrent layers: their part in a packed pass, and snapshots of their state.

No intervention here touches a module's arguments. They hold the cache, which a sandbox would swap for a copy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.passes import forward, gather_cache, restore, snapshots_of, states_in

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Encode, LoadSnapshot, ReadSnapshot, Recall


def mix_by_path(run: Execution, step: Encode) -> None:
    """In a packed pass, run each recurrent layer on the pass's paths in place of its one row, and bank its inputs."""
    batches = [laid_out(paths, len(step["replayed"])) for paths in step["paths"]]
    for layer, mixer in run["mixers"].items():
        bank, own = run["inputs"][layer][0], mixer["norm"].output[0]
        tokens = torch.cat([bank[step["replayed"]], own])
        bank[step["writes"]] = own[step["kept"]]
        mixed: Any = None
        for starts, columns, rows, places in batches:
            cache = run["cache_class"]()
            cache.layers.extend([run["layer_classes"][layer]()] * (layer + 1))
            restore(cache.layers[layer], snapshots_of(run, layer, starts), 0)
            output = mixer["path"](tokens[columns], cache).flatten(0, 1)
            mixed = output.new_empty(own.shape) if mixed is None else mixed
            mixed[rows] = output[places]
        mixer["path"].skip(mixed[None])


def laid_out(paths: list[tuple[int, list[int]]], replayed: int) -> tuple[list[int], Any, Any, Any]:
    """A batch's snapshots, its tokens as [paths, longest], and the pass's rows in it with their places when flattened.

    Padding follows a path's last token, so it reaches no output that is used, and the states are thrown away.
    """
    longest, places = max(len(tokens) for _, tokens in paths), {}
    for path, (_, tokens) in enumerate(paths):
        places.update({token - replayed: path * longest + i for i, token in enumerate(tokens) if token >= replayed})
    columns = torch.tensor([tokens + tokens[-1:] * (longest - len(tokens)) for _, tokens in paths])
    return [start for start, _ in paths], columns, torch.tensor([*places]), torch.tensor([*places.values()])


def recall(run: Execution, step: Recall) -> None:
    """Take snapshots, by a pass of one idle token a row, in which the recurrent layers get their banked inputs."""
    rows = len(step["starts"])
    slots, idle = torch.tensor(step["reads"]).view(rows, -1), torch.zeros(rows, 1, dtype=torch.long)

    def replay() -> None:
        for layer, mixer in run["mixers"].items():
            inputs = run["inputs"][layer][0][slots]
            nothing = torch.zeros_like(inputs[:, :1])
            mixer["norm"].output = inputs
            mixer["path"].output = nothing
            if "beside" in mixer:
                mixer["beside"].skip((nothing, None))

    inputs = {"input_ids": idle, "position_ids": idle, "logits_to_keep": []}
    distance = torch.zeros(rows, 1, 1, dtype=torch.int32, device=run["device"])
    _, cache = forward(run, inputs, gather_cache(run, idle[:, :0], step["starts"]), distance, replay)
    for layer, banks in run["snapshots"].items():
        for name, state in states_in(cache.layers[layer]).items():
            banks[name][step["snapshots"]] = state


def load_snapshot(run: Execution, step: LoadSnapshot) -> None:
    for layer, banks in run["snapshots"].items():
        for name, bank in banks.items():
            bank[[step["snapshot"]]] = step["states"][layer][name].to(bank.device)


def read_snapshot(run: Execution, step: ReadSnapshot) -> None:
    run["output"]["tensors"][step["place"]] = {i: snapshots_of(run, i, [step["snapshot"]]) for i in run["mixers"]}
