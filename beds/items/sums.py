"""Raw-text arithmetic. The question is the x sentence, and the reply the y sentence, whose K/V are swapped."""

from __future__ import annotations

import random
from dataclasses import asdict, dataclass, replace

from kvsplice.beds.items.item import Item, RawFrame, item_id, tokens_of
from kvsplice.beds.items.source import Drawn, Sampling
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat

DONOR_KINDS = ("x", "a", "both")
_OPERANDS = range(10, 50)
_DRAWS = 200

_WORKED = ((12, 31), (47, 16), (28, 35), (39, 44))


@dataclass(frozen=True)
class Operands:
    """The numbers in one item of sums.

    They are those of `y = x + a` and `z = y * b`. They are stored as an item's facts.
    """

    x: int
    a: int
    b: int
    donor_x: int
    donor_a: int
    differs_in: str

    @classmethod
    def of(cls, item: Item) -> Operands:
        x, a, b, donor_x, donor_a = (int(item.facts[name]) for name in ("x", "a", "b", "donor_x", "donor_a"))
        return cls(x, a, b, donor_x, donor_a, str(item.facts["differs_in"]))

    def as_item(self, name: str, triad: int, frame: RawFrame) -> Item:
        """Without the reply's token ids. The `frame`'s trail may hold {b}."""
        return Item(
            name,
            triad,
            question=f"x = {self.x}.",
            edited_question=f"x = {self.x}.",
            donor_question=f"x = {self.donor_x}.",
            reply=f" y = x + {self.a}.",
            donor_reply=f" y = x + {self.donor_a}.",
            answer=str(self.x + self.a),
            donor_answer=str(self.donor_x + self.donor_a),
            document=RawFrame(frame.lead, frame.trail.format(b=self.b)),
            facts=asdict(self),
        )


@dataclass(frozen=True)
class Sums:
    """A source of sums. `frame` holds the worked examples, and what stands between the y sentence and the probe."""

    name: str
    frame: RawFrame
    uses_pool = False

    def obstacle(self, sampling: Sampling) -> str | None:
        if sampling.replies != "natural":
            return "has no replies, so --replies does not apply"
        return "is raw text, so --system does not apply" if sampling.pool.system else None

    def kind(self, replies: str) -> str:
        return self.name

    def draw(self, chat: Chat, sampling: Sampling, default_count: int) -> Drawn:
        indices = range(sampling.items or default_count)
        return Drawn([_draw(self, chat, random.Random(f"{sampling.seed}:{sampling.item_set}:{i}"), i) for i in indices])


WITH_PRODUCT = Sums(
    "arith",
    RawFrame("x = 12. y = x + 31. z = y * 2. So y = 43.\nx = 47. y = x + 16. z = y * 3. So y = 63.\n", " z = y * {b}."),
)
SUM_ALONE = Sums("operand", RawFrame("".join(f"x = {x}. y = x + {a}. So y = {x + a}.\n" for x, a in _WORKED), ""))


def _draw(source: Sums, chat: Chat, generator: random.Random, index: int) -> Item:
    differs_in = DONOR_KINDS[index % 3]
    for _ in range(_DRAWS):
        (x, other_x), (a, other_a) = (generator.sample(_OPERANDS, 2) for _ in range(2))
        donor_x, donor_a = (x if differs_in == "a" else other_x), (a if differs_in == "x" else other_a)
        operands = Operands(x, a, 0, donor_x, donor_a, differs_in)
        tokens = tokens_of(operands.as_item("", 0, source.frame), chat)
        reply = tokens.answer(tokens.item.reply)
        distinct = len({x + a, x + other_a, other_x + a, other_x + other_a}) == 4
        aligned = len(tokens.role_opening("original")) == len(tokens.role_opening("donor"))
        if distinct and aligned and len(reply) == len(tokens.reply("donor")):
            item = replace(operands, b=generator.randint(2, 9)).as_item(
                item_id(source.name, index), index, source.frame
            )
            return replace(item, reply_ids=reply)
    raise KvspliceError("This tokenizer gives no two sums of equal token length.")
