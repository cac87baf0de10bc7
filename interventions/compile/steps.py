"""A schedule's steps, over nodes. Each becomes a job's step once its nodes have slots.

`reads` are the nodes whose K/V a step takes from the bank, and `writes` those whose K/V it can put there.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvsplice.interventions import job
from kvsplice.interventions.compile.graph import Node
from kvsplice.interventions.states import Held, Part, Vector

Slots = Mapping[Node, int]
Regions = list[tuple[int, int]]


@dataclass(frozen=True)
class Pass:
    """Encodes `writes` on top of `reads`. The other fields are those of `job.Encode`."""

    reads: list[Node]
    writes: list[Node]
    runs: list[tuple[int, int, list[int]]]
    readouts: list[tuple[int, list[tuple[int, int]], int | None]]
    tops: list[tuple[int, int]]
    stand_ins: list[tuple[job.Ids, list[int], list[int]]]
    attended: list[tuple[int, int, Regions]]

    def placed(self, slots: Slots) -> job.Encode:
        kept = [row for row, node in enumerate(self.writes) if node in slots]
        return {
            "op": "encode",
            "ids": [node.token for node in self.writes],
            "positions": [node.position for node in self.writes],
            "runs": self.runs,
            "readouts": self.readouts,
            "tops": self.tops,
            "reads": [slots[node] for node in self.reads],
            "stand_ins": self.stand_ins,
            "attended": self.attended,
            "kept": kept,
            "writes": [slots[self.writes[row]] for row in kept],
        }


@dataclass(frozen=True)
class Copy:
    """Gives each of `writes` a `part` of the K/V of its source in `reads`."""

    reads: list[Node]
    writes: list[Node]
    part: Part
    moves: list[tuple[int, int]] | None

    def placed(self, slots: Slots) -> job.Overwrite:
        return {
            "op": "overwrite",
            "layers": self.part.layers,
            "heads": self.part.heads,
            "keys": self.part.keys,
            "values": self.part.values,
            "share": self.part.share,
            "moves": self.moves,
            "reads": [slots[node] for node in self.reads],
            "writes": [slots[node] for node in self.writes],
        }


@dataclass(frozen=True)
class Steer:
    """Adds `vectors` to `writes`, which are the steered span's tokens at `offsets`."""

    writes: list[Node]
    offsets: list[int]
    vectors: tuple[Vector, ...]
    reads: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Add:
        vectors = [
            (v.layer, v.tensor, (v.numbers if v.shape[1] == 1 else v.numbers[:, self.offsets]).tolist())
            for v in self.vectors
        ]
        return {"op": "add", "vectors": vectors, "writes": [slots[node] for node in self.writes]}


@dataclass(frozen=True)
class Loading:
    """Gives `writes` the K/V that are `held` for their positions."""

    writes: list[Node]
    held: Held
    reads: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Load:
        tokens, writes = [node.position for node in self.writes], [slots[node] for node in self.writes]
        return {"op": "load", "layers": list(self.held.layers), "tokens": tokens, "writes": writes}


@dataclass(frozen=True)
class Reading:
    reads: list[Node]
    layers: tuple[int, ...]
    place: int
    writes: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Read:
        return {"op": "read", "layers": self.layers, "place": self.place, "reads": [slots[n] for n in self.reads]}


@dataclass(frozen=True)
class Decoding:
    reads: list[Node]
    rows: list[job.DecodeRow]
    writes: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Decode:
        return {"op": "decode", "rows": self.rows, "reads": [slots[node] for node in self.reads]}


@dataclass(frozen=True)
class Comparison:
    reads: list[Node]
    writes: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Compare:
        return {"op": "compare", "reads": [slots[node] for node in self.reads]}


NodeStep = Pass | Copy | Steer | Loading | Reading | Decoding | Comparison
