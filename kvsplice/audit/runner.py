"""An audit as a task: what a run folder still lacks of the cases, and measuring that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvsplice.audit.cases import Case
from kvsplice.audit.measurement import Lacking, Measurement
from kvsplice.audit.preparation import PreparedCase, switches_thinking_on
from kvsplice.audit.reading.case_file import CaseFile
from kvsplice.audit.records import Records
from kvsplice.audit.results import AuditSummary
from kvsplice.audit.summary import summarise
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.runner.dry_run import Cost
from kvsplice.runner.lifecycle import estimate_task, run_task
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.runner.progress import answered_jobs
from kvsplice.store.manifest import AuditSettings
from kvsplice.store.run import Run
from kvsplice.store.writer import Writer


@dataclass(frozen=True)
class Audit:
    """`readout` asks for the self-report probes."""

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
        for case in self.file.cases:
            self._require_same_case(case, records)
        run.manifest.audit = self.settings
        return any(self._lacking(case, records) for case in self.file.cases)

    def store_inputs(self, run: Writer) -> None:
        """Each case is stored with its answers."""

    def measure(self, run: Run, engine: Engine, *, shown: bool) -> None:
        records = Records(run.path, stored=isinstance(run, Writer))
        pending = [(case, lacking) for case in self.file.cases if (lacking := self._lacking(case, records))]
        measurements = (
            Measurement(self._prepared(case), lacking, records, self.settings.max_tokens) for case, lacking in pending
        )
        groups = ((measurement, measurement.queries) for measurement in measurements)
        for job in answered_jobs(engine, groups, "cases", len(pending), shown=shown):
            for measurement, answers in job:
                measurement.store(answers)

    def conclude(self, run: Writer) -> AuditSummary:
        names = [str(case.id) for case in self.file.cases]
        return summarise(run, Records(run.path), names, self.policies, self.file.bad)

    def _prepared(self, case: Case) -> PreparedCase:
        return PreparedCase(self.handle.chat, case, self.settings)

    def _require_same_case(self, case: Case, records: Records) -> None:
        stored, where = records.case(case.id), f"{self.file.path}, line {self.file.lines[str(case.id)]}"
        if not stored:
            return
        if stored.digest != case.digest:
            raise KvspliceError(
                f"{where}: {self.folder} holds another case with the id {case.id!r}. Choose another --out."
            )
        # New answers are compared with the stored reference, which must have answered the same prompt.
        if self._lacking(case, records):
            tokens = self.handle.chat.pieces(self._prepared(case).transcript.visible)
            if tokens != stored.visible_tokens:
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


def require_same_settings(run: Run, settings: AuditSettings) -> None:
    for name in AuditSettings.model_fields:
        theirs = getattr(run.manifest.audit or settings, name)
        if theirs != getattr(settings, name):
            flag = f"--{name.replace('_', '-')} {theirs}"
            raise KvspliceError(f"{run.path} holds an audit made with {flag}. Match it, or choose another --out.")
