"""Answers queries on a backend, in jobs that fit it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from kvsplice.interventions.compile.kept import KeptTokens
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.errors import JobTooLarge, KvspliceError
from kvsplice.interventions.job import Job, Output, Report
from kvsplice.interventions.limits import Limits, job_bytes, returned_bytes, slot_bytes
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.queries import Query

Label = TypeVar("Label")


@dataclass(frozen=True)
class Listener:
    """How a caller hears about work that is under way."""

    on_status: Callable[[str], None] = lambda status: None
    """Hears of waits, such as a queue."""
    on_progress: Callable[[float], None] = lambda amount: None
    """Hears how much of the current job is done."""
    on_done: Callable[[float], None] = lambda amount: None
    """Hears how much work a job that has ended held."""
    on_answers: Callable[[Iterable[tuple[Query, Any]]], None] | None = None
    """Hears of answers that are ready before their job ends. A server gives none."""
    on_output: Report | None = None
    """Where a backend reports them."""

    def counting(self, units: float) -> Listener:
        """The listener for work of which each one counts as `units`."""
        return replace(
            self,
            on_progress=lambda amount: self.on_progress(amount * units),
            on_done=lambda amount: self.on_done(amount * units),
        )


SILENT = Listener()


class Backend(Protocol):
    """Somewhere that jobs run."""

    limits: Limits

    def execute(self, job: Job, listener: Listener = SILENT) -> Output:
        """Raises `JobTooLarge` on running out of memory or time."""

    def describe(self) -> dict[str, Any]:
        """`backend`, `device` and the package `versions` that compute, for the run's manifest."""


