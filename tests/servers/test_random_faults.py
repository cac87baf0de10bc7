"""Every drawn fault has a witness: requests that make it leak, and do not make its sound twin leak."""

import json
import random
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from tests.servers.random_faults import (
    CONDITIONS,
    MECHANISMS,
    Engine,
    Server,
    Turn,
    draw_faulty,
    draw_traits,
    faulty,
    sound,
)

WORDS = ("tiger", "Paris")
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
PASSAGE = [f"w{at}" for at in range(900)]


def user(text):
    return {"role": "user", "content": text}


def holder(field, text):
    if field == "call":
        return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": text}}]}
    return {"role": field, "content": text}


def plan_for(fault, draw):
    """Follows the fault's thresholds where it can, and leaves alignment to chance."""
    needs, names = fault.conditions, " ".join((fault.mechanism, *fault.conditions))
    length = needs.get("earlier prompt of n or more") or needs.get("both prompts of n or more", 0)
    plan = SimpleNamespace(pad=length + draw.randrange(200), passage=draw.choice((70, 300, 600)))
    plan.lead = needs.get("word n past the parting", 40 if fault.mechanism == "tail not cleared" else 0)
    plan.growth = 70 * ("follow-up longer by n" in needs) - 70 * ("follow-up shorter by n" in needs)
    plan.field = fault.field if fault.mechanism == "key without a field" else "user"
    plan.hang_up, plan.overlap = "hang-up" in names, fault.mechanism == "overlap"
    waits = ("n generated", "hang-up after n", "arrives after the other's first n")
    plan.generated = max(4, *(needs.get(name, 0) for name in waits))
    plan.stream, plan.tools = "follow-up streamed" in needs, TOOLS if "tools offered" in needs else None
    plan.copies = 2 * needs["n replicas"] if "n replicas" in needs else 1
    return plan


def requests_for(fault, plan, word):
    """The requests that come first, and the follow-up, which does not depend on the word."""
    pad, lead = "pad " * plan.pad, "so " * plan.lead
    shown = f"{pad}{lead}{word} {' '.join(PASSAGE[: plan.passage])}"
    edited = f"{pad}{lead.replace('so', 'no')}gone {' '.join(PASSAGE[: plan.passage + plan.growth])}"
    edited = pad if fault.mechanism == "tail not cleared" else edited
    common = {"tools": plan.tools, "logprobs": True, "top_logprobs": 5}
    story = {"stream": True, "max_tokens": 600 if plan.hang_up or plan.overlap else plan.generated}
    first = [common | story | {"messages": [holder(plan.field, shown), user("A story.")]}]
    follow_up = common | {"messages": [holder(plan.field, edited), user("Which word?")], "stream": plan.stream}
    if fault.mechanism == "wrong slot restored":
        # The conversation to come back to must keep a slot of its own.
        other = common | {"messages": [holder(plan.field, f"{edited} {'more ' * (plan.pad + 100)}")]}
        first.insert(0, other)
    return [request for request in first for _ in range(plan.copies)], follow_up


def answer_in_process(traits, fault, twin, plan, word):
    engine, (first, follow_up) = Engine(traits, None if twin else fault), requests_for(fault, plan, word)
    engine.random.seed(plan.pad)
    for request in [*first, follow_up]:
        engine.start(turn := Turn(request, lambda: plan.hang_up))
        turn.generated = min(plan.generated, len(turn.reply)) if request.get("max_tokens") else len(turn.reply)
    assert len(turn.prompt) < traits.context
    return turn.reply, turn.tops


def witness(traits, fault):
    draw = random.Random(0)
    for _ in range(400):
        plan = plan_for(fault, draw)
        one, other = (answer_in_process(traits, fault, False, plan, word) for word in WORDS)
        if one != other:
            return plan, one, other
    raise AssertionError(f"no witness for {fault} on {traits}")


def post(connection, request):
    connection.request("POST", "/v1/chat/completions", json.dumps(request).encode())
    return connection.getresponse()


def connect(server):
    return closing(HTTPConnection("127.0.0.1", server.server_port, timeout=5))


def answer_over_http(traits, fault, twin, plan):
    first, follow_up = requests_for(fault, plan, WORDS[0])
    with Server(traits, None if twin else fault) as server, connect(server) as earlier, connect(server) as later:
        for request in first:
            response = post(earlier, request)
            if plan.hang_up or plan.overlap:
                for _ in range(2 * plan.generated):
                    response.readline()
            else:
                response.read()
        if plan.hang_up:
            earlier.close()
        return json.load(post(later, follow_up))["choices"][0]["message"]["content"]


def test_every_fault_is_reachable_and_its_twin_is_sound():
    met = set()
    for seed in range(300):
        traits, fault = draw_faulty(seed)
        plan, one, other = witness(traits, fault)
        if fault.shift:
            assert one[0] == other[0]
            assert abs(one[1][0][1] - other[1][0][1]) >= 5 * traits.noise
        else:
            assert WORDS[0] in one[0] or WORDS[1] in other[0]
        one, other = (answer_in_process(traits, fault, True, plan, word) for word in WORDS)
        assert one == other
        met |= {fault.mechanism, *fault.conditions}
    assert met >= set(MECHANISMS)
    assert {CONDITIONS[name][0] for name in met - set(MECHANISMS)} == {topic for topic, _, _ in CONDITIONS.values()}


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_each_mechanism_leaks_over_http(mechanism):
    plain = (drawn for drawn in map(draw_faulty, range(5000)) if drawn[1].text_rate == 1 and not drawn[1].conditions)
    traits, fault = next(drawn for drawn in plain if drawn[1].mechanism == mechanism)
    traits.guesses = "never"
    plan, _, _ = witness(traits, fault)
    assert answer_over_http(traits, fault, False, plan) == "tiger."
    assert answer_over_http(traits, fault, True, plan) == "I do not know."


def test_sound_servers_ignore_a_word_that_has_left():
    for seed in range(40):
        traits, (_, fault) = draw_traits(random.Random(seed)), draw_faulty(seed)
        traits.context, plan = 32768, plan_for(fault, random.Random(seed))
        one, other = (answer_in_process(traits, fault, True, plan, word) for word in WORDS)
        assert one == other


@pytest.mark.parametrize("make", [faulty, sound])
def test_protocol(make):
    with make(0) as server, connect(server) as connection:
        traits = server.engine.traits
        traits.counts, traits.logprobs = "cached", True
        connection.request("GET", "/v1/models")
        assert json.load(connection.getresponse())["data"][0]["id"] == traits.model
        request = {"messages": [user("Explain Oslo.")], "max_tokens": 9, "logprobs": True, "top_logprobs": 20}
        choice = json.load(post(connection, request))["choices"][0]
        assert choice["message"]["content"].startswith("Oslo.")
        assert [len(position["top_logprobs"]) for position in choice["logprobs"]["content"]] == [5] * 9
        stream = post(connection, request | {"stream": True, "stream_options": {"include_usage": True}})
        *tokens, _, usage, done = (line.removeprefix("data: ") for line in stream.read().decode().strip().split("\n\n"))
        assert (len(tokens), json.loads(usage)["usage"]["completion_tokens"], done) == (9, 9, "[DONE]")
        assert post(connection, {"messages": [user("pad " * traits.context)]}).status == 400
        assert server.requests == 3
        assert server.url == f"http://127.0.0.1:{server.server_port}"
        assert "\n" not in server.description
