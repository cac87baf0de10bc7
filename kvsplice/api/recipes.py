"""How a state comes by its K/V: from the calls that made it, or on the user's own model, at the time of each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kvsplice.api.questions import Asking, answer_all
from kvsplice.conversation.conversation import Conversation
from kvsplice.conversation.layout import empty_layout
from kvsplice.conversation.messages import Prompt
from kvsplice.interventions.holding import holding, outdated, reads_to_hold
from kvsplice.interventions.models.chat import Chat
from kvsplice.runner.handle import ModelHandle

Change = Callable[[Conversation], Conversation]


@dataclass(frozen=True)
class Recipe:
    """The calls that made a state, so that it can be made again with thinking switched on."""

    changes: tuple[Change, ...]
    setting: Prompt | None = None
    """The tools and the template's variables."""

    def then(self, change: Change) -> Recipe:
        return replace(self, changes=(*self.changes, change))

    def followed(self, chat: Chat, *, thinking: bool = False) -> Conversation:
        conversation = Conversation.of(empty_layout(chat, self.setting, thinking=thinking))
        for change in self.changes:
            conversation = change(conversation)
        return conversation


def computed_now(handle: ModelHandle, conversations: Sequence[Conversation]) -> list[Conversation]:
    """The same conversations, holding the K/V that the model gives them as it is now."""
    model, hooked = handle.checkpoint.architecture, handle.is_hooked
    states = [conversation.state for conversation in conversations]
    reads = (Asking(reads_to_hold(state, model), partial(holding, state, hooked=hooked)) for state in states)
    held = answer_all(handle.engine, reads)
    return [conversation.with_state(state) for conversation, state in zip(conversations, held, strict=True)]


def outdated_conversation(conversation: Conversation) -> Conversation:
    """The same conversation, once the model that computed its K/V has changed."""
    state = outdated(conversation.state)
    stale_end = state if conversation.stale_end is conversation.state else outdated(conversation.stale_end)
    return replace(conversation, state=state, stale_end=stale_end)
