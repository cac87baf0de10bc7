"""A job and its output, as plain values that any Python can read. A slot is a token's place in the K/V bank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from typing_extensions import TypedDict

Ids = tuple[int, ...]
RecurrentStates = dict[int, dict[tuple[str, int], Any]]
"""By layer, and then by "conv" or "recurrent" and its index, a tensor with a row for each conversation."""


class Encode(TypedDict, closed=True):
    """One packed pass over a forest of tokens. Its columns are the slots of `reads`, then its own rows."""

    op: Literal["encode"]
    ids: list[int]
    positions: list[int]
    # Each unbranched run of rows: its first row, its length, and the columns of its context, in order.
    runs: list[tuple[int, int, list[int]]]
    # Each row whose logits are read: its (token, place in `scores`) pairs, and its name if a divergence needs it.
    readouts: list[tuple[int, list[tuple[int, int]], int | None]]
    # Each readout whose likeliest token is wanted: its place in `readouts`, and its name.
    tops: list[tuple[int, int]]
    reads: list[int]
    # Columns that some query heads read in place of others: those heads, the usual columns, and their stand-ins.
    stand_ins: list[tuple[Ids, list[int], list[int]]]
    # Each row whose attention is read: its place in `tensors`, and the regions of its context, as (start, stop).
    attended: list[tuple[int, int, list[tuple[int, int]]]]
    # The rows whose K/V a later step reads, and the slot of each.
    kept: list[int]
    writes: list[int]
    # For a hybrid's recurrent layers: the slots of earlier tokens that they go over again, and batches of paths.
    # A path is the snapshot that it starts from, and its tokens, counted over `replayed` and then the pass's own rows.
    replayed: list[int]
    paths: list[list[tuple[int, list[int]]]]


class Recall(TypedDict, closed=True):
    """Takes snapshots of the recurrent state. Each row goes from one of `starts` over its share of `reads`.

    A snapshot is known by its place in a bank of its own, where -1 is the state before any token.
    """

    op: Literal["recall"]
    starts: list[int]
    reads: list[int]
    snapshots: list[int]


class LoadSnapshot(TypedDict, closed=True):
    """Puts given recurrent states in a snapshot. Like `Load`, it is never sent to a server."""

    op: Literal["load snapshot"]
    states: RecurrentStates
    snapshot: int


class ReadSnapshot(TypedDict, closed=True):
    """Puts a snapshot's `RecurrentStates` at `place` in the output's `tensors`."""

    op: Literal["read snapshot"]
    snapshot: int
    place: int


class Overwrite(TypedDict, closed=True):
    """Copies K/V from the slots of `reads` to those of `writes`. `None` means all layers, or all heads."""

    op: Literal["overwrite"]
    layers: Ids | None
    heads: Ids | None
    keys: bool
    values: bool
    # Whether recurrent layers' inputs are copied too.
    inputs: bool
    # How far the slots move from what they hold to what is copied.
    share: float
    # Each token's old and new position, if its keys have to be turned.
    moves: list[tuple[int, int]] | None
    reads: list[int]
    writes: list[int]


class Add(TypedDict, closed=True):
    """A steering step. It adds to the K/V in the slots of `writes`."""

    op: Literal["add"]
    # Each a layer, 0 for its keys or 1 for its values, and numbers of [kv_heads, 1 or len(writes), width].
    vectors: list[tuple[int, int, list[list[list[float]]]]]
    writes: list[int]


class Load(TypedDict, closed=True):
    """Puts given K/V in the slots of `writes`. It holds tensors, and is never sent to a server."""

    op: Literal["load"]
    # Per layer, keys and values of [kv_heads, tokens, width], and which of those tokens to take.
    layers: list[list[Any]]
    tokens: list[int]
    writes: list[int]


class Read(TypedDict, closed=True):
    """Puts the keys and values that `layers` hold in the slots of `reads` at `place` in the output's `tensors`."""

    op: Literal["read"]
    layers: Ids
    place: int
    reads: list[int]


class DecodeRow(TypedDict):
    """One generation, which starts by feeding `token` at `position`, after `context` tokens."""

    # Its place in the output's `generations`.
    index: int
    context: int
    snapshot: int
    token: int
    position: int
    max_tokens: int
    # The most passes that it can take, its closing included.
    max_steps: int
    stops: Ids
    # The fields of a `Closing`: natural, forced, candidates, only_after.
    closing: tuple[Ids, Ids, Ids, Ids] | None
    # A temperature and a seed for each token, unless it is greedy.
    sampling: tuple[float, list[int]] | None
    # A likely answer. If it has one, a pass has fed `token` already, and has named the likeliest next one `first`.
    draft: Ids
    first: int
    # Whether `token` ended the prompt's own pass, which kept its distribution as `first`. It is then in the context.
    prefilled: bool


class Decode(TypedDict, closed=True):
    """Decoding of a batch. `reads` holds the rows' contexts, one after another, with each drafted row's `token`."""

    op: Literal["decode"]
    # The first of the slots that are free for drafts, and the most drafted tokens in one pass.
    spare: int
    pass_tokens: int
    rows: list[DecodeRow]
    reads: list[int]


def drafted_tokens(step: Decode) -> int:
    """The most that the step's drafts can put through the model."""
    return sum(len(row["draft"]) for row in step["rows"])


class Compare(TypedDict, closed=True):
    """Measures the distance between the K/V of the two halves of `reads`."""

    op: Literal["compare"]
    reads: list[int]


Step = Encode | Overwrite | Add | Load | Read | Decode | Compare | Recall | LoadSnapshot | ReadSnapshot


class Mixer(TypedDict):
    """Where a layer's recurrent module is, by paths within the decoder."""

    path: str
    # The module whose output is its input.
    norm: str
    # An attention module that has the same input.
    beside: str | None


class Turning(TypedDict):
    """Where one layer's cache holds positions: pairs of coordinates, from `offset`, turned at `frequencies`."""

    # 0 for the cache's keys; 1 for its values, where a compressed cache keeps the rotated part of its keys.
    tensor: int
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
    """Steps to run in order, on a bank of `slots` tokens."""

    slots: int
    snapshots: int
    # By layer. It is empty unless the model is a hybrid.
    mixers: dict[int, Mixer]
    steps: list[Step]
    # How many of each the output holds.
    scores: int
    generations: int
    tensors: int
    # Pairs of readout names: a state's, then its reference's.
    divergences: list[tuple[int, int]]
    masking: Masking
    query_heads: int
    # Whether the model must run with eager attention, the only kind that returns its weights.
    reads_attention: bool
    # Per layer, or empty if no step moves keys. `None` is a layer without positions.
    turnings: list[Turning | None]
    # Per layer that keeps K/V (heads, key width, value width), or empty if no step depends on the cache's layout.
    cache_shapes: list[tuple[int, int, int]]


class Decoded(TypedDict):
    """The fields of a `Generation`."""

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
    generations: list[Decoded]
    divergences: list[float]
    # Per `Compare` step, per layer.
    distances: list[list[float]]
    # Per layer [keys, values] of a `Read`, or [layers, query heads, regions] of an attended row.
    tensors: list[Any]


Report = Callable[[Output, list[int]], None]
"""Hears of an unfinished output: first with no rows, once only generations are left, then with those that end."""
