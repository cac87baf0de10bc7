"""States: visible token ids, plus spans whose keys and values come from another state."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kvsplice.interventions.errors import KvspliceError

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """Which of a token's K/V a span overwrites. `None` means all layers, or all K/V heads."""

    layers: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    keys: bool = True
    values: bool = True

    @property
    def divides_a_layer(self) -> bool:
        return self.heads is not None or self.keys != self.values


WHOLE = Part()


@dataclass(frozen=True)
class Span:
    """`length` tokens from `start` hold the K/V that `source` has from `source_start`.

    Keys that land at another position are rotated there, unless `rotate` is off.
    """

    start: int
    length: int
    source: State
    source_start: int
    part: Part = WHOLE
    rotate: bool = True

    @property
    def indices(self) -> range:
        return range(self.start, self.start + self.length)


@dataclass(frozen=True)
class State:
    """A token sequence as the model holds it.

    Tokens outside every span are encoded fresh, on top of whatever precedes them. Spans apply in
    order. A partial span must lie on earlier whole ones, which supply the rest of its K/V: this is
    cache surgery, so the span's other layers stay frozen and do not respond to the change.
    """

    ids: Ids
    spans: tuple[Span, ...] = ()
    first_position: int = 0

    def __post_init__(self) -> None:
        covered: set[int] = set()
        for span in self.spans:
            if not (
                span.length >= 0
                and 0 <= span.start <= len(self.ids) - span.length
                and 0 <= span.source_start <= len(span.source.ids) - span.length
            ):
                raise KvspliceError("A span reaches outside its state or its source.")
            if span.part == WHOLE:
                covered.update(span.indices)
            elif not covered.issuperset(span.indices):
                raise KvspliceError("A partial span needs an earlier whole span beneath it.")

    def then(self, ids: Ids) -> State:
        """This state with `ids` encoded fresh on top."""
        return replace(self, ids=self.ids + ids)

    def overlaid(self, span: Span) -> State:
        return replace(self, spans=(*self.spans, span))


def with_stale_reply(visible_opening: Ids, source_opening: Ids, reply: Ids) -> State:
    """`visible_opening + reply`, with the reply's K/V as computed after `source_opening`."""
    span = Span(len(visible_opening), len(reply), State(source_opening + reply), len(source_opening))
    return State(visible_opening + reply, (span,))
