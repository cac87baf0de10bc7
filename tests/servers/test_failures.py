"""Outages, bad replies and bad input: each is retried or gets one line, and none gives the key away."""

import json
import socket
import time
from pathlib import Path
from urllib.parse import quote

import pytest

from kvsplice.client.connection import ATTEMPTS, KEY_VARIABLE
from tests.cli import as_json, invoke, lines
from tests.servers.commands import BRIEF, FIVE, check, checked, down_after, failure, in_trials, only, with_verdict
from tests.servers.mock import Model, Raw, code_word, completion, prompt_of, streamed

KEY = "sk-test/Zq81+not-a-real-key"


def test_a_dry_run_counts_requests_and_sends_and_writes_nothing(serve, tmp_path):
    server = serve(Model())
    assert invoke("check-server", server.url, "--dry-run").stdout.startswith("Up to 1,587 requests")
    assert as_json("check-server", server.url, "--dry-run", "--trials", 29, "--served-model", "m")["trials"] == 30 * 15
    assert (server.received, list(tmp_path.iterdir())) == ([], [])


def test_there_is_no_default_url():
    assert "Missing argument 'URL'" in invoke("check-server", code=2).stderr


@pytest.mark.parametrize("models", [(), ("a", "b")])
def test_the_model_must_be_named_unless_there_is_only_one(serve, models):
    server = serve(Model(), models=models)
    assert f"lists {len(models)} models" in failure(server.url)
    assert not server.chats


def test_an_interrupted_trial_is_redrawn_whole_after_a_growing_wait(serve, waits):
    model, jobs = Model(), []
    outages = [Raw(429, "slow down", {"Retry-After": "7"}), Raw(503), Raw(500)]

    def answer(request):
        """It fails the history of each of the first three trials that it is sent."""
        if request["max_tokens"] != 2 and code_word(prompt := prompt_of(request)):
            jobs.append(prompt)
            if len(jobs) <= len(outages):
                return outages[len(jobs) - 1]
        return model(request)

    assert checked(serve(answer))["verdict"] == "NONE-FOUND"
    assert waits == [7, 2, 4]
    assert len({history.split(".")[0] for history in jobs[:4]}) == 4
    first = lines(Path("run/server_trials.jsonl"))[0]
    assert (first["nonce"] in jobs[3], first["word"]) == (True, code_word(jobs[3]))


def test_a_lasting_outage_ends_the_run(serve):
    server = serve(lambda _: Raw(503, "loading"))
    assert f"Gave up after {ATTEMPTS} attempts" in failure(server.url)
    assert len(server.chats) == ATTEMPTS


