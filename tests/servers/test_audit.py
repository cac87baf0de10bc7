"""`audit --server` without a model: what it sends, what it counts, and how it stops and resumes."""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kvsplice.audit.live.result import read_server_audit
from kvsplice.audit.live.rows import ReplayFolder, ServedAnswer
from kvsplice.client.connection import KEY_VARIABLE
from kvsplice.client.replies import Candidate
from tests.audit.conversations import case, chat, tool, tool_chat
from tests.cli import ROOT, as_json, invoke, lines, refusal, write_lines
from tests.servers.caches import Slot, by_characters, with_counts
from tests.servers.mock import Raw, completion, failing_at

REPLAYS = Path("run/server_replays.jsonl")
# Two to see that the server caches, and one to see that it obeys cache_prompt.
SEARCH = 3
PER_CASE = 8


def locker(index, **fields):
    cached, visible = (chat(f"Locker {index} has code {code}.", "Noted.") for code in (4172, 9035))
    return case(cached, [*visible, *chat("What is the code?")], **{"id": f"c{index}", "expected": "9035", **fields})


def code_in(text):
    return "".join(re.findall("code ([0-9]+)", text))


sound = by_characters(lambda prompt, held: code_in(prompt))
stale = by_characters(lambda prompt, held: code_in(held) or code_in(prompt))


def words(server, cases=None):
    file = write_lines(Path("cases.jsonl"), cases or [locker(index) for index in range(3)])
    return "audit", file, "--server", server.url, "--out", "run"


def printed(*command, code=0):
    output = invoke(*command, code=code).stdout
    assert max(map(len, output.splitlines())) <= 100
    return " ".join(output.split())


@pytest.mark.parametrize("switch", ["cache_prompt", "cache_salt"])
def test_a_stale_answer_is_a_harmful_flip_beside_no_noise(serve, switch):
    command = words(serve(Slot(stale, switch)))
    audit = as_json(*command)
    assert (audit["tested"], audit["warm"]["harmful"], audit["second_cold"]["flips"]["count"]) == (3, 3, 0)
    assert [(case["cold"], case["warm"]["text"]) for case in audit["cases"]] == [("9035", "4172")] * 3
    assert "differs from its reference in 3 of 3 cases (3 harmful, 0 unknown)" in printed(*command)
    assert "FAILED: the risk is over 0.5" in printed(*command, "--fail-over", 0.5, code=1)


def test_a_sound_server_passes_and_gets_no_more_requests_than_were_announced(serve):
    server = serve(Slot(sound, "cache_salt"))
    assert as_json(*words(server), "--dry-run")["requests"] == 29
    assert (server.received, Path("run").exists()) == ([], False)
    output = printed(*words(server), "--fail-over", 0, "--min-tested", 3)
    assert (output.startswith("Up to 29 requests"), len(server.received)) == (True, 29)
    assert "PASSED" in output
    assert "in 0 of 3 cases" in output


def test_noise_and_rounding_are_shown_beside_the_warm_gap(serve):
    warm, control, second_control, cold, second_cold = 0.5, 0, 0.125, 0.25, 0.3125
    shifts = iter([0] * SEARCH + [0, warm, 0, control, 0, second_control, cold, second_cold])
    reply = by_characters(lambda *_: completion(f"take {(shift := next(shifts))}", {"a": -1 + shift, "b": -2}))
    audit = as_json(*words(serve(Slot(reply)), [locker(0)]))
    kinds = ("warm", "second_control", "control", "second_cold")
    found = [(audit[kind]["unknown"], audit[kind]["largest_gap"]) for kind in kinds]
    assert found == [(1, 0.5), (1, 0.125), (1, 0.25), (1, 0.0625)]


def test_a_gap_between_top_lists_never_exceeds_the_true_gap_and_covers_the_shared_tokens():
    rng, unknown = random.Random(0), dict.fromkeys(("prompt_tokens", "cached_tokens", "fingerprint"))
    for _ in range(200):
        ours, theirs = ({token: rng.uniform(-9, 0) for token in "abcdef"} for _ in range(2))
        tops = [sorted(side, key=side.get)[-3:] for side in (ours, theirs)]
        answers = [
            ServedAnswer(
                text="",
                said={"answer": ""},
                cut=False,
                first_tokens=[Candidate(token, side[token]) for token in top],
                **unknown,
            )
            for side, top in zip((ours, theirs), tops, strict=True)
        ]
        true = {token: abs(ours[token] - theirs[token]) for token in ours}
        shared = max((true[token] for token in set(tops[0]) & set(tops[1])), default=0)
        assert 0 < answers[0].gap_from(answers[1]) <= max(true.values())
        assert answers[0].gap_from(answers[1]) >= shared


