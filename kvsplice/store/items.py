"""Items as they are stored, and as earlier releases stored them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from pydantic import TypeAdapter

from kvsplice.beds.items.item import Item
from kvsplice.beds.items.sums import WITH_PRODUCT, Operands

_ITEM = TypeAdapter(Item)
_FIELDS = {field.name for field in fields(Item)}
_ALWAYS_STORED = {
    *("item", "triad", "question", "edited_question", "donor_question", "reply", "reply_ids", "truncated"),
    *("instruction", "paraphrase", "improbable_reply"),
}


def item_file(kind: str) -> str:
    return "items.jsonl" if kind == "main" else f"items_{kind}.jsonl"


def as_stored(item: Item) -> dict[str, Any]:
    """An item's facts stand beside its fields, and a field that it does not use is left out."""
    always = _ITEM.dump_python(item, mode="json", include=_ALWAYS_STORED)
    used = _ITEM.dump_python(item, mode="json", exclude={"facts"}, exclude_defaults=True)
    return {**always, **item.facts, **used}


def read_item(row: dict[str, Any], answers: Mapping[str, str]) -> Item:
    """`answers` are the pool's, by question, for the items of a release that did not store them."""
    facts = {name: value for name, value in row.items() if name not in _FIELDS and isinstance(value, int | str)}
    item = _ITEM.validate_python({**row, "facts": facts})
    if "differs_in" in facts and not item.document:
        # The first release kept a sum's operands, and not the text round them.
        return replace(Operands.of(item).as_item(item.item, item.triad, WITH_PRODUCT.frame), reply_ids=item.reply_ids)
    if item.answer or item.edited_answer or item.donor_answer:
        return item
    own, edited, donor = (answers.get(item.wording(role), "") for role in ("original", "edited", "donor"))
    return replace(item, answer=own, edited_answer=edited, donor_answer=donor)
