"""An item's parts as token ids, in a chat or in a raw document."""

from __future__ import annotations

from kvsplice.beds.items.item import Item
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids


class ChatTokens:
    """With `thinking`, the model is to reason before it answers the probe."""

    def __init__(self, item: Item, chat: Chat, thinking: bool = False) -> None:
        self.item = item
        self.chat = chat
        self._thinking = thinking

    @property
    def stops(self) -> Ids:
        return self.chat.stops

    def opening(self, question: str) -> Ids:
        """All that precedes the reply, when `question` is asked."""
        return self.chat.opening(question, self._thinking, self.item.around)

    def role_opening(self, role: str) -> Ids:
        return self.opening(self.item.wording(role) + self.item.instruction)

    def reply(self, role: str) -> Ids:
        """What stands in the reply's place after the question of `role`."""
        other_text = role == "donor" and self.item.donor_reply
        return self.answer(self.item.donor_reply) if other_text else self.item.reply_ids

    def probe_turn(self, prompt: str) -> Ids:
        """All that follows the reply."""
        return self.chat.probe_turn(prompt, self._thinking, self.item.around)

    def answer(self, text: str) -> Ids:
        """`text` as the model would write it."""
        return self.chat.encode_reply(text)


class DocumentTokens(ChatTokens):
    """The same parts with no template round them, so that base models can be probed too."""

    @property
    def stops(self) -> Ids:
        return self.chat.checkpoint.eos_ids

    def opening(self, question: str) -> Ids:
        assert self.item.document
        return self.chat.encode_document(self.item.document.lead + question)

    def probe_turn(self, prompt: str) -> Ids:
        assert self.item.document
        return self.answer(self.item.document.trail) + self.answer(prompt)

    def answer(self, text: str) -> Ids:
        head, whole = (self.chat.encode_document(self.item.question + rest) for rest in ("", text))
        if whole[: len(head)] != head:
            raise KvspliceError(f"This tokenizer merges {text!r} with the text before it.")
        return whole[len(head) :]


def tokens_of(item: Item, chat: Chat, thinking: bool = False) -> ChatTokens:
    return (DocumentTokens if item.document else ChatTokens)(item, chat, thinking)
