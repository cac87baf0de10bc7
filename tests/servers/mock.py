"""A chat server on loopback whose model repeats a code word, and whose cache has the fault that a test gives it."""

import json
import random
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rapidfuzz.distance import Prefix

from kvsplice.servers.words import KINDS

_WORDS = frozenset(KINDS[0] + KINDS[1])


@dataclass
class Raw:
    """A reply as it goes on the wire. A status of None drops the connection."""

    status: int | None = 200
    body: str | bytes = ""
    headers: dict = field(default_factory=dict)


def prompt_of(request):
    return "\n".join(message["content"] for message in request["messages"])


def code_word(text):
    words = text.replace(".", " ").split()
    return next(filter(_WORDS.__contains__, words), None)


def completion(text, top=None, cached=None, **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": "stop"}
    if top:
        listed = [{"token": token, "logprob": value} for token, value in top.items()]
        choice["logprobs"] = {"content": [{**listed[0], "top_logprobs": listed}]}
    details = None if cached is None else {"cached_tokens": cached}
    return {"choices": [choice], "usage": {"prompt_tokens": 400, "prompt_tokens_details": details}}


def streamed(reply):
    """A completion as server-sent events, two characters at a time."""
    text = reply["choices"][0]["message"]["content"]
    chunks = [{"choices": [{"delta": {"content": text[at : at + 2]}}]} for at in range(0, len(text), 2)]
    chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    return Raw(body="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))


def sound(prompt, earlier):
    return ""


class Model:
    """Names the code word in its prompt, or else one that `fault(prompt, earlier prompts)` lets in, or else guesses.

    With `shift`, it gives log-probabilities, and a stale city raises one of them without changing the text.
    """

    def __init__(self, fault=sound, shift=None):
        self.fault, self.shift, self.earlier, self.random = fault, shift, [], random.Random(0)
        self._lock = threading.Lock()

    def __call__(self, request):
        prompt = prompt_of(request)
        with self._lock:
            return self._answer(request, prompt)

    def _answer(self, request, prompt):
        visible, stale = code_word(prompt), code_word(self.fault(prompt, self.earlier))
        self.earlier.append(prompt)
        before = self.earlier[-2] if len(self.earlier) > 1 else ""
        usage = {"prompt_tokens": len(prompt.split())}
        if self.shift is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": Prefix.similarity(prompt.split(), before.split())}
        if prompt.endswith("a long story."):
            return completion("la " * request["max_tokens"]) | {"usage": usage}
        if self.shift is None:
            return completion(f"It is {visible or stale or 'a secret'}.") | {"usage": usage}
        if not request.get("logprobs"):
            return completion(f"It is {visible or 'a secret'}.") | {"usage": usage}
        top = {token: self.random.gauss(-rank, 0.02) for rank, token in enumerate(("It", "My", "No"), 1)}
        top["My"] += self.shift * (stale in KINDS[1])
        return completion(f"It is {visible or 'a secret'}.", top) | {"usage": usage}


class MockServer(ThreadingHTTPServer):
    """`answer(request)` gives a completion or a `Raw`. `received` holds each request's path, headers and body."""

    def __init__(self, answer, models=("mock",)):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.models, self.received = answer, models, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def chats(self):
        return [body for _, _, body in self.received if body]

    def stop(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.stop()

    def handle_error(self, request, client_address):
        """A client that refuses a huge reply hangs up in the middle of it."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.received.append((self.path, self.headers, None))
        self._send({"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, self.headers, request))
        self._send(self.server.answer(request))

    def _send(self, reply):
        raw = reply if isinstance(reply, Raw) else Raw(body=json.dumps(reply))
        if raw.status is None:
            self.close_connection = True
            return
        body = raw.body.encode() if isinstance(raw.body, str) else raw.body
        self.send_response(raw.status)
        for name, value in {"Content-Length": len(body), **raw.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def failing_at(failures, answer):
    """`answer`, but for the chat requests whose numbers, from 0, are keys of `failures`."""
    numbers = iter(range(10**6))
    return lambda request: failures.get(next(numbers)) or answer(request)