class Engine:
    """Answers queries about states. `cache_name` is the model's argument for its cache, once a job has found it.

    While `is_hooked` says that the user's own code runs in the model, each query is answered alone, in unpacked passes.
    A call with `keep` builds on the K/V of earlier such calls, and leaves its own, where the backend's limits allow it.
    """

    def __init__(
        self, architecture: Architecture, backend: Backend, is_hooked: Callable[[], bool] = lambda: False
    ) -> None:
        self.architecture = architecture
        self.is_hooked = is_hooked
        self.backend = backend
        self.limits = backend.limits
        self.cache_name = ""
        self._kept = KeptTokens()

    def forget(self) -> None:
        """Drop the kept K/V. A plan that was begun on them is made again before it runs."""
        self._kept.bank.clear()
        self._kept = KeptTokens()

    def run(self, queries: Sequence[Query], listener: Listener = SILENT, *, keep: bool = False) -> list[Any]:
        """The answer to each query, all packed together if they fit."""
        [[(_, answers)]] = self._answer([(None, queries)], self._plan(queries, keep=keep), listener)
        return answers

    def stream(
        self, groups: Iterable[tuple[Label, Sequence[Query]]], listener: Listener = SILENT, *, keep: bool = False
    ) -> Iterator[list[tuple[Label, list[Any]]]]:
        """Answers to labelled groups of queries, in order, yielded as each job ends. Progress is in groups."""
        batch: list[tuple[Label, Sequence[Query]]] = []
        plan = self._plan(keep=keep)
        for group in groups:
            batch.append(group)
            plan.extend(group[1])
            if _fills_a_job(plan, len(batch), self.limits):
                yield from self._answer(batch, plan, listener)
                batch, plan = [], self._plan(keep=keep)
        if batch:
            yield from self._answer(batch, plan, listener)

    def deliver(
        self,
        groups: Iterable[Mapping[Label, Query]],
        take: Callable[[dict[Label, Any]], None],
        listener: Listener = SILENT,
        *,
        keep: bool = False,
    ) -> None:
        """Hand `take` each label's answer once, as soon as it is ready. Progress is in groups."""
        waiting: dict[int, list[Label]] = defaultdict(list)

        def labelled_by_its_queries(group: Mapping[Label, Query]) -> tuple[list[Query], list[Query]]:
            for label, query in group.items():
                waiting[id(query)].append(label)
            queries = list(group.values())
            return queries, queries

        def hand_over(answered: Iterable[tuple[Query, Any]]) -> None:
            answers = {label: answer for query, answer in answered for label in waiting.pop(id(query), ())}
            if answers:
                take(answers)

        for job in self.stream(
            map(labelled_by_its_queries, groups), replace(listener, on_answers=hand_over), keep=keep
        ):
            hand_over(pair for queries, answers in job for pair in zip(queries, answers, strict=True))
            listener.on_done(len(job))

    def _plan(self, queries: Iterable[Query] = (), *, keep: bool) -> Plan:
        if self._kept.is_overgrown(self.limits.kept_slots(self.architecture)):
            self.forget()
        return Plan(self.architecture, queries, kept=self._kept if keep and self.limits.keeps_tokens else None)

    def _answer(
        self, groups: list[tuple[Label, Sequence[Query]]], plan: Plan, listener: Listener
    ) -> Iterator[list[tuple[Label, list[Any]]]]:
        answers, keep = self._attempt(plan, listener.counting(len(groups))), plan.kept is not None
        if answers is not None:
            remaining = iter(answers)
            yield [(label, [next(remaining) for _ in queries]) for label, queries in groups]
        elif len(groups) > 1:
            for half in _halves(groups):
                plan = self._plan((query for _, queries in half for query in queries), keep=keep)
                yield from self._answer(half, plan, listener)
        else:
            label = groups[0][0]
            first, second = _halves(plan.queries)
            uncounted = listener.counting(0)
            yield [(label, self.run(first, uncounted, keep=keep) + self.run(second, uncounted, keep=keep))]

    def _attempt(self, plan: Plan, listener: Listener) -> list[Any] | None:
        """The plan's answers, or None if it has to be split."""
        if not plan.queries:
            return []
        divisible = len(plan.queries) > 1
        if self.is_hooked():
            if divisible:
                return None
            plan = Plan(self.architecture, plan.queries, unpacked=True)
        while True:
            plan, job = self._with_room(plan)
            if divisible and not self._fits(job):
                return None
            self._require_returnable(job)
            try:
                output = self.backend.execute(job, _hearing_early_answers(listener, plan))
                break
            except JobTooLarge as error:
                smaller = self.limits.halved()
                if not (divisible or plan.kept) and smaller.pass_tokens == self.limits.pass_tokens:
                    raise KvspliceError(f"Even a single measurement is too large here: {error}") from None
                self.limits = smaller
                self.forget()
                if divisible:
                    return None
                plan = Plan(self.architecture, plan.queries) if plan.kept else plan
        if output["dtype"] != self.limits.dtype:
            raise KvspliceError(f"The model now computes in {output['dtype']}, not in {self.limits.dtype}.")
        self.cache_name = output["cache_name"]
        answers = plan.answers(output)
        if plan.kept:
            plan.keep(job, output)
        return answers

    def _with_room(self, plan: Plan) -> tuple[Plan, Job]:
        """The plan and its job. Kept K/V are dropped if they are in its way, and its own are not kept if too many."""
        job = plan.job(self.limits)
        if not plan.kept:
            if not self._fits(job, beside=self._kept.bank_size * slot_bytes(self.architecture, self.limits.dtype)):
                self.forget()
            return plan, job
        if plan.kept is self._kept and job["slots"] <= self.limits.kept_slots(self.architecture) and self._fits(job):
            return plan, job
        could_start_afresh = plan.kept.bank_size > 0
        self.forget()
        return self._with_room(self._plan(plan.queries, keep=could_start_afresh))

    def _fits(self, job: Job, beside: int = 0) -> bool:
        limits = self.limits
        if limits.returned and returned_bytes(self.architecture, limits.dtype, job) > limits.returned:
            return False
        return job_bytes(self.architecture, limits.dtype, job) + beside <= limits.memory

    def _require_returnable(self, job: Job) -> None:
        returned, most = returned_bytes(self.architecture, self.limits.dtype, job), self.limits.returned
        if most and returned > most:
            raise KvspliceError(
                f"That is {returned / 2**20:.0f} MiB of tensors, and a server may send back "
                f"{most / 2**20:.0f} MiB at once. Ask for fewer layers or tokens."
            )


def _hearing_early_answers(listener: Listener, plan: Plan) -> Listener:
    hear = listener.on_answers
    return (
        replace(listener, on_output=lambda output, rows: hear(plan.early_answers(output, rows))) if hear else listener
    )


def _fills_a_job(plan: Plan, groups: int, limits: Limits) -> bool:
    if plan.cost < limits.job_tokens:
        return False
    if limits.timed or plan.encoded_tokens >= limits.job_tokens:
        return True
    # A decoding step reads every weight however few its rows, so the job grows while another group's rows fit.
    lengths = plan.decode_lengths
    rows = min(limits.filled_rows, limits.rows_that_fit(plan.architecture, max(lengths)))
    return len(lengths) * (groups + 1) > groups * rows


def _halves(things: list[Any]) -> tuple[list[Any], list[Any]]:
    return things[: len(things) // 2], things[len(things) // 2 :]
