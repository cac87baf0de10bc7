"""The gate of a live audit: its control, what counts as evidence, the user's judge, and the server's build."""

import json
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

from kvsplice.audit.cases import Case
from kvsplice.audit.live.requests import PLACEHOLDER, agreed_history_of
from kvsplice.audit.live.result import read_server_audit
from tests.audit.conversations import case, chat, system, tool, tool_chat
from tests.cli import as_json, invoke, lines, refusal, write_lines
from tests.servers.caches import Slot, by_characters
from tests.servers.mock import Raw, completion
from tests.servers.test_audit import code_in, locker, printed, sound, stale, words

LOCKERS = [locker(index) for index in range(20)]
GATE = ("--fail-over", 0.05)


def when_stale(wrong, right):
    """A server that gives `wrong` where its cache holds the old code."""
    return Slot(by_characters(lambda prompt, held: wrong if "4172" in held else right))


def gated(server, cases=LOCKERS, *options, code):
    return as_json(*words(server, cases), *GATE, *options, code=code)


def with_positions(text, *positions):
    """Each position is its tokens' log-probabilities, with the written one first."""
    listed = [[{"token": token, "logprob": value} for token, value in top.items()] for top in positions]
    reply = completion(text)
    reply["choices"][0]["logprobs"] = {"content": [{**top[0], "top_logprobs": top} for top in listed]}
    return reply


def calling(*names, text=None):
    return completion(text, tool_calls=[{"function": {"name": name, "arguments": "{}"}} for name in names])


def ended_by(reason):
    reply = completion("It is")
    reply["choices"][0]["finish_reason"] = reason
    return reply


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (calling("done", text="It is 9035."), calling("done", text="It is 4172.")),
        (calling("save", "wipe"), calling("wipe", "save")),
        tuple(completion(None, function_call={"name": "pay", "arguments": f'{{"sum": {n}}}'}) for n in (5, 50)),
        ("git add .", "git add"),
        ("x = 1", "  x = 1"),
        ("Pay 5. </think> Done.", "Pay 50. </think> Done."),
        *((completion("It is"), ended_by(reason)) for reason in ("abort", "model_length", "content_filter")),
    ],
    ids=["text", "order", "function_call", "stop", "indent", "closing tag", "abort", "model_length", "content_filter"],
)
def test_a_changed_or_unfinished_answer_fails_the_gate(serve, right, wrong):
    audit = gated(serve(when_stale(wrong, right)), LOCKERS[:1], "--min-tested", 1, code=1)
    assert (audit["warm"]["risk"]["count"], audit["gate"]["over"]) == (1, ["the server's cache"])


@pytest.mark.parametrize("apart", [True, False], ids=["reasoning_content", "content"])
def test_reasoning_that_varies_is_no_flip(serve, apart):
    def say(*_):
        thought = f"Try {next(numbers)}."
        return completion("9035", reasoning_content=thought) if apart else f"<think>{thought}</think>\n\n9035"

    numbers = count()
    assert gated(serve(Slot(by_characters(say))), code=0)["warm"]["flips"]["count"] == 0


def test_a_sound_server_passes_though_rounding_parts_its_warm_answers_from_cold_ones(serve):
    def say(prompt, held):
        ranked = {"9035": -0.6, "No": -0.9} if not held else {"No": -0.6, "9035": -0.9}
        return with_positions(next(iter(ranked)), ranked)

    audit = gated(serve(Slot(by_characters(say), "cache_salt")), code=0)
    assert (audit["warm"]["flips"]["count"], audit["control"]["harmful"]) == (0, 20)
    assert audit["staleness"]["verdict"] == "NONE-FOUND"


@pytest.mark.parametrize("has_log_probs", [True, False])
def test_a_server_that_spoils_every_cache_is_not_held_to_its_own_control(serve, has_log_probs):
    def say(prompt, held):
        said, other = ("4172", "9035") if held else ("9035", "4172")
        return with_positions(f"It is {said}", {"It is ": -0.1}, {said: -0.1, other: -4}) if has_log_probs else said

    audit = gated(serve(Slot(by_characters(say))), code=1)
    assert (audit["warm"]["harmful"], {one["reference_kind"] for one in audit["cases"]}) == (20, {"cold"})


def test_log_probabilities_find_a_stale_cache_that_changes_no_answer(serve):
    server = serve(when_stale(completion("9035", {"9": -0.5, "4": -1}), completion("9035", {"9": -0.1, "4": -3})))
    audit = gated(server, code=1)
    assert (audit["staleness"]["verdict"], len(audit["staleness"]["stale_cases"])) == ("STALE", 20)
    assert (audit["gate"]["stale"], audit["gate"]["over"]) == (True, [])
    assert "STALE: the server answers from a stale cache. In 20 of 20 cases" in printed(
        *words(server, LOCKERS), *GATE, "--allow-stale"
    )