@pytest.mark.parametrize(("reused", "reason"), [(0, "reused no token"), (49, "had seen the prompt before")])
def test_an_answer_that_never_read_the_history_tests_nothing(serve, reused, reason):
    def reply(request, held):
        repeated = held and held["messages"] == request["messages"]
        return with_counts(completion("9035"), 50, 49 if repeated else reused if held else 0)

    output = printed(*words(serve(Slot(reply))), "--fail-over", 1, code=1)
    assert "FAILED: nothing was tested" in output
    assert f"Not tested, since the server {reason}" in output


def test_a_flip_counts_even_where_the_server_reports_no_reuse(serve):
    def reply(request, held):
        honest = stale(request, held)
        return with_counts(honest, 50, 0) if "code" in json.dumps(request) else honest

    assert "reported no reuse of the history: 3 cases" in printed(*words(serve(Slot(reply))), "--fail-over", 0, code=1)


def test_without_a_cold_answer_it_points_to_check_server_and_stores_nothing(serve):
    server = serve(lambda _: completion("9035", cached=12))
    assert re.match("No cold answer can be had.*check-server", refusal(*words(server)))
    assert "Locker" not in json.dumps(server.chats)
    assert not ReplayFolder.is_at(Path("run"))


def test_tools_go_as_openai_has_them_and_calls_are_compared_by_their_arguments(serve):
    def say(prompt, held):
        arguments = '{"city":"Oslo"}' if "Oslo" in held else '{"city": "Lima"}'
        return completion(None, tool_calls=[{"function": {"name": "weather", "arguments": arguments}}])

    server, variables = serve(Slot(by_characters(say))), {"enable_thinking": False}
    visible = [{**message, "status": "completed"} for message in tool_chat("Lima", 20)[:3]]
    fields = {"tools": [tool("weather")], "chat_template_kwargs": variables, "tool_choice": "required"}
    output = printed(*words(server, [case(tool_chat("Oslo", 3)[:2], visible, **fields)]))
    assert "(1 harmful, 0 unknown)" in output
    assert "Replayed without tool_choice: 1 case" in output
    history, warm = server.chats[SEARCH : SEARCH + 2]
    assert history["messages"][-1] == {"role": "tool", "content": "(end of history)", "tool_call_id": "abcdefghi"}
    assert warm["messages"] == [{**turn, "content": turn["content"] or ""} for turn in tool_chat("Lima", 20)[:3]]
    assert (warm["tools"], warm["chat_template_kwargs"], warm["max_tokens"]) == ([tool("weather")], variables, 1024)


def test_answers_that_are_cut_inside_their_reasoning_decide_nothing(serve):
    def unfinished(prompt, held):
        reply = completion("", reasoning_content="Let me see")
        reply["choices"][0]["finish_reason"] = "length"
        return reply

    output = printed(*words(serve(Slot(by_characters(unfinished)))), "--fail-over", 1, code=1)
    assert "FAILED: nothing was decided" in output


def test_adding_an_answer_to_expected_settles_it_without_a_request(serve):
    server = serve(Slot(stale))
    assert as_json(*words(server, [locker(0, expected=[])]))["warm"]["unknown"] == 1
    server.received.clear()
    assert as_json(*words(server, [locker(0, expected="4172")]))["warm"]["harmless"] == 1
    assert not server.chats


