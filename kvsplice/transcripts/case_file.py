"""Reads a file of cases, logged requests or whole conversations, and lists what is bad in it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from kvsplice.beds.items.text import read_text
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import describe_mistakes
from kvsplice.transcripts.cases import Case
from kvsplice.transcripts.formats import MESSAGE_KEYS, Request, holds_messages, is_message, read_request, read_side
from kvsplice.transcripts.history import goes_on_from, reply_to
from kvsplice.transcripts.logs import WRAPPERS, LogEntry, conversations, read_entries
from kvsplice.transcripts.messages import Json, awaits_answer

MAX_BYTES, MAX_CASES = 200_000_000, 10_000
DEFAULT_TURNS = 4
_SCORING_KEYS = ("expected", "choices")
# A key that is spelt nearly like one of these would silently go unused.
_OPTIONAL_KEYS = (*_SCORING_KEYS, "new_from", "tools", "system", "cached_tools", "cached_system")
_NEAR_MISS = 0.8

MASK = "[output omitted]"


@dataclass(frozen=True)
class BadCase:
    line: int
    cause: str


@dataclass
class CaseFile:
    path: Path
    cases: list[Case] = field(default_factory=list)
    lines: dict[str, int] = field(default_factory=dict)
    """The line of each case, by its id as text."""
    bad: list[BadCase] = field(default_factory=list)
    passed_over: int = 0
    """How many records hold no message."""

    def set_aside(self, causes: dict[str, str]) -> None:
        """Count these cases as bad. `causes` are keyed as `lines` are."""
        self.cases = [case for case in self.cases if str(case.id) not in causes]
        self.bad += [BadCase(self.lines[name], f"case {name}: {cause.rstrip('.!')}") for name, cause in causes.items()]
        self.bad.sort(key=lambda bad: bad.line)


def read_cases(path: Path, encoding: str = "utf-8", edit: str | None = None, turns: int = DEFAULT_TURNS) -> CaseFile:
    """With `edit`, each conversation gives a case for each of its last `turns`. Without it, requests are paired."""
    return cases_from(read_entries(read_text(path, MAX_BYTES, encoding), path), path, edit, turns)


def cases_from(entries: Iterable[LogEntry], path: Path, edit: str | None, turns: int) -> CaseFile:
    """`path` is what messages call their source."""
    reader = _Reader(CaseFile(path), edit, turns)
    for number, entry in enumerate(conversations(entries), 1):
        reader.read(entry, f"{path.stem}-{number}")
        if len(reader.file.cases) + len(reader.file.bad) > MAX_CASES:
            raise KvspliceError(f"{path} has more than the limit of {MAX_CASES:,} cases.")
    if not (reader.file.cases or reader.file.bad):
        advice = " One request has none before it to pair with: give --edit." if reader.previous else ""
        if reader.file.passed_over and not advice:
            advice = f" No record has cached and visible, or messages under one of {', '.join(MESSAGE_KEYS)}."
        raise KvspliceError(f"{path} holds no cases.{advice}")
    return reader.file


class _Reader:
    """A reader of entries, one after another.

    It adds each entry's cases to `file`. The next request is paired with `previous`, which a bad line clears.
    """

    def __init__(self, file: CaseFile, edit: str | None, turns: int) -> None:
        self.file, self._edit, self._turns = file, edit, turns
        self.previous: Request | None = None
        # The case that `previous` made, and the entry that began its conversation.
        self._previous_case: str | None = None
        self._conversation = ""

    def read(self, entry: LogEntry, default_id: str) -> None:
        previous, self.previous = self.previous, None
        try:
            if entry.fault:
                raise ValueError(entry.fault)
            body = _body(entry.value, default_id)
            if not holds_messages(body) and not {"expected", "new_from"} & body.keys():
                self.previous, self.file.passed_over = previous, self.file.passed_over + 1
                return
            follows, self._previous_case = self._previous_case, None
            for case in self._cases(body, previous, default_id):
                if case.derived and str(case.id) in self.file.lines:
                    # A log may give every request its conversation's id.
                    case.id = f"{case.id}:{default_id}"
                if str(case.id) in self.file.lines:
                    raise ValueError(f"the id {case.id!r} is already used on line {self.file.lines[str(case.id)]}")
                self.file.lines[str(case.id)] = entry.line
                self.file.cases.append(case)
                if self.previous:
                    case.follows, self._previous_case = follows, str(case.id)
        except (ValueError, RecursionError) as error:
            cause = describe_mistakes(error) if isinstance(error, ValidationError) else str(error)
            self.file.bad.append(BadCase(entry.line, cause))

    def _cases(self, body: Json, previous: Request | None, name: str) -> list[Case]:
        if "cached" in body or "visible" in body:
            if self._edit:
                raise ValueError("this is a case already, and --edit is for whole conversations")
            return [_written_case(body)]
        request = read_request(body)
        self.file.passed_over += request.passed_over
        if self._edit:
            return _edited_cases(body, request, self._edit, self._turns, name)
        if not awaits_answer(request.prompt.messages[-1]["role"]):
            raise ValueError(
                f"it has no last turn to answer. For a whole conversation, give --edit {' or '.join(EDITS)}"
            )
        self.previous = request
        if not (previous and goes_on_from(previous.prompt.messages, request.prompt.messages)):
            self._conversation = name
        return [_paired_case(body, previous, request, self._conversation)] if previous else []


def _body(value: Any, default_id: str) -> Json:
    """The entry as one object with an id. Proxies and batch files wrap a request's body in another."""
    if isinstance(value, list) and any(map(is_message, value)):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise ValueError("expected one JSON object a line, or a list of messages")
    body = {key.strip().lower(): inner for key, inner in value.items()}
    for wrapper in WRAPPERS:
        if isinstance(body.get(wrapper), dict) and not {"messages", "cached"} & body.keys():
            # The wrapper's other keys were never sent to a server.
            body = {key: body[key] for key in body if _meant(key) or key in ("id", "custom_id")} | body[wrapper]
    for key in sorted(body.keys() - {*_OPTIONAL_KEYS, "cached_tokens"}):
        meant = _meant(key) if holds_messages(body) else _misspelt_messages(body[key])
        if meant and meant not in body:
            raise ValueError(f"unknown key {key!r}: did you mean {meant!r}?")
    names = (body.get("id"), body.get("custom_id"), default_id)
    return {**body, "id": next(name for name in names if name is not None)}


