"""Writes an answer in one pass where it was foreseen, as a copy of the reply is.

A draft is tried only if it begins as the model does, and is kept up to the first token that is not the argmax. So a
wrong draft costs a few tokens, and changes no text.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvsplice.interventions.execution.writing import write

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvsplice.interventions.execution.state import Execution, Progress
    from kvsplice.interventions.job import Decode, Encode


def follow_drafts(
    run: Execution, step: Decode, rows: list[Progress], encode: Callable[[Execution, Encode], None]
) -> None:
    """Move each drafted row past all that its draft has right. Its K/V so far are then in the bank."""
    tops, room = run["output"]["top_tokens"], 0
    passes: list[list[Progress]] = []
    for row in (row for row in rows if row["draft"]):
        settle(row, tops[row["first"]])
        if row["phase"] == "done" or row["feed"] != [row["draft"][0]]:
            continue
        if len(row["draft"]) > room:
            passes.append([])
            room = step["pass_tokens"]
        passes[-1].append(row)
        room -= len(row["draft"])

    free = step["spare"]
    for together in passes:
        packed = pack(together, free)
        encode(run, packed)
        chosen = [tops.pop(name) for _, name in packed["tops"]]
        for row, (first, length, _) in zip(together, packed["runs"], strict=True):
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


def pack(rows: list[Progress], free: int) -> Encode:
    """The pass that puts each draft on top of its row's context, and into the slots from `free`."""
    drafts = [row["draft"] for row in rows]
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
