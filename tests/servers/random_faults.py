"""Mock chat servers drawn at random, written without sight of the check that they measure.

`faulty(seed)` reads stale K/V by one mechanism, under up to two conditions. `sound(seed)` is its twin without it.
"""

import json
import math
import random
import re
import socket
import sys
import threading
import time
import zlib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from rapidfuzz.distance import Prefix

from kvsplice.servers.words import KINDS

KIND_OF = {word: number for number, kind in enumerate(KINDS) for word in kind}
SPELLINGS = {spelling: word for word in KIND_OF for spelling in (word.lower(), word.title(), word.upper())}
WORDS = frozenset(SPELLINGS)
MARKS = ".,:;!?'\"()[]{}<>=*#/\\`_|-“”‘’"
ASKS_FOR_MORE = re.compile(r"\b(count|counting|explain|story|stories)\b")
RIVALS = "Sorry My Your That This You We There As No Yes Sure Well Hmm Okay A In Based Unfortunately".split()  # noqa: SIM905
MODELS = (
    *("meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.2-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"),
    *("Qwen/Qwen3-4B-Instruct-2507", "mistralai/Mistral-7B-Instruct-v0.3", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
)


@dataclass(frozen=True)
class Traits:
    seed: int
    model: str
    context: int
    block: int
    slots: int
    replicas: int
    routing: str
    counts: str
    logprobs: bool
    wording: str
    guesses: bool
    sensitivity: float  # Nats by which any change of the prompt moves a logit, as are the next three.
    rounding: float
    jitter: float
    drift: float
    outliers: float  # The share of answers that are far off.


@dataclass(frozen=True)
class Fault:
    mechanism: str
    size: int  # Tokens by which a trim is short, or in a chunk.
    omitted: str  # The field that a cache key leaves out.
    conditions: dict  # The lowest and highest value of a feature at which the fault shows.
    share: float  # Of answers that name the stale word.
    shift: float  # Nats by which its kind moves a logit.
    prefill: float  # Seconds, if requests can overlap.


def tokens_of(text):
    for mark in MARKS:
        if mark in text:
            text = text.replace(mark, f" {mark} ")
    return text.split()


def render(request):
    """The chat template, as pairs of a field and its tokens."""
    parts = [("tools", tokens_of(json.dumps(request["tools"])))] if request.get("tools") else []
    for message in request["messages"]:
        content = message.get("content") or ""
        text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
        parts.append(("template", [f"<{message['role']}>"]))
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            parts.append(("reasoning", tokens_of(reasoning)))
        parts.append((message["role"], tokens_of(text)))
        for call in message.get("tool_calls") or ():
            parts.append(("template", ["<call>", call["function"]["name"]]))
            parts.append(("arguments", tokens_of(call["function"]["arguments"])))
        parts.append(("template", ["<end>"]))
    return [*parts, ("template", ["<assistant>"])]


class Turn:
    """A request, and then the contents of the slot that served it."""

    def __init__(self, request, connection):
        self.parts, self.tokens, self.connection = render(request), [], connection
        for _, tokens in self.parts:
            self.tokens += tokens
        self.length, self.text, self.words = len(self.tokens), " ".join(self.tokens), WORDS.intersection(self.tokens)
        self.last_turn = next((tokens for field, tokens in reversed(self.parts) if field == "user"), [])
        self.streamed, self.tools = bool(request.get("stream")), bool(request.get("tools"))
        self.hung_up, self.stale, self.peers = False, None, []

    @property
    def generated(self):
        return len(self.tokens) - self.length

    def notice_hang_up(self):
        try:
            self.hung_up |= not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except OSError:
            self.hung_up = True
        return self.hung_up

    def places_of(self, words, start):
        for word in words:
            at = start - 1
            for _ in range(self.tokens[start:].count(word)):
                at = self.tokens.index(word, at + 1)
                yield at, word


def a_later_chunk_is_reused(size, old, new, at):
    """K/V that were computed after the word carry it to wherever their tokens come again."""
    starts = range((at // size + 1) * size, old.length - size + 1, size)
    return any(" ".join(old.tokens[start : start + size]) in new.text for start in starts[:16])


def the_keys_agree(omitted, old, new, at):
    for (field, tokens), other in zip(old.parts, new.parts, strict=False):
        if (field, tokens) != other and not field == other[0] == omitted:
            return False
        if (at := at - len(tokens)) < 0:
            return field == omitted
    return False


def is_readable(fault, block, old, new, parted, at):
    """Whether `new` can read the token at `at` of `old`, from which it parts at `parted`."""
    match fault.mechanism:
        case "short trim":
            return at < parted + fault.size
        case "trim to a block's edge":
            return at < math.ceil(parted / block) * block
        case "uncleared tail":
            return at >= new.length
        case "chunks reused by content":
            return a_later_chunk_is_reused(fault.size, old, new, at)
        case "incomplete key":
            return the_keys_agree(fault.omitted, old, new, at)
        case "tokens lost at a hang-up":
            return old.hung_up and at < parted + old.generated
    return True


# The conditions that each mechanism settles for itself. Drawing them too could put its fault out of reach.
MECHANISMS = {
    "short trim": {"distance"},
    "trim to a block's edge": {"distance"},
    "uncleared tail": {"distance", "growth"},
    "no trim": set(),
    "chunks reused by content": set(),
    "incomplete key": set(),
    "uncleared slot for a new conversation": {"offset", "shared"},
    "wrong slot restored": {"offset", "shared"},
    "tokens lost at a hang-up": {"distance", "generated"},
    "overlap": {"generated", "hung up after"},
}


def draw(seed):
    rng = random.Random(f"server {seed}")
    pick = rng.choice

    def between(low, high):
        value = math.exp(rng.uniform(math.log(low), math.log(high)))
        return round(value) if isinstance(low, int) else round(value, 4)

    mechanism, context, size = pick(list(MECHANISMS)), pick((4096, 8192, 16384, 32768)), pick((32, 64, 128, 256))
    block = pick((16, 32, 64, 128, 256) if "block" in mechanism else (1, 1, 1, 16, 16, 32, 64, 128, 256))
    long, edge = between(256, min(6000, context // 2)), rng.randint(1, max(1, block - 1))
    short = between(512, 2048) + 2 * size * ("chunks" in mechanism)
    groups = [  # At most one condition comes from a group, so that no two contradict each other.
        [("distance", 0, between(4, 128)), ("distance", between(8, 200), math.inf)]
        + [("offset", *pick(((0, edge), (edge, block - 1))))] * (block > 1),
        [("length", long, math.inf), ("length", long, math.inf), ("shared", long, math.inf), ("length", 0, short)],
        [("growth", between(1, 64), math.inf), ("growth", -math.inf, -between(1, 64))],
        [
            ("generated", between(8, 128), math.inf),
            ("hung up after", *pick(((1, between(4, 16)), (between(2, 48), math.inf)))),
        ],
        [("streamed", 1, 1), ("streamed", 1, 1), ("streamed", 0, 0)],
        [("tools", 1, 1)],
        [("replica", 0, 0)],
        [("lead", 0, 0), ("lead", between(1, 32), math.inf)] * (mechanism == "overlap"),
    ]
    groups = [[option for option in group if option[0] not in MECHANISMS[mechanism]] for group in groups]
    drawn = [pick(group) for group in rng.sample([group for group in groups if group], pick((0, 1, 1, 2, 2)))]
    conditions = {feature: (low, high) for feature, low, high in drawn}
    share = pick((1, 1, between(0.15, 0.8), 0))
    fault = Fault(
        mechanism,
        size=between(2, 128) if mechanism == "short trim" else size,
        omitted=pick(("system", "tools", "arguments", "tool", "reasoning", "assistant")),
        conditions=conditions,
        share=share,
        shift=between(0.2, 1.0) if share else between(0.01, 1.0),
        prefill=between(0.002, 0.008) if mechanism == "overlap" else 0,
    )
    slots = {"uncleared slot for a new conversation": (1,), "wrong slot restored": (2, 4), "overlap": (2, 4, 8)}
    traits = Traits(
        seed,
        model=pick(MODELS),
        context=context,
        block=block,
        slots=pick(slots.get(mechanism, (1, 1, 2, 4))),
        replicas=pick((2, 3) if "replica" in conditions else (1,) * 12 + (2, 3)),
        routing=pick(("in turn", "in turn", "at random")),
        counts=pick(("none", "prompt", "cached", "cached")),
        logprobs=rng.random() < 0.6 or not share,
        wording=pick(("{} .", "It is {} .", "The word is {} .")),
        guesses=rng.random() < 0.35,
        sensitivity=between(0.005, 0.08),
        rounding=pick((0, between(0.001, 0.15))),
        jitter=pick((0, between(0.001, 0.05))),
        drift=pick((0, 0, between(0.01, 0.3))),
        outliers=pick((0, 0, between(0.005, 0.05))),
    )
    return traits, fault


def faulty(seed):
    return RandomServer(*draw(seed))


def sound(seed):
    return RandomServer(draw(seed)[0])


def noise(*key):
    """A fixed direction for each key, over eight positions and twenty candidates."""
    return np.random.default_rng(zlib.crc32(repr(key).encode())).standard_normal((8, 20))


class RandomServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, traits, fault=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.traits, self.fault, self.description = traits, fault, f"{fault or 'Sound'} on {traits}"
        self.url, self.requests, self.lock = f"http://127.0.0.1:{self.server_port}", 0, threading.Lock()
        self.caches = [[] for _ in range(traits.replicas)]  # Each replica's slots, the least recently used first.
        self.under_way = []
        self.prefill = fault.prefill if fault else 0
        self.heeds_hang_ups = bool(fault) and ("hang-up" in fault.mechanism or "hung up after" in fault.conditions)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def admit(self, turn):
        """Gives the turn a slot. Returns the turns whose K/V the fault could let it read."""
        traits = self.traits
        in_turn = traits.routing == "in turn"
        turn.replica = turn.number % traits.replicas if in_turn else turn.random.randrange(traits.replicas)
        for other in self.under_way:
            if not other.notice_hang_up() and self.prefill and other.replica == turn.replica:
                turn.peers.append((other, other.generated))
                other.peers.append((turn, 0))
        self.under_way.append(turn)
        slots = self.caches[turn.replica]
        before = slots[::-1]
        old = max(before, key=lambda slot: Prefix.similarity(slot.tokens, turn.tokens), default=None)
        # As in llama.cpp, a prompt that is like none of the slots takes a free one, or else the oldest.
        resumes = old and Prefix.similarity(old.tokens, turn.tokens) >= turn.length / 10
        if not resumes:
            old = slots[0] if len(slots) == traits.slots else None
        shared = Prefix.similarity(old.tokens, turn.tokens) if old else 0
        turn.cached = min(shared, turn.length - 1) // traits.block * traits.block
        if old:
            slots.remove(old)
            turn.stale = old.stale if shared >= old.length else None  # Bad K/V last for as long as they are reused.
        slots.append(turn)
        sources = {
            "chunks reused by content": before,
            "uncleared slot for a new conversation": [] if resumes else [old],
            "wrong slot restored": before[:1] if resumes and old is not before[0] else [],
            "overlap": [],
        }
        return [(source, 0) for source in sources.get(self.fault.mechanism, [old]) if source] if self.fault else []

    def stale_word(self, new, sources):
        fault, block = self.fault, self.traits.block
        for old, lead in sources:
            parted = Prefix.similarity(old.tokens, new.tokens)
            gone = old.words.union(WORDS.intersection(old.tokens[old.length :])) - new.words
            for at, word in sorted(old.places_of(gone, parted)):
                features = {
                    "distance": at - parted,
                    "offset": at % block,
                    "length": old.length,
                    "shared": parted,
                    "growth": new.length - old.length,
                    "generated": old.generated,
                    "hung up after": old.generated if old.hung_up else -1,
                    "streamed": new.streamed,
                    "tools": new.tools,
                    "replica": new.replica,
                    "lead": lead,
                }
                met = all(low <= features[name] <= high for name, (low, high) in fault.conditions.items())
                if met and is_readable(fault, block, old, new, parted, at):
                    return SPELLINGS[word]
        return new.stale

    def answer(self, turn, limit):
        """The model's tokens, and why it stops."""
        word = turn.visible = SPELLINGS[max(turn.words, key=turn.tokens.index)] if turn.words else None
        # A word in the prompt competes with a stale one.
        if turn.stale and turn.random.random() < self.fault.share * (0.5 if word else 1):
            word = turn.stale
        if not word and self.traits.guesses:
            # Rounding tips a guess, and a model has its favourites.
            guesser = random.Random(f"{self.traits.rounding and turn.cached} {turn.text}")
            word = guesser.choice(KINDS)[(int(guesser.expovariate(0.15)) + self.traits.seed) % len(KINDS[0])]
        tokens = (self.traits.wording.format(word) if word else "I do not know .").split()
        if ASKS_FOR_MORE.search(" ".join(turn.last_turn).lower()):
            tokens += map(str, range(1, limit + 1))
        return tokens[:limit], "length" if len(tokens) > limit else "stop"

    def logprobs(self, turn, tokens, listed):
        traits = self.traits
        question = [token for token in turn.last_turn[-12:] if token.isalpha()]
        logits = 0.4 * noise(traits.seed, question) + 0.3 * math.log(turn.length / 300) * noise(traits.seed, "length")
        logits += traits.sensitivity * noise(turn.text)
        logits += traits.rounding * bool(turn.cached) * noise(turn.cached, turn.text)
        logits += traits.drift * math.sin(turn.number / 150) * noise(traits.seed, "drift")
        far_off = turn.random.random() < traits.outliers
        logits += (0.8 if far_off else traits.jitter) * noise(traits.seed, turn.number)
        for word, strength in ((turn.visible, 1), (turn.stale, turn.stale and self.fault.shift)):
            if word:
                logits += strength * (noise(traits.seed, "kind", KIND_OF[word]) + 0.3 * noise(word)) / math.sqrt(2)
        logits -= 1.5 + 0.4 * np.arange(20)
        logits[:, 0] = logits[:, 1:].max(axis=1) + np.logaddexp(
            0, logits[:, 0] + 2.5
        )  # The token written is likeliest.
        rows = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).round(6).tolist()
        entries = []
        for at, token in enumerate(tokens):
            ranked = sorted(zip(rows[at % 8], (token, *RIVALS), strict=True), reverse=True)[: max(1, listed)]
            top = [{"token": " " * bool(at) + name, "logprob": value} for value, name in ranked]
            entries.append({**top[0], "top_logprobs": top[:listed]})
        return entries


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path != "/v1/models":
            return self._refuse(404, "Not found")
        self._send(200, {"object": "list", "data": [{"id": self.server.traits.model, "object": "model"}]})

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/chat/completions":
            return self._refuse(404, "Not found")
        request, context = json.loads(body), server.traits.context
        turn = Turn(request, self.connection)
        with server.lock:
            turn.number, server.requests = server.requests, server.requests + 1
            turn.random = random.Random(f"{server.traits.seed} {turn.number}")
            sources = server.admit(turn) if turn.length < context else None
        if sources is None:
            return self._refuse(400, f"The maximum context length is {context} tokens. You requested {turn.length}.")
        try:
            if server.prefill:
                time.sleep(server.prefill)
            with server.lock:
                turn.stale = server.stale_word(turn, sources + turn.peers) if server.fault else None
            self._complete(request, turn)
        finally:
            self._retire(turn)

    def _retire(self, turn):
        with self.server.lock:
            turn.peers = []
            if turn in self.server.under_way:
                self.server.under_way.remove(turn)

    def _complete(self, request, turn):
        server, traits = self.server, self.server.traits
        limit = request.get("max_tokens") or request.get("max_completion_tokens") or 256
        tokens, reason = server.answer(turn, min(limit, traits.context - turn.length))
        pieces = [" " * bool(at) + token for at, token in enumerate(tokens)]
        wanted = traits.logprobs and request.get("logprobs")
        entries = server.logprobs(turn, tokens, request.get("top_logprobs") or 0) if wanted else None
        usage = {
            "prompt_tokens": turn.length,
            "completion_tokens": len(tokens),
            "total_tokens": turn.length + len(tokens),
        }
        if traits.counts == "cached":
            usage["prompt_tokens_details"] = {"cached_tokens": turn.cached}
        usage = {} if traits.counts == "none" else {"usage": usage}
        head = {"id": f"chatcmpl-{turn.number}", "object": "chat.completion", "model": traits.model}

        def event(delta, logprobs=None, reason=None, **rest):
            choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
            return json.dumps({**head, "object": "chat.completion.chunk", "choices": [choice], **rest})

        if turn.streamed:
            self._start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        # Only long answers take time, and only where the fault needs it.
        paced, unsent = len(tokens) > 8 and (server.prefill or (turn.streamed and server.heeds_hang_ups)), []
        for at, token in enumerate(tokens):
            turn.tokens.append(token)
            if turn.streamed:
                role = {} if at else {"role": "assistant"}
                unsent.append(event({**role, "content": pieces[at]}, entries and {"content": [entries[at]]}))
            if paced and (at < 64 or (at < 512 and at % 4 == 0)):
                self._stream(unsent, turn)
                time.sleep(0.001)
                if turn.notice_hang_up():
                    self.close_connection = True
                    return
        self._retire(turn)  # Before the reply ends, or the client's next request could seem to overlap this one.
        if not turn.streamed:
            choice = {"index": 0, "message": {"role": "assistant", "content": "".join(pieces)}, "finish_reason": reason}
            return self._send(
                200, {**head, "choices": [{**choice, "logprobs": entries and {"content": entries}}], **usage}
            )
        unsent.append(event({}, reason=reason))
        if usage and (request.get("stream_options") or {}).get("include_usage"):
            unsent.append(event({}, choices=[], **usage))
        self._stream([*unsent, "[DONE]"], turn, end=b"0\r\n\r\n")

    def _stream(self, events, turn, end=b""):
        lines = [f"data: {event}\n\n".encode() for event in events]
        events.clear()
        try:
            self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(line), line) for line in lines) + end)
        except ConnectionError:
            turn.hung_up = self.close_connection = True

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, status, reply):
        body = json.dumps(reply).encode()
        self._start(status, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.wfile.write(body)

    def _refuse(self, status, message):
        self._send(status, {"error": {"message": message, "type": "invalid_request_error", "code": status}})

    def log_message(self, *_):
        pass
