"""What a result has to say about its items: which are cut, moved or unfinished."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from kvsplice.analysis.results import CutTexts
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.classify import UNDECIDED
from kvsplice.beds.core.probes import THINKING, FreeText
from kvsplice.beds.items.item import Item
from kvsplice.stats.estimate import Estimate


def cut_texts(analysis: Analysis, bed: Bed, primary: str) -> list[CutTexts]:
    """For replies and for traces, where any was cut at its token cap."""

    def primary_contrast(items: list[Item]) -> Estimate:
        subset = analysis.restricted_to(items)
        bed.analyse(subset)
        return subset.contrasts[primary].estimate

    traces = [analysis.rows(probe, cell) for cell, probe in bed.design if probe.phase == THINKING]
    by_item: dict[Literal["replies", "traces"], list[list[bool]]] = {
        "replies": [[item.truncated] for item in analysis.items],
        "traces": [[bool(row.truncated) for rows in own for row in rows] for own in zip(*traces, strict=True)],
    }
    return [
        CutTexts(
            what=what,
            cut=sum(map(sum, cuts)),
            total=sum(map(len, cuts)),
            items=sum(map(any, cuts)),
            without=primary_contrast([item for item, own in zip(analysis.items, cuts, strict=True) if not any(own)]),
            within=primary_contrast([item for item, own in zip(analysis.items, cuts, strict=True) if any(own)]),
        )
        for what, cuts in by_item.items()
        if any(map(any, cuts))
    ]


def item_notes(analysis: Analysis, bed: Bed, asked: int, needs: Mapping[str, str]) -> list[str]:
    items = analysis.items
    answers = [analysis.given(probe, cell) for cell, probe in bed.design if isinstance(probe, FreeText)]
    undecided = sum(any(given and given.what == UNDECIDED for given in own) for own in zip(*answers, strict=True))
    counts = {
        "replies were cut at the token cap, and are kept": sum(item.truncated for item in items),
        "replies are empty, so nothing of theirs is stale": sum(not item.reply_ids for item in items),
        "items have questions of unequal token length, so the reply's keys are moved": sum(
            bool(item.unequal_lengths) for item in items
        ),
        "items have no donor question, and are left out of what needs one": sum(
            not item.donor_question for item in items
        ),
        "items have a copy that lacks what tells their questions apart, and is classed as other": undecided,
    }
    unfinished = asked - len(items)
    notes = [f"{unfinished} of {asked} items are unfinished and left out; rerun to resume."] * bool(unfinished)
    notes += [f"{count} of {len(items)} {what}." for what, count in counts.items() if count]
    for column in dict.fromkeys(needs.values()):
        contrasts = ", ".join(name for name in needs if needs[name] == column)
        notes.append(f"Not measured, since no item has a usable {column}: {contrasts}.")
    return notes
