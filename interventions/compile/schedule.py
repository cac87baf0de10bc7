"""Orders a graph's nodes into the steps that `splice.py` runs, and gives each a slot in the K/V bank."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kvsplice.interventions.compile.graph import Node

Step = dict[str, Any]


class Schedule:
    """Steps name nodes under `reads` (K/V taken from the bank) and `writes` (K/V put there)."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._spliced: set[Node] = set()

    def encode(self, nodes: list[Node], pass_tokens: int) -> None:
        """Pack the fresh tokens of `nodes` into passes of even size, with no padding."""
        fresh = (node for node in nodes if not node.writes)
        for _, group in itertools.groupby(fresh, key=lambda node: node.stage):
            stage = list(group)
            size = math.ceil(len(stage) / math.ceil(len(stage) / pass_tokens))
            for start in range(0, len(stage), size):
                self._encode_pass(stage[start : start + size])

    def append(self, step: Step) -> None:
        """Add `step`, after the overwrites that it needs."""
        self._splice(step["reads"])
        self.steps.append(step)

    def _encode_pass(self, nodes: list[Node]) -> None:
        runs = [(first, length, nodes[first].context()) for first, length in _unbranched_runs(nodes)]
        inside = set(nodes)
        past = list(dict.fromkeys(node for _, _, context in runs for node in context if node not in inside))
        column = {node: index for index, node in enumerate(past + nodes)}
        self.append(
            {
                "op": "encode",
                "ids": [node.token for node in nodes],
                "positions": [node.position for node in nodes],
                "runs": [(first, length, [column[n] for n in context]) for first, length, context in runs],
                "reads": past,
                "writes": nodes,
            }
        )

    def _splice(self, nodes: list[Node]) -> None:
        missing = [node for node in dict.fromkeys(nodes) if node.writes and node not in self._spliced]
        if not missing:
            return
        self._splice([write.source for node in missing for write in node.writes])
        groups = defaultdict(list)
        for node in missing:
            if node in self._spliced:
                continue
            for order, write in enumerate(node.writes):
                moved = write.rotate and write.source.key_position != node.position
                groups[order, write.part, moved].append((node, write.source))
        self._spliced.update(missing)
        for (_, part, moved), pairs in sorted(groups.items(), key=lambda group: group[0][0]):
            self.steps.append(
                {
                    "op": "overwrite",
                    "layers": part.layers,
                    "heads": part.heads,
                    "keys": part.keys,
                    "values": part.values,
                    "moves": [(source.key_position, node.position) for node, source in pairs] if moved else None,
                    "reads": [source for _, source in pairs],
                    "writes": [node for node, _ in pairs],
                }
            )

    def allocate(self) -> int:
        """Replace nodes by bank slots, reusing a slot after its last read. Returns the bank's size.

        A token whose K/V no later step reads is not stored: `kept` lists the rows that are.
        """
        last_read = {node: index for index, step in enumerate(self.steps) for node in step["reads"]}
        slots: dict[Node, int] = {}
        free: list[int] = []
        size = 0
        for index, step in enumerate(self.steps):
            reads, writes = step["reads"], step.get("writes", [])
            step["kept"] = [row for row, node in enumerate(writes) if node in last_read]
            for node in writes:
                if node in last_read and node not in slots:
                    slots[node] = free.pop() if free else size
                    size = max(size, slots[node] + 1)
            step["reads"] = [slots[node] for node in reads]
            step["writes"] = [slots[writes[row]] for row in step["kept"]]
            free.extend(slots.pop(node) for node in dict.fromkeys(reads) if last_read[node] == index)
        return size


def _unbranched_runs(nodes: list[Node]) -> Iterator[tuple[int, int]]:
    starts = [row for row, node in enumerate(nodes) if row == 0 or node.parent is not nodes[row - 1]]
    for first, end in itertools.pairwise([*starts, len(nodes)]):
        yield first, end - first
