"""A prefix tree over states, so that a token with a given prefix is computed once."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import NamedTuple

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import Held, Ids, Part, State, Vector


class Overwrite(NamedTuple):
    """One token of a span: it takes a `part` of the K/V of `source`."""

    source: Node
    part: Part
    rotate: bool


class Steering(NamedTuple):
    """One token of a state's `Steering`, which stands at `offset` in it."""

    vectors: tuple[Vector, ...]
    offset: int


class Readers(NamedTuple):
    """One token of a state's `Readers`: the query `heads` read `source` in its place."""

    source: Node
    heads: tuple[int, ...]


class Changes(NamedTuple):
    """All that a state does to one token. It is part of a node's identity, so no other state sees it."""

    overwrites: tuple[Overwrite, ...] = ()
    steerings: tuple[Steering, ...] = ()
    readers: Readers | None = None
    held: Held | None = None
    carried: Node | None = None

    @property
    def is_fresh(self) -> bool:
        """Whether the model computes the token's K/V, which are otherwise copied or given."""
        return not (self.overwrites or self.held)

    @property
    def sources(self) -> list[Node]:
        """The nodes that must be computed before it, beside its prefix."""
        sources = [overwrite.source for overwrite in self.overwrites]
        if self.readers:
            sources.append(self.readers.source)
        if self.carried:
            sources.append(self.carried)
        return sources


_UNCHANGED = Changes()


