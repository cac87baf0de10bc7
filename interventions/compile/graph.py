"""A prefix tree over states, so that a token in a given context is computed once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain, count, groupby
from typing import NamedTuple

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import WHOLE, Held, Ids, Part, State, Steering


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

    @property
    def leaves_fresh(self) -> bool:
        return not (self.writes or self.held)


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
    whole_pass: list[Node] | None = None
    """In an unpacked graph, the fresh tokens that go through the model with it."""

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
    """The nodes of some states.

    If it is `unpacked`, each stretch of a state's fresh tokens is a pass of its own, as in plain transformers, and
    two states share a stretch only whole.
    """

    def __init__(self, *, unpacked: bool = False) -> None:
        self._unpacked = unpacked
        self._passes: dict[tuple[Node | None, int, Ids, tuple[Changes, ...]], list[Node]] = {}
        self._nodes: dict[tuple[Node | None, int, int, Changes], Node] = {}
        self._sources: dict[State, list[Node]] = {}
        self._starts: dict[State, list[Node]] = {}
        self._serials = count()
        self.encoded_tokens = 0

    def add(self, state: State, decoded: Ids = ()) -> list[Node]:
        """The node of each token of `state`, and of those that are `decoded` after it, one at a time."""
        if self._unpacked:
            return self._add_unpacked(state, decoded)
        state = state.then(decoded) if decoded else state
        # Many queries put other tokens on top of the same spliced start, which is walked only once.
        ends = [*(span.start + span.length for span in state.spans), *(carry.index + 1 for carry in state.carries)]
        end = len(state.ids) if state.held else max(ends, default=0)
        start = replace(state, ids=state.ids[:end])
        if start not in self._starts:
            self._starts[start] = self._extended([], start, self._changes(start))
        return self._extended(self._starts[start], state, {})

    def _add_unpacked(self, state: State, decoded: Ids) -> list[Node]:
        changes, ids = self._changes(state), state.ids + decoded
        by_index = [changes.get(index, _UNCHANGED) for index in range(len(ids))]
        stretches = groupby(range(len(state.ids)), lambda index: by_index[index].leaves_fresh)
        single_steps = ([index] for index in range(len(state.ids), len(ids)))
        nodes: list[Node] = []
        for indices in chain((list(stretch) for _, stretch in stretches), single_steps):
            stretch = slice(indices[0], indices[-1] + 1)
            parent, position = nodes[-1] if nodes else None, state.first_position + stretch.start
            nodes += self._stretch(parent, position, ids[stretch], tuple(by_index[stretch]))
        return nodes

    def _stretch(self, parent: Node | None, position: int, ids: Ids, changes: tuple[Changes, ...]) -> list[Node]:
        """Tokens in a row that are all fresh, or else all spliced."""
        key = (parent, position, ids, changes)
        if key not in self._passes:
            nodes = self._passes[key] = []
            for offset, (token, change) in enumerate(zip(ids, changes, strict=True)):
                parent = self._new_node(parent, token, position + offset, change)
                parent.whole_pass = nodes if parent.is_encoded else None
                nodes.append(parent)
        return self._passes[key]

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
            node = self._nodes[key] = self._new_node(parent, token, position, changes)
        return node

    def _new_node(self, parent: Node | None, token: int, position: int, changes: Changes) -> Node:
        stage = max([parent.stage if parent else 0, *(source.stage + 1 for source in _sources(changes))])
        key_position = _key_position(position, changes.writes)
        node = Node(parent, token, position, key_position, *changes, stage, next(self._serials))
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
            if node.whole_pass:
                pending.append(node.whole_pass[-1])
    return sorted(seen, key=lambda node: (node.stage, node.serial))
