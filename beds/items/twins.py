"""Items whose short reply answers two questions, and restates neither. The second stands as the donor question."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from kvsplice.beds.items.item import Item, item_id
from kvsplice.beds.items.pool import Question
from kvsplice.beds.items.pool_reader import built_in_pool, read_pool
from kvsplice.beds.items.questions import item_of
from kvsplice.beds.items.source import Drawn, Sampling
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat


class Twins:
    """Model-written rows, in triads: each shows the next one's question, and takes the third's as an unrelated one.

    An item's facts are that `unrelated` question, its `unrelated_reply`, and a `restating_reply` to its own question.
    """

    uses_pool = True

    def obstacle(self, sampling: Sampling) -> str | None:
        if sampling.replies != "natural":
            return "has replies of its own, so --replies does not apply"
        is_built_in = sampling.pool.hash == built_in_pool().with_system(sampling.pool.system).hash
        return None if is_built_in else "has questions of its own, so --pool does not apply"

    def kind(self, replies: str) -> str:
        return "twins"

    def draw(self, chat: Chat, sampling: Sampling, default_count: int) -> Drawn:
        chat.require_template()
        rows = read_pool(Path(__file__).parents[1] / "data" / "twins.csv").with_system(sampling.pool.system).questions
        triads = [rows[start : start + 3] for start in range(0, len(rows), 3)]
        # The second set starts from the far end, so the two stay disjoint for as long as they can.
        ordered = triads if sampling.item_set == 1 else triads[::-1]
        rotations = [(*triad[first:], *triad[:first]) for triad in ordered for first in range(3)]
        if (count := sampling.items or default_count) > len(rotations):
            raise KvspliceError(
                f"There are {len(rotations)} replies that answer two questions, not {count}. Lower --items."
            )
        return Drawn([_item(chat, index, *triad) for index, triad in enumerate(rotations[:count])])


def _item(chat: Chat, index: int, own: Question, shown: Question, unrelated: Question) -> Item:
    row = replace(own, edited_question=shown.question, donor_question=own.others["second_question"])
    facts: dict[str, int | str] = {
        "unrelated": unrelated.question,
        "unrelated_reply": unrelated.reply,
        "restating_reply": own.others["restating_reply"],
    }
    return replace(item_of(chat, row, item_id("twins", index), index // 3, ""), facts=facts)
