"""The tool calls that a model wrote as JSON in its answer."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from kvsplice.audit.messages import Function

_NAMED_OBJECT = re.compile(r'\{\s*"(?:name|arguments|parameters|type)"\s*:')
_CALL_TAG = re.compile(r"</?\|?tool_call|\[TOOL_CALLS\]|<\|python_tag\|>|<function", re.IGNORECASE)


@dataclass(frozen=True)
class Written:
    """An answer, as its whole `calls` and the `prose` around them, which leaves out white space."""

    calls: list[Function]
    prose: str

    def has_calls_of(self, other: Written) -> bool:
        """Parallel calls may come in any order."""
        return sorted(map(_canonical, self.calls)) == sorted(map(_canonical, other.calls))


def is_call(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str) and bool(_arguments_key(value))


def opens_call(text: str) -> bool:
    return bool(_CALL_TAG.search(text) or _NAMED_OBJECT.search(text))


def read_calls(text: str) -> Written:
    calls, prose, position = [], "", 0
    while opening := _NAMED_OBJECT.search(text, position):
        try:
            value, end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            value, end = None, opening.end()
        if is_call(value):
            calls.append(Function(name=value["name"], arguments=value[_arguments_key(value)]))
            prose += text[position : opening.start()]
        else:
            prose += text[position:end]
        position = end
    return Written(calls, "".join((prose + text[position:]).split()))


def _arguments_key(call: dict[str, Any]) -> str:
    return next((key for key in ("arguments", "parameters") if key in call), "")


def _canonical(call: Function) -> str:
    return json.dumps([call.name, call.arguments], sort_keys=True)
