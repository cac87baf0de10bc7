"""What one row of a generation does with each token that the model chooses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Progress
    from kvsplice.interventions.job import DecodeRow


def begun(row: DecodeRow, slots: list[int]) -> Progress:
    return {
        **row,
        "slots": slots,
        "phase": "writing",
        "fed": [],
        "feed": [row["token"]],
        "ids": [],
        "truncated": False,
        "log_probs": [],
    }


def advance(row: Progress, token: int, logits: torch.Tensor) -> None:
    """Move a row past the first token of its feed, which gave `logits` [vocab] with `token` as their argmax."""
    row["fed"].append(row["feed"].pop(0))
    if row["phase"] == "writing":
        write(row, sampled(logits, row["sampling"], len(row["ids"])) if row["sampling"] else token)
    elif row["closing"] and not row["feed"]:
        row["log_probs"] = logits.float().log_softmax(-1)[list(row["closing"][2])].tolist()
        row["phase"] = "done"


def sampled(logits: torch.Tensor, sampling: tuple[float, list[int]], step: int) -> int:
    """By the largest logit under Gumbel noise, which rounding all but never changes. Any device gets this noise."""
    temperature, seeds = sampling
    uniform = torch.rand(len(logits), generator=torch.Generator().manual_seed(seeds[step]), dtype=torch.float64)
    return int((logits.cpu().double() - temperature * (-uniform.log()).log()).argmax())


def write(row: Progress, token: int) -> None:
    natural, forced, _, only_after = row["closing"] or ((), (), (), ())
    primed = not only_after or (bool(row["ids"]) and row["ids"][-1] in only_after)
    closed = primed and token in natural[:1]
    stopped = closed or token in row["stops"]
    if not stopped:
        row["ids"].append(token)
        row["feed"].append(token)
        row["truncated"] = len(row["ids"]) == row["max_tokens"]
    if stopped or row["truncated"]:
        row["phase"] = "closing" if row["closing"] else "done"
        row["feed"].extend(natural if closed else forced)


def foreseen(row: Progress, draft: list[int]) -> list[int]:
    """All that the row would put through the model, from its start, if the model went on to choose `draft`."""
    trial: Progress = {**row, "ids": [*row["ids"]], "feed": [*row["feed"]]}
    for token in draft:
        if trial["phase"] == "writing":
            write(trial, token)
    return [*row["fed"], *trial["feed"]][: row["max_steps"]]
