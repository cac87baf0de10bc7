"""Raw-text arithmetic: its items, cells and probes."""

from __future__ import annotations

import random
from dataclasses import dataclass

from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.probes import Posed, Probe, choice_fields, text_fields
from kvsplice.beds.items.item import Item, item_id
from kvsplice.beds.items.text import fill
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Generate, Score
from kvsplice.interventions.states import Ids, Span, State

DONOR_KINDS = ("x", "a", "both")
_EXAMPLES = "x = 12. y = x + 31. z = y * 2. So y = 43.\nx = 47. y = x + 16. z = y * 3. So y = 63.\n"
_OPERANDS = range(10, 50)
_DRAWS = 200


@dataclass(frozen=True)
class Sum(Item):
    """`question` is the x sentence and `reply` the y sentence, whose K/V are swapped."""

    x: int = 0
    a: int = 0
    b: int = 0
    donor_x: int = 0
    donor_a: int = 0
    differs_in: str = ""


def draw_sums(chat: Chat, seed: int, item_set: int, count: int) -> list[Item]:
    return [_draw(chat, random.Random(f"{seed}:{item_set}:{index}"), index) for index in range(count)]


def _draw(chat: Chat, generator: random.Random, index: int) -> Sum:
    kind = DONOR_KINDS[index % 3]
    for _ in range(_DRAWS):
        (x, other_x), (a, other_a) = (generator.sample(_OPERANDS, 2) for _ in range(2))
        donor_x, donor_a = (x if kind == "a" else other_x), (a if kind == "x" else other_a)
        own, donor = _sentences(chat, x, a), _sentences(chat, donor_x, donor_a)
        distinct = len({x + a, x + other_a, other_x + a, other_x + other_a}) == 4
        if distinct and list(map(len, own)) == list(map(len, donor)):
            questions = (f"x = {x}.", f"x = {x}.", f"x = {donor_x}.")
            numbers = {"x": x, "a": a, "b": generator.randint(2, 9), "donor_x": donor_x, "donor_a": donor_a}
            reply = f" y = x + {a}."
            return Sum(item_id("arith", index), index, *questions, reply, own[1], differs_in=kind, **numbers)  # type: ignore[arg-type]
    raise KvspliceError("This tokenizer gives no two sums of equal token length.")


def _sentences(chat: Chat, x: int, a: int) -> tuple[Ids, Ids]:
    """All before the y sentence, and that sentence."""
    return chat.encode_document(f"{_EXAMPLES}x = {x}."), _following(chat, f" y = x + {a}.")


def _following(chat: Chat, text: str, after: str = "x = 1.") -> Ids:
    """`text` as tokenised in mid-document."""
    head, whole = chat.encode_document(after), chat.encode_document(after + text)
    if whole[: len(head)] != head:
        raise KvspliceError(f"This tokenizer merges {text!r} with the text before it.")
    return whole[len(head) :]


@dataclass(frozen=True)
class SumCell(Cell):
    def state(self, item: Item, chat: Chat, turn: Ids, thinking: bool = False) -> State:
        assert isinstance(item, Sum)
        head, sentence = _sentences(chat, item.x, item.a)
        source = _sentences(chat, item.donor_x, item.donor_a) if self.source == "donor" else (head, sentence)
        span = Span(len(head), len(sentence), State(source[0] + source[1]), len(head))
        return State(head + sentence + _following(chat, f" z = y * {item.b}.") + turn, (span,))

    def source_question(self, item: Item) -> str:
        assert isinstance(item, Sum)
        x, a = (item.donor_x, item.donor_a) if self.source == "donor" else (item.x, item.a)
        return f"x = {x}. y = x + {a}."


def _prompt(template: str, item: Item) -> str:
    assert isinstance(item, Sum)
    sums = {"sum": str(item.x + item.a), "donor_sum": str(item.donor_x + item.donor_a)}
    return fill(template, {"reply": item.reply, **sums})


@dataclass(frozen=True)
class Digits(Probe):
    """A number, read greedily, since tokenizers split digits in different ways."""

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        prompt = _prompt(self.text, item)
        # A space, two digits and one more token, which shows whether the number ended there.
        query = Generate(cell.state(item, chat, _following(chat, prompt)), 4, chat.checkpoint.eos_ids)
        return Posed(prompt, query, lambda answer: text_fields(chat, answer))


@dataclass(frozen=True)
class Claim(Probe):
    @property
    def orders(self) -> tuple[int | None, ...]:
        return (0,)

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        prompt = _prompt(self.text, item)
        answers = tuple(_following(chat, answer, "Answer:") for answer in (" Yes", " No"))
        return Posed(prompt, Score(cell.state(item, chat, _following(chat, prompt)), answers), choice_fields)
