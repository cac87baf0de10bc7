"""A job and its output, as plain values that any Python can read. Each kind of step is declared here, and only here.

A job works on a bank of K/V, in which each stored token has a slot: see `splice.py`. A step's `reads` are the slots
that it takes K/V from, and its `writes` those that it fills. A hybrid has a second bank, of snapshots of its recurrent
state. A step's `starts` are the snapshots that it goes on from, and its `snapshots` those that it fills.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from typing_extensions import TypedDict

Ids = tuple[int, ...]
RecurrentStates = dict[int, dict[tuple[str, int], Any]]
"""By layer, and then by "conv" or "recurrent" and its index, a tensor with a row for each conversation."""
BankTensor = Literal["keys", "values", "inputs"]
"""What a layer keeps of each token. A recurrent layer keeps its input."""
Move = tuple[int, int]
"""The position that a token's keys are rotated for, and the one that they are to be rotated for."""

NO_SLOT = -1
"""In `writes`, a token that no later step reads. In `starts`, the recurrent state before any token."""


class Branch(TypedDict):
    """Consecutive tokens of a packed pass, each of which follows the one before it."""

    first: int
    length: int
    # The columns of all that precedes its first token, in order.
    prefix: list[int]


class Readout(TypedDict):
    """What is read from the logits of one `token` of a pass, which later steps and the output know by `name`."""

    token: int
    name: int
    # Pairs of a next token and the place of its log-probability in the output's `scores`.
    scores: list[tuple[int, int]]
    # Whether the output gets the likeliest next token, and whether the whole distribution is kept for the job.
    wants_top: bool
    keeps_distribution: bool


class Readers(TypedDict):
    """Query `heads` that read the columns of `instead` in place of the `usual` ones."""

    heads: Ids
    usual: list[int]
    instead: list[int]


class Attention(TypedDict):
    """Sums a `token`'s attention over `regions` of its prefix, each (start, stop), into `place` in `tensors`."""

    token: int
    place: int
    regions: list[tuple[int, int]]


class Path(TypedDict):
    """Tokens that a recurrent layer takes as one row, counted over a pass's `replayed` tokens and then its own."""

    # Its place in the pass's `starts`.
    start: int
    tokens: list[int]


class Prefill(TypedDict, closed=True):
    """One pass over the new tokens of many conversations, packed in one row. Its columns are `reads`, then `ids`."""

    op: Literal["prefill"]
    ids: list[int]
    positions: list[int]
    reads: list[int]
    writes: list[int]
    # Whether they are one conversation's, which then needs only the model's own causal mask.
    is_causal: bool
    branches: list[Branch]
    readouts: list[Readout]
    readers: list[Readers]
    attended: list[Attention]
    # For a hybrid: the slots of earlier tokens that its recurrent layers go over again, and batches of paths.
    replayed: list[int]
    starts: list[int]
    paths: list[list[Path]]


class Overwrite(TypedDict, closed=True):
    """Copies all that the bank holds in the slots of `reads` to those of `writes`."""

    op: Literal["overwrite"]
    reads: list[int]
    writes: list[int]


class RotateKeys(TypedDict, closed=True):
    """Rotates the keys in the slots of `writes` to new positions."""

    op: Literal["rotate_keys"]
    moves: list[Move]
    writes: list[int]


class OverwritePart(TypedDict, closed=True):
    """Moves a part of the K/V in `writes` a `share` of the way to those in `reads`. None is all layers, or heads."""

    op: Literal["overwrite_part"]
    layers: Ids | None
    heads: Ids | None
    tensors: list[BankTensor]
    share: float
    # Empty unless the keys have to be rotated.
    moves: list[Move]
    reads: list[int]
    writes: list[int]


class Vector(TypedDict):
    """What is added to one of a layer's tensors. `numbers` are [kv_heads, 1 or tokens, width]."""

    layer: int
    tensor: BankTensor
    numbers: list[list[list[float]]]


class Steering(TypedDict, closed=True):
    """Adds vectors to the K/V in the slots of `writes`."""

    op: Literal["steer"]
    vectors: list[Vector]
    writes: list[int]


class LoadCache(TypedDict, closed=True):
    """Puts K/V that were computed earlier in the slots of `writes`. It holds tensors, and is never sent to a server."""

    op: Literal["load_cache"]
    # Per layer, tensors of [kv_heads, tokens, width], and which of those tokens to take.
    layers: list[list[Any]]
    tokens: list[int]
    writes: list[int]


class CacheRead(TypedDict, closed=True):
    """Puts what `layers` hold in the slots of `reads` at `place` in the output's `tensors`."""

    op: Literal["read_cache"]
    layers: Ids
    place: int
    reads: list[int]


class Distribution(TypedDict, closed=True):
    """Puts the log-probabilities that the readout `name` has kept at `place` in the output's `tensors`."""

    op: Literal["read_distribution"]
    name: int
    place: int


class CacheDistance(TypedDict, closed=True):
    """Measures the distance between the K/V of the two halves of `reads`."""

    op: Literal["cache_distance"]
    reads: list[int]


