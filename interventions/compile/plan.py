"""Compiles queries into one job of plain values, and reads the job's output back as answers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from kvsplice.interventions.compile.graph import Graph, Node, needed
from kvsplice.interventions.compile.schedule import (
    Copy,
    Decoding,
    Distance,
    Fetch,
    Loading,
    Readouts,
    Regions,
    Schedule,
    Steer,
)
from kvsplice.interventions.compile.snapshots import Reciting, Snapshot, Snapshots
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.job import Decoded, DecodeRow, Job, Output
from kvsplice.interventions.limits import Limits
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.queries import (
    Attention,
    CacheDistance,
    CacheRead,
    Divergence,
    Generate,
    Generation,
    Query,
    RecurrentRead,
    Score,
    TopTokens,
)
from kvsplice.interventions.states import Ids, State

_NOT_FINITE = "The model produced NaN or infinite values; try --dtype float32."


class Plan:
    """Queries on their way to one job.

    If it is `unpacked`, the model gets the passes that plain transformers would give it: each stretch of fresh tokens
    whole and alone, and then one token at a time.
    """

    def __init__(self, architecture: Architecture, queries: Iterable[Query] = (), *, unpacked: bool = False) -> None:
        self._unpacked = unpacked
        self.architecture = architecture
        self.queries: list[Query] = []
        self._graph = Graph(unpacked=unpacked)
        self._readers: list[Callable[[Output], Any]] = []
        self._scores: dict[tuple[Node, int], int] = {}
        self._tops: set[Node] = set()
        self._divergences: list[tuple[Node, Node]] = []
        self._decodes: list[tuple[Node, Generate]] = []
        self._distances: list[tuple[list[Node], list[Node]]] = []
        self._reads: list[Fetch] = []
        self._recited: list[tuple[Node, int]] = []
        self._attended: dict[Node, list[tuple[int, Regions]]] = defaultdict(list)
        self._tensors = 0
        self.decode_tokens = 0
        self.extend(queries)

    @property
    def encoded_tokens(self) -> int:
        return self._graph.encoded_tokens

    @property
    def cost(self) -> int:
        """Tokens to compute, supposing that a generation ends half-way to its cap."""
        return self.encoded_tokens + self.decode_tokens // 2

    @property
    def decode_lengths(self) -> list[int]:
        """The most tokens that each decoded row may come to hold."""
        return [len(query.state.ids) + len(query.written) + _steps(query) for _, query in self._decodes]

    def extend(self, queries: Iterable[Query]) -> None:
        for query in queries:
            self.queries.append(query)
            self._readers.append(self._add(query))

    def answers(self, output: Output) -> list[Any]:
        _require_finite(output)
        return [read(output) for read in self._readers]

    def early_answers(self, output: Output, rows: list[int]) -> list[tuple[Query, Any]]:
        """The queries that a `Report` with these arguments answers."""
        _require_finite(output)
        if rows:
            return [(self._decodes[row][1], _generation(output["generations"][row])) for row in rows]
        pairs = zip(self.queries, self._readers, strict=True)
        return [(query, read(output)) for query, read in pairs if not isinstance(query, Generate)]

    def _add(self, query: Query) -> Callable[[Output], Any]:
        match query:
            case Score():
                cells = [self._score(query.state, continuation) for continuation in query.continuations]
                return lambda output: tuple(sum(output["scores"][i] for i in row) for row in cells)
            case Generate():
                self._admit_generation(query)
                index = len(self._decodes)
                last = self._nodes(query.state, query.written, room=_steps(query))[-1]
                self._decodes.append((_readable(last), query))
                self.decode_tokens += _steps(query)
                return lambda output: _generation(output["generations"][index])
            case TopTokens():
                nodes = self._nodes(query.state, query.ids)[len(query.state.ids) - 1 :]
                self._tops.update(map(_readable, nodes))
                return lambda output: tuple(output["top_tokens"][node.serial] for node in nodes)
            case Divergence():
                index = len(self._divergences)
                self._divergences.append((self._last(query.state), self._last(query.reference)))
                return lambda output: output["divergences"][index]
            case CacheDistance():
                if not query.indices:
                    raise KvspliceError("A cache distance needs at least one token.")
                index = len(self._distances)
                ours, theirs = (self._nodes(state) for state in (query.state, query.reference))
                self._distances.append(([ours[i] for i in query.indices], [theirs[i] for i in query.indices]))
                return lambda output: tuple(output["distances"][index])
            case CacheRead():
                return self._add_read(query)
            case RecurrentRead():
                self._recited.append((self._nodes(query.state)[query.length - 1], place := self._tensors))
                self._tensors += 1
                return lambda output: output["tensors"][place]
            case Attention():
                return self._add_attention(query)

    def _add_read(self, query: CacheRead) -> Callable[[Output], Any]:
        if not query.indices:
            raise KvspliceError("Reading the cache needs at least one token.")
        self.architecture.admit_layers(query.layers)
        nodes, place = self._nodes(query.state), self._tensors
        self._reads.append(Fetch([nodes[index] for index in query.indices], query.layers, place))
        self._tensors += 1
        return lambda output: [tuple(map(_finite, pair)) for pair in output["tensors"][place]]

    def _add_attention(self, query: Attention) -> Callable[[Output], Any]:
        import torch

        nodes, first = self._nodes(query.state), self._tensors
        for index in query.indices:
            regions = [(region.start, region.stop) for region in query.regions]
            self._attended[_readable(nodes[index])].append((self._tensors, regions))
            self._tensors += 1
        return lambda output: _finite(torch.stack(output["tensors"][first : first + len(query.indices)]))

    def _admit_generation(self, query: Generate) -> None:
        if query.max_tokens < 1:
            raise KvspliceError("A generation needs a cap of at least one token.")
        if query.state.readers:
            raise KvspliceError("A state whose heads read different caches can be scored, but not continued.")
        if query.draft:
            self.architecture.admit_tokens(query.draft, "A draft")
        if closing := query.closing:
            for ids in (closing.natural, closing.forced, closing.candidates):
                self.architecture.admit_tokens(ids, "Each part of a closing")

    def _nodes(self, state: State, decoded: Ids = (), room: int = 0) -> list[Node]:
        self.architecture.admit(state, len(decoded) + room)
        if decoded:
            self.architecture.admit_tokens(decoded, "A continuation")
        return self._graph.add(state, decoded)

    def _last(self, state: State) -> Node:
        return _readable(self._nodes(state)[-1])

    def _score(self, state: State, continuation: tuple[int, ...]) -> list[int]:
        self.architecture.admit_tokens(state.ids, "A state")
        self.architecture.admit_tokens(continuation, "A continuation")
        nodes = self._nodes(state, continuation[:-1])[len(state.ids) - 1 :]
        pairs = zip(nodes, continuation, strict=False)
        return [self._scores.setdefault((_readable(node), token), len(self._scores)) for node, token in pairs]

    def job(self, limits: Limits) -> Job:
        tokens_at = defaultdict(list)
        for (node, token), index in self._scores.items():
            tokens_at[node].append((token, index))
        compared = [node for pair in self._divergences for node in pair]
        if self._unpacked:
            compared += [node for node, _ in self._decodes]
        drafts = [self._draft(query, limits) for _, query in self._decodes]
        tops = {*self._tops, *(node for (node, _), own in zip(self._decodes, drafts, strict=True) if own)}
        targets = [*tokens_at, *compared, *tops, *(node.parent for node, _ in self._decodes if node.parent)]
        targets += [node for pair in self._distances for side in pair for node in side]
        targets += [*self._attended, *(node for reading in self._reads for node in reading.reads)]
        targets += [*(node for node, _ in self._recited), *(node.carried for node, _ in self._decodes if node.carried)]

        model, nodes = self.architecture, needed(targets)
        # Plain transformers has logits for a pass's last token, and a hook may look for them.
        tops.update(node.whole_pass[-1] for node in nodes if node.whole_pass)
        snapshots = Snapshots(nodes, limits.snapshot_worth) if model.mixers else None
        schedule = Schedule(model.pass_columns, model.has_one_kv_head, snapshots)
        schedule.encode(nodes, limits.pass_tokens, Readouts(tokens_at, set(compared), tops, self._attended))
        schedule.snapshots_at([node for node, _ in self._recited])
        for node, place in self._recited:
            schedule.append(Reciting([Snapshot(node)], place))
        for reading in self._reads:
            schedule.append(reading)
        for ours, theirs in self._distances:
            schedule.append(Distance(ours + theirs))
        starts = schedule.snapshots_at([node if self._unpacked else node.follows for node, _ in self._decodes])
        schedule.end_with([self._decoding(batch, starts, drafts, limits) for batch in self._decode_batches(limits)])
        slots, snapshot_count, steps = schedule.allocate()
        copies = [step for step in schedule.steps if isinstance(step, Copy)]
        moves = any(copy.moves for copy in copies)
        by_head = self._reads or any(isinstance(step, Steer | Loading) for step in schedule.steps)
        needs_layout = moves or by_head or any(copy.part.divides_a_layer for copy in copies)
        return {
            "slots": slots,
            "snapshots": snapshot_count,
            "mixers": model.mixers,
            "steps": steps,
            "scores": len(self._scores),
            "generations": len(self._decodes),
            "tensors": self._tensors,
            "query_heads": self.architecture.heads,
            "reads_attention": bool(self._attended),
            "divergences": [(ours.serial, theirs.serial) for ours, theirs in self._divergences],
            "masking": self.architecture.masking,
            "turnings": self.architecture.turnings() if moves else [],
            "cache_shapes": [layer.shape for layer in model.cache if layer.heads] if needs_layout else [],
        }

    def _decode_batches(self, limits: Limits) -> list[list[int]]:
        """Even batches of rows that may take equally many steps, as large as the limits allow."""
        by_steps = defaultdict(list)
        for index, (_, query) in enumerate(self._decodes):
            by_steps[_steps(query)].append(index)
        batches, lengths = [], self.decode_lengths
        for indices in by_steps.values():
            longest = max(lengths[index] for index in indices)
            count = math.ceil(len(indices) / limits.rows_that_fit(self.architecture, longest))
            size = math.ceil(len(indices) / count)
            batches += [indices[start : start + size] for start in range(0, len(indices), size)]
        return batches

    def _draft(self, query: Generate, limits: Limits) -> Ids:
        """What is tried of it. A recurrent state cannot go back to where a draft failed, and a server has its own."""
        if query.closing or query.sampler or limits.timed or self.architecture.mixers or self.architecture.pass_columns:
            return ()
        if self._unpacked:
            return ()
        draft = query.draft[: min(query.max_tokens - 1, limits.pass_tokens)]
        return draft if len(draft) > 1 else ()

    def _decoding(self, batch: list[int], starts: list[Snapshot | None], drafts: list[Ids], limits: Limits) -> Decoding:
        reads, rows = [], []
        for index in batch:
            node = self._decodes[index][0]
            context = [*node.context(), node] if self._unpacked else node.context()
            reads += [*context, node] if drafts[index] else context
            rows.append(self._decode_row(index, len(context), drafts[index]))
        return Decoding(reads, rows, [starts[index] for index in batch], limits.pass_tokens)

    def _decode_row(self, index: int, context: int, draft: Ids) -> DecodeRow:
        node, query = self._decodes[index]
        closing, sampler = query.closing, query.sampler
        return {
            "index": index,
            "context": context,
            "snapshot": -1,
            "token": node.token,
            "position": node.position + 1 if self._unpacked else node.position,
            "max_tokens": query.max_tokens,
            "max_steps": _steps(query),
            "stops": query.stops,
            "closing": (closing.natural, closing.forced, closing.candidates, closing.only_after) if closing else None,
            "sampling": (sampler.temperature, sampler.step_seeds(query.max_tokens)) if sampler else None,
            "draft": draft,
            "first": node.serial,
            "prefilled": self._unpacked,
        }


def _steps(query: Generate) -> int:
    closing = query.closing
    return query.max_tokens + (max(len(closing.natural), len(closing.forced)) + 1 if closing else 0)


def _readable(node: Node) -> Node:
    if not node.is_encoded:
        raise KvspliceError("A state must end in a fresh token: a spliced one has no logits.")
    return node


def _require_finite(output: Output) -> None:
    numbers = [*output["scores"], *output["divergences"], *chain(*output["distances"])]
    numbers += chain(*(row["log_probs"] for row in output["generations"]))
    if not all(map(math.isfinite, numbers)) or not output["finite"]:
        raise KvspliceError(_NOT_FINITE)


def _finite(tensor: Any) -> Any:
    if not tensor.isfinite().all():
        raise KvspliceError(_NOT_FINITE)
    return tensor


def _generation(row: Decoded) -> Generation:
    return Generation(tuple(row["ids"]), row["truncated"], tuple(row["log_probs"]))