def test_a_port_where_nothing_listens_fails_at_once(waits):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert "No reply from" in failure(f"http://127.0.0.1:{reserved.getsockname()[1]}")
    assert waits == []


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (Raw(body=""), "is empty"),
        (Raw(body="<html>\n<p>Hello</p>"), "not a chat completion (Invalid JSON"),
        (Raw(body=b"\xff\xfe\x00"), "not a chat completion"),
        (Raw(body="[" * 100_000), "not a chat completion"),
        ({"choices": []}, "choices: List should have at least 1 item"),
        ({"error": "no"}, "choices: Field required"),
        (completion(7), "choices.0.message.content"),
        (Raw(body=" " * 5_000_000), "over the limit of"),
        (completion("a" * 50_000), "50,000 characters"),
        (Raw(400, "too\nlong " * 500), "status 400: too long too"),
        (Raw(404), "status 404: no reason given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_gets_one_line(serve, reply, complaint):
    assert complaint in failure(serve(lambda _: reply).url)
    assert not Path("run/server_check.json").exists()


def test_an_unexpected_exception_is_not_taken_for_stale(serve, monkeypatch):
    monkeypatch.setattr("kvsplice.servers.sender.draw_word", lambda *_, paired: 1 / 0)
    assert "Unexpected ZeroDivisionError" in failure(serve(Model()).url)


@pytest.mark.parametrize("spelling", [KEY, quote(KEY, safe=""), KEY.replace("/", r"\/"), "." * 190 + KEY])
@pytest.mark.parametrize("status", [400, 401, 500])
def test_an_error_that_echoes_the_key_does_not_print_it(serve, monkeypatch, status, spelling):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    server = serve(lambda _: Raw(status, spelling))
    assert "sk-test" not in failure(server.url)
    assert {headers["Authorization"] for _, headers, _ in server.received} == {f"Bearer {KEY}"}


def test_an_answer_that_echoes_the_key_is_neither_stored_nor_printed_with_it(serve, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server = serve(lambda request: completion(f"{code_word(prompt_of(request))} {KEY}"), models=[KEY])
    printed = invoke("check-server", server.url, "--out", "run", "--key-variable", "MY_KEY", *BRIEF).output
    stored = "".join(path.read_text() for path in Path("run").iterdir())
    assert ("[key]" in printed, "[key]" in stored, "sk-test" in printed + stored) == (True, True, False)


def test_a_redirect_is_not_followed(serve, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    elsewhere = serve(Model())
    error = failure(serve(lambda _: Raw(307, headers={"Location": f"{elsewhere.url}/?key={KEY}"})).url)
    assert ("redirect" in error, "sk-test" in error, elsewhere.received) == (True, False, [])


@pytest.mark.parametrize(
    "url", ["http://me:hunter2@{}", "http://{}/v1?key=hunter2", "me:hunter2@{}", "http://{}hunter2"]
)
def test_a_url_with_a_secret_is_refused_without_being_repeated(serve, url):
    server = serve(Model())
    result = invoke("check-server", url.format(server.url.removeprefix("http://")), code=2)
    assert ("The server's URL" in result.output, "hunter2" in result.output, server.received) == (True, False, [])


def test_a_key_given_wrongly_is_not_repeated(serve, monkeypatch):
    server = serve(Model())
    assert "sk-test" not in failure(server.url, "--key-variable", KEY)
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\nmore")
    assert "sk-test" not in failure(server.url)
    assert not server.received


def test_another_services_key_is_not_sent(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = serve(lambda _: Raw(401, json.dumps({"error": "who?"})))
    assert KEY_VARIABLE in failure(server.url)
    assert not any("Authorization" in headers for _, headers, _ in server.received)


def test_an_answer_that_the_server_cannot_parse_is_redrawn_without_a_wait(serve, waits):
    unparsed = Raw(500, "The model produced output that does not match the expected peg-native format")
    assert checked(serve(in_trials({0: unparsed}, Model())))["verdict"] == "NONE-FOUND"
    assert not any(waits)


def refusing_passages(model):
    return lambda request: (
        Raw(400, "not that") if "# #" in prompt_of(request) and request["max_tokens"] > 2 else model(request)
    )


def test_a_scenario_that_the_server_refuses_costs_no_other_its_verdict(serve):
    flags = (*BRIEF, *only("separated-passages"))
    done = invoke("check-server", serve(refusing_passages(Model())).url, "--out", "run", *flags, "--json", code=2)
    result = json.loads(done.stdout)
    assert (result["verdict"], with_verdict(result, "NONE-FOUND")) == ("UNTESTED", {*FIVE})
    assert list(result["failed"]) == ["separated-passages"]
    assert "failed in separated-passages" in done.stderr
    assert "The other 5 found nothing" in done.stderr


def test_a_fault_that_was_found_is_reported_though_the_server_then_goes_down(serve):
    server = serve(down_after(90, Model(lambda prompt, earlier: earlier[-1] if earlier else "")))
    done = invoke("check-server", server.url, "--out", "run", *BRIEF, code=1)
    assert "Verdict: STALE" in done.stdout
    assert "stopped before its end" in done.stderr


def test_a_server_that_goes_down_passes_nothing(serve):
    result = checked(serve(down_after(90, Model())), code=2)
    assert (result["verdict"], with_verdict(result, "INCOMPLETE")) == ("INCOMPLETE", {"rolled-back-turn"})


def test_a_check_gets_past_the_trials_that_bring_its_server_down(serve):
    model, is_down = Model(), []

    def answer(request):
        """It never recovers by itself from a request for a long answer."""
        if request["max_tokens"] > 32:
            is_down.append(True)
        return Raw(500) if is_down else model(request)

    server = serve(answer)
    flags = ("--out", "run", *only("deleted-turn", "edited-turn"), "--longest-tokens", 400)
    # A sixth of the trials ask for such an answer.
    for _ in range(2 * 24 // 6):
        assert "Gave up" in invoke("check-server", server.url, *flags, code=2).stderr
        is_down.clear()
    printed = " ".join(invoke("check-server", server.url, *flags).stdout.split())
    assert "Verdict: NONE-FOUND" in printed
    assert printed.count("The server stopped answering") == printed.count("the history's answer runs to") == 8
    assert max(trial["conditions"]["generated_tokens"] or 0 for trial in lines(Path("run/server_trials.jsonl"))) <= 32


def test_a_stream_that_is_cut_when_another_request_comes_is_no_outage(serve, waits, in_real_time):
    under_way = []

    def answer(request):
        under_way.append(request)
        time.sleep(0.004)
        is_interrupted = under_way[-1] is not request
        under_way.remove(request)
        reply = completion(code_word(prompt_of(request)) or "none")
        if request.get("stream") and is_interrupted:
            cuts.append(request)
            return Raw(body=streamed(reply).body.partition("\n\n")[0] + "\n\n")
        return reply

    cuts = []
    assert check(serve(answer), *only("concurrent"), "--longest-tokens", 256)["verdict"] == "NONE-FOUND"
    assert (bool(cuts), waits) == (True, [])
