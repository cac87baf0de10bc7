"""What shipped code keeps while a job runs. Imported only for type checking, since classes do not travel."""

from __future__ import annotations

from typing import Any, Literal

import torch
from kvsplice.interventions.job import BankTensor, DecodeRow, Job, Output, RecurrentStates, Report
from typing_extensions import TypedDict

Bank = dict[int, dict[BankTensor, torch.Tensor]]
"""By layer, on its device: keys and values of [kv_heads, slots, width], and recurrent inputs of [1, slots, hidden]."""


class CacheLayout(TypedDict):
    """What one pass shows of a model's cache."""

    # A bank, and the recurrent states, of one token.
    sample: Bank
    sample_states: RecurrentStates
    # A layer that reads another's K/V keeps none.
    kv_layers: list[int]
    # The model's argument for its cache, and that cache's class.
    cache_name: str
    cache_class: Any
    # The class of each layer of a hybrid's cache, or nothing if all layers are alike.
    layer_classes: list[Any]
    dtype: torch.dtype
    # The first layer's device, and whether any other layer is on another.
    device: torch.device
    sharded: bool
    # Whether the last pass updated our own cache. In a sandbox it updates a copy.
    shares_memory: bool


class Execution(TypedDict):
    """A job under way on an nnsight `model`."""

    model: Any
    layout: CacheLayout
    job: Job
    report: Report | None
    bank: Bank
    # By recurrent layer: its modules, and its states with a row for each snapshot.
    mixers: dict[int, dict[str, Any]]
    snapshots: RecurrentStates
    # Log-probabilities [vocab], by readout name.
    distributions: dict[int, torch.Tensor]
    output: Output


class Tokens(TypedDict):
    """The new tokens of a pass. `ids` and `positions` are [batch, new]."""

    ids: torch.Tensor
    positions: torch.Tensor
    # [batch, 1 or query_heads, new, cached + new]: how far back each column lies in a token's own conversation.
    # It is negative for a column that the token does not see. Without them, the model applies its own causal mask.
    distances: torch.Tensor | None


class Row(DecodeRow):
    """A generation under way. Past its prefix it has put `fed` through the model, and `feed` comes next."""

    # Where the banks hold its prefix, and its recurrent state.
    slots: list[int]
    snapshot: int
    phase: Literal["writing", "closing", "done"]
    fed: list[int]
    feed: list[int]
    ids: list[int]
    truncated: bool
    log_probs: list[float]