class TakeSnapshots(TypedDict, closed=True):
    """Takes snapshots of the recurrent state. Each goes from one of `starts` over an equal share of `reads`."""

    op: Literal["take_snapshots"]
    starts: list[int]
    reads: list[int]
    snapshots: list[int]


class LoadSnapshot(TypedDict, closed=True):
    """Puts given recurrent states in one snapshot. Like `LoadCache`, it is never sent to a server."""

    op: Literal["load_snapshot"]
    states: RecurrentStates
    snapshots: list[int]


class SnapshotRead(TypedDict, closed=True):
    """Puts the `RecurrentStates` of the one snapshot in `starts` at `place` in the output's `tensors`."""

    op: Literal["read_snapshot"]
    starts: list[int]
    place: int


class Closing(TypedDict):
    """The fields of a query's `Closing`."""

    natural: Ids
    forced: Ids
    candidates: Ids
    only_after: Ids


class Sampler(TypedDict):
    temperature: float
    # One for each token.
    seeds: list[int]


class DecodeRow(TypedDict):
    """One generation, whose first pass puts a token at `position`, after `prefix_length` tokens."""

    # Its place in the output's `generations`.
    index: int
    prefix_length: int
    position: int
    # The prompt's last token, which is fed first. If a prefill has fed it, this is instead the name of its readout.
    token: int | None
    readout: int | None
    max_tokens: int
    # The most passes that it can take, its closing included.
    max_steps: int
    stops: Ids
    closing: Closing | None
    # None if it is greedy.
    sampler: Sampler | None
    # A likely answer, for speculative decoding.
    draft: Ids


class Decode(TypedDict, closed=True):
    """Decodes a batch. `reads` holds the rows' prefixes, one after another, and `starts` each one's snapshot."""

    op: Literal["decode"]
    rows: list[DecodeRow]
    reads: list[int]
    starts: list[int]
    # A free slot for each drafted token, and the most tokens of one draft that a pass verifies.
    spare: list[int]
    pass_tokens: int


Step = (
    Prefill
    | Overwrite
    | RotateKeys
    | OverwritePart
    | Steering
    | LoadCache
    | CacheRead
    | Distribution
    | CacheDistance
    | TakeSnapshots
    | LoadSnapshot
    | SnapshotRead
    | Decode
)


class Mixer(TypedDict):
    """Where a layer's recurrent module is, by paths within the decoder."""

    path: str
    # The module whose output is its input.
    norm: str
    # An attention module that has the same input.
    beside: str | None


class Rope(TypedDict):
    """A layer's rotary position embedding (RoPE): pairs of coordinates, from `offset`, rotated at `frequencies`."""

    # A compressed cache keeps the rotated part of its keys among its values.
    tensor: BankTensor
    offset: int
    # Whether a pair is two neighbours, or one coordinate from each half.
    interleaved: bool
    frequencies: tuple[float, ...]


class Masking(TypedDict):
    """How far a token sees: `window` tokens back, or to the start of its `chunk`."""

    window: int | None
    chunk: int | None
    # Whether the model takes a mask for each type of layer, or one for all.
    per_layer_type: bool


class Job(TypedDict):
    """Steps to run in order, on banks of `slots` tokens and of `snapshots`. Decoding steps come last."""

    steps: list[Step]
    slots: int
    snapshots: int
    # The bank of earlier jobs, to be grown and filled in place. It holds tensors, so a server's job has none.
    kept_bank: dict[int, Any] | None
    # How many of each the output holds.
    scores: int
    generations: int
    tensors: int
    # Pairs of readout names: a state's, then its reference's.
    divergences: list[tuple[int, int]]
    # By layer. It is empty unless the model is a hybrid.
    mixers: dict[int, Mixer]
    masking: Masking
    query_heads: int
    # Whether passes need `masks.padded_to_a_safe_length`.
    pads_passes: bool
    # Whether the model must run with eager attention, the only kind that returns its weights.
    reads_attention: bool
    # Per layer, or empty if no step moves keys. None is a layer without positions.
    ropes: list[Rope | None]
    # Per layer that keeps K/V (heads, key width, value width), or empty if no step depends on the cache's layout.
    cache_shapes: list[tuple[int, int, int]]


class Generation(TypedDict):
    """The fields of a query's `Generation`."""

    ids: list[int]
    truncated: bool
    log_probs: list[float]


class Output(TypedDict):
    """Scalars and token ids, and tensors only where a step asks for them."""

    # What the model computed in.
    dtype: str
    # The name of the model's argument for its cache.
    cache_name: str
    # Whether every decoded token came from finite logits.
    finite: bool
    # How often the model was given a cache. Behind a sandbox, each is a copy.
    traces: int
    scores: list[float]
    # By readout name.
    top_tokens: dict[int, int]
    generations: list[Generation]
    divergences: list[float]
    # Per `CacheDistance` step, per layer.
    distances: list[list[float]]
    # Per layer [keys, values] of a `CacheRead`, or [layers, query heads, regions] of an `Attention`.
    tensors: list[Any]


Report = Callable[[Output, list[int]], None]
"""Hears of an unfinished output: first with no rows, once only generations are left, then with those that end."""
