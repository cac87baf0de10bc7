"""A prefix tree over states, so that a token in a given context is computed once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import WHOLE, Held, Part, State, Steering


class Write(NamedTuple):
    source: Node
    part: Part
    rotate: bool


class Addition(NamedTuple):
    """A steering, and which of its tokens the node is."""

    steering: Steering
    offset: int


class StandIn(NamedTuple):
    """The query `heads` read `node` in another's place."""

    node: Node
    heads: tuple[int, ...]


class Changes(NamedTuple):
    """What is done to a token in place of encoding it. It is part of a node's identity, so no other state sees it."""

    writes: tuple[Write, ...] = ()
    additions: tuple[Addition, ...] = ()
    stand_in: StandIn | None = None
    held: Held | None = None
    carried: Node | None = None


@dataclass(eq=False, slots=True)
class Node:
    """One token in one context. With `writes`, its K/V are copied rather than encoded, and with `held` given.

    `key_position` is the position that its keys are rotated for, or None if its layers or heads differ
    in that. Nodes of one `stage` depend only on each other through attention, and on earlier stages
    through writes.
    """

    parent: Node | None
    token: int
    position: int
    key_position: int | None
    writes: tuple[Write, ...]
    additions: tuple[Addition, ...]
    stand_in: StandIn | None
    held: Held | None
    carried: Node | None
    stage: int
    serial: int

    @property
    def is_encoded(self) -> bool:
        return not (self.writes or self.held)

    @property
    def follows(self) -> Node | None:
        """The token whose recurrent state this one meets."""
        return self.carried or self.parent

    def context(self) -> list[Node]:
        """The nodes before this one, in order."""
        nodes = []
        node = self.parent
        while node is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Node | None, int, int, Changes], Node] = {}
        self._sources: dict[State, list[Node]] = {}
        self._starts: dict[State, list[Node]] = {}
        self.encoded_tokens = 0

    def add(self, state: State) -> list[Node]:
        """The node of each token of `state`."""
        # Many queries put other tokens on top of the same spliced start, which is walked only once.
        ends = [*(span.start + span.length for span in state.spans), *(carry.index + 1 for carry in state.carries)]
        end = len(state.ids) if state.held else max(ends, default=0)
        start = replace(state, ids=state.ids[:end])
        if start not in self._starts:
            self._starts[start] = self._extended([], start, self._changes(start))
        return self._extended(self._starts[start], state, {})

    def _extended(self, start: list[Node], state: State, changes: dict[int, Changes]) -> list[Node]:
        nodes = list(start)
        parent = nodes[-1] if nodes else None
        for index, token in enumerate(state.ids[len(start) :], len(start)):
            parent = self._node(parent, token, state.first_position + index, changes.get(index, _UNCHANGED))
            nodes.append(parent)
        return nodes

    def _changes(self, state: State) -> dict[int, Changes]:
        changes = dict.fromkeys(range(len(state.ids)), Changes(held=state.held)) if state.held else {}
        for span in state.spans:
            for index, source in zip(span.indices, self._source(span.source)[span.source_start :], strict=False):
                beneath = () if span.part == WHOLE else changes[index].writes
                changes[index] = Changes((*beneath, Write(source, span.part, span.rotate)))
        for steering in state.steering:
            for offset in range(steering.length):
                earlier = changes[steering.start + offset]
                additions = (*earlier.additions, Addition(steering, offset))
                changes[steering.start + offset] = earlier._replace(additions=additions)
        if readers := state.readers:
            others = self._source(readers.source)
            for index in range(readers.start, readers.start + readers.length):
                changes[index] = changes[index]._replace(stand_in=StandIn(others[index], readers.heads))
        for carry in state.carries:
            own = changes.get(carry.index, _UNCHANGED)
            changes[carry.index] = own._replace(carried=self._source(carry.source)[-1])
        return changes

    def _source(self, state: State) -> list[Node]:
        # Without recursion, since a long log makes a long line of sources.
        waiting = [state]
        while state not in self._sources:
            if missing := [source for source in waiting[-1].sources if source not in self._sources]:
                waiting.append(missing[0])
            else:
                ready = waiting.pop()
                self._sources[ready] = self.add(ready)
        return self._sources[state]

    def _node(self, parent: Node | None, token: int, position: int, changes: Changes) -> Node:
        key = (parent, token, position, changes)
        node = self._nodes.get(key)
        if node is None:
            stage = max([parent.stage if parent else 0, *(source.stage + 1 for source in _sources(changes))])
            key_position = _key_position(position, changes.writes)
            node = self._nodes[key] = Node(parent, token, position, key_position, *changes, stage, len(self._nodes))
            self.encoded_tokens += node.is_encoded
        return node


_UNCHANGED = Changes()


def _sources(changed: Changes | Node) -> list[Node]:
    others = (changed.stand_in.node if changed.stand_in else None, changed.carried)
    return [*(write.source for write in changed.writes), *filter(None, others)]


def _key_position(position: int, writes: tuple[Write, ...]) -> int | None:
    if any(write.rotate and write.source.key_position is None for write in writes):
        raise KvspliceError("A span's source holds keys rotated for different positions, so they cannot be moved.")
    positions = {position if write.rotate else write.source.key_position for write in writes if write.part.keys}
    return None if len(positions) > 1 else next(iter(positions), position)


def needed(targets: list[Node]) -> list[Node]:
    """`targets` and all that they depend on, in an order in which they can be computed."""
    seen: set[Node] = set()
    pending = list(targets)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(_sources(node))
            if node.parent is not None:
                pending.append(node.parent)
    return sorted(seen, key=lambda node: (node.stage, node.serial))
