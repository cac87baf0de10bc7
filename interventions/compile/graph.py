"""A prefix tree over states, so that a token in a given context is computed once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import WHOLE, Part, State


class Write(NamedTuple):
    source: Node
    part: Part
    rotate: bool


@dataclass(eq=False, slots=True)
class Node:
    """One token in one context. With `writes`, its K/V are copied rather than encoded.

    `key_position` is the position that its keys are rotated for, or None if its layers or heads differ
    in that. Nodes of one `stage` depend only on each other through attention, and on earlier stages
    through writes.
    """

    parent: Node | None
    token: int
    position: int
    key_position: int | None
    writes: tuple[Write, ...]
    stage: int
    serial: int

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
        self._nodes: dict[tuple[Node | None, int, int, tuple[Write, ...]], Node] = {}
        self._sources: dict[State, list[Node]] = {}
        self.encoded_tokens = 0

    def add(self, state: State) -> list[Node]:
        """The node of each token of `state`."""
        writes: dict[int, tuple[Write, ...]] = {}
        for span in state.spans:
            if span.source not in self._sources:
                self._sources[span.source] = self.add(span.source)
            sources = self._sources[span.source][span.source_start : span.source_start + span.length]
            for index, source in zip(span.indices, sources, strict=True):
                beneath = () if span.part == WHOLE else writes[index]
                writes[index] = (*beneath, Write(source, span.part, span.rotate))
        nodes: list[Node] = []
        parent = None
        for index, token in enumerate(state.ids):
            parent = self._node(parent, token, state.first_position + index, writes.get(index, ()))
            nodes.append(parent)
        return nodes

    def _node(self, parent: Node | None, token: int, position: int, writes: tuple[Write, ...]) -> Node:
        key = (parent, token, position, writes)
        node = self._nodes.get(key)
        if node is None:
            stage = max([parent.stage if parent else 0, *(write.source.stage + 1 for write in writes)])
            node = Node(parent, token, position, _key_position(position, writes), writes, stage, len(self._nodes))
            self._nodes[key] = node
            self.encoded_tokens += not writes
        return node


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
            pending.extend(write.source for write in node.writes)
            if node.parent is not None:
                pending.append(node.parent)
    return sorted(seen, key=lambda node: (node.stage, node.serial))
