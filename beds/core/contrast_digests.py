"""A digest of what each contrast of a built-in bed computes.

The bed is analysed on invented answers, which differ with every item, cell, probe and wording. So the digest changes
when a contrast reads or computes anything else, and stays when its code is only rewritten.

Stored hashes depend on every value here, so none may change.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from functools import cache

import numpy as np
from kvsplice.beds.core.analysis import Analysis, Contrast
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.items.item import Item, item_id
from kvsplice.prereg.document import digest

_ITEMS = 24
_DIGITS = 6


def contrast_digests(bed: Bed, named: Collection[str]) -> dict[str, str]:
    """By name, for the contrasts that are planned, and for any post hoc one that a plan has `named`."""
    return {name: own for name, (own, post_hoc) in _digests(bed).items() if not post_hoc or name in named}


@cache
def _digests(bed: Bed) -> dict[str, tuple[str, bool]]:
    items, readout = [_invented_item(number) for number in range(_ITEMS)], bed.readouts("letters")[0]
    rows: dict[Key, Measurement] = {}
    for cell, probe in bed.design:
        meaning = repr([_definition(cell), _definition(probe), _definition(probe.read_as("words"))])
        for item in items:
            rows |= {key: _invented_row(key, item, meaning) for key in probe.keys(item, cell)}
    analysis = Analysis(items, rows, readout)
    bed.analyse(analysis)
    return {name: (_digest(contrast), contrast.post_hoc) for name, contrast in analysis.contrasts.items()}


def _digest(contrast: Contrast) -> str:
    # Adding zero turns a negative zero positive.
    columns = [(np.round(column.values, _DIGITS) + 0.0).tolist() for column in contrast.columns]
    return digest([contrast.unit, columns])


def _definition(declared: object) -> object:
    """The values of a cell's or a probe's fields. One at its default is left out, so that a field can be added."""
    if isinstance(declared, tuple):
        return [_definition(part) for part in declared]
    if not is_dataclass(declared):
        return declared
    values = ((getattr(declared, field.name), field.default) for field in fields(declared))
    return [_definition(value) for value, default in values if value != default]


def _invented_item(number: int) -> Item:
    """It has all that any bed reads: questions, the numbers of a sum, and a note's length."""
    sums = {"x": 10 + number, "a": 100, "b": 2, "donor_x": 50 + number, "donor_a": 200}
    return Item(
        item_id("main", number),
        triad=number // 3,
        question="Which river crosses Vienna?",
        edited_question="How tall can giraffes grow?",
        donor_question="Who painted these sunflowers?",
        paraphrase="Vienna lies on which river?",
        reply="That would be the Danube.",
        reply_ids=tuple(range(1 + number)),
        answer="Danube",
        edited_answer="Five metres",
        donor_answer="Van Gogh",
        facts={**sums, "differs_in": ("x", "a", "both")[number % 3], "note_tokens": 20 + number},
    )


def _invented_row(key: Key, item: Item, meaning: str) -> Measurement:
    noise = hashlib.sha256(f"{meaning} {key.item} {key.order}".encode()).digest()
    x, a, donor_x, donor_a = (int(item.facts[name]) for name in ("x", "a", "donor_x", "donor_a"))
    total = (x + a, donor_x + donor_a, x + donor_a)[noise[0] % 3]
    copied = (item.question, item.edited_question, item.donor_question, item.reply)[noise[1] % 4]
    ending = ("So the answer is yes.", "So the answer is no.", "Nothing more.")[noise[2] % 3]
    return Measurement(
        **key._asdict(),
        prompt="",
        log_odds=(noise[3] - 127.5) / 32,
        mass=1,
        text=f"{total}. {copied} {ending}",
        truncated=False,
    )
