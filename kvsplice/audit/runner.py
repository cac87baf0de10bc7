"""An audit as a task: what a run folder still lacks of the cases, and measuring that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvsplice.audit.cases import Case
from kvsplice.audit.measurement import Lacking, Measurement, Rounds
from kvsplice.audit.policies import is_switched_off
from kvsplice.audit.preparation import Earlier, PreparedCase, switches_thinking_on
from kvsplice.audit.reading.case_file import CaseFile
from kvsplice.audit.records import Records
from kvsplice.audit.rendering import require_conversations
from kvsplice.audit.results import AuditSummary
from kvsplice.audit.summary import summarise
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import text_hash
from kvsplice.runner.dry_run import Cost
from kvsplice.runner.lifecycle import estimate_task, run_task
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.runner.progress import Step, step
from kvsplice.store.manifest import AuditSettings
from kvsplice.store.run import Run
from kvsplice.store.writer import Writer

# Cases that are measured together share passes. Within a batch, each job computes the caches from the batch's start.
_BATCH_CASES, _BATCH_TOKENS = 32, 8_192
# About how much of a case's work each of its rounds is.
_ROUND_SHARES = (0.25, 0.5, 0.25)


@dataclass(frozen=True)
class Audit:
    """A simulated audit of a file's cases. With `readout`, the self-report probes are asked too."""

    handle: ModelHandle
    file: CaseFile
    policies: Sequence[str]
    settings: AuditSettings
    folder: Path
    readout: str | None = None

    def vet(self) -> None:
        """Set aside each case that this model cannot run, before its weights load."""
        chat = self.handle.chat
        # Only the probes need a model that can answer without thinking.
        if self.readout or not chat.template:
            chat.require_template()
        require_conversations(chat)
        causes = {}
        for case in self.file.cases:
            try:
                self._prepared(case).vet(self.policies)
            except KvspliceError as error:
                causes[str(case.id)] = str(error)
        self.file.set_aside(causes)

    def cost(self) -> Cost:
        return estimate_task(self, self.handle, self.folder)

    def run(self) -> AuditSummary:
        return run_task(self, self.handle, self.folder)

    @property
    def name(self) -> str:
        return "audit"

    @property
    def identity(self) -> dict[str, Any]:
        return {}

    def enter(self, run: Run) -> bool:
        records = Records(run.path)
        if records.answers:
            require_same_settings(run, self.settings)
        for case, lineage in self._with_lineages():
            self._require_same_case(case, lineage, records)
        run.manifest.audit = self.settings
        off = (policy for policy in self.policies if is_switched_off(policy, self.handle.checkpoint.architecture))
        run.manifest.switched_off = sorted({*run.manifest.switched_off, *off})
        return any(self._lacking(case, records) for case in self.file.cases)

    def store_inputs(self, run: Writer) -> None:
        """Each case is stored with its answers, but its `expected` may have been changed since."""
        Records(run.path).take_expected(self.file.cases)

    def measure(self, run: Run, engine: Engine, *, shown: bool) -> None:
        records = Records(run.path, stored=isinstance(run, Writer))
        lacking = {str(case.id): own for case in self.file.cases if (own := self._lacking(case, records))}
        needed, tokens = self._needed(lacking), 0
        batch: list[Rounds] = []
        earlier: Earlier | None = None
        with step("cases", len(needed), shown=shown) as progress:
            for index, (case, lineage) in enumerate(needed, 1):
                prepared = self._prepared(case)
                measurement = Measurement(
                    prepared, self.policies, earlier if lineage else None, self.settings.max_tokens
                )
                tokens += measurement.carried_tokens if lineage else len(prepared.transcript.visible)
                is_last = index == len(needed) or len(batch) + 1 == _BATCH_CASES or tokens >= _BATCH_TOKENS
                # A server cannot be handed K/V, so there each job goes back to the start of its log.
                hold = is_last and index < len(needed) and bool(needed[index][1]) and not self.handle.options.remote
                batch.append(
                    measurement.rounds(lacking.get(str(case.id), Lacking([], {})), records, lineage, hold=hold)
                )
                if is_last:
                    _run_rounds(engine, batch, progress)
                    batch, tokens = [], 0
                earlier = measurement.left

    def conclude(self, run: Writer) -> AuditSummary:
        names = [str(case.id) for case in self.file.cases]
        summary = summarise(run, Records(run.path), names, self.policies, self.file.bad)
        return replace(summary, passed_over=self.file.passed_over)

    def _with_lineages(self) -> Iterator[tuple[Case, str | None]]:
        """Each case, with a digest of the unbroken run of requests before it in its log, if there is one."""
        previous, lineage = None, None
        for case in self.file.cases:
            if previous and case.follows == str(previous.id):
                lineage = text_hash(f"{lineage} {previous.model_copy(update={'expected': []}).digest}")[:16]
            else:
                lineage = None
            yield case, lineage
            previous = case

    def _needed(self, lacking: Mapping[str, Lacking]) -> list[tuple[Case, str | None]]:
        """The cases that lack rows, and those before them in their logs, whose caches they meet."""
        needed, leads_to_one = [], False
        for case, lineage in reversed(list(self._with_lineages())):
            if is_needed := leads_to_one or str(case.id) in lacking:
                needed.append((case, lineage))
            leads_to_one = is_needed and lineage is not None
        return needed[::-1]

    def _prepared(self, case: Case) -> PreparedCase:
        return PreparedCase(self.handle.chat, case, self.settings)

    def _require_same_case(self, case: Case, lineage: str | None, records: Records) -> None:
        stored, where = records.case(case.id), f"{self.file.path}, line {self.file.lines[str(case.id)]}"
        if not stored:
            return
        if not case.is_stored_as(stored.digest, stored.expected):
            raise KvspliceError(
                f"{where}: {self.folder} holds another case with the id {case.id!r}. Choose another --out."
            )
        if stored.lineage != lineage:
            raise KvspliceError(
                f"{where}: {self.folder} holds the case {case.id!r} after other requests, or simulated apart from "
                "them. Choose another --out."
            )
        # New answers are compared with the stored reference, which must have answered the same prompt.
        if self._lacking(case, records):
            now = self._prepared(case).describe()
            sides = ((now.visible_tokens, stored.visible_tokens), (now.cached_tokens, stored.cached_tokens))
            # Older folders lack the spaces of SentencePiece's tokens.
            if any([t.strip() for t in ours or ()] != [t.strip() for t in theirs] for ours, theirs in sides if theirs):
                raise KvspliceError(
                    f"{where}: {self.folder} holds the case {case.id!r} under other tokens. Choose another --out."
                )

    def _lacking(self, case: Case, records: Records) -> Lacking | None:
        name = str(case.id)
        policies = [policy for policy in self.policies if (name, policy) not in records.answers]
        probes = {}
        for probe in self._probes(case):
            for order in probe.orders:
                unasked = [p for p in self.policies if (name, p, probe.name, order) not in records.probes]
                if unasked:
                    probes[probe, order] = unasked
        return Lacking(policies, probes) if policies or probes else None

    def _probes(self, case: Case) -> list[Choice]:
        """A probe takes the place of the last user turn, so it needs a reply just before that, and thinking off."""
        follows_a_reply = [message.role for message in case.visible[-2:]] == ["assistant", "user"]
        if not self.readout or not follows_a_reply or switches_thinking_on(self.handle.chat, case):
            return []
        return [probe.read_as(self.readout) for probe in CHOICE_PROBES]


def _run_rounds(engine: Engine, work: list[Rounds], progress: Step) -> None:
    """Each round of all the cases together. A query that two policies share is asked once, so their answers agree."""
    asking = {rounds: next(rounds) for rounds in work}
    for share in _ROUND_SHARES:
        asked, asking = {rounds: list(dict.fromkeys(queries)) for rounds, queries in asking.items()}, {}
        for job in engine.stream(asked.items(), progress.listener.counting(share)):
            for rounds, answers in job:
                with suppress(StopIteration):
                    asking[rounds] = rounds.send(dict(zip(asked[rounds], answers, strict=True)))
            progress.advance(share * len(job))
    assert not asking


def require_same_settings(run: Run, settings: AuditSettings) -> None:
    for name in AuditSettings.model_fields:
        theirs = getattr(run.manifest.audit or settings, name)
        if theirs != getattr(settings, name):
            flag = f"--{name.replace('_', '-')} {theirs}"
            raise KvspliceError(f"{run.path} holds an audit made with {flag}. Match it, or choose another --out.")
