"""What a result has to say about its items: which are cut, moved or unfinished."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from kvsplice.analysis.results import CutTexts
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.probes import THINKING
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.text import normalise
from kvsplice.stats.estimate import Estimate


def cut_texts(analysis: Analysis, registered: Registered) -> list[CutTexts]:
    """For replies and for traces, where any was cut at its token cap."""

    def primary_contrast(items: list[Item]) -> Estimate:
        subset = analysis.restricted_to(items)
        registered.bed.analyse(subset)
        return subset.contrasts[registered.entry.primary_contrast].estimate

    traces = [analysis.rows(probe, cell) for cell, probe in registered.bed.design if probe.phase == THINKING]
    by_item: dict[Literal["replies", "traces"], list[list[bool]]] = {
        "replies": [[item.truncated] for item in analysis.items],
        "traces": [[bool(row.truncated) for rows in own for row in rows] for own in zip(*traces, strict=True)],
    }
    return [
        CutTexts(
            what=what,
            cut=sum(map(sum, cuts)),
            total=sum(map(len, cuts)),
            without=primary_contrast([item for item, own in zip(analysis.items, cuts, strict=True) if not any(own)]),
            within=primary_contrast([item for item, own in zip(analysis.items, cuts, strict=True) if any(own)]),
        )
        for what, cuts in by_item.items()
        if any(map(any, cuts))
    ]


def item_notes(items: Sequence[Item], asked: int, needs: Mapping[str, str]) -> list[str]:
    alike = sum(not item.document and normalise(item.question) == normalise(item.edited_question) for item in items)
    counts = {
        "replies were cut at the token cap, and are kept": sum(item.truncated for item in items),
        "replies are empty, so nothing of theirs is stale": sum(not item.reply_ids for item in items),
        "items have questions of unequal token length, so the reply's keys are moved": sum(
            bool(item.unequal_lengths) for item in items
        ),
        "items have no donor question, and are left out of what needs one": sum(
            not item.donor_question for item in items
        ),
        "edits change only case or punctuation, which a free-text answer is not judged on": alike,
    }
    unfinished = asked - len(items)
    notes = [f"{unfinished} of {asked} items are unfinished and left out; rerun to resume."] * bool(unfinished)
    notes += [f"{count} of {len(items)} {what}." for what, count in counts.items() if count]
    for column in dict.fromkeys(needs.values()):
        contrasts = ", ".join(name for name in needs if needs[name] == column)
        notes.append(f"Not measured, since no item has a usable {column}: {contrasts}.")
    return notes
