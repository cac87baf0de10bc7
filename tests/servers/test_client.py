"""The client: what it sends, what it reads, and when it trusts an answer to be cold."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvsplice.client.connection import NoColdAnswer, Outage, Stream, api_root
from kvsplice.client.replies import Candidate, ServedCall, read_reply
from kvsplice.client.server import COLD_SEARCH_REQUESTS, Server
from tests.servers.mock import Raw, completion

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1 "])
def test_each_way_of_typing_the_url_finds_the_same_root(path):
    assert api_root(f"http://127.0.0.1:8080{path}") == "http://127.0.0.1:8080/v1"
    assert api_root("http://127.0.0.1/team/openai/") == "http://127.0.0.1/team/openai"


def test_messages_and_tools_go_in_and_calls_and_counts_come_out(serve):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    calls = [{"function": {"name": "tide", "arguments": form}} for form in ('{"port": "Hull"}', {"port": "Hull"})]
    mock = serve(lambda _: completion(None, {"b": -2.0, "a": -1.0}, cached=9, tool_calls=calls))
    with Server(mock.url) as server:
        reply = server.ask(HELLO, tools=tools, max_tokens=5)
    sent = {"model": "mock", "messages": HELLO, "tools": tools, "temperature": 0, "max_tokens": 5}
    assert mock.chats == [{**sent, "logprobs": True, "top_logprobs": 20}]
    assert [path for path, _, _ in mock.received] == ["/v1/models", "/v1/chat/completions"]
    assert reply.tool_calls == (ServedCall("tide", '{"port": "Hull"}'),) * 2
    assert reply.top_log_probs == ((Candidate("a", -1.0), Candidate("b", -2.0)),)
    assert (reply.text, reply.cut, reply.prompt_tokens, reply.cached_tokens) == ("", False, 400, 9)


def test_impossible_tokens_are_left_out_and_parts_are_joined():
    top = {"a": -1.0, "b": None, "c": -9999.0, "d": float("-inf"), "e": float("nan")}
    reply = read_reply(json.dumps({**completion([{"text": "He"}, {"text": "llo"}], top), "timings": {"cache_n": 3}}))
    assert (reply.text, reply.top_log_probs, reply.cached_tokens) == ("Hello", ((Candidate("a", -1.0),),), 3)


@pytest.mark.parametrize("most", [5, 0])
def test_it_asks_for_no_more_than_the_server_allows(serve, most):
    def answer(request):
        if "max_tokens" in request:
            return Raw(400, "Use max_completion_tokens instead.")
        return Raw(400, "top_logprobs is too large") if request.get("top_logprobs", 0) > most else completion("Hi")

    mock = serve(answer)
    with Server(mock.url) as server:
        assert server.ask(HELLO, max_tokens=3).text == "Hi"
        learning = len(mock.chats)
        server.ask(HELLO, max_tokens=3)
    (last,) = mock.chats[learning:]
    assert (last["max_completion_tokens"], last.get("top_logprobs", 0)) == (3, most)


def prefix_cache(obeys, *, strict=False, reports=True):
    seen = []

    def answer(request):
        switches = {"cache_prompt", "cache_salt"} & set(request)
        if strict and switches - {obeys}:
            return Raw(400, "unknown field")
        key = (request["messages"], request.get("cache_salt") if obeys == "cache_salt" else None)
        hit = key in seen and not (obeys == "cache_prompt" and request.get("cache_prompt") is False)
        seen.append(key)
        return completion("Hi", cached=300 * hit if reports else None)

    return answer


@pytest.mark.parametrize(("switch", "strict"), [("cache_prompt", False), ("cache_salt", False), ("cache_salt", True)])
def test_a_cold_answer_uses_the_switch_that_is_seen_to_work(serve, switch, strict):
    mock = serve(prefix_cache(switch, strict=strict))
    with Server(mock.url) as server:
        assert server.find_cold_switch() == switch
        assert len(mock.chats) <= COLD_SEARCH_REQUESTS
        cached = [server.ask(HELLO, max_tokens=1, cold=cold).cached_tokens for cold in (False, False, True, True)]
    assert cached == [0, 300, 0, 0]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(prefix_cache(None), "obeys neither"), (prefix_cache("cache_prompt", reports=False), "reports no cached tokens")],
)
def test_it_says_when_no_cold_answer_can_be_had(serve, answer, reason):
    with Server(serve(answer).url) as server, pytest.raises(NoColdAnswer, match=f"{reason}.*check-server"):
        server.ask(HELLO, max_tokens=1, cold=True)


def test_a_cold_answer_that_read_the_cache_is_refused(serve):
    mock = serve(prefix_cache("cache_prompt"))
    with Server(mock.url) as server:
        server.find_cold_switch()
        mock.answer = lambda _: completion("Hi", cached=4)
        with pytest.raises(NoColdAnswer, match="reused 4 tokens"):
            server.ask(HELLO, max_tokens=1, cold=True)


@pytest.mark.parametrize(("refusal", "most"), [(Raw(None), 10), (Raw(422, "`top_n_tokens` must be <= 5"), 5)])
def test_a_hang_up_or_a_complaint_in_other_words_lowers_the_count(serve, refusal, most):
    mock = serve(lambda request: refusal if request["top_logprobs"] > most else completion("Hi", {"Hi": -1}))
    with Server(mock.url) as server:
        assert server.ask(HELLO, max_tokens=1).top_log_probs
        mock.answer = lambda _: Raw(None)
        with pytest.raises(Outage):
            server.ask(HELLO, max_tokens=1)
    assert [request["top_logprobs"] for request in mock.chats[-2:]] == [most, most]


def test_a_refused_temperature_is_left_out(serve):
    mock = serve(
        lambda request: Raw(400, "Unsupported value: 'temperature'") if "temperature" in request else completion("Hi")
    )
    with Server(mock.url) as server:
        assert (server.ask(HELLO, max_tokens=1).text, server.is_greedy) == ("Hi", False)


def test_a_stream_reads_as_the_whole_reply_would():
    top = {"content": [{"token": "a", "logprob": -1.0}]}
    calls = ({"function": {"name": "tide", "arguments": '{"po'}}, {"function": {"arguments": 'rt": 1}'}})
    chunks = [
        {"choices": [{"delta": {"reasoning": "Hm.", "content": "He\u2028"}, "logprobs": top}]},
        *({"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls),
        {"choices": [{"delta": {"content": "llo"}, "finish_reason": "length"}]},
        {"choices": [], "usage": {"prompt_tokens": 7}},
    ]
    events = [f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks]
    reply = read_reply(": ping\n\n" + "".join(events) + "data: [DONE]\n\n")
    assert (reply.reasoning, reply.text, reply.cut, reply.prompt_tokens) == ("Hm.", "He\u2028llo", True, 7)
    assert (reply.tool_calls, reply.top_log_probs) == ((ServedCall("tide", '{"port": 1}'),), ((Candidate("a", -1.0),),))
    for broken, cause in ((events[0], "broke off"), (events[0] + 'data: {"error": "no memory"}\n\n', "no memory")):
        with pytest.raises(Outage, match=cause):
            read_reply(broken)


def test_log_probabilities_that_are_forbidden_are_no_bad_key(serve):
    refusal = Raw(403, "You are not allowed to request logprobs from this model")
    with Server(serve(lambda request: refusal if "logprobs" in request else completion("Hi")).url) as server:
        assert server.ask(HELLO, max_tokens=2).text == "Hi"


def test_a_cap_that_is_too_low_is_raised(serve):
    refusal = Raw(400, "max_tokens or model output limit was reached. Please try again with higher max_tokens.")
    mock = serve(lambda request: refusal if request["max_tokens"] < 16 else completion("Hi"))
    with Server(mock.url) as server:
        assert [server.ask(HELLO, max_tokens=cap).text for cap in (2, 1, 40)] == ["Hi"] * 3
    assert [request["max_tokens"] for request in mock.chats] == [2, 16, 16, 40]


def test_a_server_without_counts_is_told_of_the_flags_that_give_them(serve):
    with Server(serve(prefix_cache("cache_salt", reports=False)).url) as server, pytest.raises(NoColdAnswer) as raised:
        server.find_cold_switch()
    assert "--enable-prompt-tokens-details" in str(raised.value).partition("--reset-command")[0]


def test_the_client_hangs_up_after_so_many_tokens():
    def serve_slowly(listener):
        connection, _ = listener.accept()
        with connection:
            connection.recv(2**16)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            for text in ("", "a", "b", "c"):
                connection.sendall(f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n".encode())
            # The answer never ends, unless the client leaves.
            while connection.recv(2**16):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        served = pool.submit(serve_slowly, listener)
        with Server(f"http://127.0.0.1:{listener.getsockname()[1]}", "m", timeout=20) as server:
            reply = server.ask(HELLO, max_tokens=9, stream=Stream(hang_up_after=3))
            served.result(timeout=20)
    assert (reply.text, reply.cut) == ("abc", True)


@pytest.mark.parametrize("status", [400, 500])
def test_log_probabilities_are_given_up_only_in_the_mix_that_a_server_refuses(serve, status):
    refusal, tools = Raw(status, "logprobs is not supported with tools + stream"), [{"type": "function"}]
    mock = serve(lambda sent: refusal if {"tools", "stream", "logprobs"} <= sent.keys() else completion("Hi"))
    with Server(mock.url) as server:
        server.ask(HELLO, max_tokens=2, tools=tools, stream=Stream())
        server.ask(HELLO, max_tokens=2, tools=tools)
    assert [request.get("top_logprobs") for request in mock.chats] == [20, None, 20]


def test_a_position_without_log_probabilities_has_no_candidates():
    reply = completion("Hi", {"Hi": -1.0})
    reply["choices"][0]["logprobs"]["content"].append({})
    assert read_reply(json.dumps(reply)).top_log_probs == ((Candidate("Hi", -1.0),), ())
