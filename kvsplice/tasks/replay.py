"""Replays cases on a live server, warm and then cold, into a folder that can be resumed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kvsplice.audit.live import ServerAudit, read_server_audit
from kvsplice.audit.replays import REPLAYS, Replay, ReplayFolder, ReplaySettings, ServedAnswer
from kvsplice.audit.rows import take_expected
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.renderer import results_for, with_arguments_as_text
from kvsplice.progress import tell
from kvsplice.run import ModelTask, Progress, ServerTask
from kvsplice.servers.client import COLD_SEARCH_REQUESTS, Server
from kvsplice.servers.connection import Rejected, Unparsed, with_retries
from kvsplice.servers.replies import Reply
from kvsplice.transcripts.case_file import CaseFile
from kvsplice.transcripts.cases import Case
from kvsplice.transcripts.history import substance
from kvsplice.transcripts.messages import Json, Prompt, awaits_answer

REQUESTS_PER_CASE = 4

PLACEHOLDER = "(end of history)"
# Logs hold more, such as a Responses item's `status`, which strict servers refuse.
_SENT_FIELDS = ("role", "content", "name", "tool_call_id", "reasoning_content")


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
    fail_over: float | None = None
    predictor: ModelTask[Case, None] | None = None
    """What predicts the replays, once they are stored."""
    label = "Cases"

    def cost(self) -> ReplayCost:
        """Sends nothing and writes nothing."""
        left = len(self.pending(self.open(writable=False)))
        to_begin = COLD_SEARCH_REQUESTS + (not self.server.served_model) if left else 0
        return ReplayCost(to_begin + REQUESTS_PER_CASE * left, left, len(self.file.cases) - left)

    def open(self, *, writable: bool) -> ReplayFolder:
        stored = ReplayFolder(self.path, writable=writable)
        stored.require(url=self.server.url, max_tokens=self.max_tokens, served_model=self.server.served_model)
        for case in self.file.cases:
            if (replay := stored[REPLAYS].get(str(case.id))) and not case.is_stored_as(replay.digest, replay.expected):
                raise KvspliceError(
                    f"{self._place(case)}: {self.path} holds another case with this id. Choose another --out."
                )
        return stored

    def units(self) -> Iterable[tuple[int, Case]]:
        return enumerate(self.file.cases)

    def lacks(self, folder: ReplayFolder, unit: Case) -> bool:
        return str(unit.id) not in folder[REPLAYS]

    def measure(self, folder: ReplayFolder, units: list[Case], progress: Progress) -> None:
        with_retries(self.server.find_cold_switch, tell)
        # Only now, so that a server which gives no cold answer does not tie the folder.
        settings = ReplaySettings(url=self.server.url, served_model=self.server.model, max_tokens=self.max_tokens)
        folder.begin(settings, [str(case.id) for case in units])
        super().measure(folder, units, progress)

    def perform(self, folder: ReplayFolder, unit: Case) -> None:
        try:
            folder.add(REPLAYS, [self._replay(unit)])
        except (Rejected, Unparsed) as rejection:
            if not self.skip_rejected:
                raise KvspliceError(f"{self._place(unit)}: {rejection} --skip-bad goes on with the rest.") from None
            self.file.set_aside({str(unit.id): str(rejection)})

    def conclude(self, folder: ReplayFolder) -> ServerAudit:
        take_expected(folder, REPLAYS, self.file.cases)
        if self.predictor:
            self.predictor.run()
        return read_server_audit(self.path, self.file, self.fail_over)

    def _replay(self, case: Case) -> Replay:
        sent, visible = datetime.now(UTC).isoformat(), case.prompt("visible")
        history_tokens = self._send_history(case)
        # The cold answers come last, since they leave the visible prompt in the cache.
        warm, cold, second_cold = (
            ServedAnswer.of(self._ask(visible, self.max_tokens, cold=cold)) for cold in (False, True, True)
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
            unsent=case.unsimulated + ["a temperature of 0"] * (not self.server.is_greedy),
            reset_seen=self.server.reset_seen,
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


def history_of(case: Case) -> Prompt:
    """The cached side, as a request that puts it in a server's cache.

    Servers disagree on a request that ends in a reply: some continue it, some answer it and some refuse it. So a
    placeholder follows the reply, as a result for each of its tool calls or else as a user turn.
    """
    cached = case.prompt("cached")
    last = cached.messages[-1]
    if awaits_answer(last["role"]):
        return cached
    results = results_for(last, PLACEHOLDER)
    return cached.with_messages([*cached.messages, *(results or [{"role": "user", "content": PLACEHOLDER}])])


def as_sent(messages: list[Json]) -> list[Json]:
    """In OpenAI's chat format to the letter, where a call's arguments are JSON text."""
    return [
        {field: message[field] for field in _SENT_FIELDS if field in message}
        | ({"tool_calls": list(map(_call_as_sent, message["tool_calls"]))} if "tool_calls" in message else {})
        for message in map(with_arguments_as_text, messages)
    ]


def _call_as_sent(call: Json) -> Json:
    function = {key: call["function"][key] for key in ("name", "arguments")}
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": function}
