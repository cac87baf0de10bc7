"""Compiles queries into one job of plain values, and reads the job's output back as answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from kvsplice.interventions import job
from kvsplice.interventions.compile.generations import PlannedGeneration, decoding_steps
from kvsplice.interventions.compile.graph import Graph, Node, needed
from kvsplice.interventions.compile.kept import KeptTokens
from kvsplice.interventions.compile.schedule import Readouts, Schedule
from kvsplice.interventions.compile.slots import assign_kept_slots, assign_slots, assign_snapshots
from kvsplice.interventions.compile.snapshots import Snapshots
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.job import Job, Output, Step
from kvsplice.interventions.limits import Limits
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.queries import (
    Attention,
    CacheDistance,
    CacheRead,
    Distribution,
    Divergence,
    Generate,
    Generation,
    Query,
    Score,
    SnapshotRead,
    TopTokens,
)
from kvsplice.interventions.states import Ids, State

Reader = Callable[[Output], Any]
"""Takes one query's answer from a job's output."""

_NOT_FINITE = "The model produced NaN or infinite values; try --dtype float32."


class Plan:
    """Queries on their way to one job.

    If it is `unpacked`, the model gets the passes that plain transformers would give it: each stretch of fresh tokens
    whole and alone, and then one token at a time. With `kept`, it builds on what earlier jobs have left in the bank,
    and leaves its own tokens there.
    """

    def __init__(
        self,
        architecture: Architecture,
        queries: Iterable[Query] = (),
        *,
        unpacked: bool = False,
        kept: KeptTokens | None = None,
    ) -> None:
        self.architecture = architecture
        self.queries: list[Query] = []
        self._unpacked = unpacked
        self.kept = kept
        self._graph = kept.graph if kept else Graph(unpacked=unpacked)
        self._earlier_tokens = self._graph.fresh_tokens
        self._added_slots: dict[int, int] = {}
        self._readers: list[Reader] = []
        self._readouts = Readouts()
        self._score_places: dict[tuple[Node, int], int] = {}
        self._tensor_count = 0
        self._generations: list[PlannedGeneration] = []
        self._divergences: list[tuple[Node, Node]] = []
        self._cache_distances: list[list[Node]] = []
        # By place in the output's tensors.
        self._cache_reads: dict[int, tuple[list[Node], Ids]] = {}
        self._snapshot_reads: dict[int, Node] = {}
        self._distribution_reads: dict[int, Node] = {}
        self._decoding_steps = 0
        self.extend(queries)

    @property
    def encoded_tokens(self) -> int:
        return self._graph.fresh_tokens - self._earlier_tokens

    @property
    def cost(self) -> int:
        """Tokens to compute, supposing that a generation ends half-way to its cap."""
        return self.encoded_tokens + self._decoding_steps // 2

    @property
    def decode_lengths(self) -> list[int]:
        """The most tokens that each decoded row may come to hold."""
        return [generation.longest for generation in self._generations]

    def extend(self, queries: Iterable[Query]) -> None:
        for query in queries:
            self.queries.append(query)
            self._readers.append(self._add(query))

    def job(self, limits: Limits) -> Job:
        """The job that answers all the queries so far, in passes and batches within `limits`."""
        model = self.architecture
        steps = self._steps(limits)
        moves_keys = any(step.get("moves") for step in steps)
        depends_on_shapes = moves_keys or any(map(_depends_on_shapes, steps))
        if self.kept:
            slots, self._added_slots = assign_kept_slots(steps, self.kept.slots)
            slots = self.kept.size_for(slots, limits.kept_slots(model))
        else:
            slots = assign_slots(steps)
        return {
            "steps": steps,
            "slots": slots,
            "kept_bank": self.kept.bank if self.kept else None,
            "snapshots": assign_snapshots(steps),
            "scores": len(self._score_places),
            "generations": len(self._generations),
            "tensors": self._tensor_count,
            "divergences": [(node.serial, reference.serial) for node, reference in self._divergences],
            "mixers": model.mixers,
            "masking": model.masking,
            "query_heads": model.heads,
            # A hook would see the padding, so a hooked model is given eager attention instead.
            "pads_passes": model.has_one_kv_head and not self._unpacked,
            "reads_attention": bool(self._readouts.attended),
            "ropes": model.ropes() if moves_keys else [],
            "cache_shapes": [layer.shape for layer in model.cache if layer.heads] if depends_on_shapes else [],
        }

    def keep(self, job: Job, output: Output) -> None:
        """Note in `kept` what the last of its jobs has left in the bank, now that it has run."""
        assert self.kept
        self.kept.slots.update(self._added_slots)
        self.kept.bank_size = job["slots"]
        self.kept.scores.update((scored, output["scores"][place]) for scored, place in self._score_places.items())

    def answers(self, output: Output) -> list[Any]:
        """Each query's answer, in order."""
        _require_finite(output)
        return [read(output) for read in self._readers]

    def early_answers(self, output: Output, rows: list[int]) -> list[tuple[Query, Any]]:
        """The queries that a `Report` with these arguments answers, each with its answer."""
        _require_finite(output)
        if rows:
            return [(self._generations[row].query, _as_generation(output["generations"][row])) for row in rows]
        pairs = zip(self.queries, self._readers, strict=True)
        return [(query, read(output)) for query, read in pairs if not isinstance(query, Generate)]

    def _steps(self, limits: Limits) -> list[Step]:
        kept = self.kept.slots if self.kept else {}
        nodes = needed(self._targets(), kept)
        # Plain transformers has logits for a pass's last token, and a hook may look for them.
        pass_ends = {node.whole_pass[-1] for node in nodes if node.whole_pass}
        readouts = replace(self._readouts, tops=self._readouts.tops | pass_ends)
        snapshots = Snapshots(nodes, limits.snapshot_worth) if self.architecture.mixers else None
        schedule = Schedule(self.architecture.pass_columns, snapshots, kept)
        schedule.prefill(nodes, readouts, limits.pass_tokens, limits.causal_tokens(self.architecture))

        starts = schedule.snapshots_after(list(self._snapshot_reads.values()))
        for place, start in zip(self._snapshot_reads, starts, strict=True):
            schedule.steps.append({"op": "read_snapshot", "starts": [start], "place": place})
        for place, (read_nodes, layers) in self._cache_reads.items():
            reads = schedule.in_bank(read_nodes)
            schedule.steps.append({"op": "read_cache", "layers": layers, "place": place, "reads": reads})
        for place, node in self._distribution_reads.items():
            schedule.steps.append({"op": "read_distribution", "name": node.serial, "place": place})
        for compared in self._cache_distances:
            reads = schedule.in_bank(compared)
            schedule.steps.append({"op": "cache_distance", "reads": reads})
        decoding = decoding_steps(self._generations, schedule, self.architecture, limits, self._graph.serials)
        return [*schedule.steps, *decoding]

    def _targets(self) -> list[Node]:
        """The nodes that the queries read."""
        targets = [*self._readouts.nodes, *self._snapshot_reads.values(), *chain(*self._cache_distances)]
        for nodes, _ in self._cache_reads.values():
            targets += nodes
        for generation in self._generations:
            targets += [node for node in (generation.prefix_end, generation.recurrent_start) if node]
        return targets

    def _add(self, query: Query) -> Reader:
        match query:
            case Score():
                return self._add_score(query)
            case Generate():
                return self._add_generation(query)
            case TopTokens():
                return self._add_top_tokens(query)
            case Distribution():
                return self._add_distribution(query)
            case Divergence():
                return self._add_divergence(query)
            case CacheDistance():
                return self._add_cache_distance(query)
            case CacheRead():
                return self._add_cache_read(query)
            case SnapshotRead():
                return self._add_snapshot_read(query)
            case Attention():
                return self._add_attention(query)

    def _add_score(self, query: Score) -> Reader:
        self.architecture.admit_tokens(query.state.ids, "A state")
        by_continuation = []
        for continuation in query.continuations:
            self.architecture.admit_tokens(continuation, "A continuation")
            nodes = self._nodes(query.state, continuation[:-1])[len(query.state.ids) - 1 :]
            by_continuation.append([self._score_reader(*pair) for pair in zip(nodes, continuation, strict=True)])
        return lambda output: tuple(sum(read(output) for read in readers) for readers in by_continuation)

    def _score_reader(self, node: Node, token: int) -> Reader:
        """Of the log-probability of `token` after `node`."""
        if self.kept and (known := self.kept.scores.get((node, token))) is not None:
            return lambda output: known
        if (node, token) not in self._score_places:
            self._score_places[node, token] = len(self._score_places)
            self._readouts.scored.setdefault(_with_logits(node), []).append((token, self._score_places[node, token]))
        place = self._score_places[node, token]
        return lambda output: output["scores"][place]

    def _add_generation(self, query: Generate) -> Reader:
        self._admit_generation(query)
        last = _with_logits(self._nodes(query.state, query.written, room=query.max_steps)[-1])
        generation = PlannedGeneration(len(self._generations), query, last, self._unpacked)
        self._generations.append(generation)
        self._decoding_steps += query.max_steps
        if generation.is_prefilled:
            self._readouts.distributions.add(last)
        return lambda output: _as_generation(output["generations"][generation.index])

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

    def _add_top_tokens(self, query: TopTokens) -> Reader:
        nodes = self._nodes(query.state, query.ids)[len(query.state.ids) - 1 :]
        self._readouts.tops.update(map(_with_logits, nodes))
        return lambda output: tuple(output["top_tokens"][node.serial] for node in nodes)

    def _add_distribution(self, query: Distribution) -> Reader:
        place = self._tensor_place()
        last = self._distribution_reads[place] = _with_logits(self._nodes(query.state)[-1])
        self._readouts.distributions.add(last)

        def read(output: Output) -> Any:
            # A model may rule some tokens out, so only the likeliest has to be finite.
            _finite(output["tensors"][place].max())
            return output["tensors"][place]

        return read

    def _add_divergence(self, query: Divergence) -> Reader:
        index = len(self._divergences)
        # The reference is computed first, so that its slots are free again for the state's sources.
        reference_last = _with_logits(self._nodes(query.reference)[-1])
        last = _with_logits(self._nodes(query.state)[-1])
        self._divergences.append((last, reference_last))
        self._readouts.distributions.update((last, reference_last))
        return lambda output: output["divergences"][index]

    def _add_cache_distance(self, query: CacheDistance) -> Reader:
        if not query.indices:
            raise KvspliceError("A cache distance needs at least one token.")
        index = len(self._cache_distances)
        both = (self._nodes(query.state), self._nodes(query.reference))
        self._cache_distances.append([nodes[position] for nodes in both for position in query.indices])
        return lambda output: tuple(output["distances"][index])

    def _add_cache_read(self, query: CacheRead) -> Reader:
        if not query.indices:
            raise KvspliceError("Reading the cache needs at least one token.")
        self.architecture.admit_layers(query.layers)
        nodes, place = self._nodes(query.state), self._tensor_place()
        self._cache_reads[place] = ([nodes[index] for index in query.indices], query.layers)
        return lambda output: [tuple(map(_finite, tensors)) for tensors in output["tensors"][place]]

    def _add_snapshot_read(self, query: SnapshotRead) -> Reader:
        place = self._tensor_place()
        self._snapshot_reads[place] = self._nodes(query.state)[query.length - 1]
        return lambda output: output["tensors"][place]

    def _add_attention(self, query: Attention) -> Reader:
        import torch

        nodes = self._nodes(query.state)
        regions = [(region.start, region.stop) for region in query.regions]
        places = [self._tensor_place() for _ in query.indices]
        for index, place in zip(query.indices, places, strict=True):
            self._readouts.attended.setdefault(_with_logits(nodes[index]), []).append((place, regions))
        return lambda output: _finite(torch.stack([output["tensors"][place] for place in places]))

    def _tensor_place(self) -> int:
        self._tensor_count += 1
        return self._tensor_count - 1

    def _nodes(self, state: State, decoded: Ids = (), room: int = 0) -> list[Node]:
        """The nodes of a state and of the tokens `decoded` after it, if the model can hold them and `room` more."""
        self.architecture.admit(state, len(decoded) + room)
        if decoded:
            self.architecture.admit_tokens(decoded, "A continuation")
        return self._graph.add(state, decoded)


def _depends_on_shapes(step: Step) -> bool:
    """Whether the step takes the cache's heads, keys and values to be as the model's config says."""
    if step["op"] == "overwrite_part":
        return step["heads"] is not None or ("keys" in step["tensors"]) != ("values" in step["tensors"])
    return step["op"] in ("read_cache", "load_cache", "steer")


def _with_logits(node: Node) -> Node:
    if not node.is_fresh:
        raise KvspliceError("A state must end in a fresh token: a spliced one has no logits.")
    return node


def _require_finite(output: Output) -> None:
    numbers = [*output["scores"], *output["divergences"], *chain(*output["distances"])]
    numbers += chain(*(row["log_probs"] for row in output["generations"]))
    if not all(map(math.isfinite, numbers)) or not output["finite"]:
        raise KvspliceError(_NOT_FINITE)


def _finite(tensor: Any) -> Any:
    # A NaN anywhere makes both ends NaN.
    if tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        raise KvspliceError(_NOT_FINITE)
    return tensor


def _as_generation(row: job.Generation) -> Generation:
    return Generation(tuple(row["ids"]), row["truncated"], tuple(row["log_probs"]))
