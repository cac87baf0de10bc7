"""Orders a graph's nodes into a job's steps: packed prefills, and the overwrites that they need.

The steps know a token by its node's serial number, until `slots.py` gives it a slot.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from kvsplice.interventions import job
from kvsplice.interventions.compile.graph import Node
from kvsplice.interventions.compile.snapshots import Path, Snapshots, batched
from kvsplice.interventions.states import Held, Part, Vector

_PREFIX_SHARE = 8


@dataclass
class Readouts:
    """What is read as nodes are prefilled."""

    scored: dict[Node, list[tuple[int, int]]] = field(default_factory=dict)
    """For each node whose logits are scored, pairs of a token and its place in the output's scores."""
    distributions: set[Node] = field(default_factory=set)
    """The nodes whose next token's distribution is kept whole."""
    tops: set[Node] = field(default_factory=set)
    """The nodes whose likeliest next token is read."""
    attended: dict[Node, list[tuple[int, list[tuple[int, int]]]]] = field(default_factory=dict)
    """For each node whose attention is read, pairs of a place in the output's tensors and the regions to sum over."""

    @property
    def nodes(self) -> list[Node]:
        return [*self.scored, *self.distributions, *self.tops, *self.attended]

    def of_logits(self, nodes: list[Node]) -> list[job.Readout]:
        """For a pass over `nodes`."""
        return [
            {
                "token": token,
                "name": node.serial,
                "scores": self.scored.get(node, []),
                "wants_top": node in self.tops,
                "keeps_distribution": node in self.distributions,
            }
            for token, node in enumerate(nodes)
            if node in self.scored or node in self.distributions or node in self.tops
        ]

    def of_attention(self, nodes: list[Node]) -> list[job.Attention]:
        """For a pass over `nodes`."""
        return [
            {"token": token, "place": place, "regions": regions}
            for token, node in enumerate(nodes)
            for place, regions in self.attended.get(node, ())
        ]


