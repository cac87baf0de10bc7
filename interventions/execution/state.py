"""What shipped code keeps while a job runs. Imported only for type checking, since classes do not travel."""

from __future__ import annotations

from typing import Any, Literal

import torch
from kvsplice.interventions.job import DecodeRow, Job, Output, RecurrentStates, Report
from typing_extensions import TypedDict


class Execution(TypedDict):
    """A job under way on an nnsight `model`."""

    model: Any
    job: Job
    report: Report | None
    # By layer, [keys, values], each [kv_heads, slots, width] on that layer's device.
    bank: dict[int, list[torch.Tensor]]
    # By recurrent layer: each token's input, as [1, slots, hidden]; its modules; and its states, a row a snapshot.
    inputs: dict[int, torch.Tensor]
    mixers: dict[int, dict[str, Any]]
    snapshots: RecurrentStates
    # The class of each layer of a hybrid's cache, or nothing if all layers are alike.
    layer_classes: list[Any]
    # The model's argument for its cache, and that cache's class.
    cache_name: str
    cache_class: Any
    dtype: torch.dtype
    # The first layer's device, and whether any other layer is on another.
    device: torch.device
    sharded: bool
    # Whether the last pass updated our own cache. In a sandbox it updates a copy.
    shares_memory: bool
    # Log-probabilities [vocab], by readout name.
    distributions: dict[int, torch.Tensor]
    # The last pass's weights, per layer [1, query_heads, new, columns], if it was asked for them.
    attentions: list[torch.Tensor]
    output: Output


class Progress(DecodeRow):
    """A row being decoded. It has put the tokens of `fed` through the model, and those of `feed` come next."""

    # Where the bank holds its context.
    slots: list[int]
    phase: Literal["writing", "closing", "done"]
    fed: list[int]
    feed: list[int]
    ids: list[int]
    truncated: bool
    log_probs: list[float]
