"""One row of a decoded batch, and what it does with each token that the model chooses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution, Row
    from kvsplice.interventions.job import Decode, Sampler


def begin_rows(run: Execution, step: Decode) -> list[Row]:
    """The step's rows. One whose prompt a prefill has ended has already written its first token."""
    rows, start = [], 0
    for declared, snapshot in zip(step["rows"], step["starts"], strict=True):
        end = start + declared["prefix_length"]
        row: Row = {
            **declared,
            "slots": step["reads"][start:end],
            "snapshot": snapshot,
            "phase": "writing",
            "fed": [],
            "feed": [] if declared["token"] is None else [declared["token"]],
            "ids": [],
            "truncated": False,
            "log_probs": [],
        }
        if declared["readout"] is not None:
            log_probs = run["distributions"][declared["readout"]]
            run["output"]["finite"] &= bool(log_probs.max().isfinite())
            write(row, chosen_token(row, int(log_probs.argmax()), log_probs))
        rows.append(row)
        start = end
    return rows


def unfinished(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["phase"] != "done"]


def copy_of(row: Row) -> Row:
    return {**row, "ids": list(row["ids"]), "fed": list(row["fed"]), "feed": list(row["feed"])}


def prefix_slots(rows: list[Row]) -> torch.Tensor:
    """The slots of the rows' prefixes, as [rows, longest]. They are padded on the left, which masks must hide."""
    longest = max(len(row["slots"]) for row in rows)
    return torch.tensor([[0] * (longest - len(row["slots"])) + row["slots"] for row in rows], dtype=torch.long)


def advance(row: Row, likeliest: int, logits: torch.Tensor) -> None:
    """Move a row past the first token of its feed, which gave `logits` [vocab] with `likeliest` as their argmax."""
    row["fed"].append(row["feed"].pop(0))
    if row["phase"] == "writing":
        write(row, chosen_token(row, likeliest, logits))
    elif row["closing"] and not row["feed"]:
        row["log_probs"] = logits.float().log_softmax(-1)[list(row["closing"]["candidates"])].tolist()
        row["phase"] = "done"


def chosen_token(row: Row, likeliest: int, logits: torch.Tensor) -> int:
    return sampled(logits, row["sampler"], len(row["ids"])) if row["sampler"] else likeliest


def sampled(logits: torch.Tensor, sampler: Sampler, step: int) -> int:
    """The largest logit under Gumbel noise, which rounding all but never changes. Any device gets this noise."""
    generator = torch.Generator().manual_seed(sampler["seeds"][step])
    uniform = torch.rand(len(logits), generator=generator, dtype=torch.float64)
    noise = -(-uniform.log()).log()
    return int((logits.cpu().double() + sampler["temperature"] * noise).argmax())


def write(row: Row, token: int) -> None:
    """Add a chosen token to the row's text. At a stop token or the cap, end the text and queue any closing."""
    closes_itself = opens_closing(row, token)
    stops = closes_itself or token in row["stops"]
    if not stops:
        row["ids"].append(token)
        row["feed"].append(token)
        row["truncated"] = len(row["ids"]) == row["max_tokens"]
    if not (stops or row["truncated"]):
        return
    if closing := row["closing"]:
        row["phase"] = "closing"
        row["feed"].extend(closing["natural"] if closes_itself else closing["forced"])
    else:
        row["phase"] = "done"


def opens_closing(row: Row, token: int) -> bool:
    """Whether the model, by writing `token`, ends its reasoning of its own accord."""
    closing = row["closing"]
    if not closing or token != closing["natural"][0]:
        return False
    return not closing["only_after"] or (bool(row["ids"]) and row["ids"][-1] in closing["only_after"])
