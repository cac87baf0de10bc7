"""Decides where a hybrid's recurrent state is kept, and what its recurrent layers go over in each pass.

A recurrent layer ignores masks, so it cannot take a packed pass. It takes each path through the pass as a row of its
own, from a snapshot of its state. The bank holds every token's input to it, so a snapshot can be taken anywhere, and a
short stretch can simply be replayed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kvsplice.interventions import job
from kvsplice.interventions.compile.graph import Node

# The most paths in one batch, since each needs a state, and the scan's working memory.
_ROWS_TOGETHER = 16
# The most tokens that one step replays on its way to a snapshot.
_LONGEST_REPLAY = 512
# A batch's longest path may be this many times its shortest, and this many tokens more.
_MOST_PADDING, _FREE_PADDING = 1.25, 8


class Path(NamedTuple):
    """Tokens in a row. They go on from the snapshot after the node `start`, or else from nothing."""

    start: Node | None
    nodes: list[Node]


class Snapshots:
    """The snapshots of one job. Each is known by the node after which it is taken.

    Args:
        nodes: the job's, in an order in which they can be computed.
        worth: a snapshot costs a pass of its own, so it is taken only where it saves replaying this many tokens.
    """

    def __init__(self, nodes: list[Node], worth: int) -> None:
        self._worth = worth
        self.given = {
            node: node.changes.held.recurrent for node in nodes if node.changes.held and node.changes.held.recurrent
        }
        self._taken = set(self.given)
        self._junctions = _junctions(nodes, worth)

    def take(self, ends: Iterable[Node]) -> list[list[Path]]:
        """Batches of equally long paths, after which each of `ends` has a snapshot, as has each junction on the way."""
        batches = []
        waiting = list(ends)
        while waiting := [end for end in waiting if end not in self._taken]:
            by_length: dict[int, dict[Node, Path]] = defaultdict(dict)
            for end in waiting:
                path = self._up_to_a_junction(self._path_to(end))
                by_length[len(path.nodes)][path.nodes[-1]] = path
            for by_end in by_length.values():
                paths = list(by_end.values())
                batches += [paths[first : first + _ROWS_TOGETHER] for first in range(0, len(paths), _ROWS_TOGETHER)]
                self._taken.update(by_end)
        return batches

    def paths_through(self, nodes: list[Node]) -> tuple[list[list[Path]], list[Path]] | None:
        """What `take` gives for the snapshots that a pass needs, and then paths that cover the pass, shortest first.

        It is None if those paths would overlap so far that the pass is better split.
        """
        in_pass = set(nodes)
        leaves: list[Node] = []
        covered: set[Node] = set()
        tokens_on_paths = 0
        # By the last node before the pass: how many tokens lead up to it, and how many paths go on from it.
        replay_lengths: dict[Node, int] = {}
        path_counts: Counter[Node] = Counter()
        for leaf in reversed(nodes):
            if leaf in covered:
                continue
            path = self._path_to(leaf).nodes
            replayed = next(index for index, node in enumerate(path) if node in in_pass)
            leaves.append(leaf)
            covered.update(path[replayed:])
            tokens_on_paths += len(path) - replayed
            if replayed:
                replay_lengths[path[replayed - 1]] = replayed
                path_counts[path[replayed - 1]] += 1

        repeated_tokens = tokens_on_paths - len(covered)
        if repeated_tokens > max(2 * len(nodes), 8 * self._worth):
            return None
        # A lone path gains a little too, since a long replay pads the others in its batch.
        savings = {node: length * max(path_counts[node] - 1, 0.25) for node, length in replay_lengths.items()}
        batches = self.take(node for node, saving in savings.items() if saving > self._worth)
        return batches, sorted(map(self._path_to, leaves), key=lambda path: len(path.nodes))

    def _path_to(self, end: Node) -> Path:
        """From the nearest snapshot before it."""
        nodes = []
        node: Node | None = end
        while node is not None and node not in self._taken:
            nodes.append(node)
            node = node.follows
        return Path(node, nodes[::-1])

    def _up_to_a_junction(self, path: Path) -> Path:
        for length, node in enumerate(path.nodes, 1):
            if node in self._junctions:
                return Path(path.start, path.nodes[:length])
        return path


def _junctions(nodes: list[Node], worth: int) -> set[Node]:
    """The nodes at which a replay pauses for a snapshot: where paths part after `worth` tokens, or one grows long."""
    followers = Counter(node.follows for node in nodes)
    since_junction: dict[Node | None, int] = {}
    junctions = set()
    for node in nodes:
        since_junction[node] = since_junction.get(node.follows, 0) + 1
        if since_junction[node] >= (worth if followers[node] > 1 else _LONGEST_REPLAY):
            junctions.add(node)
            since_junction[node] = 0
    return junctions


def batched(paths: list[Path], tokens: list[Node]) -> list[list[job.Path]]:
    """Batches of similar length, from `paths` that are sorted by it. Their nodes are numbered as in `tokens`."""
    if not paths:
        return []
    numbers = {node: number for number, node in enumerate(tokens)}
    batches: list[list[job.Path]] = []
    longest_allowed = 0.0
    for index, path in enumerate(paths):
        if len(path.nodes) > longest_allowed or len(batches[-1]) == _ROWS_TOGETHER:
            batches.append([])
            longest_allowed = _MOST_PADDING * len(path.nodes) + _FREE_PADDING
        batches[-1].append({"start": index, "tokens": [numbers[node] for node in path.nodes]})
    return batches
