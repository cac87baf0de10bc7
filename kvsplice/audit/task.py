"""An audit as a task: what a run folder still lacks of the cases, and measuring that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvsplice.audit.cases import Case
from kvsplice.audit.gate import GateRule
from kvsplice.audit.judge import Judge
from kvsplice.audit.logs.case_file import CaseFile
from kvsplice.audit.measurement import CaseWork, Lacking, Rounds, run_rounds
from kvsplice.audit.preparation import Earlier, PreparedCase, obstacles, switches_thinking_on
from kvsplice.audit.rows import ANSWERS, CASES, PROBE_ROWS, AuditRows, CaseSource
from kvsplice.audit.settings import record_policies, require_same_settings
from kvsplice.audit.summary import AuditSummary, summarise
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.conversation.rendering import require_conversations
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Divergence
from kvsplice.interventions.states import State
from kvsplice.policies.names import RECOMPUTE, Named, has_one_meaning, is_switched_off, read_policy
from kvsplice.policies.policy import Policy
from kvsplice.policies.serving import reader_on
from kvsplice.prereg.comparison import COMPARISON, read_comparison_plan
from kvsplice.prereg.document import text_hash
from kvsplice.runner.handle import ModelHandle
from kvsplice.runner.model_task import ModelTask
from kvsplice.runner.recheck import StoredAnswer, StoredNumber, StoredText, spread
from kvsplice.runner.task import Progress, Shard
from kvsplice.store.manifest import AuditRequest, AuditSettings
from kvsplice.store.model import ModelFolder
from kvsplice.store.old_formats import are_stored_tokens

ANSWER_TOKENS = 1024

# Cases that are measured together share passes. Within a batch, each job computes the caches from the batch's start.
_BATCH_CASES, _BATCH_TOKENS = 32, 8_192
_SAMPLED_CASES = 6


class LoggedCase(NamedTuple):
    """A case, with a digest of the unbroken run of requests before it in its log, if there is one."""

    case: Case
    lineage: str | None


@dataclass
class Audit(ModelTask[ModelFolder, LoggedCase, AuditSummary]):
    """A simulated audit of a file's cases. With `readout`, the self-report probes are asked too."""

    FOLDER = ModelFolder

    handle: ModelHandle
    file: CaseFile
    policies: Sequence[Policy]
    settings: AuditSettings
    path: Path
    readout: str | None = None
    gate: GateRule | None = None
    shard: Shard | None = None
    judge: Judge | None = None

    def vet(self) -> None:
        """Set aside each case that this model cannot run, before its weights load."""
        chat = self.handle.chat
        # Only the probes need a model that can answer without thinking.
        chat.require_template(thinking_allowed=not self.readout)
        require_conversations(chat)
        self.file.set_aside(obstacles(self.file.cases, lambda case: self._prepared(case).vet(self.policies)))

    @property
    def labels(self) -> list[str]:
        return [policy.label for policy in self.policies]

    @property
    def name(self) -> str:
        return "audit"

    @property
    def request(self) -> object:
        return [case.digest for case in self.file.cases], sorted(self.labels), self.readout

    def enter(self, run: ModelFolder) -> None:
        if not run.manifest.audit:
            run.require_absent(table.file for table in (CASES, ANSWERS, PROBE_ROWS))
        self._records = AuditRows(run)
        if self._records.cases:
            require_same_settings(run, self.settings)
        for _, (case, lineage) in self.units():
            self._require_same_case(case, lineage)
        run.manifest.audit = self.settings
        record_policies(run, self.policies, self._records.policies)
        if any(case.suite for case in self.file.cases):
            run.manifest.registry.setdefault(COMPARISON, read_comparison_plan().hash)
        request = AuditRequest(
            cases=[str(case.id) for case in self.file.cases],
            policies=self.labels,
            readout=self.readout,
            probed=[str(case.id) for case in self.file.cases if self._probes(case)],
        )
        earlier = [other for other in run.manifest.audit_requests if not request.includes(other)]
        run.manifest.audit_requests = [*earlier, request]
        model = self.handle.checkpoint.architecture
        off = (policy.label for policy in self.policies if is_switched_off(policy, model))
        run.manifest.switched_off = sorted({*run.manifest.switched_off, *off})

    def stored_sample(self, run: ModelFolder) -> list[StoredAnswer]:
        """From the cases that open a log or stand alone, which meet no earlier request's cache."""
        records = self._records
        opening = [case for _, (case, lineage) in self.units() if not lineage]
        sample: list[StoredAnswer] = []
        for case in spread([case for case in opening if (str(case.id), RECOMPUTE) in records.answers], _SAMPLED_CASES):
            prepared, rows = self._prepared(case), records.answers_of(case.id, records.policies)
            fresh, reference = State(prepared.transcript.visible), rows[RECOMPUTE]
            sample.append(
                StoredText(fresh, tuple(reference.token_ids), prepared.replies.stops, not reference.truncated)
            )
            # Where a policy chooses its tokens by their K/V, rounding may have it choose others.
            repeatable = {label for label, row in rows.items() if row.stale and not row.choosing_tokens}
            known: list[Named] = [*self.policies, *(label for label in rows if has_one_meaning(label))]
            policies = [policy for policy in map(read_policy, known) if policy.label in repeatable]
            for policy, served in prepared.served(policies, read=reader_on(self.handle.engine)).items():
                sample.append(StoredNumber(rows[policy].kl, Divergence(served.state, fresh), float))
        return sample

    def store_inputs(self, run: ModelFolder) -> None:
        """Each case is stored with its answers, but its `expected` may have changed, or its messages be missing."""
        self._records.take_expected(self.file.cases)
        stored = self._records.cases
        completed = [
            stored[str(case.id)].model_copy(update={"source": CaseSource.of(case, case.follows if lineage else None)})
            for _, (case, lineage) in self.units()
            if str(case.id) in stored and not stored[str(case.id)].source
        ]
        run.correct(CASES, completed)

    def units(self) -> Iterator[tuple[int, LoggedCase]]:
        """The requests of one conversation share a number, since each meets the cache that the last one left."""
        previous, lineage, number = None, None, -1
        for case in self.file.cases:
            if previous and case.follows == str(previous.id):
                lineage = text_hash(f"{lineage} {previous.model_copy(update={'expected': []}).digest}")[:16]
            else:
                lineage, number = None, number + 1
            yield number, LoggedCase(case, lineage)
            previous = case

    def lacks(self, folder: ModelFolder, unit: LoggedCase) -> bool:
        return any(self._lacking(unit.case))

    def measure(self, folder: ModelFolder, units: list[LoggedCase], progress: Progress) -> None:
        needed, tokens = self._needed({str(case.id) for case, _ in units}), 0
        batch: list[Rounds] = []
        earlier: Earlier | None = None
        # Under a hook, a cache depends on the passes that made it, so each is kept and never computed again.
        batch_cases = 1 if self.engine.is_hooked() else _BATCH_CASES
        # Which K/V are kept decides the shapes of the passes, and a rerun should have the same.
        self.engine.forget()
        with progress("cases", len(needed)) as bar:
            for index, (case, lineage) in enumerate(needed, 1):
                prepared = self._prepared(case)
                if str(case.id) not in self._records.cases:
                    folder.add(CASES, [prepared.describe(lineage)])
                met, read = earlier if lineage else None, reader_on(self.engine)
                work = CaseWork(prepared, self.policies, met, self.settings.max_tokens, read)
                tokens += work.carried_tokens if lineage else len(prepared.transcript.visible)
                is_last = index == len(needed) or len(batch) + 1 == batch_cases or tokens >= _BATCH_TOKENS
                # A server cannot be handed K/V, so there each job goes back to the start of its log.
                hold = (
                    is_last and index < len(needed) and bool(needed[index].lineage) and not self.handle.options.remote
                )
                batch.append(work.rounds(self._lacking(case), self._records, hold=hold))
                if is_last:
                    run_rounds(self.engine, batch, bar.listener)
                    batch, tokens = [], 0
                earlier = work.left

    def conclude(self, folder: ModelFolder) -> AuditSummary:
        if self.judge:
            self._records.put_to(self.judge, self.file.cases, self.labels)
        names = [str(case.id) for case in self.file.cases]
        return summarise(folder, self._records, names, self.labels, self.file, self.gate)

    def _needed(self, lacking: set[str]) -> list[LoggedCase]:
        """The cases that lack rows, and those before them in their logs, whose caches they meet."""
        needed, leads_to_one = [], False
        for _, (case, lineage) in reversed(list(self.units())):
            if is_needed := leads_to_one or str(case.id) in lacking:
                needed.append(LoggedCase(case, lineage))
            leads_to_one = is_needed and lineage is not None
        return needed[::-1]

    def _prepared(self, case: Case) -> PreparedCase:
        return PreparedCase(self.handle.chat, case, self.settings)

    def _require_same_case(self, case: Case, lineage: str | None) -> None:
        stored, where = self._records.cases.get(str(case.id)), f"{self.file.path}, line {self.file.lines[str(case.id)]}"
        if not stored:
            return
        if not case.is_stored_as(stored.digest, stored.expected):
            raise KvspliceError(
                f"{where}: {self.path} holds another case with the id {case.id!r}. Choose another --out."
            )
        if stored.lineage != lineage:
            raise KvspliceError(
                f"{where}: {self.path} holds the case {case.id!r} after other requests, or simulated apart from "
                "them. Choose another --out."
            )
        # New answers are compared with the stored reference, which must have answered the same prompt.
        if any(self._lacking(case)):
            now = self._prepared(case).describe()
            sides = ((now.visible_tokens, stored.visible_tokens), (now.cached_tokens, stored.cached_tokens))
            if not all(are_stored_tokens(ours or (), theirs) for ours, theirs in sides if theirs):
                raise KvspliceError(
                    f"{where}: {self.path} holds the case {case.id!r} under other tokens. Choose another --out."
                )

    def _lacking(self, case: Case) -> Lacking:
        name, records = str(case.id), self._records
        policies = [policy for policy in self.labels if (name, policy) not in records.answers]
        probes = {}
        for probe in self._probes(case):
            for order in probe.orders:
                unasked = [p for p in self.labels if (name, p, probe.name, order) not in records.probes]
                if unasked:
                    probes[probe, order] = unasked
        return Lacking(policies, probes)

    def _probes(self, case: Case) -> list[Choice]:
        """A probe takes the place of the last user turn, so it needs a reply just before that, and thinking off."""
        follows_a_reply = [message.role for message in case.visible[-2:]] == ["assistant", "user"]
        if not self.readout or not follows_a_reply or switches_thinking_on(self.handle.chat, case):
            return []
        return [probe.read_as(self.readout) for probe in CHOICE_PROBES]
