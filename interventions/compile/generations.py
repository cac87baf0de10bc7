"""Lays a plan's generations out as the rows of decoding steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from kvsplice.interventions import job
from kvsplice.interventions.compile.graph import Node
from kvsplice.interventions.compile.schedule import Schedule
from kvsplice.interventions.limits import Limits
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.queries import Generate
from kvsplice.interventions.states import Ids


@dataclass(frozen=True)
class PlannedGeneration:
    """The generation at `index` in a job's output, whose prompt ends in the node `last`."""

    index: int
    query: Generate
    last: Node
    unpacked: bool

    @property
    def draft(self) -> Ids:
        """As much of the query's draft as can be used. A hook would see the pass that verifies it."""
        query = self.query
        if query.closing or query.sampler or self.unpacked:
            return ()
        draft = query.draft[: query.max_tokens - 1]
        return draft if len(draft) > 1 else ()

    @property
    def is_prefilled(self) -> bool:
        """Whether `last` goes through the model with the prompt, and not as the first step of decoding."""
        return self.unpacked or bool(self.draft)

    @property
    def prefix_end(self) -> Node | None:
        return self.last if self.is_prefilled else self.last.parent

    @property
    def recurrent_start(self) -> Node | None:
        """The token whose recurrent state decoding goes on from."""
        return self.last if self.is_prefilled else self.last.follows

    @property
    def longest(self) -> int:
        """The most tokens that its row may come to hold."""
        return len(self.query.state.ids) + len(self.query.written) + self.query.max_steps

    def prefix(self) -> list[Node]:
        return [*self.last.prefix(), self.last] if self.is_prefilled else self.last.prefix()

    def row(self, prefix_length: int) -> job.DecodeRow:
        query = self.query
        row: job.DecodeRow = {
            "index": self.index,
            "prefix_length": prefix_length,
            "position": self.last.position,
            "token": self.last.token,
            "readout": None,
            "max_tokens": query.max_tokens,
            "max_steps": query.max_steps,
            "stops": query.stops,
            "closing": None,
            "sampler": None,
            "draft": self.draft,
        }
        if self.is_prefilled:
            row["token"], row["readout"] = None, self.last.serial
            row["position"] += 1
            row["max_steps"] -= 1
        if closing := query.closing:
            row["closing"] = {
                "natural": closing.natural,
                "forced": closing.forced,
                "candidates": closing.candidates,
                "only_after": closing.only_after,
            }
        if sampler := query.sampler:
            row["sampler"] = {"temperature": sampler.temperature, "seeds": sampler.step_seeds(query.max_tokens)}
        return row


def decoding_steps(
    generations: list[PlannedGeneration],
    schedule: Schedule,
    model: Architecture,
    limits: Limits,
    serials: Iterator[int],
) -> list[job.Decode]:
    """The steps that end a job. The overwrites and snapshots that they need are added to `schedule` now.

    `serials` gives numbers that no node has, for the tokens of drafts.
    """
    starts = schedule.snapshots_after([generation.recurrent_start for generation in generations])
    steps: list[job.Decode] = []
    for batch in _batches(generations, model, limits):
        prefixes = [generation.prefix() for generation in batch]
        rows = [generation.row(len(prefix)) for generation, prefix in zip(batch, prefixes, strict=True)]
        steps.append(
            {
                "op": "decode",
                "rows": rows,
                "reads": schedule.in_bank([node for prefix in prefixes for node in prefix]),
                "starts": [starts[generation.index] for generation in batch],
                "spare": list(islice(serials, sum(len(row["draft"]) for row in rows))),
                "pass_tokens": limits.pass_tokens,
            }
        )
    return steps


def _batches(
    generations: list[PlannedGeneration], model: Architecture, limits: Limits
) -> Iterator[list[PlannedGeneration]]:
    """Even batches of rows that may take equally many steps, as large as the limits allow."""
    by_steps = defaultdict(list)
    for generation in generations:
        by_steps[generation.query.max_steps].append(generation)
    for alike in by_steps.values():
        most_rows = limits.rows_that_fit(model, max(generation.longest for generation in alike))
        size = math.ceil(len(alike) / math.ceil(len(alike) / most_rows))
        for start in range(0, len(alike), size):
            yield alike[start : start + size]
