"""Decides where a hybrid's recurrent state is kept, and what its recurrent layers go over in each pass.

A recurrent layer ignores masks, so it cannot take a packed pass. It takes each path through the pass as a row of its
own, from a snapshot of its state. The bank holds every token's input to it, so a snapshot can be taken anywhere, and a
short stretch can simply be gone over again.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvsplice.interventions import job
from kvsplice.interventions.compile.graph import Node

ROWS_TOGETHER = 16
"""The most paths in one batch, since each needs a state, and the scan's working memory."""
_LONGEST_RECALL = 512
_MOST_PADDING, _FREE_PADDING = 1.25, 8


class Snapshot(NamedTuple):
    """The recurrent state after a node."""

    node: Node


Slots = Mapping[Node | Snapshot, int]


class Path(NamedTuple):
    """Tokens in a row, which follow `start`, or else nothing."""

    start: Snapshot | None
    nodes: list[Node]


def slot_of(snapshot: Snapshot | None, slots: Slots) -> int:
    return slots[snapshot] if snapshot else -1


def reads_of(paths: Iterable[Path]) -> list[Node | Snapshot]:
    return [read for start, nodes in paths for read in (start, *nodes) if read]


@dataclass(frozen=True)
class Recalling:
    """A step that takes a snapshot at the end of each of `paths`, which are equally long."""

    paths: list[Path]

    @property
    def reads(self) -> list[Node | Snapshot]:
        return reads_of(self.paths)

    @property
    def writes(self) -> list[Snapshot]:
        return [Snapshot(path.nodes[-1]) for path in self.paths]

    def placed(self, slots: Slots) -> job.Recall:
        return {
            "op": "recall",
            "starts": [slot_of(path.start, slots) for path in self.paths],
            "reads": [slots[node] for path in self.paths for node in path.nodes],
            "snapshots": [slots[snapshot] for snapshot in self.writes],
        }


@dataclass(frozen=True)
class Restoring:
    """A step that puts states which were computed earlier in a snapshot."""

    states: job.RecurrentStates
    writes: list[Snapshot]
    reads: tuple[()] = ()

    def placed(self, slots: Slots) -> job.LoadSnapshot:
        return {"op": "load snapshot", "states": self.states, "snapshot": slots[self.writes[0]]}


@dataclass(frozen=True)
class Reciting:
    """A step that hands out a snapshot."""

    reads: list[Snapshot]
    place: int
    writes: tuple[()] = ()

    def placed(self, slots: Slots) -> job.ReadSnapshot:
        return {"op": "read snapshot", "snapshot": slots[self.reads[0]], "place": self.place}


class Snapshots:
    """The snapshots of one job, whose `nodes` are in an order in which they can be computed.

    One costs a pass of its own, so it is taken only where it saves going over `worth` tokens again.
    """

    def __init__(self, nodes: list[Node], worth: int) -> None:
        self._worth = worth
        given = ((node, node.held.recurrent) for node in nodes if node.held and node.held.recurrent)
        self.given = [Restoring(states, [Snapshot(node)]) for node, states in given]
        self._taken = {step.writes[0].node for step in self.given}
        self._junctions: set[Node] = set()
        followers, since = Counter(node.follows for node in nodes), dict[Node | None, int]()
        for node in nodes:
            since[node] = since.get(node.follows, 0) + 1
            if since[node] >= (worth if followers[node] > 1 else _LONGEST_RECALL):
                self._junctions.add(node)
                since[node] = 0

    def take(self, ends: Iterable[Node]) -> list[Recalling]:
        """The steps after which each of `ends` has a snapshot. They take one at each junction on the way."""
        steps, waiting = [], list(ends)
        while waiting := [end for end in waiting if end not in self._taken]:
            by_length: dict[int, dict[Node, Path]] = defaultdict(dict)
            for start, nodes in map(self._path_to, waiting):
                length = next((i for i, node in enumerate(nodes, 1) if node in self._junctions), len(nodes))
                by_length[length][nodes[length - 1]] = Path(start, nodes[:length])
            for by_end in by_length.values():
                paths = list(by_end.values())
                steps += [Recalling(paths[i : i + ROWS_TOGETHER]) for i in range(0, len(paths), ROWS_TOGETHER)]
                self._taken.update(by_end)
        return steps

    def paths_through(self, nodes: list[Node]) -> tuple[list[Recalling], list[Path]] | None:
        """Paths that cover a pass, and the steps that they need first. None if they overlap so far that it is split."""
        inside, covered, lengths = set(nodes), set[Node](), Counter[Node]()
        leaves, rows, total = [], Counter[Node](), 0
        for leaf in reversed(nodes):
            if leaf not in covered:
                path = self._path_to(leaf).nodes
                before = next(index for index, node in enumerate(path) if node in inside)
                leaves.append(leaf)
                covered.update(path[before:])
                total += len(path) - before
                if before:
                    lengths[path[before - 1]] = before
                    rows[path[before - 1]] += 1
        if total - len(covered) > max(2 * len(nodes), 8 * self._worth):
            return None
        saved = {node: length * max(rows[node] - 1, 0.25) for node, length in lengths.items()}
        steps = self.take(node for node in saved if saved[node] > self._worth)
        return steps, sorted(map(self._path_to, leaves), key=lambda path: len(path.nodes))

    def _path_to(self, end: Node) -> Path:
        nodes = []
        node: Node | None = end
        while node is not None and node not in self._taken:
            nodes.append(node)
            node = node.follows
        return Path(Snapshot(node) if node else None, nodes[::-1])


def batched(paths: list[Path]) -> list[list[Path]]:
    """Paths of similar length, from paths that are sorted by it."""
    batches: list[list[Path]] = []
    for path in paths:
        longest = _MOST_PADDING * len(batches[-1][0].nodes) + _FREE_PADDING if batches else 0
        if len(path.nodes) > longest or len(batches[-1]) == ROWS_TOGETHER:
            batches.append([])
        batches[-1].append(path)
    return batches
