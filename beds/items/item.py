"""Items, and the seeded draw of length-matched triads that they come from."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import dataclass, replace

from kvsplice.beds.items.pool import Pool, Question
from kvsplice.beds.items.text import normalise
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids

REPLY_TOKENS = 40
INSTRUCTIONS = {"natural": "", "terse": " Answer in one to three words."}
_FIRST_SET_TRIADS = 40
_OPEN_GROUPS_TRIED = 50


@dataclass(frozen=True)
class Item:
    """`instruction` follows each question in its user turn. `paraphrase` is empty unless its length matches."""

    item: str
    triad: int
    question: str
    edited_question: str
    donor_question: str
    reply: str = ""
    reply_ids: Ids = ()
    truncated: bool = False
    instruction: str = ""
    paraphrase: str = ""
    improbable_reply: str = ""

    def wording(self, role: str) -> str:
        return {
            "original": self.question,
            "edited": self.edited_question,
            "donor": self.donor_question,
            "paraphrase": self.paraphrase,
        }[role]

    def with_reply(self, ids: Ids, chat: Chat, truncated: bool = False) -> Item:
        return replace(self, reply=chat.decode(ids), reply_ids=ids, truncated=truncated)


def item_id(kind: str, index: int) -> str:
    return f"{kind}-{index:03d}"


def item_kind(replies: str) -> str:
    return "main" if replies == "natural" else replies


class Draw:
    """All the triads that a pool yields under one tokenizer, in an order that the seed fixes."""

    def __init__(self, pool: Pool, chat: Chat, seed: int, item_set: int) -> None:
        self._chat = chat
        self._item_set = item_set
        triads = []
        open_groups: dict[tuple[int, ...], list[list[Question]]] = defaultdict(list)
        for question in sorted(pool.questions, key=lambda q: hashlib.sha256(f"{seed}:{q.question}".encode()).digest()):
            groups = open_groups[self._lengths(question.question)]
            group = next((g for g in groups[:_OPEN_GROUPS_TRIED] if all(_differ(question, q) for q in g)), None)
            if group is None:
                groups.append([question])
                continue
            group.append(question)
            if len(group) == 3:
                groups.remove(group)
                triads.append(group)
        self.dropped = {
            "duplicate": pool.duplicates,
            "no two partners of its token length with other topics and answers": len(pool.questions) - 3 * len(triads),
        }
        # The second set starts from the far end, so the two stay disjoint for as long as they can.
        self._triads = triads if item_set == 1 else triads[_FIRST_SET_TRIADS:][::-1]

    def items(self, count: int, replies: str) -> list[Item]:
        """The first `count` items, without their replies."""
        if count > 3 * len(self._triads):
            raise KvspliceError(
                f"Too few length-matched questions: under this model's tokenizer, item set {self._item_set} of the "
                f"pool has {3 * len(self._triads)} items, not {count}. Lower --items, or use a larger --pool."
            )
        return [self._item(index, replies) for index in range(count)]

    def _item(self, index: int, replies: str) -> Item:
        triad = self._triads[index // 3]
        own, edited, donor = (triad[(index + role) % 3] for role in range(3))
        reworded = normalise(own.paraphrase) not in ("", normalise(own.question))
        usable = reworded and self._lengths(own.paraphrase) == self._lengths(own.question)
        return Item(
            item_id(item_kind(replies), index),
            index // 3,
            own.question,
            edited.question,
            donor.question,
            instruction=INSTRUCTIONS[replies],
            paraphrase=own.paraphrase if usable else "",
            improbable_reply=own.improbable_reply,
        )

    def _lengths(self, question: str) -> tuple[int, ...]:
        return tuple(len(self._chat.generation_prompt(question + suffix)) for suffix in INSTRUCTIONS.values())


def _differ(one: Question, other: Question) -> bool:
    pairs = ((one.topic, other.topic), (one.answer, other.answer))
    return not any(ours and normalise(ours) == normalise(theirs) for ours, theirs in pairs)