def test_an_outage_replays_the_case_from_its_history(serve, waits):
    server = serve(failing_at({SEARCH + 1: Raw(503), SEARCH + 4: Raw(429, "", {"Retry-After": 7})}, Slot(stale)))
    assert as_json(*words(server, [locker(0)]))["warm"]["harmful"] == 1
    assert ["4172" in json.dumps(chat) for chat in server.chats[SEARCH:]] == [1, 0, 1, 0, 0, 1] + [0] * (PER_CASE - 1)
    assert waits == [1, 7]


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (Raw(body=""), "is empty"),
        (Raw(body="<html>"), "not a chat completion"),
        (Raw(body="x" * 13 * 2**20), "over the limit"),
        (Raw(400, "too long"), "line 2, case c1: .* too long. --skip-bad"),
    ],
    ids=["empty", "malformed", "huge", "refused"],
)
def test_a_bad_reply_gets_one_line_and_the_audit_resumes(serve, reply, complaint):
    server = serve(failing_at({SEARCH + PER_CASE + 1: reply}, Slot(stale)))
    assert re.search(complaint, refusal(*words(server)))
    partial, before = read_server_audit(Path("run")), REPLAYS.read_text()
    assert (partial.n, partial.missing) == (1, 2)

    REPLAYS.write_text(before + '{"case": "c')
    server.received.clear()
    assert as_json(*words(server))["warm"]["harmful"] == 3
    assert (len(server.chats), REPLAYS.read_text().startswith(before), len(lines(REPLAYS))) == (
        SEARCH + 2 * PER_CASE,
        True,
        3,
    )
    assert "stored result" in printed(*words(server))
    assert len(server.chats) == SEARCH + 2 * PER_CASE


def test_an_answer_that_the_server_cannot_parse_is_not_retried(serve, waits):
    unparsed = Raw(500, '{"error": {"message": "Failed to parse input at pos 22"}}')
    numbers, slot = iter(range(99)), Slot(stale)

    def answer(request):
        reply = slot(request)
        return unparsed if next(numbers) in (SEARCH, SEARCH + PER_CASE + 1) else reply

    audit = as_json(*words(serve(answer)), "--skip-bad")
    assert (audit["warm"]["harmful"], [bad["line"] for bad in audit["skipped"]], waits) == (2, [2], [])


def test_empty_answers_do_not_count_as_agreement(serve):
    assert "answers are empty" in refusal(*words(serve(Slot(by_characters(lambda *_: "")))))


def test_skip_bad_goes_on_past_a_case_that_the_server_refuses(serve):
    audit = as_json(*words(serve(failing_at({SEARCH + PER_CASE: Raw(400, "too long")}, Slot(sound)))), "--skip-bad")
    assert ([case["case"] for case in audit["cases"]], [bad["line"] for bad in audit["skipped"]]) == (["c0", "c2"], [2])


def test_a_folder_takes_no_other_server_model_length_or_case(serve):
    server = serve(Slot(sound))
    invoke(*words(server))
    before = REPLAYS.read_text()
    assert "with url" in refusal(*words(serve(Slot(sound))))
    assert "max tokens 1024, not 5" in refusal(*words(server), "--max-tokens", 5)
    assert "another case" in refusal(*words(server, [locker(0, choices=["9035", "1"])]))
    server.models = ["newer"]
    assert "served model mock, not newer" in refusal(*words(server, [locker(7)]))
    assert REPLAYS.read_text() == before


def test_the_key_is_sent_and_neither_stored_nor_printed(serve, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, key := "made-up-key-for-a-mock")
    server = serve(Slot(by_characters(lambda prompt, held: f"{key} {len(held)}")))
    output = invoke(*words(server)).output
    assert {headers["Authorization"] for _, headers, _ in server.received} == {f"Bearer {key}"}
    assert "[key]" in output
    assert key not in output + "".join(path.read_text() for path in Path("run").iterdir())


@pytest.mark.parametrize("flags", [("--probes",), ("--policy", "prefix"), ("--dtype", "float32")])
def test_an_option_that_would_go_unused_is_refused(serve, flags):
    server = serve(Slot(sound))
    assert f"Error: {flags[0]}" in invoke(*words(server), *flags, code=2).stderr
    assert not server.received
    assert "--served-model needs --server" in invoke("audit", "examples", "--served-model", "a", code=2).stderr


def test_it_loads_neither_torch_nor_transformers(serve):
    program = (
        "import sys; from kvsplice.commands import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); {program}"]
    subprocess.run([*command, *map(str, words(serve(Slot(sound))))], check=True, capture_output=True)
    assert len(lines(REPLAYS)) == 3


