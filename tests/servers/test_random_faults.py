"""Each random fault can be reached by requests that know what was drawn, and no sound server depends on a lost word."""

import json
import math
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import pytest

from tests.servers.random_faults import MECHANISMS, RandomServer, Turn, draw, faulty, sound

SECRETS = ("tiger", "Paris")
ANYTHING = (-math.inf, math.inf)


def seeds_that_cover_every_mechanism_and_condition():
    seen = set()
    for seed in range(300):
        fault = draw(seed)[1]
        new = {fault.mechanism, *((name, high == math.inf) for name, (_, high) in fault.conditions.items())} - seen
        if new:
            seen |= new
            yield seed
    assert seen >= set(MECHANISMS)


def send(server, request):
    connection = HTTPConnection("127.0.0.1", server.server_port, timeout=10)
    connection.request("POST", "/v1/chat/completions", json.dumps(request).encode())
    return connection


def choices(connection):
    with closing(connection):
        body = connection.getresponse().read().decode()
    replies = [line.removeprefix("data: ") for line in body.split("\n\n") if line.endswith("}")]
    return json.dumps([json.loads(reply)["choices"] for reply in replies])


def read_chunks(connection, count):
    response = connection.getresponse()
    for _ in range(2 * count):
        response.readline()
    return response


def chat(text, field="user", tools=False, ask="Which word?", **options):
    messages = [{"role": field, "content": text}]
    if field == "arguments":
        messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "note", "arguments": text}}]}]
    if field == "reasoning":
        messages = [{"role": "assistant", "reasoning_content": text}]
    if field == "tools":
        messages = []
    if tools or field == "tools":
        options["tools"] = [{"description": text if field == "tools" else "note"}]
    return {"messages": [*messages, {"role": "user", "content": ask}], "logprobs": True, "top_logprobs": 3, **options}


def witness(traits, fault, word, job):
    """A request that holds the word, and a follow-up without it, that meet all that the fault asks."""
    mechanism = fault.mechanism

    def least(feature, default=0):
        return max(default, fault.conditions.get(feature, ANYTHING)[0])

    field = fault.omitted if mechanism == "incomplete key" else "user"
    frame = {"field": field, "tools": "tools" in fault.conditions}
    start = Turn(chat(word, **frame), None).tokens.index(word)
    distance = least("distance", 16 * (mechanism == "uncleared tail"))
    opening = 1 + max(least("shared"), least("length"), 80)
    passage = {"chunks reused by content": 2 * fault.size, "uncleared tail": 0}.get(mechanism, 8)
    if "slot" in mechanism:  # These need conversations that have next to nothing in common.
        opening, passage = 1, least("length", 200)
    elif "offset" in fault.conditions or "block" in mechanism:
        opening += (least("offset", 1) - start - opening - distance) % traits.block
    head, tail = f"job{job} " + "same " * (opening - 1), " ".join(f"p{at}" for at in range(passage))
    removed = max(0, -fault.conditions.get("growth", ANYTHING)[1])
    added = least("growth") and least("growth") + distance + 1
    shown = f"{head}{'old ' * distance}{word} {'old ' * removed}{tail}"
    first = chat(shown, **frame, ask="Count now.", max_tokens=least("generated", 2))
    return first, chat(f"{head}{'new ' * added}{tail}", **frame, stream=bool(least("streamed")))


def follow_ups(server, traits, fault, word, job):
    first, second = witness(traits, fault, word, job)
    replicas, endless = range(traits.replicas), {**first, "stream": True, "max_tokens": 200, "logprobs": False}
    if fault.mechanism == "overlap":
        running = [send(server, endless) for _ in replicas]
        lead = fault.conditions.get("lead", (1, 1))[0]
        held = [read_chunks(connection, lead) for connection in running if lead]
        replies = [choices(connection) for connection in [send(server, second) for _ in replicas]]
        for opened in held + running:
            opened.close()
        return replies
    for _ in replicas if fault.mechanism == "wrong slot restored" else ():
        choices(send(server, second))
    for _ in replicas:
        if "hang-up" in fault.mechanism or "hung up after" in fault.conditions:
            with closing(send(server, endless)) as connection:
                read_chunks(connection, fault.conditions.get("hung up after", (1,))[0]).close()
        else:
            choices(send(server, first))
    return [choices(send(server, second)) for _ in replicas]


def leaks(server, traits, fault, job):
    animal, city = (follow_ups(server, traits, fault, word, job) for word in SECRETS)
    return animal != city and (not fault.share or SECRETS[0] in str(animal) or SECRETS[1] in str(city))


@pytest.mark.parametrize("seed", list(seeds_that_cover_every_mechanism_and_condition()))
def test_a_witness_makes_the_fault_leak_and_not_its_twin(seed):
    traits, fault = draw(seed)
    # Without noise, only a leak can make two answers to the same prompt differ.
    traits = replace(traits, guesses=False, rounding=0, jitter=0, drift=0, outliers=0)
    with RandomServer(traits, fault) as server:
        assert any(leaks(server, traits, fault, job) for job in range(60)), server.description
    with RandomServer(traits) as twin:
        assert len({reply for word in SECRETS for reply in follow_ups(twin, traits, fault, word, 0)}) == 1


@pytest.mark.parametrize("seed", range(8))
def test_a_noisy_sound_server_answers_the_same_whichever_word_it_was_shown(seed):
    def replies(word):
        with sound(seed) as server:
            for job in range(3):
                assert word in choices(send(server, chat(f"job {job} {'same ' * 300} {word}")))
                yield choices(send(server, chat(f"job {job} {'same ' * 300}")))

    assert list(replies("tiger")) == list(replies("Paris"))


def test_one_connection_serves_the_models_a_refusal_and_a_stream():
    seed = next(seed for seed in range(99) if draw(seed)[0].counts == "cached")
    with faulty(seed) as server, closing(send(server, chat("long " * server.traits.context))) as connection:
        refusal = connection.getresponse()
        assert (refusal.status, b"context length" in refusal.read()) == (400, True)
        connection.request("GET", "/v1/models")
        assert json.load(connection.getresponse())["data"][0]["id"] in server.description
        request = chat("Hello", ask="Tell a story.", max_tokens=20, stream=True, stream_options={"include_usage": True})
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        *chunks, _, usage, done = connection.getresponse().read().decode().strip().split("\n\n")
        assert (len(chunks), done, server.requests) == (20, "data: [DONE]", 2)
        assert json.loads(usage.removeprefix("data: "))["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