def _meant(key: str) -> str | None:
    """The optional key that this one is, or is spelt nearly like."""
    starting = [name for name in _SCORING_KEYS if key.startswith(name)]
    return next(iter(starting + get_close_matches(key, _OPTIONAL_KEYS, 1, _NEAR_MISS)), None)


def _misspelt_messages(value: Any) -> str | None:
    """Messages under an unknown key are a mistake, and no record to pass over."""
    return "messages" if isinstance(value, list) and any(map(is_message, value)) else None


def _written_case(body: Json) -> Case:
    """Any key may be given for the cached side alone, as `cached_tools` or `cached_system`."""
    for side in ("cached", "visible"):
        if side not in body:
            raise ValueError(f"{side}: Field required")
    of_cache = {key.removeprefix("cached_"): value for key, value in body.items() if key.startswith("cached_")}
    cached = read_side({**body, **of_cache}, body["cached"], "cached")
    visible = read_side(body, body["visible"], "visible")
    return _case(cached, visible, id=body["id"], new_from=_new_from(body, visible), **_scoring(body))


def _new_from(body: Json, visible: Request) -> Any:
    """The file counts its own items, of which one may have become several messages, or several one."""
    index = body.get("new_from")
    if not isinstance(index, int) or not 0 <= index <= len(body["visible"]):
        return index
    return len(read_side(body, body["visible"][:index], "visible").prompt.messages)


def _paired_case(body: Json, previous: Request, request: Request, conversation: str) -> Case:
    """A server's cache also holds the reply that it wrote, which the next request carries."""
    held, messages = previous.prompt.messages, request.prompt.messages
    reply = reply_to(held, messages)
    if reply is not None:
        previous = Request(previous.prompt.with_messages([*held, messages[reply]]), previous.unsimulated)
    of_reply = {} if reply is None else {"new_from": reply + 1, "cache_end": "reply"}
    return _case(
        previous, request, id=body["id"], derived=True, conversation=conversation, **of_reply, **_scoring(body)
    )


def _edited_cases(body: Json, request: Request, edit: str, turns: int, conversation: str) -> list[Case]:
    """`expected` and `choices` are about the conversation's last turn."""
    cases: list[Case] = []
    for turn in islice(edited_turns(request.prompt.messages, edit), turns):
        cached = Request(request.prompt.with_messages(turn.cached), request.unsimulated)
        visible = Request(request.prompt.with_messages(turn.visible), request.unsimulated)
        name, scoring = f"{body['id']}:{edit}:{turn.answered}", {} if cases else _scoring(body)
        cases.append(
            _case(cached, visible, id=name, new_from=turn.new_from, derived=True, conversation=conversation, **scoring)
        )
    if not cases:
        raise ValueError(f"{edit} changes nothing before any turn of this conversation")
    return cases[::-1]


def _scoring(body: Json) -> Json:
    return {key: body[key] for key in _SCORING_KEYS if key in body}


def _case(cached: Request, visible: Request, **fields: Any) -> Case:
    old, new = cached.prompt, visible.prompt
    # Compared as text, since a template prints a tool's keys in their order.
    same_tools = json.dumps(old.tools) == json.dumps(new.tools)
    return Case.model_validate(
        {
            "cached": old.messages,
            "visible": new.messages,
            "tools": new.tools,
            "cached_tools": None if same_tools else old.tools or [],
            "chat_template_kwargs": new.variables or None,
            "cached_chat_template_kwargs": None if old.variables == new.variables else old.variables,
            "unsimulated": sorted(cached.unsimulated | visible.unsimulated),
            **fields,
        }
    )


class EditedTurn(NamedTuple):
    """The case at the turn of index `answered`. Visible messages from `new_from` on are not in the cache."""

    answered: int
    cached: list[Json]
    visible: list[Json]
    new_from: int


def drop_oldest(history: list[Json]) -> list[Json]:
    """Without the first exchange. Where one task is all that the user said, without its first call and results."""
    for role in ("user", "assistant"):
        starts = [index for index, message in enumerate(history) if message["role"] == role]
        if len(starts) > 1:
            return history[: starts[0]] + history[starts[1] :]
    return history


def mask_tool_results(history: list[Json]) -> list[Json]:
    return [{**message, "content": MASK} if message["role"] == "tool" else message for message in history]


EDITS: dict[str, Callable[[list[Json]], list[Json]]] = {
    "drop-oldest": drop_oldest,
    "mask-tool-results": mask_tool_results,
}


def edited_turns(messages: list[Json], edit: str) -> Iterator[EditedTurn]:
    """From the last turn backwards, each one that the model answers and whose history the edit changes."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    ends = [*replies[1:], len(messages)]
    for reply, end in reversed(list(zip(replies, ends, strict=False))):
        cached, new = messages[: reply + 1], messages[reply + 1 : end]
        if new and awaits_answer(new[-1]["role"]) and (history := EDITS[edit](cached)) != cached:
            yield EditedTurn(end - 1, cached, history + new, len(history))
