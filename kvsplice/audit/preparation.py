"""Readies a case for one model: refuses what cannot be tested, and says what is to be asked and stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import permutations
from typing import NamedTuple

from kvsplice.audit.cases import Case
from kvsplice.audit.rows import CaseRow, CaseSource, Difference
from kvsplice.audit.visibility import TOOL_CALLS, Shown, require_some_visible_edit, require_visible_edits
from kvsplice.conversation.alignment import gaps, joined, pair_turns
from kvsplice.conversation.conversation import Conversation
from kvsplice.conversation.messages import MAX_TOKENS
from kvsplice.conversation.places import reply_format
from kvsplice.conversation.rendering import cut_into_turns
from kvsplice.conversation.transcript import Alignment, Transcript
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.control_tokens import BREAK
from kvsplice.interventions.models.replies import Said
from kvsplice.interventions.states import Ids, State
from kvsplice.policies.cache import Reader, Served
from kvsplice.policies.names import KEEP_ALL, Named, read_policy
from kvsplice.policies.serving import NeedsTheModel, cache_left, no_model, serve
from kvsplice.store.manifest import AuditSettings
from kvsplice.user_code import UsersCodeFailed

# Cached tokens, and the tokens that took their place.
Change = tuple[Ids, Ids]


def switches_thinking_on(chat: Chat, case: Case) -> bool:
    return any((case.chat_template_kwargs or {}).get(switch) for switch in chat.thinking_switches)


class Earlier(NamedTuple):
    """The request before a case in its log, and the state that each policy answered it from."""

    transcript: Transcript
    served: Mapping[str, Served]


class PreparedCase:
    """One case in one model's tokens."""

    def __init__(self, chat: Chat, case: Case, settings: AuditSettings) -> None:
        self.case, self._chat, self._settings = case, chat, settings
        self.transcript = case.transcript(chat)
        self.replies = reply_format(chat)
        self._prompt_text = self.transcript.visible_side.text_to_answer
        self._opens_trace = self.replies.is_in_trace(self._prompt_text)
        self._thinks = self._opens_trace or switches_thinking_on(chat, case)

    @cached_property
    def choices(self) -> dict[str, Ids]:
        """Those that are scored. A model that thinks first does not open its turn with one."""
        return {} if self._thinks else {text: self._chat.encode_reply(text) for text in self.case.choices}

    def served(
        self,
        policies: Sequence[Named],
        earlier: Earlier | None = None,
        transcript: Transcript | None = None,
        read: Reader = no_model,
    ) -> dict[str, Served]:
        """By label, the state that each policy answers the case from, or else a `transcript` that takes its place."""
        transcript, rotate = transcript or self.transcript, self._settings.moved_keys == "rotate"
        limit = min(self._chat.checkpoint.architecture.context - self._room, MAX_TOKENS)
        served: dict[str, Served] = {}
        # Policies that have come to equal caches share one object, so that comparing their states stays cheap.
        caches: dict[State, Conversation] = {}
        for policy in map(read_policy, policies):
            label, applied = policy.label, partial(serve, policy, transcript, rotate=rotate, read=read)
            cache = cache_left(earlier.served[label], earlier.transcript, transcript) if earlier else None
            served[label] = applied(cache and caches.setdefault(cache.state, cache))
            if cache and len(served[label].state.ids) > limit:
                # Only keep-all grows so. A server would then have to drop what earlier requests left.
                served[label] = applied()
        return served

    def said(self, text: str) -> Said:
        return self.replies.read(text, self._prompt_text, self.case.tools)

    @cached_property
    def _room(self) -> int:
        """The tokens that every state must leave free."""
        return len(self.transcript.header) + max([1, *map(len, self.choices.values())])

    def vet(self, policies: Sequence[Named]) -> None:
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
        for policy in policies:
            try:
                self._admit(*(served.state for served in self.served([policy]).values()))
            except NeedsTheModel as stopped:
                # What it was about to read stands for the state that it would make.
                self._admit(stopped.state)

    def _admit(self, state: State) -> None:
        architecture = self._chat.checkpoint.architecture
        architecture.admit(state, self._room)
        if any(span.rotate and span.start != span.source_start for span in state.spans):
            architecture.ropes()

    def describe(self, lineage: str | None = None) -> CaseRow:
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
            suite=self.case.suite,
            opens_trace=self._opens_trace,
            conversation=self.case.conversation,
            lineage=lineage,
            source=CaseSource.of(self.case, follows=self.case.follows if lineage else None),
        )

    @cached_property
    def _shown(self) -> tuple[Shown, Shown]:
        return Shown(self.transcript.cached_side), Shown(self.transcript.visible_side)

    def _notes(self, left_out: list[str]) -> list[str]:
        notes = [f"This model's template leaves out the {kind}." for kind in left_out if kind != TOOL_CALLS]
        notes += [f"The audit does not simulate {what}." for what in self.case.unsimulated]
        cached = self.transcript.cached_side
        if BREAK in self._prompt_text or BREAK in cached.text_as_written:
            notes.append("A turn boundary written inside a message stays text here. A server may read it as a token.")
        if self.choices and self.transcript.header:
            notes.append(f"The choices are scored after {self._chat.answer_header!r}, as if the model did not think.")
        if self.case.choices and not self.choices:
            notes.append("The choices are not scored, since the model thinks before it answers.")
        return notes


