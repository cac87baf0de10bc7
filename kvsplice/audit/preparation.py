"""Readies a case for one model: refuses what cannot be tested, and says what is to be asked and stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations

from kvsplice.audit.cases import Case
from kvsplice.audit.differences import differences
from kvsplice.audit.policies import KEEP_ALL, Served, serve
from kvsplice.audit.rows import CaseRow
from kvsplice.audit.tool_calls import opens_call
from kvsplice.audit.transcript import Transcript
from kvsplice.audit.visibility import TOOL_CALLS, Shown, require_some_visible_edit, require_visible_edits
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.control_tokens import BREAK
from kvsplice.interventions.models.thinking import always_thinks
from kvsplice.interventions.states import Ids, State
from kvsplice.store.manifest import AuditSettings

# Enough for most calls to end, so that their arguments are compared whole.
CALL_TOKENS = 256


def switches_thinking_on(chat: Chat, case: Case) -> bool:
    return any((case.chat_template_kwargs or {}).get(switch) for switch in chat.thinking_switches)


class PreparedCase:
    def __init__(self, chat: Chat, case: Case, settings: AuditSettings) -> None:
        self.case, self._chat, self._settings = case, chat, settings
        self.transcript = Transcript.of(chat, case)
        self._prompt_text = self.transcript.visible_side.text_to_answer
        self._opens_trace = always_thinks(self._prompt_text)
        self._thinks = self._opens_trace or switches_thinking_on(chat, case)

    @cached_property
    def choices(self) -> dict[str, Ids]:
        """Those that are scored. A model that thinks first does not open its turn with one."""
        return {} if self._thinks else {text: self._chat.encode_reply(text) for text in self.case.choices}

    def served(self, policies: Sequence[str], transcript: Transcript | None = None) -> dict[str, Served]:
        rotate = self._settings.moved_keys == "rotate"
        return {policy: serve(policy, transcript or self.transcript, rotate=rotate) for policy in policies}

    def vet(self, policies: Sequence[str]) -> None:
        cached, visible = self._shown
        require_visible_edits(cached, visible)
        # In a log, such a request is simply not tested. A written case was meant to test something.
        if not self.case.derived:
            require_some_visible_edit(cached.side, visible.side)
        for (short, start), (long, ids) in permutations(self.choices.items(), 2):
            if ids[: len(start)] == start:
                raise KvspliceError(
                    f"The choice {short!r} starts {long!r}, so it would always win. End each with a full stop."
                )
        architecture = self._chat.checkpoint.architecture
        room = max([self._settings.max_tokens, *map(len, self.choices.values())])
        for served in self.served(policies).values():
            _admit(architecture, served.state, room)

    def describe(self) -> CaseRow:
        transcript, pieces = self.transcript, self._chat.pieces
        left_out = sorted({kind for side in self._shown for kind in side.left_out()})
        return CaseRow(
            case=self.case.id,
            digest=self.case.digest,
            expected=self.case.expected,
            new_from=self.case.first_new,
            differences=differences(transcript),
            tool_calls_ignored=TOOL_CALLS in left_out,
            visible_tokens=pieces(transcript.visible),
            keep_all_tokens=pieces(serve(KEEP_ALL, transcript).state.ids),
            cached_tokens=pieces(transcript.cached),
            unchanged=list(transcript.alignment.blocks),
            notes=self._notes(left_out),
            opens_trace=self._opens_trace,
            call_tokens=self._call_tokens(),
        )

    @cached_property
    def _shown(self) -> tuple[Shown, Shown]:
        return Shown(self.transcript.cached_side), Shown(self.transcript.visible_side)

    def _call_tokens(self) -> int | None:
        offers_tools = self.case.tools and not self._shown[1].hides_tools()
        may_call = offers_tools or opens_call(self._prompt_text)
        return CALL_TOKENS if may_call and self._settings.max_tokens < CALL_TOKENS else None

    def _notes(self, left_out: list[str]) -> list[str]:
        notes = [f"This model's template leaves out the {kind}." for kind in left_out if kind != TOOL_CALLS]
        notes += [f"The audit does not simulate {what}." for what in self.case.unsimulated]
        cached = self.transcript.cached_side
        if BREAK in self._prompt_text or BREAK in cached.text(cached.messages):
            notes.append("A turn boundary written inside a message stays text here. A server may read it as a token.")
        if header := self.transcript.visible_side.answer_header:
            notes.append(f"The prompt runs on with {header!r}, so that the model answers without thinking.")
        if self.case.choices and not self.choices:
            notes.append("The choices are not scored, since the model thinks before it answers.")
        return notes


def _admit(architecture: Architecture, state: State, room: int) -> None:
    # Every span has the same source, which `admit` would check again for each.
    architecture.admit(replace(state, spans=state.spans[:1]), room)
    if any(span.rotate and span.start != span.source_start for span in state.spans):
        architecture.rotary_frequencies()
