"""Writes an answer in one pass where it was foreseen, as a copy of the question is.

A draft is tried only if it begins as the model does, and is kept up to the first token that is not the argmax. So a
wrong draft costs a few tokens, and changes no text.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsplice.interventions.execution.writing import write

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvsplice.interventions.execution.state import Execution, Progress
    from kvsplice.interventions.job import Decode, Encode, Ids


def follow_drafts(
    run: Execution, step: Decode, rows: list[Progress], encode: Callable[[Execution, Encode], None]
) -> None:
    """Move each drafted row past all that its draft has right. Its K/V so far are then in the bank."""
    tops, room = run["output"]["top_tokens"], 0
    passes: list[dict[int, Ids]] = []
    for row in (row for row in rows if row["drafts"]):
        settle(row, tops[row["first"]])
        draft = next((draft for draft in row["drafts"] if list(draft[:1]) == row["feed"]), ())
        if row["phase"] == "done" or not draft:
            continue
        if len(draft) > room:
            passes.append({})
            room = step["pass_tokens"]
        passes[-1][row["index"]] = draft
        room -= len(draft)

    by_index, free = {row["index"]: row for row in rows}, step["spare"]
    for drafts in passes:
        packed = pack([by_index[index] for index in drafts], list(drafts.values()), free)
        encode(run, packed)
        chosen = [tops.pop(name) for _, name in packed["tops"]]
        for index, (first, length, _) in zip(drafts, packed["runs"], strict=True):
            row = by_index[index]
            for place in range(first, first + length):
                if row["phase"] == "done" or row["feed"] != [packed["ids"][place]]:
                    break
                row["slots"].append(free + place)
                settle(row, chosen[place])
        free += len(chosen)


def settle(row: Progress, token: int) -> None:
    """The row's fed token has joined its context, and was followed by `token`."""
    row["feed"].clear()
    row["context"] += 1
    row["position"] += 1
    row["max_steps"] -= 1
    write(row, token)


def pack(rows: list[Progress], drafts: list[Ids], free: int) -> Encode:
    """The pass that puts each draft on top of its row's context, and into the slots from `free`."""
    # With one K/V head, torch before 2.14.1 masks the last of 32n + 1 tokens wrongly on CUDA.
    if sum(map(len, drafts)) % 32 == 1:
        drafts = [*drafts[:-1], drafts[-1][:-1]]
    columns = {slot: column for column, slot in enumerate(dict.fromkeys(s for row in rows for s in row["slots"]))}
    ids: list[int] = []
    positions: list[int] = []
    runs = []
    for row, draft in zip(rows, drafts, strict=True):
        runs.append((len(ids), len(draft), [columns[slot] for slot in row["slots"]]))
        ids += draft
        positions += range(row["position"], row["position"] + len(draft))
    places = list(range(len(ids)))
    return {
        "op": "encode",
        "ids": ids,
        "positions": positions,
        "runs": runs,
        "readouts": [(place, [], None) for place in places],
        # No node of the plan has a negative name.
        "tops": [(place, -1 - place) for place in places],
        "reads": list(columns),
        "stand_ins": [],
        "attended": [],
        "kept": places,
        "writes": [free + place for place in places],
        "replayed": [],
        "paths": [],
    }
