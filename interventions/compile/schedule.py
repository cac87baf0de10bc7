"""Orders a graph's nodes into the steps that `splice.py` runs, and gives each a slot in the K/V bank.

A step's `reads` are the nodes whose K/V it takes from the bank, and its `writes` those whose K/V it can put there.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from kvsplice.interventions import job
from kvsplice.interventions.compile.graph import Node
from kvsplice.interventions.compile.snapshots import (
    Path,
    Recalling,
    Reciting,
    Restoring,
    Slots,
    Snapshot,
    Snapshots,
    batched,
    reads_of,
    slot_of,
)
from kvsplice.interventions.job import Step
from kvsplice.interventions.states import Held, Part, Vector

Regions = list[tuple[int, int]]


@dataclass(frozen=True)
class Pass:
    """A forward pass. It encodes `writes` on top of `past`. The other fields are those of `job.Encode`."""

    past: list[Node]
    writes: list[Node]
    runs: list[tuple[int, int, list[int]]]
    readouts: list[tuple[int, list[tuple[int, int]], int | None]]
    tops: list[tuple[int, int]]
    stand_ins: list[tuple[job.Ids, list[int], list[int]]]
    attended: list[tuple[int, int, Regions]]
    paths: list[Path]

    @cached_property
    def reads(self) -> list[Node | Snapshot]:
        inside = set(self.writes)
        return [*self.past, *(read for read in reads_of(self.paths) if read not in inside)]

    def placed(self, slots: Slots) -> job.Encode:
        replayed = [read for read in dict.fromkeys(self.reads[len(self.past) :]) if isinstance(read, Node)]
        index = {node: index for index, node in enumerate([*replayed, *self.writes])} if self.paths else {}
        kept = [row for row, node in enumerate(self.writes) if node in slots]
        return {
            "op": "encode",
            "ids": [node.token for node in self.writes],
            "positions": [node.position for node in self.writes],
            "runs": self.runs,
            "readouts": self.readouts,
            "tops": self.tops,
            "reads": [slots[node] for node in self.past],
            "stand_ins": self.stand_ins,
            "attended": self.attended,
            "kept": kept,
            "writes": [slots[self.writes[row]] for row in kept],
            "replayed": [slots[node] for node in replayed],
            "paths": [
                [(slot_of(start, slots), [index[node] for node in nodes]) for start, nodes in batch]
                for batch in batched(self.paths)
            ],
        }


@dataclass(frozen=True)
class Copy:
    """A splicing step. It gives each of `writes` a `part` of the K/V of its source in `reads`."""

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
            "inputs": self.part.recurrent and not self.part.divides_a_layer,
            "share": self.part.share,
            "moves": self.moves,
            "reads": [slots[node] for node in self.reads],
            "writes": [slots[node] for node in self.writes],
        }


@dataclass(frozen=True)
class Steer:
    """A steering step. It adds `vectors` to `writes`, which are the steered span's tokens at `offsets`."""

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
    """A step that restores K/V. It gives `writes` the K/V that are `held` for their positions."""

    writes: list[Node]
    held: Held
    reads: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Load:
        tokens, writes = [node.position for node in self.writes], [slots[node] for node in self.writes]
        return {"op": "load", "layers": list(map(list, self.held.layers)), "tokens": tokens, "writes": writes}


@dataclass(frozen=True)
class Fetch:
    reads: list[Node]
    layers: tuple[int, ...]
    place: int
    writes: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Read:
        return {"op": "read", "layers": self.layers, "place": self.place, "reads": [slots[n] for n in self.reads]}


@dataclass(frozen=True)
class Decoding:
    """A decoding step. `starts` has each row's snapshot, if the model is a hybrid."""

    contexts: list[Node]
    rows: list[job.DecodeRow]
    starts: list[Snapshot | None]
    pass_tokens: int
    writes: list[Node] = field(default_factory=list)

    @property
    def reads(self) -> list[Node | Snapshot]:
        return [*self.contexts, *filter(None, self.starts)]

    def placed(self, slots: Slots) -> job.Decode:
        rows: list[job.DecodeRow] = [
            {**row, "snapshot": slot_of(start, slots)} for row, start in zip(self.rows, self.starts, strict=True)
        ]
        # Only decoding steps follow, so no slot is taken above those that are still to be read.
        spare, reads = max(slots.values(), default=-1) + 1, [slots[node] for node in self.contexts]
        return {"op": "decode", "rows": rows, "reads": reads, "spare": spare, "pass_tokens": self.pass_tokens}


