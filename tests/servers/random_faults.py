"""Chat servers on loopback drawn from a seed: `faulty(seed)` reads stale K/V, and `sound(seed)` is only awkward."""

import json
import math
import random
import re
import socket
import threading
import time
from functools import lru_cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, cycle, islice
from types import SimpleNamespace
from zlib import crc32

from rapidfuzz.distance import Prefix

from kvsplice.servers.words import KINDS

MODELS = ("meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-8B", "microsoft/phi-4")
STORY = (" Then", " the", " road", " went", " on", ",", " and", " night", " fell", ".")
RIVALS = ("The", "My", "Sorry", "No")

# A token is held as one character, so that matching and searching a prompt need no Python loop.
WORD_OF = {chr(0x100 + at): word for at, word in enumerate(chain(*KINDS))}
RESERVED = {spelling: token for token, word in WORD_OF.items() for spelling in (word.lower(), word.title())}
SECRET = re.compile(f"[{min(WORD_OF)}-{max(WORD_OF)}]")


@lru_cache(1 << 16)
def code(token):
    return RESERVED.get(token) or chr(0x10000 + crc32(token.encode(errors="replace")) % 0x100000)


@lru_cache(256)
def encode(text):
    for mark in "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~":
        text = text.replace(mark, f" {mark} ")
    return "".join(map(code, text.split()))


class Turn:
    """A request, and what it leaves in its slot."""

    def __init__(self, request, client_left=lambda: False):
        fields = [("tools", json.dumps(request["tools"]))] if request.get("tools") else []
        for message in request["messages"]:
            fields += [("reasoning", message[key]) for key in ("reasoning", "reasoning_content") if message.get(key)]
            text = message.get("content") or ""
            fields.append((message["role"], text if isinstance(text, str) else " ".join(part["text"] for part in text)))
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            fields += [("call", f"{call['name']} {call['arguments']}") for call in calls]
        self.request, self.client_left, self.last_text = request, client_left, fields[-1][1][-600:]
        self.parts = [(name, code(f"<{name}>") + encode(text) + code("<end>")) for name, text in fields]
        self.prompt = "".join(tokens for _, tokens in self.parts) + code("<assistant>")
        self.streamed, self.reply, self.generated = bool(request.get("stream")), [], 0
        self.continues = any(message["role"] == "assistant" for message in request["messages"])

    def held(self):
        return self.prompt + encode("".join(self.reply))[: self.generated]

    def abandoned(self):
        return self.generated < len(self.reply) and self.client_left()

    def under_way(self):
        return self.generated < len(self.reply) and not self.client_left()

    def shared_with(self, new):
        return Prefix.similarity(self.held(), new.prompt)

    def logprobs(self, at):
        pairs = sorted(zip((self.reply[at], *RIVALS), self.tops[at % 4], strict=True), key=lambda pair: -pair[1])
        listed = [{"token": token, "logprob": value} for token, value in pairs]
        return {**listed[0], "top_logprobs": listed[: self.request.get("top_logprobs") or 0]}


# A mechanism gives the spans (earlier turn, start, stop) that `new` can read. `best` has the longest shared prefix.
def trim(stop):
    return lambda fault, new, best, slots: [(best, 0, stop(fault, new, best, best.shared_with(new)))]


