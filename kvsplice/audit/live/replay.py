"""Replays cases on a live server, warm and then cold, into a folder that can be resumed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kvsplice.audit.cases import Case
from kvsplice.audit.history import substance
from kvsplice.audit.live.records import REPLAYS, ReplayFolder
from kvsplice.audit.live.requests import as_sent, history_of
from kvsplice.audit.live.rows import Answer, Replay, Settings
from kvsplice.audit.messages import Prompt
from kvsplice.audit.reading.case_file import CaseFile
from kvsplice.interventions.errors import KvspliceError
from kvsplice.servers.client import COLD_SEARCH_REQUESTS, Server
from kvsplice.servers.errors import Rejected, Unparsed
from kvsplice.servers.loop import completed, with_retries
from kvsplice.servers.replies import Reply
from kvsplice.store.files import locked, mend_tail

REQUESTS_PER_CASE = 4


@dataclass(frozen=True)
class Cost:
    requests: int
    """The most that are still to be sent, not counting retries."""
    cases: int
    """Still to be replayed."""
    stored_cases: int


@dataclass(frozen=True)
class Replayer:
    """With `skip_rejected`, a case that the server will not take joins the file's bad cases."""

    server: Server
    file: CaseFile
    folder: Path
    max_tokens: int
    skip_rejected: bool = False

    def cost(self) -> Cost:
        """Sends nothing and writes nothing."""
        left = len(self._pending(ReplayFolder(self.folder)))
        to_begin = COLD_SEARCH_REQUESTS + (not self.server.served_model) if left else 0
        return Cost(to_begin + REQUESTS_PER_CASE * left, left, len(self.file.cases) - left)

    def run(self, tell: Callable[[str], None]) -> None:
        """Replay the cases that the folder lacks."""
        with locked(self.folder):
            stored = ReplayFolder(self.folder)
            pending = self._pending(stored)
            if not pending:
                return
            if (self.folder / REPLAYS).exists():
                mend_tail(self.folder / REPLAYS)
            model = with_retries(lambda: self.server.model, tell)
            stored.require(served_model=model)
            with_retries(self.server.find_cold_switch, tell)
            # Only now, so that a server which gives no cold answer does not tie the folder.
            settings = Settings(url=self.server.url, served_model=model, max_tokens=self.max_tokens)
            stored.note_request(settings, [str(case.id) for case in pending])
            for replay in filter(None, completed(pending, self._unless_rejected, "Cases")):
                stored.add(replay)

    def take_expected(self) -> None:
        """Give the stored replays their cases' present `expected`, by which they are then judged."""
        if not self.folder.exists():
            return
        with locked(self.folder):
            ReplayFolder(self.folder).take_expected(self.file.cases)

    def _pending(self, stored: ReplayFolder) -> list[Case]:
        stored.require(url=self.server.url, max_tokens=self.max_tokens)
        if self.server.served_model:
            stored.require(served_model=self.server.served_model)
        for case in self.file.cases:
            if (replay := stored.replays.get(str(case.id))) and not case.is_stored_as(replay.digest, replay.expected):
                raise KvspliceError(
                    f"{self._place(case)}: {self.folder} holds another case with this id. Choose another --out."
                )
        return [case for case in self.file.cases if str(case.id) not in stored.replays]

    def _unless_rejected(self, case: Case) -> Replay | None:
        try:
            return self._replay(case)
        except (Rejected, Unparsed) as rejection:
            if not self.skip_rejected:
                raise KvspliceError(f"{self._place(case)}: {rejection} --skip-bad goes on with the rest.") from None
            self.file.set_aside({str(case.id): str(rejection)})
            return None

    def _replay(self, case: Case) -> Replay:
        sent, visible = datetime.now(UTC).isoformat(), case.prompt("visible")
        history_tokens = self._send_history(case)
        # The cold answers come last, since they leave the visible prompt in the cache.
        warm, cold, second_cold = (
            Answer.of(self._ask(visible, self.max_tokens, cold=cold)) for cold in (False, True, True)
        )
        if not any(answer.text.strip() or answer.first_tokens for answer in (warm, cold, second_cold)):
            raise Rejected("The server's answers are empty. A model that thinks first needs a larger --max-tokens.")
        asked = substance(visible.messages[-1])
        return Replay(
            case=case.id,
            digest=case.digest,
            sent=sent,
            conversation=case.conversation,
            expected=case.expected,
            choices=case.choices,
            unsent=case.unsimulated,
            ends_in_new_turn=all(substance(held) != asked for held in case.messages("cached")),
            history_tokens=history_tokens,
            warm=warm,
            cold=cold,
            second_cold=second_cold,
        )

    def _send_history(self, case: Case) -> int | None:
        """Its length. It is encoded afresh, so that no earlier case's K/V are in it."""
        try:
            return self._ask(history_of(case), 1, cold=True).prompt_tokens
        except Unparsed:
            # One token may be part of a character. The history is cached all the same.
            return None

    def _ask(self, prompt: Prompt, max_tokens: int, *, cold: bool) -> Reply:
        return self.server.ask(
            as_sent(prompt.messages),
            max_tokens=max_tokens,
            tools=prompt.tools or (),
            template_variables=prompt.variables,
            cold=cold,
        )

    def _place(self, case: Case) -> str:
        return f"{self.file.path}, line {self.file.lines[str(case.id)]}, case {case.id}"
