"""Finds the chat requests in a log by their shape, however deep a proxy or a tracer has put them.

A request is an object with a list of messages under any key, which may be JSON text.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kvsplice.audit.logs.dialects import is_item, is_message_list
from kvsplice.audit.logs.entries import LogEntry
from kvsplice.audit.logs.envelope import SESSION_KEYS, Envelope, decoded, fields_of, other_than_chat, span_kind
from kvsplice.audit.logs.formats import MESSAGE_KEYS, holds_messages, is_case
from kvsplice.conversation.messages import Json

_BODY_KEYS = ("request", "body", "params")
# Where one of these holds a request, the object's other keys hold at most copies of it.
_WRAPPERS = (*_BODY_KEYS, "input", "inputs", "postdata", "text", "attributes")
_EVENT_KEYS = ("message", "payload", "item")
_NEVER_A_REQUEST = re.compile("(output|response|completion)(?!.*(request|input))|^tools$|^functions$")
_BROKEN_MESSAGES = re.compile(r'\s*+(?:\{.*?)?\[\s*+\{\s*+"(?:role|parts|content)"', re.DOTALL)
# What Langfuse stores in place of a large input.
_TRUNCATED = "<truncated due to size"
_WITHOUT_MESSAGES = "this chat span has no list of messages. Have the tracer keep them whole, as gen_ai.input.messages"
OTHER_RECORD = "other record"


@dataclass(frozen=True)
class LogRecord:
    """A request, a conversation or a case."""

    body: Json = field(default_factory=dict)
    around: Envelope = field(default_factory=Envelope)
    fault: str = ""
    """Why it could not be read, if it could not."""
    line: int = 0
    number: int = 0
    """Its place among the file's records, from 1."""


# A record, or else the kind of thing that was passed over.
_Find = LogRecord | str


def find_records(entries: Iterable[LogEntry], passed_over: Counter[str]) -> Iterator[LogRecord]:
    """In the file's order, but for events, which come last as one record for each session.

    All else is counted in `passed_over`, by its kind.
    """
    finder, number = _Finder(), 0
    sessions: dict[str, LogRecord] = {}
    for entry in entries:
        if item := _event_of(entry.value):
            session = sessions.setdefault(_session_of(entry.value), LogRecord({"messages": []}, line=entry.line))
            _add_event(session.body["messages"], item)
            continue
        finds = finder.in_entry(entry)
        records = [find for find in finds if isinstance(find, LogRecord)]
        passed_over.update(find for find in finds if isinstance(find, str))
        yield from (replace(one, line=entry.line, number=place) for place, one in enumerate(records, number + 1))
        number += len(records) or 1
    yield from (replace(session, number=place) for place, session in enumerate(sessions.values(), number + 1))


class _Finder:
    """A walk through one file. With `any_key` off, only the usual keys are taken to hold a request's messages."""

    def __init__(self) -> None:
        self._spans: set[str] = set()

    def in_entry(self, entry: LogEntry) -> list[_Find]:
        value = decoded(entry.value)
        if entry.fault or not (isinstance(value, dict) or is_message_list(value)):
            return [LogRecord(fault=entry.fault or "expected one JSON object a line, or a list of messages")]
        try:
            return self._in_object(_as_object(value), Envelope(), is_entry=True)
        except (RecursionError, TypeError, KeyError):
            return [LogRecord(fault="it is nested too deeply, or its span is malformed")]

    def _in_object(self, value: Json, around: Envelope, *, is_entry: bool = False, any_key: bool = True) -> list[_Find]:
        fields = fields_of(value)
        around, kind = around.within(fields), span_kind(fields)
        if is_case(fields):
            return [_record(fields, replace(around, time=None))]
        if self._repeats_a_span(fields, kind):
            return ["repeated span"]
        if other := other_than_chat(fields):
            return [other, *self._in_lists(fields, around)]
        found_here = _own_request(fields, around, any_key=any_key)
        if found_here and (kind or any(_messages_in(fields.get(key)) for key in MESSAGE_KEYS if key != "input")):
            return [found_here]
        # A trace may have an `input` of its own, beside the list of spans that holds the real requests.
        if _has_records(in_lists := self._in_lists(fields, around)):
            return in_lists
        if found_here:
            return [found_here]
        if _has_records(in_objects := self._in_objects(fields, around, any_key=any_key)):
            return in_objects
        if _is_meant_as_a_request(fields, is_entry=is_entry):
            return [_record(fields, around)]
        if kind:
            return [LogRecord(around=around, fault=_WITHOUT_MESSAGES)]
        return in_lists or _named(in_objects) or [OTHER_RECORD]

    def _in_lists(self, fields: Json, around: Envelope) -> list[_Find]:
        """A list in which nothing is known is no list of records, so its elements are not counted."""
        finds: list[_Find] = []
        for key, elements in fields.items():
            if isinstance(elements, list) and not is_message_list(elements) and key not in ("tools", "functions"):
                found_here = [
                    find
                    for index, element in enumerate(elements)
                    if isinstance(element, dict) or is_message_list(element)
                    for find in self._in_object(_as_object(element), around.of_element(key, index))
                ]
                finds += found_here if _named(found_here) else []
        return finds

    def _in_objects(self, fields: Json, around: Envelope, *, any_key: bool) -> list[_Find]:
        finds: list[_Find] = []
        for key in sorted(fields, key=lambda key: key not in _WRAPPERS):
            inner = None if _NEVER_A_REQUEST.search(key) else decoded(fields[key])
            if isinstance(inner, dict):
                finds += _named(self._in_object(inner, around, any_key=any_key and key not in _EVENT_KEYS))
            elif isinstance(inner, str) and _BROKEN_MESSAGES.match(inner):
                finds.append(LogRecord(around=around, fault=f"{key} holds messages as JSON text that is cut or broken"))
            if key in _WRAPPERS and _has_records(finds):
                break
        return finds

    def _repeats_a_span(self, fields: Json, kind: str) -> bool:
        """A tracer may write a span again when it ends."""
        names = fields.get("trace_id", fields.get("traceid")), fields.get("spanid", fields.get("id"))
        is_repeat = str(names) in self._spans
        if kind and all(names):
            self._spans.add(str(names))
        return is_repeat


