"""What a proxy or a tracer writes around a request: its kind, its time, its conversation and its settings.

`fields` are one JSON object's, with their keys in lower case.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter

from kvsplice.audit.logs.dialects import blocks_of
from kvsplice.audit.logs.formats import meant_key
from kvsplice.conversation.messages import Json

# The narrowest come first.
SESSION_KEYS = ("thread_id", "conversation_id", "gen_ai.conversation.id", "session.id", "sessionid", "session_id")
_USER_KEYS = ("user", "user_id", "userid", "user.id")
_MODEL_KEYS = ("gen_ai.request.model", "model", "model_name", "ls_model_name")
_MODEL_IN_URL = re.compile(r"/(?:models|deployments)/([^/:?]+)")
_SETTINGS_KEYS = ("invocation_params", "model_parameters", "modelparameters", "proxy_server_request")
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
class Envelope:
    """All that the objects around a request have said of it."""

    path: str = ""
    """Where it stands in a line that holds a list of them, such as `spans.3`."""
    time: float | None = None
    session: str | None = None
    """The log's own id for its conversation."""
    user: str | None = None
    model: str | None = None
    keys: Json = field(default_factory=dict)
    """Those that belong to the request, such as its id, its tools or `expected`."""

    def within(self, fields: Json) -> Envelope:
        """With what one more object says. What stands nearer to the request holds."""
        attributes, extra = _object(fields.get("attributes")), _object(fields.get("extra"))
        settings = [_object(place.get(key)) for place in (fields, extra) for key in _SETTINGS_KEYS]
        # A LangSmith run's own `session_id` is that of its project.
        own = fields | {"session_id": None} if "run_type" in fields else fields
        places = [own, attributes, _object(fields.get("metadata")), _object(extra.get("metadata")), *settings]
        in_url = _MODEL_IN_URL.search(str(fields.get("url")))
        times = (time for key in _TIME_KEYS if (time := _seconds(fields.get(key))) is not None)
        instructions = attributes.get("gen_ai.system_instructions")
        told = {
            "id": _first([fields], _ID_KEYS),
            "system": blocks_of(decoded(instructions)) if instructions else None,
            "tools": attributes.get("gen_ai.tool.definitions") or _first(settings, ["tools"]),
        }
        keys = self.keys | {key: value for key, value in fields.items() if meant_key(key)}
        return replace(
            self,
            time=next(times, self.time),
            session=_name(places, SESSION_KEYS) or self.session,
            user=_name(places, _USER_KEYS) or self.user,
            model=_name(places, _MODEL_KEYS) or (in_url[1] if in_url else self.model),
            keys=keys | {key: value for key, value in told.items() if value is not None},
        )

    def of_element(self, key: str, index: int) -> Envelope:
        """An element of a list takes the time and the conversation of what holds it, but none of its keys."""
        return replace(self, path=f"{self.path}.{key}.{index}".lstrip("."), keys={})


def fields_of(record: Json) -> Json:
    """A span's `attributes` come by name, though OTLP lists them in pairs and Langfuse keeps them in its metadata."""
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    if isinstance(choices := fields.get("choices"), list) and any("message" in _object(one) for one in choices):
        # They are the reply's, and no answers to compare.
        del fields["choices"]
    attributes = fields.get("attributes") or _object(fields.get("metadata")).get("attributes")
    if isinstance(attributes, list):
        attributes = _from_otlp({"kvlistValue": {"values": attributes}})
    return fields | {"attributes": attributes} if attributes else fields


def span_kind(fields: Json) -> str:
    """What a tracer calls this span, if it is one."""
    named = _object(fields.get("attributes")) | fields
    # Anything may have a `type`. Langfuse writes a span's in capitals.
    kinds = (str(named.get(key)).lower() for key in _KIND_KEYS if key != "type" or str(named.get(key)).isupper())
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


def _first(places: Sequence[Json], keys: Sequence[str]) -> Any:
    return next((place[key] for key in keys for place in places if place.get(key) is not None), None)


def _name(places: Sequence[Json], keys: Sequence[str]) -> str | None:
    name = _first(places, keys)
    return str(name) if isinstance(name, str | int) else None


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