def test_the_report_shows_the_audit_and_keeps_its_answers_as_text(serve):
    server = serve(Slot(by_characters(lambda prompt, held: "<img src=x>" if held else "9035")))
    invoke(*words(server, [locker(0, id="<b>one")]))
    invoke("report", "run", ROOT / "results/server-audit-example")
    page = Path("report.html").read_text()
    assert ("&lt;img src=x&gt;" in page, "<img src=x>" in page, "<b>one" in page) == (True, False, False)
    text = " ".join(re.sub("<[^>]*>", "", page).split())
    assert "differs from its reference in 1 of 1 case (1 harmful, 0 unknown)" in text
    assert "llama.cpp:32 predicts the server" in text


def test_the_report_says_when_an_audit_is_unfinished(serve):
    refusal(*words(serve(failing_at({SEARCH: Raw(400, "no")}, Slot(sound)))))
    invoke("report", "run")
    assert "Asked for, but not replayed: 3 cases." in Path("report.html").read_text()


def test_a_released_folder_resumes_and_grows_with_nothing_sent_twice(serve):
    server, header = serve(Slot(stale)), Path("run/server_audit.json")
    shutil.copytree(Path(__file__).parent / "format_1", "run")
    stored, kept = json.loads(header.read_text()), REPLAYS.read_bytes()
    header.write_text(json.dumps({**stored, "settings": {**stored["settings"], "url": f"{server.url}/v1"}}))
    released = ["--max-tokens", stored["settings"]["max_tokens"]]
    assert as_json(*words(server, [locker(0), locker(1)]), *released)["warm"]["harmful"] == 2
    assert server.received == []
    assert as_json(*words(server), *released)["warm"]["harmful"] == 3
    assert len(server.chats) == SEARCH + PER_CASE
    assert REPLAYS.read_bytes().startswith(kept)


class Uncounted:
    """A stale server with no count and no switch. It holds its last prompt while the file `warm` exists."""

    def __init__(self):
        self.held = ""

    def __call__(self, request):
        held, self.held = self.held if Path("warm").exists() else "", json.dumps(request["messages"])
        Path("warm").touch()
        time.sleep(0.3 * (not held and "workshop" in self.held))
        return completion(code_in(held) or code_in(self.held) or "x")


def test_a_reset_command_gets_a_cold_answer_from_any_server(serve):
    hostile = "$(touch hacked) `touch hacked`"
    command = words(serve(Uncounted()), [locker(0, id=hostile), locker(1)])
    assert "--reset-command" in refusal(*command)
    audit = as_json(*command, "--reset-command", 'rm -f warm; echo "$#$(cat)" >> calls')
    assert (audit["tested"], audit["warm"]["harmful"], audit["second_cold"]["flips"]["count"]) == (2, 2, 0)
    assert all(case["read_the_history"] for case in audit["cases"])
    assert (Path("calls").read_text().split(), Path("hacked").exists()) == (["0"] * 11, False)


def test_a_reset_command_that_does_nothing_cannot_pass_the_gate(serve):
    def unchanging(_):
        time.sleep(0.1)
        return completion("9035")

    command = [*words(serve(unchanging), [locker(0)]), "--fail-over", 0, "--reset-command"]
    assert "exited with 3" in refusal(*command, "exit 3")
    assert "neither a count of cached tokens nor the time" in printed(*command, "true", code=1)
    assert "straight after the reset" in refusal(*words(serve(Slot(sound)))[:-1], "other", "--reset-command", "true")


@pytest.mark.parametrize(("reads", "tested"), [("reasoning", 1), ("reasoning_content", 1), ("neither", 0)])
def test_an_edit_of_reasoning_is_a_test_only_on_a_server_that_reads_it(serve, reads, tested):
    def thought(code):
        return [*chat("Pick a code."), {"role": "assistant", "content": "Done.", "reasoning_content": f"code {code}"}]

    def answer(request):
        shown = [{"content": f"{own.get(reads, '')} {own['content']}"} for own in request["messages"]]
        return slot({**request, "messages": shown})

    slot, edit = (
        Slot(by_characters(lambda prompt, held: code_in(prompt) or "none")),
        case(thought(4172), [*thought(9035), *chat("What is the code?")]),
    )
    command = words(serve(answer), [edit])
    audit = as_json(*command)
    assert (audit["n"], audit["tested"], audit["cases"][0]["edit_unread"]) == (1, tested, not tested)