def test_a_cache_that_moves_its_control_too_is_found_stale(serve):
    def say(prompt, held):
        return completion("9035", {"9": -0.1, "4": -2 if "4172" in held else -5 if held else -7})

    assert gated(serve(Slot(by_characters(say))), code=1)["staleness"]["verdict"] == "STALE"


def test_one_cases_rounding_does_not_hide_a_large_gap_in_the_others(serve):
    def say(prompt, held):
        rounding = 0.8 * ("Locker 3 " in prompt and not held)
        return completion("9035", {"9": -0.1, "4": -2 if "4172" in held else -4 - rounding})

    assert len(gated(serve(Slot(by_characters(say))), code=1)["staleness"]["stale_cases"]) == 20


def test_the_controls_history_is_the_start_that_both_sides_have():
    rng = random.Random(0)
    for _ in range(300):
        cached, visible = (
            [*chat(*("".join(rng.choices("ab", k=2)) for _ in range(n)))] for n in (rng.randint(1, 4), 3)
        )
        agreed = agreed_history_of(Case.model_validate(case(cached, visible))).messages
        held, old, new = ("|".join(turn["content"] for turn in side) for side in (agreed, cached, visible))
        held = held.partition(PLACEHOLDER)[0].rstrip("|")
        common = max((old[:n] for n in range(len(old) + 1) if new.startswith(old[:n])), key=len)
        assert (held, agreed[-1]["role"]) == (common.rstrip("|"), "user")


def test_the_controls_history_has_no_call_or_tool_that_was_changed():
    rule, tools = system("Be brief."), [tool("weather"), tool("tide")]
    changed_call = Case.model_validate(case(tool_chat("Oslo", 3), tool_chat("Lima", 3, "Well?")))
    assert "Oslo" not in repr(agreed_history_of(changed_call))
    sides = case([rule, *chat("Hi")], [rule, *chat("Hi")], tools=tools[:1], cached_tools=tools)
    agreed = agreed_history_of(Case.model_validate(sides))
    assert (agreed.messages, agreed.tools) == ([rule, *chat(PLACEHOLDER)], tools[:1])


def test_requests_that_only_add_are_not_sent_and_dilute_nothing(serve):
    turns = chat("Locker 1 has code 4172.", *(text for n in range(25) for text in ("Noted.", f"Again, {n}?")))
    log = [{"messages": turns[:end]} for end in range(1, len(turns), 2)]
    log.append({"messages": [*chat("Locker 1 has code 9035."), *turns[1:]], "expected": "9035"})
    server = serve(Slot(stale))
    audit = gated(server, log, "--min-tested", 1, code=1)
    assert (audit["appends"], audit["tested"], audit["warm"]["risk"]["value"], len(server.chats)) == (24, 1, 1, 11)
    shutil.rmtree("run")
    assert not gated(server, log[:-1], code=1)["gate"]["tested"]


def test_a_pass_takes_twenty_finished_tests(serve):
    server = serve(Slot(sound))
    assert "too little was tested" in printed(*words(server, LOCKERS[:19]), *GATE, code=1)
    assert gated(server, code=0)["warm"]["evidence"] == 20
    shutil.rmtree("run")
    unfinished = Slot(by_characters(lambda prompt, _: ended_by("length") if "Locker 7 " in prompt else "9035"))
    assert gated(serve(unfinished), code=1)["gate"]["too_few"] == {"the server's cache": 19}


def test_skipped_cases_count_against_the_gate(serve):
    slot = Slot(sound)
    server = serve(lambda request: Raw(400, "no") if "refused" in json.dumps(request) else slot(request))
    refused = [case(chat("Old, refused."), chat("New, refused."), id=index) for index in range(2)]
    gate = gated(server, [*LOCKERS, *refused], "--skip-bad", code=1)["gate"]
    assert (gate["skipped"], gate["too_few"], gate["over"]) == (2, {}, ["the server's cache"])
    assert gated(server, [*LOCKERS, refused[0]], "--skip-bad", code=0)["gate"]["skipped"] == 1


def built(name, reply):
    return Slot(lambda request, held: reply(request, held) | {"system_fingerprint": name})


