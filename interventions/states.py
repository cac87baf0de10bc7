"""States: visible token ids, plus spans whose keys and values come from another state."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.job import BankTensor, RecurrentStates
from kvsplice.interventions.staleness import Holders, derive_holders
from numpy.typing import NDArray

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """Which of a token's K/V a span overwrites. `None` means all layers, or all K/V heads.

    With a `share` under 1, they move only that share of the way from what they were to the source's.
    `recurrent` is what the token writes to a hybrid's recurrent layers. It has no heads, keys or values to choose from.
    """

    layers: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    keys: bool = True
    values: bool = True
    share: float = 1.0
    recurrent: bool = True

    @property
    def is_whole(self) -> bool:
        return self == WHOLE

    @property
    def divides_a_layer(self) -> bool:
        return self.heads is not None or self.keys != self.values

    @property
    def tensors(self) -> list[BankTensor]:
        """Which of a layer's tensors it takes in."""
        tensors: list[BankTensor] = []
        if self.keys:
            tensors.append("keys")
        if self.values:
            tensors.append("values")
        if self.recurrent and not self.divides_a_layer:
            tensors.append("inputs")
        return tensors


WHOLE = Part()


@dataclass(frozen=True)
class Span:
    """A splice: `length` tokens from `start` are overwritten with the K/V that `source` has from `source_start`.

    Keys that land at another position are rotated there, unless `rotate` is off. `is_patch` changes no number:
    it says that the user chose the source, and that its tokens are not merely stale.
    """

    start: int
    length: int
    source: State
    source_start: int
    part: Part = WHOLE
    rotate: bool = True
    is_patch: bool = False

    @property
    def indices(self) -> range:
        return range(self.start, self.start + self.length)


@dataclass(frozen=True)
class Vector:
    """What is added to one layer's keys (`tensor` 0) or values (1): float32 `data`, whose bytes can be hashed.

    `shape` is [kv_heads, tokens, width], where a single token stands for all of them.
    """

    layer: int
    tensor: int
    shape: tuple[int, int, int]
    data: bytes

    @classmethod
    def of(cls, layer: int, tensor: int, numbers: NDArray[Any]) -> Vector:
        heads, tokens, width = numbers.shape
        return cls(layer, tensor, (heads, tokens, width), numbers.astype(np.float32).tobytes())

    @property
    def tensor_name(self) -> BankTensor:
        return "values" if self.tensor else "keys"

    def at(self, offsets: list[int]) -> NDArray[np.float32]:
        """What is added to the tokens at `offsets` in the steered span, as [kv_heads, 1 or len(offsets), width]."""
        numbers = np.frombuffer(self.data, np.float32).reshape(self.shape)
        return numbers if self.shape[1] == 1 else numbers[:, offsets]


@dataclass(frozen=True)
class Steering:
    """Vectors that are added to the K/V of `length` spliced tokens from `start`, after every span is overwritten."""

    start: int
    length: int
    vectors: tuple[Vector, ...]


@dataclass(frozen=True)
class Readers:
    """Query heads that read another cache.

    For `length` spliced tokens from `start`, the query `heads` of every layer read what `source` holds there.

    For only some layers' heads to read other K/V, let `source` differ in only those layers.
    """

    start: int
    length: int
    source: State
    heads: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Held:
    """K/V that were computed earlier, and that nothing computes again. Only a local backend can be given them."""

    layers: Sequence[Sequence[Any]]
    """Per layer, its tensors as a `CacheRead` gives them."""
    recurrent: RecurrentStates | None = None
    """In their place, the recurrent layers' states after the last token. They serve only as a `Carry`'s source."""
    origin: str = ""
    """What stands for them in a state's `digest`."""
    holders: Holders | None = None
    """Whose K/V they were when they were read. If that is not known, they count as stale."""


@dataclass(frozen=True)
class Carry:
    """A recurrent state that was not rewound. The token at `index` meets the one in which `source` ends."""

    index: int
    source: State


