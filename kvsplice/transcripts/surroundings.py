"""What a proxy or a tracer writes around a request: its kind, its time, its conversation and its settings.

`fields` are one JSON object's, with their keys in lower case.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter

from kvsplice.transcripts.dialects import blocks_of
from kvsplice.transcripts.formats import meant_key
from kvsplice.transcripts.messages import Json

SESSION_KEYS = ("sessionid", "session_id", "conversation_id", "thread_id", "gen_ai.conversation.id")
_ID_KEYS = ("id", "custom_id", "spanid")
_TIME_KEYS = ("starttime", "start_time", "starttimeunixnano", "starteddatetime", "timestamp", "created_at", "created")
_KIND_KEYS = ("gen_ai.operation.name", "openinference.span.kind", "run_type", "type")
_CHAT_KINDS = ("chat", "generation", "llm", "generate_content")
_OTHER_KINDS = re.compile(
    "agent|chain|embeddings?|evaluator|guardrail|parser|prompt|reranker|retriev(al|er)|span|tool|"
    "execute_tool|(create|invoke)_(agent|workflow)"
)
_OTHER_ENDPOINT = re.compile(r"[/:](embed[a-z]*|moderations|rerank|speech|(count|input)_?tokens|tokenize)/?(\?|$)")
_JSON_TEXT = re.compile(r'\s*"?\s*[\[{]')
_TIME = TypeAdapter(datetime)
# Seconds since 1970 stay below this, so a larger count is in a smaller unit.
_MOST_SECONDS = 1e11


@dataclass(frozen=True)
class Surroundings:
    """All that the objects around a request have said of it."""

    path: str = ""
    """Where it stands in a line that holds a list of them, such as `spans.3`."""
    time: float | None = None
    session: str | None = None
    """The log's own id for its conversation."""
    keys: Json = field(default_factory=dict)
    """Those that belong to the request, such as its id, its tools or `expected`."""

    def within(self, fields: Json) -> Surroundings:
        """With what one more object says. What stands nearer to the request holds."""
        attributes, extra = _object(fields.get("attributes")), _object(fields.get("extra"))
        places = (fields, attributes, _object(fields.get("metadata")), _object(extra.get("metadata")))
        sessions = (str(place[key]) for place in places for key in SESSION_KEYS if place.get(key))
        times = (time for key in _TIME_KEYS if (time := _seconds(fields.get(key))) is not None)
        instructions = attributes.get("gen_ai.system_instructions")
        told = {
            "id": next((fields[key] for key in _ID_KEYS if fields.get(key) is not None), None),
            "model": attributes.get("gen_ai.request.model", fields.get("model")),
            "system": blocks_of(decoded(instructions)) if instructions else None,
            "tools": attributes.get("gen_ai.tool.definitions", _object(extra.get("invocation_params")).get("tools")),
        }
        keys = self.keys | {key: value for key, value in fields.items() if meant_key(key)}
        keys |= {key: value for key, value in told.items() if value is not None}
        return replace(self, time=next(times, self.time), session=next(sessions, self.session), keys=keys)

    def of_element(self, key: str, index: int) -> Surroundings:
        """An element of a list takes the time and the conversation of what holds it, but none of its keys."""
        return replace(self, path=f"{self.path}.{key}.{index}".lstrip("."), keys={})


def fields_of(record: Json) -> Json:
    """A span's `attributes` come by name, though OTLP lists them in pairs and Langfuse keeps them in its metadata."""
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    attributes = fields.get("attributes") or _object(fields.get("metadata")).get("attributes")
    if isinstance(attributes, list):
        attributes = _from_otlp({"kvlistValue": {"values": attributes}})
    return fields | {"attributes": attributes} if attributes else fields


def span_kind(fields: Json) -> str:
    """What a tracer calls this span, if it is one."""
    named = _object(fields.get("attributes")) | fields
    kinds = (str(named.get(key)).lower() for key in _KIND_KEYS)
    return next((kind for kind in kinds if kind in _CHAT_KINDS or _OTHER_KINDS.fullmatch(kind)), "")


def other_than_chat(fields: Json) -> str:
    """What it is, if it is known to be no chat request, whatever its shape."""
    if (kind := span_kind(fields)) and kind not in _CHAT_KINDS:
        return f"{kind} span"
    if endpoint := _OTHER_ENDPOINT.search(str(fields.get("url", "")).lower()):
        return f"{endpoint[1]} request"
    embeds = {"encoding_format", "dimensions"} & fields.keys() or "embed" in str(fields.get("model")).lower()
    return "embeddings request" if embeds and "input" in fields else ""


def decoded(value: Any) -> Any:
    """JSON text as its value, even if it was encoded twice. Anything else stays as it is."""
    if isinstance(value, str) and _JSON_TEXT.match(value):
        with suppress(ValueError, RecursionError):
            return decoded(json.loads(value))
    return value


def _object(value: Any) -> Json:
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def _from_otlp(value: Any) -> Any:
    """OTLP wraps every value in an object that names its type."""
    if not (isinstance(value, dict) and len(value) == 1):
        return value
    ((kind, inner),) = value.items()
    if kind not in ("kvlistValue", "arrayValue"):
        return inner
    values = _object(inner).get("values") or []
    if kind == "arrayValue":
        return list(map(_from_otlp, values))
    return {str(pair.get("key")): _from_otlp(pair.get("value")) for pair in map(_object, values)}


def _seconds(time: Any) -> float | None:
    """From a count since 1970 in any unit, or from ISO 8601, where no zone means UTC."""
    if time is None:
        return None
    with suppress(ValueError, TypeError, OverflowError):
        counts = (float(time) / 1000**step for step in range(4))
        return next((count for count in counts if count < _MOST_SECONDS), None)
    with suppress(ValueError):
        moment = _TIME.validate_python(time)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
