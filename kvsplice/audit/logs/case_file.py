"""Reads a file of cases, logged requests or whole conversations, and lists what is bad in it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvsplice.audit.cases import Case
from kvsplice.audit.logs.edits import EDITS, edited_turns
from kvsplice.audit.logs.entries import LogEntry, read_entries
from kvsplice.audit.logs.formats import SCORING_KEYS, Request, is_case, meant_key, read_request, read_side
from kvsplice.audit.logs.records import OTHER_RECORD, LogRecord, find_records
from kvsplice.audit.logs.request_log import RequestLog
from kvsplice.beds.items.text import read_text
from kvsplice.conversation.history import reply_to
from kvsplice.conversation.messages import Json, awaits_answer
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import describe_mistakes

MAX_BYTES, MAX_CASES = 200_000_000, 10_000
DEFAULT_TURNS = 4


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
    requests: int = 0
    """How many logged requests were read."""
    conversations: int = 0
    """How many conversations those make, or how many whole ones were read."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """By their kind, the records that are no chat requests."""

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
    file = reader.file
    for record in find_records(entries, file.passed_over):
        reader.read(record)
    reader.pair_requests()
    file.bad.sort(key=lambda bad: bad.line)
    if not (file.cases or file.bad):
        raise KvspliceError(f"{path} holds no cases. {_advice(file)}")
    return file


def _advice(file: CaseFile) -> str:
    if file.requests == 1:
        return "One request has none before it to pair with: give --edit."
    if file.requests:
        return (
            f"None of its {file.requests:,} requests goes on from another of the same session, user and model. To "
            "pair them all the same, give them one conversation_id. For whole conversations, give --edit."
        )
    return (
        'No record has a list of messages with roles. Write each request as a line such as {"messages": [{"role": '
        '"user", "content": "…"}]}, or each whole conversation, and then give --edit.'
    )


class _Reader:
    """Adds each record's cases to `file`. Logged requests wait until all are read, since a log may be in any order."""

    def __init__(self, file: CaseFile, edit: str | None, turns: int) -> None:
        self.file, self._edit, self._turns = file, edit, turns
        self._log: list[tuple[LogRecord, Request | None]] = []
        # By a case's id, the number of its record, or of the one that began its run of requests.
        self._order: dict[str | int, int] = {}

    def read(self, record: LogRecord) -> None:
        bad_before = len(self.file.bad)
        with self._listing_faults(record):
            self._read(record)
        if len(self.file.bad) > bad_before and not is_case(record.body):
            self._log.append((record, None))
        if len(self.file.cases) + len(self.file.bad) + max(0, self.file.requests - 1) > MAX_CASES:
            raise KvspliceError(f"{self.file.path} has more than the limit of {MAX_CASES:,} cases.")

    def _read(self, record: LogRecord) -> None:
        if record.fault:
            raise ValueError(record.fault)
        body = self._body(record)
        for key in sorted(body):
            if (meant := meant_key(key)) and meant not in body:
                raise ValueError(f"unknown key {key!r}: did you mean {meant!r}?")
        if is_case(body):
            if self._edit:
                raise ValueError("this is a case already, and --edit is for whole conversations")
            self._add(_written_case(body), record)
            return
        request = read_request(body)
        self.file.passed_over.update([OTHER_RECORD] * request.passed_over)
        if self._edit:
            for case in _edited_cases(body, request, self._edit, self._turns, self._name(record)):
                self._add(case, record)
            self.file.conversations += 1
        elif awaits_answer(request.prompt.messages[-1]["role"]):
            self._log.append((record, request))
            self.file.requests += 1
        else:
            raise ValueError(
                f"it has no last turn to answer. For a whole conversation, give --edit {' or '.join(EDITS)}"
            )

    def pair_requests(self) -> None:
        """Add a case for each request that follows another. Those of one run stand together."""
        log = RequestLog(self._log)
        self.file.conversations += log.conversations
        for run in log.runs():
            last_case: str | None = None
            for record, earlier, later, opening in run:
                follows, last_case = last_case, None
                with self._listing_faults(record):
                    case = _paired_case(self._body(record), earlier, later, self._name(opening))
                    self._add(case, record, order=run[0].record.number)
                    case.follows, last_case = follows, str(case.id)
        self.file.cases.sort(key=lambda case: self._order[case.id])

    def _add(self, case: Case, record: LogRecord, order: int | None = None) -> None:
        if case.derived and str(case.id) in self.file.lines:
            # A log may give every request its conversation's id.
            case.id = f"{case.id}:{self._name(record)}"
        if str(case.id) in self.file.lines:
            raise ValueError(f"the id {case.id!r} is already used on line {self.file.lines[str(case.id)]}")
        self.file.lines[str(case.id)] = record.line
        self.file.cases.append(case)
        self._order[case.id] = order or record.number

    def _name(self, record: LogRecord) -> str:
        return f"{self.file.path.stem}-{record.number}"

    def _body(self, record: LogRecord) -> Json:
        return record.body if record.body.get("id") is not None else {**record.body, "id": self._name(record)}

    @contextmanager
    def _listing_faults(self, record: LogRecord) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            cause = describe_mistakes(error) if isinstance(error, ValidationError) else str(error)
            path = record.around.path
            self.file.bad.append(BadCase(record.line, f"in {path}: {cause}" if path else cause))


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
    return {key: body[key] for key in SCORING_KEYS if key in body}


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