@dataclass(frozen=True)
class State:
    """A token sequence as the model holds it.

    Tokens outside every span are encoded fresh, on top of whatever precedes them. Spans apply in
    order. A partial span must lie on earlier whole ones, which supply the rest of its K/V: this is
    cache surgery, so the span's other layers stay frozen and do not respond to the change.

    In a hybrid's recurrent layer, a span has the input that it had in its source, and writes that to the state which
    the tokens before it have built.
    """

    ids: Ids
    spans: tuple[Span, ...] = ()
    first_position: int = 0
    steering: tuple[Steering, ...] = ()
    readers: Readers | None = None
    held: Held | None = None
    """The K/V of all its tokens. Such a state is only ever a source."""
    carries: tuple[Carry, ...] = ()

    def __post_init__(self) -> None:
        for span in self.spans:
            fits_here = 0 <= span.start <= len(self.ids) - span.length
            fits_source = 0 <= span.source_start <= len(span.source.ids) - span.length
            if span.length < 0 or not (fits_here and fits_source):
                raise KvspliceError("A span reaches outside its state or its source.")
        if self.steering or self.readers or any(not span.part.is_whole for span in self.spans):
            self._require_whole_spans_beneath()

    def _require_whole_spans_beneath(self) -> None:
        covered: set[int] = set()
        for span in self.spans:
            if span.part.is_whole:
                covered.update(span.indices)
            elif not covered.issuperset(span.indices):
                raise KvspliceError("A partial span needs an earlier whole span beneath it.")
        changes: list[Steering | Readers | None] = [*self.steering, self.readers]
        for change in changes:
            if change and not covered.issuperset(range(change.start, change.start + change.length)):
                raise KvspliceError("Only spliced tokens can be steered, or read differently by some heads.")

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, since each span would otherwise hash its source, and all that lies behind that, again."""
        return hash((self.ids, self.spans, self.first_position, self.steering, self.readers, self.held, self.carries))

    @cached_property
    def digest(self) -> str:
        """A hash of its tokens and of where their K/V come from, which is the same in every process."""
        spans = [
            (span.start, span.length, span.source.digest, span.source_start, span.part, span.rotate)
            for span in self.spans
        ]
        described = (self.ids, spans, self.first_position, self.steering, self.held and self.held.origin)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    @cached_property
    def holders(self) -> Holders:
        """Whose K/V each of its tokens holds."""
        return derive_holders(self)

    @property
    def sources(self) -> list[State]:
        """The states whose K/V it reads directly."""
        sources = [span.source for span in self.spans] + [carry.source for carry in self.carries]
        if self.readers:
            sources.append(self.readers.source)
        return list(dict.fromkeys(sources))

    @property
    def spliced_length(self) -> int:
        """How many of its first tokens hold all that is spliced or given. The others are prefilled on top of them."""
        if self.held:
            return len(self.ids)
        ends = [span.start + span.length for span in self.spans] + [carry.index + 1 for carry in self.carries]
        return max(ends, default=0)

    def prefix(self, length: int) -> State:
        """Its first `length` tokens, as it holds them."""
        assert not self.readers
        if self.steering or self.held:
            spans = [Span(0, length, self, 0)]
        else:
            starting_in_it = (span for span in self.spans if span.start < length)
            spans = [replace(span, length=min(span.length, length - span.start)) for span in starting_in_it]
        carries = tuple(carry for carry in self.carries if carry.index < length)
        return State(self.ids[:length], tuple(spans), self.first_position, carries=carries)

    def then(self, ids: Ids) -> State:
        """This state with `ids` encoded fresh on top."""
        return replace(self, ids=self.ids + ids)

    def frozen(self) -> State:
        """The same K/V, as one span: whatever is then done to some tokens, no other responds."""
        return State(self.ids, (Span(0, len(self.ids), self, 0),), carries=self.carries)

    def refreshed(self, indices: Collection[int]) -> State:
        """With these tokens encoded again, on top of what precedes them. Every other keeps its K/V."""
        kept = [range(before + 1, after) for before, after in pairwise([-1, *sorted(indices), len(self.ids)])]
        # A token that is computed again meets the recurrent state of the tokens before it.
        last = len(self.ids) - 1
        carries = tuple(carry for carry in self.carries if min(carry.index, last) not in indices)
        return State(
            self.ids, tuple(Span(run.start, len(run), self, run.start) for run in kept if run), carries=carries
        )

    def overlaid(self, span: Span) -> State:
        """This state with `span` applied last: after any steering too."""
        if not self.steering:
            return replace(self, spans=(*self.spans, span))
        as_steered = (Span(earlier.start, earlier.length, self, earlier.start) for earlier in self.spans)
        return replace(self, spans=(*dict.fromkeys(as_steered), span), steering=())

    def steered(self, steering: Steering) -> State:
        return replace(self, steering=(*self.steering, steering))


def with_stale_reply(visible_opening: Ids, source_opening: Ids, reply: Ids) -> State:
    """`visible_opening + reply`, with the reply's K/V as computed after `source_opening`."""
    span = Span(len(visible_opening), len(reply), State(source_opening + reply), len(source_opening))
    return State(visible_opening + reply, (span,))
