"""Readies the user's functions to be a bed's cells, and the items that they are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from itertools import combinations
from typing import Any

from kvsplice.api.model import Model
from kvsplice.api.questions import WrittenReply
from kvsplice.api.state import StaleState
from kvsplice.beds.core.python_cells import StateMaker
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.pool import Pool
from kvsplice.conversation.conversation import Conversation
from kvsplice.interventions.errors import KvspliceError
from kvsplice.user_code import UsersCodeFailed, fingerprint, running


class BedItem:
    """One item of a bed, as a cell's function gets it. Each column of its pool is an attribute, and `item[name]` too.

    Your own columns are texts, so a number needs `float(item.dose)`.

    Attributes:
        id: its name in the results, such as `main-007`.
        question: the question that the model replied to, as it was asked.
        edited_question: the question that takes its place. `donor_question` is a third, and `paraphrase` a rewording.
        reply: the model's reply to `question`. `splice` and `conversation` give it the very tokens that were written.
        answer: the pool's answer to `question`. `edited_answer` and `donor_answer` are those to the other two.
        system: the system prompt, or None. `before` and `after` are the turns round the exchange, for `splice`.
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        vars(self).update(columns)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This item has no {name!r}. It has: {', '.join(vars(self))}.")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"BedItem({vars(self)})"


CellFunction = Callable[[Model, BedItem], StaleState]


def cell_codes(cells: Mapping[str, CellFunction], model: Model, pool: Pool) -> dict[str, str]:
    """By name, a hash of each function and of the pool's own columns, which it may read and no other hash covers."""
    if not (isinstance(cells, Mapping) and all(isinstance(name, str) and callable(f) for name, f in cells.items())):
        raise KvspliceError("cells is a dictionary from each cell's name to a function(model, item).")
    if cells and pool.differing_duplicate:
        raise KvspliceError(
            f"{pool.differing_duplicate}: this row asks what an earlier one does, with other values in your own "
            "columns, and only one of them could be an item. Give each row its own question, or each value a cell."
        )
    columns = [sorted(row.others.items()) for row in sorted(pool.questions) if row.others]
    part_names = model._handle.part_names()
    codes = {name: fingerprint([function, columns], part_names) for name, function in cells.items()}
    for one, other in combinations(codes, 2):
        if codes[one] == codes[other]:
            raise KvspliceError(
                f"The cells {one} and {other} have the same code and values. Functions that are made in a loop all see "
                "its last value, unless each takes its own as a default: `lambda model, item, dose=dose: …`."
            )
    return codes


def state_maker(name: str, function: CellFunction, model: Model, pool: Pool, visible: str) -> StateMaker:
    """`visible` is the role of the question that the plan says the cell shows, if it says."""
    handle = model._handle

    def make(item: Item) -> Conversation:
        what = f"The cell {name}, on {item.item},"
        with handle.left_as_found(what), running(what):
            state = function(model, _as_given(item, pool, model))
        if not (isinstance(state, StaleState) and state._handle is handle):
            raise UsersCodeFailed(
                f"{what} gave a {type(state).__name__}. It must give a state of the model that it gets."
            )
        _require_its_texts(what, state._conversation, item, visible)
        return state._conversation

    return make


def _as_given(item: Item, pool: Pool, model: Model) -> BedItem:
    around = item.around
    roles = {"question": "original", "edited_question": "edited", "donor_question": "donor", "paraphrase": "paraphrase"}
    columns = {
        "id": item.item,
        **{name: item.wording(role) and item.wording(role) + item.instruction for name, role in roles.items()},
        "reply": WrittenReply.of(model._handle.chat, item.reply_ids, cut=item.truncated),
        **{name: getattr(item, name) for name in ("answer", "edited_answer", "donor_answer", "improbable_reply")},
        "system": around.system or None,
        "before": [{"role": turn.role, "content": turn.content} for turn in around.before],
        "after": [{"role": turn.role, "content": turn.content} for turn in around.after],
    }
    # A row that leaves a column empty has it all the same.
    own = dict.fromkeys(pool.own_column_names, "") | pool.columns_of(item)
    return BedItem({"topic": ""} | deepcopy(own) | columns)


def _require_its_texts(what: str, conversation: Conversation, item: Item, visible: str) -> None:
    """The folder records an item's system prompt and turns, and the plan its question, as what the model was shown."""
    turns, around = [*conversation.layout.messages, *conversation.layout.pending], item.around
    if around.system and turns[0]["role"] != "system":
        raise UsersCodeFailed(f"{what} gave a state without the item's system prompt. Pass on item.system.")
    if (around.before or around.after) and len(turns) < len(around.messages_before) + len(around.after) + 2:
        raise UsersCodeFailed(
            f"{what} gave a state without the item's other turns. Pass on item.before and item.after."
        )
    if visible and not any(item.wording(visible).strip() in turn["content"] for turn in turns):
        raise UsersCodeFailed(
            f"{what} gave a state that does not show the {visible} question, as the plan says it does."
        )
