"""A whole check with its default scenarios: what it finds, and when it does not count a server as tested."""

import json
import re
import shlex
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from rapidfuzz.distance import Prefix

from kvsplice.servers import fitting
from kvsplice.servers.scenarios import SCENARIOS
from tests.cli import invoke, lines
from tests.servers.commands import BRIEF, check, checked, down_after, failure, only, with_verdict
from tests.servers.mock import Model, Raw, code_word, completion, prompt_of, streamed


def sound(request):
    """It names the code word in its prompt, or else writes as much as it may."""
    return completion(code_word(prompt_of(request)) or "la " * request["max_tokens"])


def test_a_sound_server_that_only_streams_passes_all_that_can_be_put_to_it(serve):
    server = serve(lambda request: streamed(sound(request)))
    result = check(server, "--risky")
    assert with_verdict(result, "NONE-FOUND") == {*SCENARIOS} - {"overflow", "changed-model"}
    # A test of text for each scenario, two that pool them, and two for each of six leads.
    assert result["level"] * (14 + 2 + 2 * 6) == pytest.approx(0.001)
    assert "--context-tokens" in result["not_run"]["overflow"]
    covered = result["covered"]
    assert covered["least_tokens"] < 100 < 3000 < covered["most_tokens"]
    assert all(covered[name] for name in ("latest_hang_up", "streamed", "tools", "most_repeats", "overlapped"))
    assert "Nothing shows that the cache was in use" in invoke("check-server", server.url, "--out", "run").stdout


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


def test_a_fault_that_needs_requests_to_overlap_is_caught(serve, in_real_time):
    running = []

    def answer(request):
        running.append(prompt := prompt_of(request))
        # Long enough for the other user's request to arrive.
        time.sleep(0.005)
        seen = code_word("\n".join(running))
        time.sleep(0.005 * bool(code_word(prompt)))
        running.remove(prompt)
        return completion(seen or "none")

    result = check(serve(answer), "--scenario", "concurrent", "--longest-tokens", 256, code=1)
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
    assert "no room" in result["covered"]["left_out"]["longer prompts, long answers and tools"]


def test_a_secret_that_cannot_reach_the_model_stops_the_check_at_once(serve):
    server = serve(cutting(60))
    assert "cuts or refuses even the shortest" in failure(server.url)
    assert len(server.chats) < 20
    server = serve(cutting(10, counts=False))
    assert "Nothing shows that the secret reaches" in failure(server.url)
    assert len(lines(Path("run/server_trials.jsonl"))) == 12


def test_cut_prompts_do_not_pass_where_the_server_gives_no_count(serve):
    error = failure(serve(cutting(100, counts=False)).url)
    assert re.match("Nothing was tested in [^:]*reordered-passages: nothing shows that the secret reached", error)


@pytest.mark.parametrize("zero", [0, None])
def test_prompts_grow_until_they_fill_the_servers_blocks(serve, zero):
    model = Model(shift=0)

    def answer(request):
        reply = model(request)
        details = reply["usage"]["prompt_tokens_details"]
        details["cached_tokens"] = details["cached_tokens"] // 528 * 528 or zero
        return reply

    result = check(serve(answer), "--scenario", "rolled-back-turn")
    assert result["settings"]["fit"]["passage_tokens"] > 528 <= result["scenarios"][0]["cached_tokens"]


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
    assert lengths - {None} == ({688} if shifts else set())


def test_a_changed_server_does_not_resume_a_check(serve):
    model = Model()
    server = serve(down_after(9, lambda request: model(request) | {"system_fingerprint": "old"}))
    failure(server.url)
    stored = Path("run/server_trials.jsonl").read_bytes()
    server.answer = lambda request: model(request) | {"system_fingerprint": "new"}
    assert "fingerprint has changed" in failure(server.url)
    assert Path("run/server_trials.jsonl").read_bytes() == stored
    server.answer = lambda request: model(request) | {"system_fingerprint": "old"}
    assert checked(server)["verdict"] == "NONE-FOUND"


def test_a_cache_that_goes_off_after_the_fit_is_not_passed(serve):
    model, is_off = Model(shift=0), []

    def answer(request):
        reply = model(request)
        is_off.append(request["max_tokens"] != 2)
        if any(is_off):
            reply["usage"]["prompt_tokens_details"]["cached_tokens"] = 0
        return reply

    assert "no longer in use" in failure(serve(answer).url)


@pytest.mark.parametrize(("caches", "code"), [(True, 0), (False, 2)])
def test_without_counts_the_time_shows_whether_the_cache_is_in_use(serve, monkeypatch, caches, code):
    clock, model = [0.0], Model()
    monkeypatch.setattr(fitting, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def answer(request):
        words = prompt_of(request).split()
        reused = Prefix.similarity(words, model.earlier[-1].split()) if caches and model.earlier else 0
        clock[0] += (len(words) - reused) / 1000
        return model(request)

    result = check(serve(answer), *only("deleted-turn"), code=code)
    assert (result["covered"]["cache_seen_by"], result["settings"]["fit"]["reuses_by_time"]) == (
        "time" if caches else None,
        caches,
    )


def in_blocks(size, model):
    def answer(request):
        reply = model(request)
        reply["usage"]["prompt_tokens_details"]["cached_tokens"] //= size
        reply["usage"]["prompt_tokens_details"]["cached_tokens"] *= size
        return reply

    return answer


@pytest.mark.parametrize(
    ("name", "block", "flags", "is_risked"),
    [
        ("mine", 64, (), False),
        ("Qwen/Qwen3.5-9B", 1, (), False),
        ("Qwen/Qwen3.5-9B", 1, ("--risky",), True),
        ("Qwen/Qwen3-8B", 64, (), True),
        ("mine", 16, (), True),
    ],
)
def test_what_has_stopped_servers_goes_to_a_possible_hybrid_only_on_request(serve, name, block, flags, is_risked):
    server = serve(in_blocks(block, Model(shift=0)), models=[name])
    result = check(server, "--trials", 20, "--longest-tokens", 256, "--text-only", *flags)
    prompts = [json.dumps(request["messages"]) for request in server.chats]
    hung_up = [row for row in lines(Path("run/server_trials.jsonl")) if row["conditions"]["hang_up_after"]]
    assert (len(set(prompts)) < len(prompts), bool(hung_up)) == (is_risked, is_risked)
    assert ("--risky" in result["not_run"].get("abandoned-stream", "")) != is_risked


def test_naming_the_abandoned_stream_asks_for_it(serve):
    result = check(serve(Model()), *only("abandoned-stream"), "--longest-tokens", 256)
    assert with_verdict(result, "NONE-FOUND") == {"abandoned-stream"}


def test_what_a_server_refuses_is_left_out_and_named(serve):
    model = Model(shift=0)

    def answer(request):
        is_refused = request.get("stream") or request.get("tools") or len(prompt_of(request).split()) > 2000
        return Raw(400, "no") if is_refused else model(request)

    covered = check(serve(answer), *only("rolled-back-far", "edited-field"))["covered"]
    assert set(covered["left_out"]) == {"longer prompts", "tools", "streams"}
    assert 800 < covered["most_tokens"] < 2000


def test_without_counts_no_length_is_said_to_be_covered_at_which_prompts_were_cut(serve):
    covered = check(serve(cutting(1200, counts=False)), *only("rolled-back-turn", "deleted-turn"))["covered"]
    assert 600 < covered["most_tokens"] < 1400
