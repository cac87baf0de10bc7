"""All that is known of what earlier releases stored. A folder's files pass through here as they are read.

Headers and rows are brought to today's fields, so no other module meets an old one. A field that cannot be worked out
is left None: a case's `cached_tokens` and `source`, an answer's `reused_tokens`, a replay's `conversation` and
`control`, and a server check's `fit`.
"""

from __future__ import annotations

import json
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Indel

from kvsplice.beds.items.item import Item
from kvsplice.beds.items.sums import WITH_PRODUCT, Operands
from kvsplice.conversation.alignment import MIN_RUN
from kvsplice.conversation.history import without_trace
from kvsplice.prereg.document import REGISTRY
from kvsplice.store.files import as_json, locked, replace_file

Json = dict[str, Any]
ReadRows = Callable[[str], Iterable[Json]]
"""Gives the rows of another file of the same folder, as they are stored."""

_FIRST_SCENARIOS = ["deleted-turn", "edited-turn", "rolled-back-turn", "reordered-passages", "fresh-conversation"]


def upgraded_header(file: str, header: Json, read_rows: ReadRows) -> Json:
    """The JSON of a folder's header, whose name is `file`, with today's fields."""
    if file == "server_check.json":
        header["settings"] = {"scenarios": _FIRST_SCENARIOS, **header["settings"]}
    if file == "manifest.json":
        for record in header.get("beds", {}).values():
            # In a custom bed, `span = "question"` once stood for the tokens in which the questions differ.
            record.setdefault("question_span", "differing")
        if header.get("audit") and not header.get("audit_requests"):
            header["audit_requests"] = _implied_requests(read_rows)
    return header


def _implied_requests(read_rows: ReadRows) -> list[Json]:
    """Where a manifest does not say what an audit was asked, each of its cases is held to every policy there."""
    # A damaged row is reported when its own file is read.
    cases = [str(row.get("case")) for row in read_rows("audit_cases.jsonl")]
    policies = list(dict.fromkeys(str(row.get("policy")) for row in read_rows("audit.jsonl")))
    return [{"cases": cases, "policies": policies}] if cases else []


def row_upgrader(file: str, read_rows: ReadRows) -> Callable[[Json], Json]:
    """What gives each row of `file` today's fields."""

    @cache
    def cases() -> dict[str, Json]:
        return {str(row["case"]): row for row in read_rows("audit_cases.jsonl")}

    upgraders: dict[str, Callable[[Json], Json]] = {
        "audit_cases.jsonl": _upgraded_case,
        "audit.jsonl": lambda row: _upgraded_answer(row, cases),
        "server_replays.jsonl": _upgraded_replay,
    }
    return upgraders.get(file, lambda row: row)


def _upgraded_case(row: Json) -> Json:
    """Without an alignment, the cache was stored only with the new turns after it, so those tokens are aligned."""
    if "unchanged" not in row:
        matches = Indel.opcodes(row["keep_all_tokens"], row["visible_tokens"]).as_matching_blocks()
        row["unchanged"] = [tuple(match) for match in matches if match.size >= MIN_RUN or match.a == match.b == 0]
    return row


def _upgraded_answer(row: Json, cases: Callable[[], Mapping[str, Json]]) -> Json:
    if "said" in row and "saved_tokens" in row:
        return row
    case = cases().get(str(row["case"]), {})
    row.setdefault("said", {"answer": without_trace(row["text"], in_trace=case.get("opens_trace", False))})
    saved_tokens = row["stale_tokens"]
    if row["policy"] == "keep-all" and row["stale"]:
        prefix, cached = row["stale"][0]
        by_a_prefix_cache, by_keep_all = len(case.get("visible_tokens", ())) - prefix, row["tokens"] - cached
        saved_tokens = by_a_prefix_cache - by_keep_all
    row.setdefault("saved_tokens", saved_tokens)
    return row


def _upgraded_replay(row: Json) -> Json:
    for answer in (row["warm"], row["cold"], row["second_cold"]):
        answer["said"] = answer.get("said") or {"answer": answer["text"]}
    return row


def upgraded_item(item: Item, pool_answers: Mapping[str, str]) -> Item:
    """An item that was stored without its sum's text, or without its answers, with them. Those are by question."""
    if "differs_in" in item.facts and not item.document:
        with_text = Operands.of(item).as_item(item.item, item.triad, WITH_PRODUCT.frame)
        return replace(with_text, reply_ids=item.reply_ids)
    if item.answer or item.edited_answer or item.donor_answer:
        return item
    original, edited, donor = (pool_answers.get(item.wording(role), "") for role in ("original", "edited", "donor"))
    return replace(item, answer=original, edited_answer=edited, donor_answer=donor)


def are_stored_tokens(tokens: Sequence[str], stored: Sequence[str]) -> bool:
    """Whether the texts of some tokens are the `stored` ones, which may lack SentencePiece's spaces."""
    return [token.strip() for token in tokens] == [token.strip() for token in stored]


def todays_hash(recorded: str) -> str:
    """A registry entry's `recorded` hash, as it is computed today."""
    return _todays_hashes().get(recorded, recorded)


@cache
def _todays_hashes() -> dict[str, str]:
    return tomllib.loads((REGISTRY / "stored_hashes.toml").read_text(encoding="utf-8"))


def mark_withdrawn(folder: Path, bed: str, reason: str) -> None:
    """Take back the verdicts in a withdrawn bed's file. Its figures stay, since nothing can compute them again."""
    path = folder / "verdicts" / f"{bed}.json"
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError), locked(folder):
        stored = json.loads(path.read_bytes())
        for result in (stored, *stored["readouts"].values()):
            result.setdefault("registered_verdict", result["verdict"])
            result |= {key: "WITHDRAWN" for key in ("verdict", "triad_verdict") if key in result} | {"meaning": reason}
        replace_file(path, as_json(stored))
