"""What a server's JSON says, in the few fields that kvsplice uses."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, Field, JsonValue, NonNegativeInt, ValidationError

from kvsplice.client.connection import Outage
from kvsplice.interventions.errors import KvspliceError

# Servers write a probability of zero as null, -9999 or the least float.
_LARGEST_MAGNITUDE = 1000

# Any other reason, such as `abort` or `content_filter`, leaves an answer unfinished.
_FINISHED = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn")

Shape = TypeVar("Shape", bound=BaseModel)


@dataclass(frozen=True)
class ServedCall:
    name: str
    arguments: str
    """JSON text, as the model wrote it."""


@dataclass(frozen=True)
class Candidate:
    token: str
    log_prob: float
    token_id: int | None = None
    """llama.cpp gives it, and most servers do not."""


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    """What a model that thinks wrote before `text`, where the server sets it apart."""
    tool_calls: tuple[ServedCall, ...]
    cut: bool
    """Whether the answer was stopped before its end, by the limit on tokens or by the server."""
    top_log_probs: tuple[tuple[Candidate, ...], ...]
    """The likeliest tokens at each generated position, best first. Empty where the server gives none."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """How many of the prompt's tokens the server says that it reused."""
    fingerprint: str | None
    """The server's own name for its build."""
    completion_tokens: int | None = None
    tokens: tuple[str, ...] = ()
    """The token that was written at each position of `top_log_probs`."""


class _Token(BaseModel):
    token: str
    logprob: float | None = None
    id: int | None = None


class _Position(_Token):
    # mlx-lm writes an empty object for a position of which it has no log-probabilities.
    token: str = ""
    top_logprobs: list[_Token] | None = None


class _LogProbs(BaseModel):
    content: list[_Position] | None = None


class _Function(BaseModel):
    name: str
    arguments: JsonValue = ""


class _Call(BaseModel):
    function: _Function


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None


class _Choice(BaseModel):
    message: _Message
    logprobs: _LogProbs | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(BaseModel):
    cache_n: NonNegativeInt | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    timings: _Timings | None = None
    system_fingerprint: str | None = None


class _FunctionPiece(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _CallPiece(BaseModel):
    index: int = 0
    function: _FunctionPiece = _FunctionPiece()


class _Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallPiece] | None = None
    function_call: _FunctionPiece | None = None

    @property
    def calls(self) -> list[_CallPiece]:
        return self.tool_calls or ([_CallPiece(function=self.function_call)] if self.function_call else [])


class _ChoicePiece(BaseModel):
    delta: _Delta = _Delta()
    logprobs: _LogProbs | None = None
    finish_reason: str | None = None


class _Chunk(BaseModel):
    choices: list[_ChoicePiece] = []
    usage: _Usage | None = None
    timings: _Timings | None = None
    system_fingerprint: str | None = None
    error: JsonValue = None


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] | None


def read_reply(text: str, max_tokens: int | None = None, *, must_end: bool = True) -> Reply:
    """A chat completion, streamed or not.

    `max_tokens` is what was asked for. It tells a cut answer where the server gives no reason for the end. A stream
    that breaks off is an outage if it `must_end`, and otherwise a cut answer.
    """
    streamed = text.lstrip().startswith(("data:", "event:", ":"))
    completion = _joined(text, must_end) if streamed else _parse(_Completion, text, "a chat completion")
    choice, usage = completion.choices[0], completion.usage or _Usage()
    message, positions = choice.message, (choice.logprobs or _LogProbs()).content or []
    content = message.content or message.refusal or ""
    cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
    functions = [call.function for call in message.tool_calls or ()] or filter(None, [message.function_call])
    is_at_limit = max_tokens is not None and (usage.completion_tokens or 0) >= max_tokens
    return Reply(
        text=content if isinstance(content, str) else "".join(part.text for part in content),
        reasoning=message.reasoning_content or message.reasoning or "",
        tool_calls=tuple(map(_tool_call, functions)),
        cut=choice.finish_reason.lower() not in _FINISHED if choice.finish_reason else is_at_limit,
        top_log_probs=tuple(map(_candidates, positions)),
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=(completion.timings or _Timings()).cache_n if cached is None else cached,
        fingerprint=completion.system_fingerprint,
        completion_tokens=usage.completion_tokens,
        tokens=tuple(position.token for position in positions),
    )


def read_model_names(text: str) -> list[str]:
    return [model.id for model in _parse(_Models, text, "a list of models").data or ()]


def _joined(stream: str, must_end: bool) -> _Completion:
    """The completion that a stream of server-sent events spells out."""
    events = [data.strip() for data in re.findall(r"(?m)^data:([^\r\n]*)", stream)]
    chunks = [_parse(_Chunk, data, "a streamed chat completion") for data in events if data not in ("", "[DONE]")]
    if failure := next((chunk.error for chunk in chunks if chunk.error), None):
        raise Outage(f"The server's stream ends in an error: {json.dumps(failure)[:200]}.")
    pieces = [chunk.choices[0] for chunk in chunks if chunk.choices]
    reason = next((piece.finish_reason for piece in pieces if piece.finish_reason), None)
    if not reason and "[DONE]" not in events:
        if must_end:
            raise Outage("The server's stream broke off before its end.")
        reason = "abort"
    calls: dict[int, _Function] = {}
    for call in (call for piece in pieces for call in piece.delta.calls):
        function = calls.setdefault(call.index, _Function(name=""))
        function.name += call.function.name or ""
        function.arguments = f"{function.arguments}{call.function.arguments or ''}"
    texts = ("content", "refusal", "reasoning_content", "reasoning")
    message: dict[str, Any] = {name: "".join(getattr(piece.delta, name) or "" for piece in pieces) for name in texts}
    positions = [position for piece in pieces if piece.logprobs for position in piece.logprobs.content or ()]
    choice = _Choice(
        message=_Message(**message, tool_calls=[_Call(function=function) for function in calls.values()]),
        logprobs=_LogProbs(content=positions),
        finish_reason=reason,
    )
    totals = ("usage", "timings", "system_fingerprint")
    return _Completion(
        choices=[choice], **{name: value for chunk in chunks for name in totals if (value := getattr(chunk, name))}
    )


def _parse(shape: type[Shape], text: str, what: str) -> Shape:
    try:
        return shape.model_validate_json(text)
    except ValidationError as error:
        mistake = error.errors()[0]
        place = ".".join(map(str, mistake["loc"]))
        cause = f"{place}: {mistake['msg']}" if place else mistake["msg"]
        raise KvspliceError(f"The server's reply is not {what} ({cause}).") from None


def _tool_call(function: _Function) -> ServedCall:
    arguments = function.arguments
    return ServedCall(function.name, arguments if isinstance(arguments, str) else json.dumps(arguments))


def _candidates(position: _Position) -> tuple[Candidate, ...]:
    candidates = (
        Candidate(entry.token, entry.logprob, entry.id)
        for entry in position.top_logprobs or [position]
        if entry.logprob is not None and abs(entry.logprob) < _LARGEST_MAGNITUDE
    )
    return tuple(sorted(candidates, key=lambda candidate: -candidate.log_prob))