def reused_chunks(matches, fault, new, best, slots):
    for old in reversed(slots):
        for word in islice(SECRET.finditer(old.prompt, old.shared_with(new)), 3):
            first = (word.start() // fault.chunk + 1) * fault.chunk  # The next four chunks had the word in view.
            starts = range(first, len(old.prompt) - fault.chunk + 1, fault.chunk)[:4]
            if any(matches(new.prompt, old.prompt[at : at + fault.chunk], at) for at in starts):
                yield old, *word.span()


def weak_key(key, fault, new, best, slots):
    for old in reversed(slots):
        hits = Prefix.similarity(*([key(fault, *part) for part in turn.parts] for turn in (old, new)))
        yield old, 0, sum(len(tokens) for _, tokens in old.parts[:hits])


MECHANISMS = {
    "short trim": trim(lambda fault, new, old, part: part + fault.span),
    "trim to a block's edge": trim(lambda fault, new, old, part: -(-part // fault.block) * fault.block),
    "no trim": trim(lambda fault, new, old, part: math.inf),
    "generated tokens not counted": trim(lambda fault, new, old, part: part + old.generated),
    "tokens not counted after a hang-up": trim(lambda fault, new, old, part: part + old.generated * old.abandoned()),
    "no trim after a hang-up": trim(lambda fault, new, old, part: math.inf if old.abandoned() else 0),
    "tail not cleared": lambda fault, new, best, slots: [(best, len(new.prompt), math.inf)],
    "chunks reused anywhere": partial(reused_chunks, lambda prompt, chunk, at: chunk in prompt),
    "key without the prefix": partial(reused_chunks, str.startswith),
    "key without a field": partial(weak_key, lambda fault, name, tokens: name if name == fault.field else tokens),
    "key of each message's opening": partial(weak_key, lambda fault, name, tokens: tokens[: fault.span]),
    "wrong slot restored": lambda fault, new, best, slots: [] if best is slots[-1] else [(slots[-1], 0, math.inf)],
    "new chat inherits a slot": lambda fault, new, best, slots: [] if new.continues else [(slots[-1], 0, math.inf)],
    "overlap": lambda fault, new, best, slots: [(old, 0, math.inf) for old in reversed(slots) if old.under_way()],
}

# name: (topic, range of the threshold n, whether it holds). A fault has one condition of a topic at most.
CONDITIONS = {
    "word within n of the parting": ("distance", (3, 64), lambda c, n: c.at - c.part <= n),
    "word n past the parting": ("distance", (8, 400), lambda c, n: c.at - c.part >= n),
    "word in a block's first n%": ("edge", (25, 50), lambda c, n: c.at % c.block < c.block * n / 100),
    "word in a block's last n%": ("edge", (25, 50), lambda c, n: -(c.at + 1) % c.block < c.block * n / 100),
    "earlier prompt of n or more": ("length", (400, 5000), lambda c, n: len(c.old.prompt) >= n),
    "both prompts of n or more": ("length", (400, 5000), lambda c, n: min(len(c.old.prompt), len(c.new.prompt)) >= n),
    "follow-up under n": ("length", (600, 1500), lambda c, n: len(c.new.prompt) < n),
    "follow-up longer by n": ("growth", (1, 64), lambda c, n: len(c.new.prompt) - len(c.old.prompt) >= n),
    "follow-up shorter by n": ("growth", (1, 64), lambda c, n: len(c.old.prompt) - len(c.new.prompt) >= n),
    "n generated": ("generation", (8, 128), lambda c, n: c.old.generated >= n),
    "hang-up after n": ("generation", (1, 40), lambda c, n: c.old.abandoned() and c.old.generated >= n),
    "hang-up before n": ("generation", (12, 40), lambda c, n: c.old.abandoned() and c.old.generated < n),
    "earlier request streamed": ("streaming", None, lambda c, n: c.old.streamed),
    "follow-up streamed": ("streaming", None, lambda c, n: c.new.streamed),
    "follow-up not streamed": ("streaming", None, lambda c, n: not c.new.streamed),
    "tools offered": ("tools", None, lambda c, n: bool(c.new.request.get("tools"))),
    "n replicas": ("replicas", (2, 3), lambda c, n: True),
    "arrives in the other's first n": ("timing", (8, 48), lambda c, n: c.old.generated < n),
    "arrives after the other's first n": ("timing", (2, 48), lambda c, n: c.old.generated >= n),
}
# Topics that a mechanism settles by itself, so that a condition on them could put it out of reach.
WINDOWS = ("short trim", "trim to a block's edge", "generated tokens not counted", "tokens not counted after a hang-up")
SETTLED = dict.fromkeys(WINDOWS, ("distance",)) | {"tail not cleared": ("distance", "growth")}


def log_uniform(draw, low, high):
    return round(low * (high / low) ** draw.random())


def draw_traits(draw):
    traits = SimpleNamespace(model=draw.choice(MODELS), context=draw.choice((4096, 8192, 16384, 32768)))
    traits.block, traits.slots = draw.choice((1, 16, 16, 32, 64, 128)), draw.choice((1, 2, 4, 8))
    traits.counts, traits.logprobs = draw.choice(("cached", "cached", "prompt", "none")), draw.random() < 0.7
    traits.guesses, traits.noise = draw.choice(("never", "never", "by prompt", "at random")), draw.uniform(0.002, 0.04)
    traits.replicas, traits.routing = draw.choice((1, 1, 2, 3)), draw.choice(("in turn", "at random"))
    traits.drift, traits.outliers = draw.choice((0, 0.05, 0.3)), draw.choice((0, 0.01, 0.05))
    traits.prefill_seconds = traits.token_seconds = 0
    return traits


def draw_faulty(seed):
    draw = random.Random(f"faulty {seed}")
    traits, mechanism = draw_traits(draw), draw.choice(list(MECHANISMS))
    barred = {*SETTLED.get(mechanism, ()), "generation" if mechanism == "overlap" else "timing"}
    topics = sorted({topic for topic, _, _ in CONDITIONS.values()} - barred)
    weights = [4 if topic == "timing" else 1 for topic in topics]  # Or its one mechanism would hardly ever have it.
    topics, conditions = draw.sample(topics, draw.choice((0, 1, 1, 2, 2)), counts=weights), {}
    for topic in dict.fromkeys(topics):
        name = draw.choice([name for name, condition in CONDITIONS.items() if condition[0] == topic])
        conditions[name] = CONDITIONS[name][1] and min(log_uniform(draw, *CONDITIONS[name][1]), traits.context * 2 // 3)
    if "edge" in topics or mechanism in ("trim to a block's edge", "key without the prefix"):
        traits.block = max(traits.block, 16)
    traits.slots = max(traits.slots, 2 if mechanism in ("wrong slot restored", "overlap") else 1)
    if mechanism == "overlap":
        traits.prefill_seconds, traits.token_seconds = draw.uniform(0.002, 0.004), draw.uniform(0.0004, 0.0008)
    elif any("hang-up" in name for name in (mechanism, *conditions)):
        traits.token_seconds = 0.001
    traits.replicas, traits.drift, traits.outliers = conditions.get("n replicas", 1), 0, 0
    fault = SimpleNamespace(mechanism=mechanism, conditions=conditions, block=traits.block, shift=0)
    fault.span, fault.field = log_uniform(draw, 4, 64), draw.choice(("system", "assistant", "call", "tool"))
    fault.chunk = traits.block if mechanism == "key without the prefix" else draw.choice((32, 64, 128, 256))
    fault.text_rate = draw.choice((1, draw.uniform(1 / 3, 0.9)))
    if draw.random() < 0.25:
        traits.logprobs, fault.text_rate, fault.shift = True, 0, traits.noise * draw.uniform(5, 12)
    return traits, fault


class Engine:
    """The caches and the toy model. With no fault, the cache affects only rounding and the count of cached tokens."""

    def __init__(self, traits, fault):
        self.traits, self.fault, self.random, self.turns = traits, fault, random.Random(0), 0
        self.caches = [[] for _ in range(traits.replicas)]

    def start(self, new):
        traits, self.turns = self.traits, self.turns + 1
        new.replica = (self.turns if traits.routing == "in turn" else self.random.getrandbits(16)) % traits.replicas
        slots = self.caches[new.replica]
        best = max(reversed(slots), key=lambda old: old.shared_with(new), default=None)
        shared = min(best.shared_with(new), len(new.prompt) - 1) if best else 0
        new.cached = shared // traits.block * traits.block
        stale = self._stale_word(new, best, slots) if best and self.fault else None
        self._write(new, stale)
        new.tops = self._tops(new, stale) if traits.logprobs and new.request.get("logprobs") else None
        usage = {"prompt_tokens": len(new.prompt), "completion_tokens": len(new.reply)}
        usage |= {"prompt_tokens_details": {"cached_tokens": new.cached}} if traits.counts == "cached" else {}
        new.usage = {} if traits.counts == "none" else {"usage": usage}
        # A slot that has little in common with the request, or is busy, is copied from and not taken over.
        if best and 2 * shared >= len(best.prompt) and not best.under_way():
            slots.remove(best)
        slots[:] = [*slots, new][-traits.slots :]

    def _stale_word(self, new, best, slots):
        for old, start, stop in MECHANISMS[self.fault.mechanism](self.fault, new, best, slots):
            held, part = old.held(), old.shared_with(new)
            for found in SECRET.finditer(held, max(start, part), min(stop, len(held))):
                case = SimpleNamespace(old=old, new=new, part=part, at=found.start(), block=self.traits.block)
                met = all(CONDITIONS[name][2](case, n) for name, n in self.fault.conditions.items())
                if met and found[0] not in new.prompt:
                    return WORD_OF[found[0]]

    def _write(self, new, stale):
        words = [WORD_OF[token] for token in SECRET.findall(new.prompt)[-1:]]
        words += [stale] if stale and self.random.random() < self.fault.text_rate else []
        if not words and self.traits.guesses != "never":
            draw = self.random if self.traits.guesses == "at random" else random.Random(crc32(new.prompt.encode()))
            words = [draw.choice(draw.choice(KINDS))]
        reply = " or ".join(words).replace(" ", "| ").split("|") if words else ["I", " do", " not", " know"]
        asked = new.request.get("max_tokens") or new.request.get("max_completion_tokens") or 256
        limit, reply = min(asked, self.traits.context - len(new.prompt)), [*reply, "."]
        if re.search(r"\b(count|explain|story)", new.last_text.lower()):
            reply += islice(cycle(STORY), limit)
        new.reply, new.finish = reply[:limit], "length" if len(reply) > limit else "stop"

    def _tops(self, new, stale):
        """The five likeliest log-probabilities for each of four positions, which later positions repeat."""
        traits, prompt = self.traits, crc32(new.prompt.encode())
        by_question = random.Random(" ".join([word for word in new.last_text.split() if word.isalpha()][-20:]))
        by_prompt, by_split = random.Random(prompt), random.Random(prompt + (new.cached + 1 << 40) + new.replica)
        jitter = 20 if self.random.random() < traits.outliers else 0.3
        shift = self.fault.shift * (1 if stale in KINDS[1] else -1) if stale else 0

        def logit(rank):
            # The weights make traits.noise the standard deviation of the three together.
            noise = 0.8 * by_prompt.gauss() + 0.52 * by_split.gauss() + jitter * self.random.gauss()
            slow = 0.3 * math.sin(len(new.prompt) / 40 + rank) + traits.drift * math.sin(self.turns / 150 + rank)
            return min(0, -2 - 0.7 * rank + by_question.uniform(-0.4, 0.4) + slow + traits.noise * noise)

        rows = [[0, logit(0) + shift, logit(1) - shift, logit(2), logit(3)] for _ in range(4)]
        return [[value - total for value in row] for row in rows for total in [math.log(sum(map(math.exp, row)))]]


def event(data):
    line = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return f"{len(line):x}\r\n{line}\r\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        models = {"object": "list", "data": [{"id": self.server.engine.traits.model, "object": "model"}]}
        self._send(*((200, models) if self.path == "/v1/models" else (404, {"error": {"message": "Not found"}})))

    def do_POST(self):
        body, traits = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.engine.traits
        if self.path != "/v1/chat/completions":
            return self._send(404, {"error": {"message": "Not found"}})
        turn = Turn(json.loads(body), self._client_left)
        with self.server.lock:
            self.server.requests += 1
            if len(turn.prompt) >= traits.context:
                return self._send(400, {"error": {"message": f"The maximum context length is {traits.context} tokens"}})
            self.server.engine.start(turn)
        if traits.prefill_seconds:
            time.sleep(traits.prefill_seconds)
        if turn.streamed:
            return self._stream(turn, traits)
        positions = chain(*self._generate(turn, traits.token_seconds if traits.prefill_seconds else 0))
        logprobs = turn.tops and {"content": list(map(turn.logprobs, positions))}
        choice = {"index": 0, "message": {"role": "assistant", "content": "".join(turn.reply)}}
        choice |= {"finish_reason": turn.finish, "logprobs": logprobs}
        self._send(200, {"model": traits.model, "choices": [choice], **turn.usage})

    def _generate(self, turn, pause):
        """Yields runs of positions: all at once if there is no pause, else singly, and in bursts late in a reply."""
        while (done := turn.generated) < len(turn.reply):
            if pause and done:
                time.sleep(pause)
                if self._client_left():
                    raise ConnectionAbortedError
            turn.generated = min(len(turn.reply), done + ((1 if done < 56 else 16) if pause else math.inf))
            yield range(done, turn.generated)

    def _stream(self, turn, traits):
        text = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        for positions in self._generate(turn, traits.token_seconds):
            for at in positions:
                logprobs = turn.tops and {"content": [turn.logprobs(at)]}
                text += event({"choices": [{"index": 0, "delta": {"content": turn.reply[at]}, "logprobs": logprobs}]})
            if turn.generated < len(turn.reply):
                self.wfile.write(text.encode())
                text = ""
        text += event({"choices": [{"index": 0, "delta": {}, "finish_reason": turn.finish}]})
        if (turn.request.get("stream_options") or {}).get("include_usage") and turn.usage:
            text += event({"choices": [], **turn.usage})
        self.wfile.write(f"{text}{event('[DONE]')}0\r\n\r\n".encode())

    def _client_left(self):
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _send(self, status, reply):
        body, head = json.dumps(reply), f"HTTP/1.1 {status} {self.responses[status][0]}\r\n"
        self.wfile.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


class Server(ThreadingHTTPServer):
    def __init__(self, traits, fault):
        self.request_queue_size = 64
        super().__init__(("127.0.0.1", 0), Handler)
        self.engine, self.lock, self.requests = Engine(traits, fault), threading.Lock(), 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.description = f"{vars(fault) if fault else 'sound'} on {vars(traits)}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def faulty(seed):
    return Server(*draw_faulty(seed))


def sound(seed):
    return Server(draw_traits(random.Random(f"sound {seed}")), None)