@dataclass(eq=False, slots=True)
class Node:
    """One token with one prefix."""

    parent: Node | None
    token: int
    position: int
    changes: Changes
    is_fresh: bool
    key_position: int | None
    """The position that its keys are rotated for, or None if its layers or heads differ in that."""
    stage: int
    """Nodes of one stage can share a pass. A spliced node comes a stage after its sources."""
    serial: int
    whole_pass: list[Node] | None = None
    """In an unpacked graph, the fresh tokens that go through the model with it."""

    @property
    def is_plain(self) -> bool:
        """Whether its state does nothing to it."""
        return self.changes is _UNCHANGED

    @property
    def follows(self) -> Node | None:
        """The token whose recurrent state this one meets."""
        return self.changes.carried or self.parent

    def prefix(self) -> list[Node]:
        """The nodes before this one, in order."""
        nodes = []
        node = self.parent
        while node is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Graph:
    """The nodes of some states.

    If it is `unpacked`, each stretch of a state's fresh tokens is a pass of its own, as in plain transformers, and
    two states share a stretch only whole.
    """

    def __init__(self, *, unpacked: bool = False) -> None:
        self.serials = count()
        self.size = self.fresh_tokens = 0
        self._unpacked = unpacked
        self._nodes: dict[tuple[Node | None, int, int, Changes], Node] = {}
        self._stretches: dict[tuple[Node | None, int, Ids, tuple[Changes, ...]], list[Node]] = {}
        self._sources: dict[State, list[Node]] = {}
        self._spliced_prefixes: dict[State, list[Node]] = {}

    def add(self, state: State, decoded: Ids = ()) -> list[Node]:
        """The node of each token of `state`, and of those that are `decoded` after it, one at a time."""
        if self._unpacked:
            return self._add_unpacked(state, decoded)
        # Many queries put other tokens on top of the same spliced prefix, which is walked only once.
        prefix = replace(state, ids=state.ids[: state.spliced_length])
        if prefix not in self._spliced_prefixes:
            self._spliced_prefixes[prefix] = self._extended([], prefix.ids, state.first_position, self._changes(prefix))
        return self._extended(self._spliced_prefixes[prefix], state.ids + decoded, state.first_position, {})

    def _extended(self, prefix: list[Node], ids: Ids, first_position: int, changes: dict[int, Changes]) -> list[Node]:
        """The nodes of `ids`, of which `prefix` has the first."""
        nodes = list(prefix)
        parent = nodes[-1] if nodes else None
        for index in range(len(prefix), len(ids)):
            key = (parent, ids[index], first_position + index, changes.get(index, _UNCHANGED))
            node = self._nodes.get(key)
            if node is None:
                node = self._nodes[key] = self._new_node(*key)
            nodes.append(node)
            parent = node
        return nodes

    def _add_unpacked(self, state: State, decoded: Ids) -> list[Node]:
        ids, changed = state.ids + decoded, self._changes(state)
        changes = [changed.get(index, _UNCHANGED) for index in range(len(ids))]
        lengths = [len(list(alike)) for _, alike in groupby(changes[: len(state.ids)], lambda change: change.is_fresh)]
        nodes: list[Node] = []
        for length in lengths + [1] * len(decoded):
            start, end = len(nodes), len(nodes) + length
            parent = nodes[-1] if nodes else None
            nodes += self._stretch(parent, state.first_position + start, ids[start:end], tuple(changes[start:end]))
        return nodes

    def _stretch(self, parent: Node | None, position: int, ids: Ids, changes: tuple[Changes, ...]) -> list[Node]:
        """The nodes of tokens in a row that are all fresh, or else all spliced."""
        key = (parent, position, ids, changes)
        if key not in self._stretches:
            nodes: list[Node] = []
            for offset, (token, change) in enumerate(zip(ids, changes, strict=True)):
                node = self._new_node(nodes[-1] if nodes else parent, token, position + offset, change)
                if node.is_fresh:
                    node.whole_pass = nodes
                nodes.append(node)
            self._stretches[key] = nodes
        return self._stretches[key]

    def _changes(self, state: State) -> dict[int, Changes]:
        """By index, what the state does to each token that it does not simply prefill."""
        changes: dict[int, Changes] = {}
        if state.held:
            changes = dict.fromkeys(range(len(state.ids)), Changes(held=state.held))
        for span in state.spans:
            sources = self._source_nodes(span.source)[span.source_start : span.source_start + span.length]
            is_whole = span.part.is_whole
            for index, source in zip(span.indices, sources, strict=True):
                beneath = () if is_whole else changes[index].overwrites
                changes[index] = Changes((*beneath, Overwrite(source, span.part, span.rotate)))
        for steering in state.steering:
            for offset in range(steering.length):
                index = steering.start + offset
                steerings = (*changes[index].steerings, Steering(steering.vectors, offset))
                changes[index] = changes[index]._replace(steerings=steerings)
        if readers := state.readers:
            sources = self._source_nodes(readers.source)
            for index in range(readers.start, readers.start + readers.length):
                changes[index] = changes[index]._replace(readers=Readers(sources[index], readers.heads))
        for carry in state.carries:
            carried = self._source_nodes(carry.source)[-1]
            changes[carry.index] = changes.get(carry.index, _UNCHANGED)._replace(carried=carried)
        return changes

    def _source_nodes(self, state: State) -> list[Node]:
        # Without recursion, since a long log makes a long line of sources.
        waiting = [state]
        while state not in self._sources:
            if missing := [source for source in waiting[-1].sources if source not in self._sources]:
                waiting.append(missing[0])
            else:
                ready = waiting.pop()
                self._sources[ready] = self.add(ready)
        return self._sources[state]

    def _new_node(self, parent: Node | None, token: int, position: int, changes: Changes) -> Node:
        stage = parent.stage if parent else 0
        for source in changes.sources:
            stage = max(stage, source.stage + 1)
        self.size += 1
        if changes.is_fresh:
            self.fresh_tokens += 1
        key_position = _key_position(position, changes.overwrites)
        return Node(parent, token, position, changes, changes.is_fresh, key_position, stage, next(self.serials))


def _key_position(position: int, overwrites: tuple[Overwrite, ...]) -> int | None:
    positions = set()
    for overwrite in overwrites:
        if overwrite.rotate and overwrite.source.key_position is None:
            raise KvspliceError("A span's source holds keys rotated for different positions, so they cannot be moved.")
        if overwrite.part.keys:
            positions.add(position if overwrite.rotate else overwrite.source.key_position)
    if len(positions) > 1:
        return None
    return positions.pop() if positions else position


def needed(targets: Iterable[Node], kept: Container[int] = ()) -> list[Node]:
    """`targets` and all that they depend on, in an order in which they can be computed.

    The nodes whose serial numbers are `kept` have their K/V already, and so need no sources for those.
    """
    seen: set[Node] = set()
    waiting = list(targets)
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        changes = node.changes
        if not node.is_plain and (node.serial not in kept or changes.carried or changes.readers):
            waiting += changes.sources
        if node.parent is not None:
            waiting.append(node.parent)
        if node.whole_pass:
            waiting.append(node.whole_pass[-1])
    return sorted(seen, key=lambda node: (node.stage, node.serial))