def obstacles(cases: Iterable[Case], vet: Callable[[Case], object]) -> dict[str, str]:
    """By its id, why `vet` refuses each case that it does. A fault in the user's own policy is no case's."""
    causes = {}
    for case in cases:
        try:
            vet(case)
        except UsersCodeFailed:
            raise
        except KvspliceError as error:
            causes[str(case.id)] = str(error)
    return causes


def differences(transcript: Transcript) -> list[Difference]:
    """Turns that only follow the cache's end are no difference."""
    by_template, by_user = _by_cause(transcript)
    decode = transcript.chat.decode
    return [
        *(Difference(cause="template", cached=decode(old), visible=decode(new)) for old, new in by_template),
        *(Difference(cause="user", cached=decode(old), visible=decode(new)) for old, new in by_user),
    ]


def _by_cause(transcript: Transcript) -> tuple[list[Change], list[Change]]:
    changes = _changes(transcript, transcript.cached, transcript.alignment)
    closing: list[Change] = [(transcript.reopened, ())] if transcript.reopened else []
    history = transcript.as_cached(transcript.cached_side.as_history)
    if history != transcript.cached:
        from_history = _changes(transcript, history, transcript.align(history))
        if _size(from_history) < _size(changes):
            return closing + _made_by_becoming_history(transcript, history), from_history
    return closing, changes


def _changes(transcript: Transcript, cached: Ids, alignment: Alignment) -> list[Change]:
    last = alignment.blocks[-1]
    end = last.visible_end
    if last.cached_end < len(cached):
        # The cache's end is gone, and what stands in its place may be a summary of it.
        last_turn = transcript.visible_turns[-1]
        end = last_turn.start if last_turn.start > end else max(end, last_turn.stop)
    return _between(gaps(alignment.blocks, len(cached), end), cached, transcript.visible)


def _made_by_becoming_history(transcript: Transcript, history: Ids) -> list[Change]:
    chat, cached = transcript.chat, transcript.cached
    pairs = pair_turns(cached, history, cut_into_turns(chat, cached), cut_into_turns(chat, history))
    blocks = joined([block for pair in pairs for block in pair.blocks])
    return _between(gaps(blocks, len(cached), len(history)), cached, history)


def _between(stretches: Iterable[tuple[range, range]], old: Ids, new: Ids) -> list[Change]:
    return [(old[gone.start : gone.stop], new[come.start : come.stop]) for gone, come in stretches]


def _size(changes: list[Change]) -> int:
    return sum(len(old) + len(new) for old, new in changes)
