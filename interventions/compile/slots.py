"""Gives each stored token a slot in the bank, and each snapshot a place, reusing both after their last read.

The schedule writes steps in which a token is known by its node's serial number. This renumbers them in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kvsplice.interventions.job import NO_SLOT, Step

# From so many tokens, a second copy of them would decide how long a conversation fits in memory.
_LONG_SPAN = 1024


def assign_slots(steps: Sequence[Step]) -> int:
    """The size of the bank of K/V. A token that no later step reads gets `NO_SLOT`."""
    return _renumber(steps, read_fields=("reads", "replayed", "spare"), written_fields=("writes", "spare"))


def assign_kept_slots(steps: Sequence[Any], kept: Mapping[int, int]) -> tuple[int, dict[int, int]]:
    """For a bank that outlives the job: every token gets a new slot after the `kept` ones, and none is reused.

    Returns:
        The size of the bank, and the new tokens' slots by their serial numbers.
    """
    added: dict[int, int] = {}
    for step in steps:
        for serial in step.get("writes", ()):
            if serial != NO_SLOT and serial not in added:
                added[serial] = len(kept) + len(added)
    # Drafts are not kept, so each decoding step may use the same slots after those.
    size = first_spare = len(kept) + len(added)
    for step in steps:
        for field in {"reads", "replayed", "writes"} & step.keys():
            step[field] = [kept[serial] if serial in kept else added.get(serial, NO_SLOT) for serial in step[field]]
        if "spare" in step:
            step["spare"] = list(range(first_spare, first_spare + len(step["spare"])))
            size = max(size, first_spare + len(step["spare"]))
    return size, added


def assign_snapshots(steps: Sequence[Step]) -> int:
    """The size of the bank of snapshots. Each gets a place, since `NO_SLOT` there is the state before any token."""
    return _renumber(steps, read_fields=("starts", "snapshots"), written_fields=("snapshots",))


def _renumber(steps: Sequence[Any], read_fields: tuple[str, ...], written_fields: tuple[str, ...]) -> int:
    def serials_in(step: Any, fields: tuple[str, ...]) -> list[int]:
        return [serial for field in fields for serial in step.get(field, ()) if serial != NO_SLOT]

    last_read = {serial: index for index, step in enumerate(steps) for serial in serials_in(step, read_fields)}
    slots: dict[int, int] = {}
    free: list[int] = []
    size = 0
    for index, step in enumerate(steps):
        handed_on = set()
        if "reads" in read_fields and step["op"] == "overwrite" and len(step["reads"]) >= _LONG_SPAN:
            # A source that nothing reads again hands its own slot to the token that it overwrites.
            for source, target in zip(step["reads"], step["writes"], strict=True):
                if last_read[source] == index and source not in handed_on and target in last_read:
                    slots[target] = slots[source]
                    handed_on.add(source)
        for serial in serials_in(step, written_fields):
            if serial in last_read and serial not in slots:
                slots[serial] = free.pop() if free else size
                size = max(size, slots[serial] + 1)
        read = dict.fromkeys(serials_in(step, read_fields))
        assert read.keys() <= slots.keys(), "a step reads what no earlier step has written"
        for field in {*read_fields, *written_fields} & step.keys():
            step[field] = [slots.get(serial, NO_SLOT) for serial in step[field]]
        free += [slots.pop(serial) for serial in read if last_read[serial] == index and serial not in handed_on]
    return size