def _as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {"messages": value}


def _has_records(finds: list[_Find]) -> bool:
    return any(isinstance(find, LogRecord) for find in finds)


def _named(finds: list[_Find]) -> list[_Find]:
    """`finds`, unless none of them is of a known kind."""
    return finds if any(find != OTHER_RECORD for find in finds) else []


def _record(fields: Json, around: Envelope, **messages: Any) -> LogRecord:
    """A span's other keys are the tracer's, and were never sent to a server."""
    is_span = span_kind(fields) or any(key.startswith("gen_ai.") for key in fields)
    sent = {key: value for key, value in fields.items() if not is_span or key in MESSAGE_KEYS}
    body = sent | around.keys | messages
    if is_span and any(isinstance(sent[0], dict) and sent[0].get("role") == "system" for sent in messages.values()):
        # Some tracers give the system text twice.
        body.pop("system", None)
    return LogRecord(body, around)


def _own_request(fields: Json, around: Envelope, *, any_key: bool) -> LogRecord | None:
    """The object as a request, if one of its own keys holds messages."""
    keys = (key for key in fields if key in MESSAGE_KEYS or (any_key and not _NEVER_A_REQUEST.search(key)))
    lists = {key: messages for key in keys if (messages := _messages_in(fields[key]))}
    if usual := next((key for key in MESSAGE_KEYS if key in lists), None):
        return _record(fields, around, **{usual: lists[usual]})
    if len(lists) > 1:
        fault = f"it has messages under {' and '.join(lists)}. Put those to audit under the key messages"
        return LogRecord(around=around, fault=fault)
    for key, messages in lists.items():
        return _record(fields | {key: None}, around, messages=messages)
    return None


def _messages_in(value: Any) -> list[Any] | None:
    """LangChain logs a batch of prompts, which mostly has one."""
    value = decoded(value)
    is_batch_of_one = isinstance(value, list) and len(value) == 1 and is_message_list(value[0])
    return value[0] if is_batch_of_one else value if is_message_list(value) else None


def _is_meant_as_a_request(fields: Json, *, is_entry: bool) -> bool:
    """A Responses request without messages, or else something whose fault the converter will name."""
    if is_entry and {"expected", "new_from"} & fields.keys():
        return True
    if not (is_entry or isinstance(fields.get("model"), str) or span_kind(fields)):
        return False
    if isinstance(items := fields.get("input"), list):
        return any(isinstance(item, dict) for item in items)
    if str(items).startswith(_TRUNCATED):
        return False
    return isinstance(items, str) or any(fields.get(key) is not None for key in MESSAGE_KEYS if key != "input")


def _event_of(record: Any) -> Json | None:
    """The message that a record is or holds, in a log that has one event a line."""
    if not isinstance(record, dict) or any(map(holds_messages, [record, *map(record.get, _BODY_KEYS)])):
        return None
    return next(filter(is_item, [*map(record.get, _EVENT_KEYS), record]), None)


def _session_of(event: Json) -> str:
    """A subagent's turns are logged among the main ones, but are a conversation of their own."""
    fields = fields_of(event)
    return str([fields.get(key) for key in (*SESSION_KEYS, "agentid")] + [bool(fields.get("issidechain"))])


def _add_event(items: list[Json], item: Json) -> None:
    """A streamed reply is logged as several events under one id, each with some of its blocks."""
    last = items[-1] if items else {}
    in_blocks = isinstance(last.get("content"), list) and isinstance(item.get("content"), list)
    if in_blocks and item.get("id") and item["id"] == last.get("id"):
        items[-1] = {**last, "content": [*last["content"], *item["content"]]}
    else:
        items.append(item)
