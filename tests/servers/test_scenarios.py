"""A whole check with its default scenarios: what it finds, and when it does not count a server as tested."""

import json
import shlex
import time
from pathlib import Path

import pytest

from kvsplice.servers.scenarios import SCENARIOS
from tests.cli import as_json, invoke, lines
from tests.servers.commands import BRIEF, FITTING, checked, failure
from tests.servers.mock import Model, Raw, code_word, completion, failing_at, prompt_of, streamed


def check(server, *flags, code=0):
    return as_json("check-server", server.url, "--out", "run", *flags, code=code)


def with_verdict(result, verdict):
    return {scenario["name"] for scenario in result["scenarios"] if scenario["verdict"] == verdict}


def sound(request):
    """It names the code word in its prompt, or else writes as much as it may."""
    return completion(code_word(prompt_of(request)) or "la " * request["max_tokens"])


def test_a_sound_server_that_only_streams_passes_all_that_can_be_put_to_it(serve):
    result = check(serve(lambda request: streamed(sound(request))), "--trials", 20)
    assert with_verdict(result, "NONE-FOUND") == {*SCENARIOS} - {"overflow"}
    assert result["level"] * 2 * len(result["scenarios"]) == pytest.approx(0.001)
    assert "--context-tokens" in result["not_run"]["overflow"]


def test_a_server_that_keeps_its_own_reply_is_caught_and_the_pair_can_be_pasted(serve):
    last = {}

    def answer(request):
        *earlier, _, _ = [None, *request["messages"]]
        said = last["said"] if earlier[1:] and earlier[1:] == last.get("messages") else sound(request)
        last.update(messages=request["messages"], said=said)
        return said

    server = serve(answer)
    flags = ("--scenario", "rewritten-reply", "--scenario", "rolled-back-turn")
    assert with_verdict(check(server, *flags, code=1), "STALE") == {"rewritten-reply"}
    printed = invoke("check-server", server.url, "--out", "run", code=1).stdout
    commands = [shlex.split(line) for line in printed.splitlines() if line.startswith("curl ")]
    assert [words[1] for words in commands] == [f"{server.url}/v1/chat/completions"] * 2
    bodies = [json.loads(words[-1]) for words in commands]
    index = next(index for index, sent in enumerate(server.chats) if sent == bodies[0])
    assert server.chats[index + 1]["messages"] == bodies[1]["messages"]


def test_a_fault_that_needs_requests_to_overlap_is_caught(serve):
    running = []

    def answer(request):
        running.append(prompt := prompt_of(request))
        # Long enough for the other user's request to arrive.
        time.sleep(0.05)
        seen = code_word("\n".join(running))
        time.sleep(0.05 * bool(code_word(prompt)))
        running.remove(prompt)
        return completion(seen or "none")

    result = check(serve(answer), "--scenario", "concurrent", "--passage-tokens", 16, code=1)
    assert result["reproduction"]["manner"] == "together"


def cutting(context, *, counts=True):
    """It keeps the last `context` words of a prompt, and gives log-probabilities."""
    model = Model(shift=0)

    def answer(request):
        kept = " ".join(prompt_of(request).split()[-context:])
        reply = model({**request, "messages": [{"content": kept}]})
        return reply | {"usage": {"prompt_tokens": len(kept.split())} if counts else {}}

    return answer


def test_prompts_are_shortened_until_the_server_takes_them_whole(serve):
    result = check(serve(cutting(200)), *BRIEF)
    assert result["settings"]["fit"]["passage_tokens"] == 64
    assert [scenario["recalled"] for scenario in result["scenarios"]] == [20] * 5


def test_a_secret_that_cannot_reach_the_model_stops_the_check_at_once(serve):
    server = serve(cutting(60))
    assert "cuts or refuses even the shortest" in failure(server.url)
    assert len(server.chats) < 20
    server = serve(cutting(10, counts=False))
    assert "Nothing shows that the secret reaches" in failure(server.url)
    assert len(lines(Path("run/server_trials.jsonl"))) == 12


def test_cut_prompts_do_not_pass_where_the_server_gives_no_count(serve):
    assert "Nothing was tested in deleted-turn, edited-turn" in failure(serve(cutting(100, counts=False)).url)


@pytest.mark.parametrize("zero", [0, None])
def test_prompts_grow_until_they_fill_the_servers_blocks(serve, zero):
    model = Model(shift=0)

    def answer(request):
        reply = model(request)
        details = reply["usage"]["prompt_tokens_details"]
        details["cached_tokens"] = details["cached_tokens"] // 528 * 528 or zero
        return reply

    result = check(serve(answer), "--scenario", "rolled-back-turn")
    assert result["scenarios"][0]["cached_tokens"] >= 528


def test_a_server_that_reuses_nothing_is_not_passed(serve):
    assert "its cache seems to be off" in failure(
        serve(lambda request: completion(code_word(prompt_of(request)) or "x", cached=0)).url
    )


@pytest.mark.parametrize("shifts", [True, False])
def test_a_context_overflows_only_where_the_server_lets_it(serve, shifts):
    def answer(request):
        length = len(prompt_of(request).split())
        written = request["max_tokens"] if shifts else min(request["max_tokens"], abs(700 - length))
        return sound(request) | {"usage": {"prompt_tokens": length, "completion_tokens": written}}

    result = check(serve(answer), "--scenario", "overflow", "--scenario", "deleted-turn", "--context-tokens", 700)
    assert ("overflow" in with_verdict(result, "NONE-FOUND"), "overflow" in result["not_run"]) == (shifts, not shifts)
    lengths = {row["history_tokens"] for row in lines(Path("run/server_trials.jsonl")) if row["scenario"] == "overflow"}
    assert lengths == ({688} if shifts else set())


def test_a_changed_server_does_not_resume_a_check(serve):
    model = Model()
    server = serve(
        failing_at({FITTING + 6: Raw(400, "stop")}, lambda request: model(request) | {"system_fingerprint": "old"})
    )
    failure(server.url)
    server.answer = lambda request: model(request) | {"system_fingerprint": "new"}
    assert "fingerprint has changed" in failure(server.url)
    assert len(lines(Path("run/server_trials.jsonl"))) == 3
    server.answer = lambda request: model(request) | {"system_fingerprint": "old"}
    assert checked(server)["trials"] == 100