class Schedule:
    """A job's steps, in order.

    Args:
        pass_columns: the most tokens, cached and new, that one pass may hold, if the model has such a limit.
        snapshots: where the recurrent state is kept, if the model is a hybrid.
        kept: the serial numbers of the nodes that are in the bank already.
    """

    def __init__(self, pass_columns: int | None, snapshots: Snapshots | None, kept: Container[int]) -> None:
        self._kept = kept
        self.steps: list[job.Step] = []
        self._pass_columns = pass_columns
        self._snapshots = snapshots
        self._stored: set[Node] = set()
        if snapshots:
            for node, states in snapshots.given.items():
                self.steps.append({"op": "load_snapshot", "states": states, "snapshots": [node.serial]})

    def prefill(self, nodes: list[Node], readouts: Readouts, pass_tokens: int, causal_tokens: int) -> None:
        """Pack the fresh tokens of `nodes` into passes with no padding. A kept one is left out, unless it is read.

        A pass has at most `pass_tokens`, or `causal_tokens` if it starts one conversation.
        """
        read = set(readouts.nodes)
        fresh = (node for node in nodes if node.is_fresh and (node.serial not in self._kept or node in read))
        for _, group in groupby(fresh, key=lambda node: (node.stage, id(node.whole_pass))):
            stage = list(group)
            for tokens in [stage] if stage[0].whole_pass else _passes(stage, pass_tokens, causal_tokens):
                self._add_pass(tokens, readouts)

    def in_bank(self, nodes: Sequence[Node]) -> list[int]:
        """What a step's `reads` call these nodes. Those that are spliced get their overwrites first."""
        self._splice(nodes)
        return _serials(nodes)

    def snapshots_after(self, nodes: list[Node | None]) -> list[int]:
        """What a step's `starts` call the recurrent state after each node. A hybrid's snapshots are taken first."""
        if not self._snapshots:
            return [job.NO_SLOT] * len(nodes)
        self._take_snapshots(self._snapshots.take(node for node in nodes if node))
        return [_snapshot_name(node) for node in nodes]

    def _add_pass(self, nodes: list[Node], readouts: Readouts) -> None:
        """Add one prefill of `nodes`, or several if they are too many for the model."""
        branches = [(first, length, nodes[first].prefix()) for first, length in _branches(nodes)]
        in_pass = set(nodes)
        cached = list(dict.fromkeys(node for _, _, prefix in branches for node in prefix if node not in in_pass))
        readers, read_instead = _readers(cached)
        reads = cached + read_instead

        too_wide = self._pass_columns and len(reads) + len(nodes) > self._pass_columns and len(nodes) > 1
        paths = None if too_wide else self._recurrent_paths(nodes)
        if paths is None:
            middle = len(nodes) // 2
            self._add_pass(nodes[:middle], readouts)
            self._add_pass(nodes[middle:], readouts)
            return

        columns = {node: column for column, node in enumerate(cached)}
        columns.update((node, column) for column, node in enumerate(nodes, len(reads)))
        replayed = list(dict.fromkeys(node for path in paths for node in path.nodes if node not in in_pass))
        attended = readouts.of_attention(nodes)
        step: job.Prefill = {
            "op": "prefill",
            "ids": [node.token for node in nodes],
            "positions": [node.position for node in nodes],
            "reads": self.in_bank(reads),
            "writes": [job.NO_SLOT if self._is_stored(node) else node.serial for node in nodes],
            "is_causal": len(branches) == 1 and not (readers or attended),
            "branches": [
                {"first": first, "length": length, "prefix": [columns[node] for node in prefix]}
                for first, length, prefix in branches
            ],
            "readouts": readouts.of_logits(nodes),
            "readers": readers,
            "attended": attended,
            "replayed": self.in_bank(replayed),
            "starts": [_snapshot_name(path.start) for path in paths],
            "paths": batched(paths, [*replayed, *nodes]),
        }
        self.steps.append(step)
        self._stored.update(nodes)

    def _recurrent_paths(self, nodes: list[Node]) -> list[Path] | None:
        """A hybrid's paths through a pass, once their snapshots are taken. None if the pass should be split."""
        if not self._snapshots:
            return []
        found = self._snapshots.paths_through(nodes)
        if found is None:
            return None
        to_snapshot, paths = found
        self._take_snapshots(to_snapshot)
        return paths

    def _take_snapshots(self, batches: list[list[Path]]) -> None:
        for paths in batches:
            reads = self.in_bank([node for path in paths for node in path.nodes])
            starts = [_snapshot_name(path.start) for path in paths]
            ends = [path.nodes[-1].serial for path in paths]
            self.steps.append({"op": "take_snapshots", "starts": starts, "reads": reads, "snapshots": ends})

    def _splice(self, nodes: Sequence[Node]) -> None:
        """Add the steps that give these nodes their K/V, unless they are fresh or already have them."""
        # A level at a time and without recursion, since a long chain of edits makes a long line of sources.
        missing: dict[Node, None] = {}
        waiting = list(nodes)
        while waiting := [node for node in waiting if not (node.is_fresh or self._is_stored(node) or node in missing)]:
            missing.update(dict.fromkeys(waiting))
            waiting = [overwrite.source for node in waiting for overwrite in node.changes.overwrites]
        self._stored.update(missing)
        for _, group in groupby(sorted(missing, key=lambda node: node.stage), key=lambda node: node.stage):
            stage = list(group)
            self.steps += [*_loads(stage), *_overwrites(stage), *_steerings(stage)]

    def _is_stored(self, node: Node) -> bool:
        return node.serial in self._kept or node in self._stored


def _passes(nodes: list[Node], pass_tokens: int, causal_tokens: int) -> Iterator[list[Node]]:
    """A stage's nodes, in order. Short branches are packed together, and a long one goes alone, in causal passes."""
    short: list[Node] = []
    for first, length in _branches(nodes):
        branch = nodes[first : first + length]
        if length < pass_tokens:
            short += branch
            continue
        yield from _evenly(short, pass_tokens)
        short = []
        prefix = branch[0].prefix()
        # A short prefix, such as a system prompt, costs less to compute again than a mask would.
        if len(prefix) <= min(length, causal_tokens) // _PREFIX_SHARE and all(node.is_plain for node in prefix):
            yield (prefix + branch)[:causal_tokens]
            branch = branch[causal_tokens - len(prefix) :]
        yield from _evenly(branch, pass_tokens)
    yield from _evenly(short, pass_tokens)


