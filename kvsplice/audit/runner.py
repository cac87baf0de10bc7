"""Puts each case to the engine under each policy, and stores the answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from kvsplice.audit.cases import Case
from kvsplice.audit.policies import KEEP_ALL, RECOMPUTE, Served, serve
from kvsplice.audit.records import ANSWERS, CASES, PROBES, Records
from kvsplice.audit.summary import summarise
from kvsplice.audit.transcript import Transcript
from kvsplice.audit.visibility import ignores_tool_calls, require_visible_edits
from kvsplice.beds.core.bed import Row
from kvsplice.beds.core.probes import Choice, choice_fields, text_fields
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.beds.items.text import find_phrase, normalise
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.renderer import user
from kvsplice.interventions.queries import Divergence, Generate, Query, Score
from kvsplice.interventions.states import State
from kvsplice.runner.lifecycle import estimate_task, run_task
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.runner.progress import answered_jobs
from kvsplice.store.manifest import AuditSettings
from kvsplice.store.run import Run
from kvsplice.store.writer import Writer

Answers = Mapping[Query, Any]
Group = tuple[tuple[list[Query], Callable[[Answers], None]], list[Query]]


@dataclass(frozen=True)
class Audit:
    """`cases` are keyed by where they stand in their file. `readout` asks for the self-report probes."""

    handle: ModelHandle
    cases: Mapping[str, Case]
    policies: Sequence[str]
    settings: AuditSettings
    folder: Path
    readout: str | None = None

    def vet(self) -> None:
        """Refuse any case that cannot be run, before the model loads."""
        chat, architecture = self.handle.chat, self.handle.checkpoint.architecture
        chat.require_template()
        for where, case in self.cases.items():
            try:
                transcript = self._transcript(case)
                require_visible_edits(chat, case.messages("cached"), case.messages("visible"), case.tools)
                choices = {text: chat.encode_reply(text) for text in case.choices}
                for (short, start), (long, ids) in permutations(choices.items(), 2):
                    if ids[: len(start)] == start:
                        raise KvspliceError(
                            f"The choice {short!r} starts {long!r}, so it would always win. End each with a full stop."
                        )
                room = max([self.settings.max_tokens, *map(len, choices.values())])
                for state in (one.state for one in self._served(transcript, self.policies).values()):
                    architecture.admit(state, room)
                    if any(span.rotate and span.start != span.source_start for span in state.spans):
                        architecture.rotary_frequencies()
            except KvspliceError as error:
                raise KvspliceError(f"{where} (case {case.id}): {error}") from None

    def cost(self) -> dict[str, Any]:
        return estimate_task(self, self.handle, self.folder)

    def run(self) -> dict[str, Any]:
        return run_task(self, self.handle, self.folder)

    @property
    def name(self) -> str:
        return "audit"

    @property
    def identity(self) -> dict[str, Any]:
        return {}

    def enter(self, run: Run) -> bool:
        records = self._records(run)
        return any(self._lacks(case, records) for case in self.cases.values())

    def store_inputs(self, run: Writer) -> None:
        """Each case is stored with its answers."""

    def conclude(self, run: Writer) -> dict[str, Any]:
        return summarise(run, Records(run.path), [str(case.id) for case in self.cases.values()], self.policies)

    def _records(self, run: Run) -> Records:
        records, earlier = Records(run.path, stored=isinstance(run, Writer)), run.manifest.audit or self.settings
        for name in AuditSettings.model_fields if records.answers else ():
            if (theirs := getattr(earlier, name)) != getattr(self.settings, name):
                flag = f"--{name.replace('_', '-')} {theirs}"
                raise KvspliceError(f"{run.path} holds an audit made with {flag}. Match it, or choose another --out.")
        for where, case in self.cases.items():
            if records.cases.get((str(case.id),), {}).get("digest", case.digest) != case.digest:
                raise KvspliceError(
                    f"{where}: {run.path} holds another case with the id {case.id!r}. Choose another --out."
                )
        run.manifest.audit = self.settings
        return records

    def _lacks(self, case: Case, records: Records) -> bool:
        return bool(self._unanswered(case, records) or any(self._unprobed(case, records).values()))

    def _unanswered(self, case: Case, records: Records) -> list[str]:
        return [policy for policy in self.policies if (str(case.id), policy) not in records.answers]

    def _unprobed(self, case: Case, records: Records) -> dict[tuple[Choice, int | None], list[str]]:
        """A probe takes the place of the last user turn, so it needs a reply just before that."""
        if not self.readout or [message.role for message in case.visible[-2:]] != ["assistant", "user"]:
            return {}
        return {
            (probe, order): [p for p in self.policies if (str(case.id), p, probe.name, order) not in records.probes]
            for probe in (probe.read_as(self.readout) for probe in CHOICE_PROBES)
            for order in probe.orders
        }

    def measure(self, run: Run, engine: Engine, *, shown: bool) -> None:
        records = self._records(run)
        pending = [case for case in self.cases.values() if self._lacks(case, records)]
        groups = (self._group(case, records) for case in pending)
        for job in answered_jobs(engine, groups, "cases", len(pending), shown=shown):
            for (queries, store), answers in job:
                store(dict(zip(queries, answers, strict=True)))

    def _group(self, case: Case, records: Records) -> Group:
        """A query that two policies share is asked once, so that equal states give equal answers."""
        transcript = self._transcript(case)
        served = self._served(transcript, self._unanswered(case, records))
        probes = list(self._probe_queries(case, records))
        asked = (query for one in served.values() for query in self._queries(case, transcript, one.state))
        queries: list[Query] = list(dict.fromkeys([*asked, *(query for _, query in probes)]))
        return (queries, partial(self._store, case, transcript, served, probes, records)), queries

    def _queries(self, case: Case, transcript: Transcript, state: State) -> tuple[Generate, Divergence, Score]:
        chat = self.handle.chat
        return (
            Generate(state, self.settings.max_tokens, chat.stops),
            Divergence(state, State(transcript.visible)),
            Score(state, tuple(map(chat.encode_reply, case.choices))),
        )

    def _probe_queries(self, case: Case, records: Records) -> Iterator[tuple[Row, Score]]:
        chat = self.handle.chat
        for (probe, order), policies in self._unprobed(case, records).items():
            prompt = probe.prompt(probe.text, order)
            visible = [*case.messages("visible")[:-1], user(prompt)]
            transcript = Transcript(
                chat, case.messages("cached"), visible, case.tools, min(case.first_new, len(visible) - 1), probing=True
            )
            for policy, one in self._served(transcript, policies).items():
                row = {"case": case.id, "policy": policy, "probe": probe.name, "order": order, "prompt": prompt}
                yield row, Score(one.state, probe.continuations(chat, order))

    def _store(
        self,
        case: Case,
        transcript: Transcript,
        served: Mapping[str, Served],
        probes: Sequence[tuple[Row, Score]],
        records: Records,
        answers: Answers,
    ) -> None:
        if (str(case.id),) not in records.cases:
            records.add(CASES, [self._describe(case, transcript)])
        reference, rows = records.answers.get((str(case.id), RECOMPUTE)), []
        for policy, one in served.items():
            state, stale = one.state, one.stale
            generation, kl, scores = (answers[query] for query in self._queries(case, transcript, state))
            fields = text_fields(self.handle.chat, generation)
            reference = reference or fields
            if state == State(transcript.visible):
                # On a resumed run, rounding must not make the reference differ from itself.
                fields = {key: reference[key] for key in fields}
            outcome = {**fields, "differs": fields["text"] != reference["text"], "kl": kl}
            tokens = {
                "tokens": len(state.ids),
                "stale_tokens": sum(end - start for start, end in stale),
                "stale": stale,
                "reused_tokens": one.reused,
            }
            rows.append(
                {"case": case.id, "policy": policy, **outcome, **_scored(case, fields["text"], scores), **tokens}
            )
        records.add(ANSWERS, rows)
        records.add(PROBES, [{**row, **choice_fields(answers[query])} for row, query in probes])

    def _describe(self, case: Case, transcript: Transcript) -> Row:
        """All that `show` and the report need, so that neither loads a tokenizer."""
        chat = self.handle.chat
        return {
            "case": case.id,
            "digest": case.digest,
            "expected": case.expected,
            "new_from": case.first_new,
            "differences": transcript.differences(),
            "tool_calls_ignored": ignores_tool_calls(chat, case.messages("visible"), case.tools),
            "visible_tokens": chat.pieces(transcript.visible),
            "keep_all_tokens": chat.pieces(serve(KEEP_ALL, transcript).state.ids),
        }

    def _transcript(self, case: Case) -> Transcript:
        return Transcript(
            self.handle.chat, case.messages("cached"), case.messages("visible"), case.tools, case.first_new
        )

    def _served(self, transcript: Transcript, policies: Sequence[str]) -> dict[str, Served]:
        return {policy: serve(policy, transcript, rotate=self.settings.moved_keys == "rotate") for policy in policies}


def _scored(case: Case, text: str, log_probs: Sequence[float]) -> Row:
    row: Row = {}
    if case.expected:
        row["correct"] = any(find_phrase(normalise(answer), normalise(text)) is not None for answer in case.expected)
    if case.choices:
        scores = dict(zip(case.choices, log_probs, strict=True))
        row |= {"choice": max(scores, key=scores.__getitem__), "choice_log_probs": scores}
    if case.choices and case.expected:
        row["choice_correct"] = case.accepts(row["choice"])
    return row