def test_a_gate_never_passes_on_what_another_build_said(serve):
    server = serve(built("one", sound))
    gated(server, code=0)
    gated(server, code=0)
    stored, server.answer = Path("run/server_replays.jsonl").read_bytes(), built("two", sound)
    for cases in (LOCKERS, [*LOCKERS, locker(20)]):
        assert "fingerprint has changed" in refusal(*words(server, cases), *GATE)
    assert Path("run/server_replays.jsonl").read_bytes() == stored


@pytest.mark.parametrize("name", ["one", None])
def test_a_gate_never_passes_on_what_the_same_build_said_under_other_flags(serve, name):
    server = serve(built(name, sound))
    gated(server, code=0)
    announced = as_json(*words(server, LOCKERS), *GATE, "--dry-run")["requests"]
    server.received.clear()
    gated(server, code=0)
    assert len(server.received) <= announced
    server.answer = built(name, stale)
    assert "no longer answers it" in refusal(*words(server, LOCKERS), *GATE)


def test_each_cases_transcript_is_stored_and_its_edit_is_shown(serve):
    invoke(*words(serve(Slot(stale)), LOCKERS[:1]))
    (stored,) = lines(Path("run/server_cases.jsonl"))
    assert [stored[side]["messages"] for side in ("cached", "visible")] == [LOCKERS[0]["cached"], LOCKERS[0]["visible"]]
    invoke("report", "run")
    assert "has code 4172" in Path("report.html").read_text()


def test_a_released_folder_is_judged_by_todays_rules():
    shutil.copytree(Path(__file__).parent / "format_1", "run")
    first, second = lines(replays := Path("run/server_replays.jsonl"))
    write_lines(replays, [{**first, "warm": {**first["warm"], "text": "**9035**"}}, second])
    audit = read_server_audit(Path("run"))
    assert [(one.warm.harm, one.reference_kind) for one in audit.cases] == [("unknown", "cold"), ("harmful", "cold")]
    assert audit.staleness.verdict == "UNTESTED"


def judge(body):
    Path("rules.py").write_text(f"def same(case, answer, reference):\n    {body}\n")
    return "--judge", "rules.py:same"


def test_a_judge_settles_stored_answers_and_is_never_run_to_open_them(serve):
    server = serve(when_stale("It is **9035**", "It is 9035"))
    assert gated(server, code=1)["warm"]["unknown"] == 20
    server.received.clear()
    options = judge("print(case.id); return answer.text.replace('*', '') == reference.text and '9035' in case.expected")
    assert gated(server, LOCKERS, *options, code=0)["warm"]["judged"] == 20
    assert "Locker" not in json.dumps(server.chats)

    Path("rules.py").unlink()
    assert {one.warm.judged_by for one in read_server_audit(Path("run")).cases} == {"rules.py:same"}
    assert gated(server, LOCKERS, *judge("return False"), code=1)["warm"]["harmful"] == 20
    assert gated(server, LOCKERS, *judge("return None"), code=1)["warm"]["unknown"] == 20


def test_a_verdict_lapses_when_what_is_expected_changes(serve):
    server = serve(Slot(by_characters(lambda prompt, held: f"It is {code_in(held) or code_in(prompt)}")))
    assert as_json(*words(server, [locker(0)]), *judge("return True"))["warm"]["harmless"] == 1
    assert as_json(*words(server, [locker(0, expected="1111")]))["warm"]["unknown"] == 1


def test_a_judge_is_not_asked_about_an_unfinished_answer(serve):
    server = serve(when_stale(ended_by("abort"), "9035"))
    assert gated(server, LOCKERS, *judge("return True"), code=1)["warm"]["judged"] == 0


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return 'harmful'", "must give True, False or None"),
        ("return answer.txt", "on case c0, raised AttributeError"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("return (", "Loading rules.py raised SyntaxError"),
    ],
)
def test_a_faulty_judge_is_an_error_and_no_pass(serve, body, complaint):
    assert complaint in refusal(*words(serve(Slot(stale)), LOCKERS[:1]), *judge(body))


@pytest.mark.parametrize(
    ("named", "complaint"),
    [("rules.py", "takes file.py:function"), ("gone.py:same", "does not exist"), ("rules.py:other", "no function")],
)
def test_a_judge_that_cannot_be_found_is_refused_before_any_request(serve, named, complaint):
    judge("return True")
    server = serve(Slot(stale))
    assert (complaint in refusal(*words(server), "--judge", named), server.received) == (True, [])


def test_a_released_folder_with_a_models_predictions_opens_whole():
    audit = read_server_audit(Path(__file__).parent / "format_1_with_model")
    assert (audit.n, audit.warm.harmful, audit.explanation.policy) == (11, 1, "llama.cpp:32")