def _evenly(nodes: list[Node], most: int) -> Iterator[list[Node]]:
    if nodes:
        size = math.ceil(len(nodes) / math.ceil(len(nodes) / most))
        yield from (nodes[start : start + size] for start in range(0, len(nodes), size))


def _serials(nodes: Sequence[Node]) -> list[int]:
    return [node.serial for node in nodes]


def _snapshot_name(after: Node | None) -> int:
    return after.serial if after else job.NO_SLOT


def _branches(nodes: list[Node]) -> Iterator[tuple[int, int]]:
    """The first place and the length of each stretch in which every node follows the one before it."""
    starts = [place for place, node in enumerate(nodes) if place == 0 or node.parent is not nodes[place - 1]]
    for first, end in pairwise([*starts, len(nodes)]):
        yield first, end - first


def _readers(cached: list[Node]) -> tuple[list[job.Readers], list[Node]]:
    """Which heads read other nodes than the `cached` ones, and those nodes, whose columns follow."""
    by_heads: dict[job.Ids, job.Readers] = {}
    read_instead: list[Node] = []
    for column, node in enumerate(cached):
        if node.changes.readers:
            heads = node.changes.readers.heads
            readers = by_heads.setdefault(heads, {"heads": heads, "usual": [], "instead": []})
            readers["usual"].append(column)
            # It gets a column of its own, even if it is already among the cached ones.
            readers["instead"].append(len(cached) + len(read_instead))
            read_instead.append(node.changes.readers.source)
    return list(by_heads.values()), read_instead


def _loads(nodes: list[Node]) -> Iterator[job.LoadCache]:
    by_held: dict[Held, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.changes.held:
            by_held[node.changes.held].append(node)
    for held, group in by_held.items():
        layers = [list(tensors) for tensors in held.layers]
        tokens = [node.position for node in group]
        yield {"op": "load_cache", "layers": layers, "tokens": tokens, "writes": _serials(group)}


def _overwrites(nodes: list[Node]) -> Iterator[job.Step]:
    """One step for the nodes that are overwritten alike. A node's overwrites keep their order."""
    groups: dict[tuple[int, Part, bool], list[tuple[Node, Node]]] = defaultdict(list)
    for node in nodes:
        for order, overwrite in enumerate(node.changes.overwrites):
            is_moved = overwrite.rotate and overwrite.source.key_position != node.position
            groups[order, overwrite.part, is_moved].append((overwrite.source, node))

    for (_, part, is_moved), pairs in sorted(groups.items(), key=lambda group: group[0][0]):
        reads = [source.serial for source, _ in pairs]
        writes = [target.serial for _, target in pairs]
        moves = [_move(source, target) for source, target in pairs] if is_moved else []
        if part.is_whole:
            yield {"op": "overwrite", "reads": reads, "writes": writes}
            if moves:
                yield {"op": "rotate_keys", "moves": moves, "writes": writes}
        else:
            yield {
                "op": "overwrite_part",
                "layers": part.layers,
                "heads": part.heads,
                "tensors": part.tensors,
                "share": part.share,
                "moves": moves,
                "reads": reads,
                "writes": writes,
            }


def _move(source: Node, target: Node) -> job.Move:
    assert source.key_position is not None, "the graph refuses to move keys that are rotated for several positions"
    return source.key_position, target.position


def _steerings(nodes: list[Node]) -> Iterator[job.Steering]:
    groups: dict[tuple[int, tuple[Vector, ...]], list[tuple[Node, int]]] = defaultdict(list)
    for node in nodes:
        for order, steering in enumerate(node.changes.steerings):
            groups[order, steering.vectors].append((node, steering.offset))
    for (_, vectors), steered in groups.items():
        offsets = [offset for _, offset in steered]
        added: list[job.Vector] = [
            {"layer": vector.layer, "tensor": vector.tensor_name, "numbers": vector.at(offsets).tolist()}
            for vector in vectors
        ]
        yield {"op": "steer", "vectors": added, "writes": [node.serial for node, _ in steered]}
