"""Items from the pool: the pairs that it gives, then length-matched triads of its other questions."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from kvsplice.beds.items.item import INSTRUCTIONS, Item, item_id, tokens_of
from kvsplice.beds.items.pool import Pool, Question
from kvsplice.beds.items.source import Drawn, Sampling
from kvsplice.beds.items.text import normalise
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from scipy.cluster.hierarchy import DisjointSet

_FIRST_SET_TRIADS = 40
_OPEN_GROUPS_TRIED = 50
_NO_PARTNERS = "no two partners of its token length with other topics and answers"


class Questions:
    uses_pool = True

    def obstacle(self, sampling: Sampling) -> str | None:
        return None

    def kind(self, replies: str) -> str:
        return "main" if replies == "natural" else replies

    def draw(self, chat: Chat, sampling: Sampling, default_count: int) -> Drawn:
        chat.require_template()
        pool = sampling.pool
        given, in_triads = _paired_rows(pool, chat, sampling.seed)
        # The second set starts from the far end, so the two stay disjoint for as long as they can.
        later = [in_triads[start : start + 3] for start in range(3 * _FIRST_SET_TRIADS, len(in_triads), 3)]
        rows = given + in_triads if sampling.item_set == 1 else [row for triad in reversed(later) for row in triad]
        count = sampling.items or (min(default_count, len(rows)) if given and rows else default_count)
        if count > len(rows):
            raise KvspliceError(_shortage(pool, sampling.item_set, len(rows), count))
        items = [
            item_of(chat, row, item_id(self.kind(sampling.replies), index), cluster, INSTRUCTIONS[sampling.replies])
            for index, (row, cluster) in enumerate(zip(rows[:count], _clusters(rows), strict=False))
        ]
        unmatched = len(pool.questions) - len(given) - len(in_triads)
        return Drawn(items, {"duplicate": pool.duplicates, _NO_PARTNERS: unmatched})


class Reworded(Questions):
    """The questions that have a paraphrase. It may be of any length, and then the reply's keys are moved."""

    def obstacle(self, sampling: Sampling) -> str | None:
        return None if _paraphrases(sampling.pool) else "needs the pool column paraphrase"

    def kind(self, replies: str) -> str:
        return "reworded" if replies == "natural" else f"reworded_{replies}"

    def draw(self, chat: Chat, sampling: Sampling, default_count: int) -> Drawn:
        paraphrases = _paraphrases(sampling.pool)
        pool = replace(sampling.pool, questions=tuple(q for q in sampling.pool.questions if q.question in paraphrases))
        items = super().draw(chat, replace(sampling, pool=pool), default_count).items
        return Drawn([_with_lengths(replace(item, paraphrase=paraphrases[item.question]), chat) for item in items])


QUESTIONS = Questions()


def _paraphrases(pool: Pool) -> dict[str, str]:
    return {row.question: row.paraphrase for row in sorted(pool.questions) if _is_reworded(row)}


def _is_reworded(row: Question) -> bool:
    return normalise(row.paraphrase) not in ("", normalise(row.question))


@lru_cache(2)
def _paired_rows(pool: Pool, chat: Chat, seed: int) -> tuple[list[Question], list[Question]]:
    """The rows that came with an edited question, and those that a triad gives one, in an order that the seed fixes."""
    shuffled = sorted(pool.questions, key=lambda q: (hashlib.sha256(f"{seed}:{q.question}".encode()).digest(), q))
    triads = _triads([row for row in shuffled if not row.edited_question], chat)
    in_triads = [_with_partners(*triad[first:], *triad[:first]) for triad in triads for first in range(3)]
    return [row for row in shuffled if row.edited_question], in_triads


def _triads(questions: Sequence[Question], chat: Chat) -> list[list[Question]]:
    triads = []
    open_groups: dict[tuple[int, ...], list[list[Question]]] = defaultdict(list)
    for question in questions:
        groups = open_groups[_lengths(chat, question.question)]
        group = next((g for g in groups[:_OPEN_GROUPS_TRIED] if all(_differ(question, q) for q in g)), None)
        if group is None:
            groups.append([question])
            continue
        group.append(question)
        if len(group) == 3:
            groups.remove(group)
            triads.append(group)
    return triads


def _differ(one: Question, other: Question) -> bool:
    pairs = ((one.question, other.question), (one.topic, other.topic), (one.answer, other.answer))
    return not any(ours and normalise(ours) == normalise(theirs) for ours, theirs in pairs)


def _lengths(chat: Chat, question: str) -> tuple[int, ...]:
    return tuple(len(chat.generation_prompt(question + suffix)) for suffix in INSTRUCTIONS.values())


def _with_partners(own: Question, edited: Question, donor: Question) -> Question:
    return replace(
        own,
        edited_question=edited.question,
        edited_answer=edited.answer,
        donor_question=donor.question,
        donor_answer=donor.answer,
    )


def _clusters(rows: Sequence[Question]) -> list[int]:
    """Rows get one number if a chain of shared questions, in any role, links them."""
    linked = DisjointSet([row.question for row in rows])
    for row in rows:
        for partner in filter(None, (row.edited_question, row.donor_question)):
            linked.add(partner)
            linked.merge(row.question, partner)
    numbers: dict[str, int] = {}
    return [numbers.setdefault(linked[row.question], len(numbers)) for row in rows]


def item_of(chat: Chat, row: Question, name: str, cluster: int, instruction: str) -> Item:
    usable = _is_reworded(row) and _lengths(chat, row.paraphrase) == _lengths(chat, row.question)
    item = Item(
        name,
        cluster,
        row.question,
        row.edited_question,
        row.donor_question,
        instruction=instruction,
        paraphrase=row.paraphrase if usable else "",
        improbable_reply=row.improbable_reply,
        answer=row.answer,
        edited_answer=row.edited_answer,
        donor_answer=row.donor_answer,
        around=row.around,
    )
    item = _with_lengths(item, chat)
    return item.with_reply(tokens_of(item, chat).answer(row.reply), chat) if row.reply else item


def _with_lengths(item: Item, chat: Chat) -> Item:
    roles = filter(item.wording, ("original", "edited", "donor", "paraphrase"))
    lengths = {role: len(tokens_of(item, chat).role_opening(role)) for role in roles}
    return replace(item, unequal_lengths=tuple(role for role in lengths if lengths[role] != lengths["original"]))


def _shortage(pool: Pool, item_set: int, available: int, count: int) -> str:
    unpaired = [row for row in pool.questions if not row.edited_question]
    if not unpaired:
        return f"The pool's pairs make {available} items in item set {item_set}, not {count}. Lower --items."
    for column in ("answer", "topic"):
        values = {normalise(getattr(row, column)) for row in unpaired}
        if len(values) < 3 <= len(unpaired) and "" not in values:
            return (
                f"A triad needs three different {column}s, and this pool has only {len(values)}. Leave out the "
                f"{column} column, or give your own pairs in an edited_question column."
            )
    return (
        f"Too few length-matched questions: under this model's tokenizer, item set {item_set} of the "
        f"pool has {available} items, not {count}. Lower --items, or use a larger --pool."
    )
