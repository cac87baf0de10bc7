"""Replays edits on a live server, beside their controls, into a folder that can be resumed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from kvsplice.audit.cases import Case
from kvsplice.audit.gate import GateRule
from kvsplice.audit.judge import Judge
from kvsplice.audit.live.gaps import parting_gap
from kvsplice.audit.live.requests import (
    agreed_history_of,
    as_sent,
    bare,
    history_of,
    may_go_unread,
    with_both_names_of_reasoning,
)
from kvsplice.audit.live.result import (
    LEAST_STALE_GAP,
    ServerAudit,
    fingerprints_of,
    flips_for_a_judge,
    is_an_edit,
    summarise_replays,
)
from kvsplice.audit.live.rows import (
    REPLAYS,
    SENT_CASES,
    Control,
    Replay,
    ReplayFolder,
    ReplaySettings,
    SentCase,
    ServedAnswer,
)
from kvsplice.audit.logs.case_file import CaseFile
from kvsplice.audit.rows import take_expected
from kvsplice.audit.scoring import says_the_same
from kvsplice.client.connection import Rejected, Unparsed, with_retries
from kvsplice.client.replies import Reply
from kvsplice.client.server import COLD_SEARCH_REQUESTS, FEW_TOKENS, Server
from kvsplice.conversation.history import substance
from kvsplice.conversation.messages import Prompt
from kvsplice.interventions.errors import KvspliceError
from kvsplice.runner.model_task import ModelTask
from kvsplice.runner.progress import tell
from kvsplice.runner.recheck import spread
from kvsplice.runner.server_task import ServerTask
from kvsplice.runner.task import Progress
from kvsplice.store.model import ModelFolder

# A history and an answer, for the warm answer and for each of two controls, and then two cold answers.
REQUESTS_PER_CASE = 8
_RESENT_CASES = 3


@dataclass(frozen=True)
class ReplayCost:
    requests: int
    """The most that are still to be sent, not counting retries."""
    cases: int
    """Still to be replayed."""
    stored_cases: int


@dataclass
class Replayer(ServerTask[ReplayFolder, Case, ServerAudit]):
    """A live audit. With `skip_rejected`, a case that the server will not take joins the file's bad cases."""

    server: Server
    file: CaseFile
    path: Path
    max_tokens: int
    skip_rejected: bool = False
    gate: GateRule | None = None
    judge: Judge | None = None
    predictor: ModelTask[ModelFolder, Case, None] | None = None
    """What predicts the replays, once they are stored."""

    def cost(self) -> ReplayCost:
        """Sends nothing and writes nothing."""
        pending = self.pending(self.open(writable=False))
        left, stored = len(pending), len(self._stored_earlier)
        to_confirm = 1 + 2 * min(stored, _RESENT_CASES) if self.gate and stored else 0
        to_begin = COLD_SEARCH_REQUESTS + (not self.server.served_model) if left or to_confirm else 0
        to_replay = REQUESTS_PER_CASE * left + 2 * sum(map(may_go_unread, pending))
        return ReplayCost(to_begin + to_confirm + to_replay, left, stored)

    def open(self, *, writable: bool) -> ReplayFolder:
        stored = ReplayFolder(self.path, writable=writable)
        stored.require(url=self.server.url, max_tokens=self.max_tokens, served_model=self.server.served_model)
        for case in self.file.cases:
            if (replay := stored[REPLAYS].get(str(case.id))) and not case.is_stored_as(replay.digest, replay.expected):
                raise KvspliceError(
                    f"{self._place(case)}: {self.path} holds another case with this id. Choose another --out."
                )
        self._stored_earlier = {str(case.id): case for case in self.file.cases if str(case.id) in stored[REPLAYS]}
        self._fingerprints = fingerprints_of(stored[REPLAYS].values())
        return stored

    def units(self) -> Iterable[tuple[int, Case]]:
        """A request that only adds to the cache is its own control, and could show nothing."""
        return enumerate(filter(is_an_edit, self.file.cases))

    def lacks(self, folder: ReplayFolder, unit: Case) -> bool:
        return str(unit.id) not in folder[REPLAYS]

    def measure(self, folder: ReplayFolder, units: list[Case], progress: Progress) -> None:
        with_retries(self.server.find_cold_switch, tell)
        # Only now, so that a server which gives no cold answer does not tie the folder.
        self._begin(folder, units)
        with progress("Cases", len(units)) as bar:
            for case in units:
                # After an outage nobody knows what the cache holds, so a case begins again from its history.
                with_retries(partial(self._store_replay, folder, case), bar.status)
                bar.advance(1)

    def _store_replay(self, folder: ReplayFolder, unit: Case) -> None:
        try:
            replay = self._replay(unit)
        except (Rejected, Unparsed) as rejection:
            if not self.skip_rejected:
                raise KvspliceError(f"{self._place(unit)}: {rejection} --skip-bad goes on with the rest.") from None
            self.file.set_aside({str(unit.id): str(rejection)})
            return
        self._require_one_build(fingerprints_of([replay]))
        folder.add(REPLAYS, [replay])
        folder.add(SENT_CASES, [_as_stored(unit)])

    def conclude(self, folder: ReplayFolder) -> ServerAudit:
        if not folder.header:
            self._begin(folder, [])
        take_expected(folder, REPLAYS, self.file.cases)
        lacking = [case for name, case in self._stored_earlier.items() if name not in folder[SENT_CASES]]
        folder.add(SENT_CASES, map(_as_stored, lacking))
        has_settled = self.judge and self.judge.settle(folder, flips_for_a_judge(folder, self.file.cases))
        if self.predictor:
            self.predictor.run()
        audit = summarise_replays(folder, self.file, self.gate)
        if audit.gate and audit.gate.passed and self._stored_earlier:
            folder.require(served_model=with_retries(lambda: self.server.model, tell))
            self._require_one_build({with_retries(self.server.fingerprint, tell)})
            # A judge's verdicts are about the stored answers, so the run that gives them sends no case again.
            if not has_settled:
                self._require_same_answers(folder, audit)
        return audit

    def _begin(self, folder: ReplayFolder, cases: list[Case]) -> None:
        model = with_retries(lambda: self.server.model, tell)
        settings = ReplaySettings(url=self.server.url, served_model=model, max_tokens=self.max_tokens)
        folder.begin(settings, [str(case.id) for case in cases])

    def _require_one_build(self, fingerprints: set[str | None]) -> None:
        self._fingerprints |= fingerprints
        if len(self._fingerprints) > 1:
            raise KvspliceError(
                f"The server's fingerprint has changed since {self.path} was begun, so that holds what another build "
                "said. Choose another --out."
            )

    def _require_same_answers(self, folder: ReplayFolder, audit: ServerAudit) -> None:
        """A fingerprint leaves out the server's flags, such as --cache-reuse, and some servers give none."""
        tolerance = audit.staleness.tolerance or LEAST_STALE_GAP
        names = [str(case.case) for case in audit.cases if case.tested and str(case.case) in self._stored_earlier]
        for name in spread(names, _RESENT_CASES):
            case, replay = self._stored_earlier[name], folder[REPLAYS][name]
            now = ServedAnswer.of(with_retries(partial(self._ask_after, history_of(case), case), tell)[1])
            is_known = any(says_the_same(now.written, answer.written) for answer in replay.answers.values())
            reuses_as_much = (now.cached_tokens or 0) == (replay.warm.cached_tokens or 0)
            if not (is_known and reuses_as_much and (now.gap_from(replay.warm) or 0) <= tolerance):
                raise KvspliceError(
                    f"{self._place(case)}: the server no longer answers it as {self.path} says, so the gate cannot "
                    "rest on that folder. Choose another --out."
                )

    def _replay(self, case: Case) -> Replay:
        sent, visible, agreed = datetime.now(UTC).isoformat(), case.prompt("visible"), agreed_history_of(case)
        history_tokens, warm = self._ask_after(history_of(case), case)
        (agreed_tokens, control), (_, second_control) = (self._ask_after(agreed, case) for _ in range(2))
        cold, second_cold = (self._ask(visible, self.max_tokens, cold=True) for _ in range(2))
        asked = substance(visible.messages[-1])
        replay = Replay(
            case=case.id,
            digest=case.digest,
            sent=sent,
            conversation=case.conversation,
            expected=case.expected,
            choices=case.choices,
            unsent=case.unsimulated + (["a temperature of 0"] if not self.server.is_greedy else []),
            reset_seen=self.server.reset_seen,
            ends_in_new_turn=all(substance(held) != asked for held in case.messages("cached")),
            edit_unread=may_go_unread(case) and self._is_as_long_bare(case, history_tokens, warm.prompt_tokens),
            history_tokens=history_tokens,
            warm=ServedAnswer.of(warm),
            control=Control(
                history_tokens=agreed_tokens,
                first=ServedAnswer.of(control),
                second=ServedAnswer.of(second_control),
                parting_gap=parting_gap(control, cold),
            ),
            cold=ServedAnswer.of(cold),
            second_cold=ServedAnswer.of(second_cold),
        )
        if not any(answer.text.strip() or answer.first_tokens for answer in replay.answers.values()):
            raise Rejected("The server's answers are empty. A model that thinks first needs a larger --max-tokens.")
        return replay

    def _is_as_long_bare(self, case: Case, *lengths: int | None) -> bool:
        """Whether both sides keep their `lengths` without reasoning and variables, so that the server shows neither."""
        sides = (history_of(case), case.prompt("visible"))
        return lengths == tuple(self._ask(bare(side), FEW_TOKENS, cold=True).prompt_tokens for side in sides)

    def _ask_after(self, history: Prompt, case: Case) -> tuple[int | None, Reply]:
        """The history's length, and the answer to the visible side from a cache that holds that history alone."""
        is_repeated = as_sent(history) == as_sent(case.prompt("visible"))
        try:
            length = self._ask(history, FEW_TOKENS if is_repeated else 1, cold=True).prompt_tokens
        except Unparsed:
            # One token may be part of a character. The history is cached all the same.
            length = None
        return length, self._ask(case.prompt("visible"), self.max_tokens, cold=False)

    def _ask(self, prompt: Prompt, max_tokens: int, *, cold: bool) -> Reply:
        return self.server.ask(
            with_both_names_of_reasoning(as_sent(prompt).messages),
            max_tokens=max_tokens,
            tools=prompt.tools or (),
            template_variables=prompt.variables,
            cold=cold,
        )

    def _place(self, case: Case) -> str:
        return f"{self.file.path}, line {self.file.lines[str(case.id)]}, case {case.id}"


def _as_stored(case: Case) -> SentCase:
    return SentCase(case=case.id, cached=as_sent(case.prompt("cached")), visible=as_sent(case.prompt("visible")))