@dataclass(frozen=True)
class Distance:
    reads: list[Node]
    writes: list[Node] = field(default_factory=list)

    def placed(self, slots: Slots) -> job.Compare:
        return {"op": "compare", "reads": [slots[node] for node in self.reads]}


NodeStep = Pass | Copy | Steer | Loading | Fetch | Decoding | Distance | Recalling | Restoring | Reciting


@dataclass(frozen=True)
class Readouts:
    """What is read as nodes are encoded."""

    # For each node whose logits are scored, its (token, place in the output's scores) pairs.
    scored: Mapping[Node, list[tuple[int, int]]]
    # The nodes whose logits are kept whole.
    compared: set[Node]
    # The nodes whose likeliest token is read.
    tops: set[Node]
    # For each node whose attention is read, its (place in the output's tensors, regions) pairs.
    attended: Mapping[Node, list[tuple[int, Regions]]]


class Schedule:
    """A job's steps, in order.

    `pass_columns` is the most tokens, cached and new, that one pass may hold, if the model has such a limit.
    `one_kv_head` says whether all the query heads of some layer share their keys. Only a hybrid has `snapshots`.
    """

    def __init__(self, pass_columns: int | None, one_kv_head: bool, snapshots: Snapshots | None) -> None:
        self.steps: list[NodeStep] = [*snapshots.given] if snapshots else []
        self._snapshots = snapshots
        self._pass_columns = pass_columns
        self._one_kv_head = one_kv_head
        self._spliced: set[Node] = set()

    def encode(self, nodes: list[Node], pass_tokens: int, wanted: Readouts) -> None:
        """Pack the fresh tokens of `nodes` into passes of even size, with no padding. A whole pass is left as it is."""
        fresh = (node for node in nodes if node.is_encoded)
        for _, group in itertools.groupby(fresh, key=lambda node: (node.stage, id(node.whole_pass))):
            stage = list(group)
            size = len(stage) if stage[0].whole_pass else math.ceil(len(stage) / math.ceil(len(stage) / pass_tokens))
            for start in range(0, len(stage), size):
                self._encode_pass(stage[start : start + size], wanted)

    def append(self, step: NodeStep) -> None:
        """Add `step`, after the overwrites that it needs."""
        self._splice([read for read in step.reads if isinstance(read, Node)])
        self.steps.append(step)

    def snapshots_at(self, nodes: list[Node | None]) -> list[Snapshot | None]:
        """Add the steps that take the recurrent state after each node, if the model has one."""
        for step in self._snapshots.take(filter(None, nodes)) if self._snapshots else ():
            self.append(step)
        return [Snapshot(node) if node and self._snapshots else None for node in nodes]

    def end_with(self, batches: list[Decoding]) -> None:
        """Decoding is run last, so no overwrite may come between its steps and take a slot that one has freed."""
        self._splice([node for batch in batches for node in batch.contexts])
        self.steps += batches

    def _encode_pass(self, nodes: list[Node], wanted: Readouts) -> None:
        # torch before 2.14.1 would give the last token the first one's mask, on CUDA (pytorch/pytorch 191937).
        if self._one_kv_head and not nodes[0].whole_pass and len(nodes) > 1 and len(nodes) % 32 == 1:
            for part in (nodes[:-1], nodes[-1:]):
                self._encode_pass(part, wanted)
            return
        contexts = [(first, length, nodes[first].context()) for first, length in _unbranched_runs(nodes)]
        inside = set(nodes)
        past = list(dict.fromkeys(node for _, _, context in contexts for node in context if node not in inside))
        # A stand-in gets a column of its own, even if it is already among the others.
        replaced = [(index, node.stand_in) for index, node in enumerate(past) if node.stand_in]
        reads = past + [stand_in.node for _, stand_in in replaced]
        too_wide = self._pass_columns and len(reads) + len(nodes) > self._pass_columns and len(nodes) > 1
        recurrent = None if too_wide else self._snapshots.paths_through(nodes) if self._snapshots else ([], [])
        if recurrent is None:
            for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
                self._encode_pass(half, wanted)
            return
        column = {node: index for index, node in enumerate(past)} | {
            node: row for row, node in enumerate(nodes, len(reads))
        }
        runs = [(first, length, [column[node] for node in context]) for first, length, context in contexts]
        readouts = [
            (row, wanted.scored.get(node, []), node.serial if node in wanted.compared else None)
            for row, node in enumerate(nodes)
            if node in wanted.scored or node in wanted.compared or node in wanted.tops
        ]
        tops = [(place, nodes[row].serial) for place, (row, _, _) in enumerate(readouts) if nodes[row] in wanted.tops]
        by_heads = defaultdict(list)
        for own, (usual, stand_in) in enumerate(replaced, len(past)):
            by_heads[stand_in.heads].append((usual, own))
        stand_ins = [(heads, [a for a, _ in pairs], [b for _, b in pairs]) for heads, pairs in by_heads.items()]
        attended = [(row, *entry) for row, node in enumerate(nodes) for entry in wanted.attended.get(node, ())]
        recalls, paths = recurrent
        for recall in recalls:
            self.append(recall)
        self.append(Pass(reads, nodes, runs, readouts, tops, stand_ins, attended, paths))

    def _splice(self, nodes: list[Node]) -> None:
        missing = [node for node in dict.fromkeys(nodes) if not node.is_encoded and node not in self._spliced]
        if not missing:
            return
        self._splice([write.source for node in missing for write in node.writes])
        groups, steered, given = defaultdict(list), defaultdict(list), defaultdict(list)
        for node in missing:
            if node in self._spliced:
                continue
            if node.held:
                given[node.held].append(node)
            for order, write in enumerate(node.writes):
                moved = write.rotate and write.source.key_position != node.position
                groups[order, write.part, moved].append((node, write.source))
            for order, (steering, offset) in enumerate(node.additions):
                steered[order, steering.vectors].append((node, offset))
        self._spliced.update(missing)
        self.steps += [Loading(tokens, held) for held, tokens in given.items()]
        for (_, part, moved), pairs in sorted(groups.items(), key=lambda group: group[0][0]):
            moves = [_move(source, node) for node, source in pairs] if moved else None
            self.steps.append(Copy([source for _, source in pairs], [node for node, _ in pairs], part, moves))
        for (_, vectors), tokens in steered.items():
            self.steps.append(Steer([node for node, _ in tokens], [offset for _, offset in tokens], vectors))

    def allocate(self) -> tuple[int, int, list[Step]]:
        """The sizes of the banks of tokens and of snapshots, and the steps with their slots.

        A slot is reused after its last read, and a token whose K/V no later step reads gets none.
        """
        last_read = {read: index for index, step in enumerate(self.steps) for read in step.reads}
        slots: dict[Node | Snapshot, int] = {}
        free: dict[type, list[int]] = {Node: [], Snapshot: []}
        sizes = dict.fromkeys(free, 0)
        placed: list[Step] = []
        for index, step in enumerate(self.steps):
            for written in step.writes:
                if (written in last_read or isinstance(written, Snapshot)) and written not in slots:
                    kind = type(written)
                    slots[written] = free[kind].pop() if free[kind] else sizes[kind]
                    sizes[kind] = max(sizes[kind], slots[written] + 1)
            placed.append(own := step.placed(slots))
            if own["op"] == "decode":
                sizes[Node] = max(sizes[Node], own["spare"] + job.drafted_tokens(own))
            for read in dict.fromkeys(step.reads):
                if last_read[read] == index:
                    free[type(read)].append(slots.pop(read))
        return sizes[Node], sizes[Snapshot], placed


def _move(source: Node, target: Node) -> tuple[int, int]:
    assert source.key_position is not None, "the graph refuses to move keys that are rotated for several positions"
    return source.key_position, target.position


def _unbranched_runs(nodes: list[Node]) -> Iterator[tuple[int, int]]:
    starts = [row for row, node in enumerate(nodes) if row == 0 or node.parent is not nodes[row - 1]]
    for first, end in itertools.pairwise([*starts, len(nodes)]):
        yield first, end - first
