"""`check-server` against caches with the kinds of fault that users have reported, and against sound ones."""

import re
import subprocess
import sys
import threading
import zlib
from itertools import cycle
from pathlib import Path

import pytest
from rapidfuzz.distance import Prefix

from kvsplice.servers import read_server_check
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.document import meaning
from kvsplice.servers.drawing import Scope, first_stage
from kvsplice.servers.scenarios import SCENARIOS, Draw
from kvsplice.servers.words import KINDS, named
from tests.cli import ROOT, invoke
from tests.servers.commands import BRIEF, FIVE, check, checked, failure, only
from tests.servers.mock import Model, code_word, completion, prompt_of


def never_cleared(prompt, earlier):
    return earlier[-1] if earlier else ""


def trimmed_too_little(prompt, earlier):
    """Some tokens past the common prefix survive."""
    last = never_cleared(prompt, earlier)
    return last[: Prefix.similarity(prompt, last) + 80]


def chunks_reused(prompt, earlier):
    """A long paragraph that the last prompt held brings along what stood before it there."""
    last = never_cleared(prompt, earlier)
    paragraph = max(prompt.split("\n"), key=len)
    return last.partition(paragraph)[0] if len(paragraph) > 1000 and paragraph in last else ""


def now_and_then(prompt, earlier):
    """The last conversation is restored into one request in 16, too seldom to show in any one scenario."""
    return earlier[-1] if zlib.crc32(prompt.encode()) % 16 == 0 and earlier else ""


def oldest_slot(prompt, earlier):
    """A request inherits the slot that was filled two trials ago."""
    histories = [text for text in earlier[-20:] if code_word(text)]
    return histories[-3] if len(histories) > 2 else ""


def stale(result):
    return {scenario["name"]: scenario for scenario in result["scenarios"] if scenario["verdict"] == "STALE"}


@pytest.mark.parametrize(
    ("fault", "where", "lag"),
    [
        (never_cleared, set(FIVE), 0),
        (trimmed_too_little, set(FIVE), 0),
        (chunks_reused, {"deleted-turn", "edited-turn", "reordered-passages"}, 0),
        (oldest_slot, set(FIVE), 2),
    ],
)
def test_a_fault_is_caught_from_text_alone(serve, fault, where, lag):
    result = checked(serve(Model(fault)), code=1)
    assert (next(iter(result)), result["verdict"], result["could_have_missed"]) == ("verdict", "STALE", None)
    assert set(stale(result)) == where
    for scenario in stale(result).values():
        assert (scenario["leaks"]["lag"], scenario["log_probs"]) == (lag, None)
        assert scenario["example"]["answer"] == f"It is {scenario['example']['word']}."


def test_a_rare_fault_is_caught_over_all_scenarios_together(serve):
    result = check(serve(Model(now_and_then)), "--longest-tokens", 256, code=1)
    assert result["pooled"]["leaks"]["p"] <= result["level"]
    assert result["pooled"]["leaks"]["lo"] < 1 / 16 < result["pooled"]["leaks"]["hi"]
    assert code_word(prompt_of(result["reproduction"]["history"]))


def test_a_fault_that_leaves_the_text_alone_is_caught_and_sized_by_log_probabilities(serve):
    result = checked(serve(Model(chunks_reused, shift=0.3)), code=1)
    assert set() < set(stale(result)) <= {"deleted-turn", "edited-turn", "reordered-passages"}
    for scenario in stale(result).values():
        shift = scenario["log_probs"]["shift"]
        assert (shift["token"], scenario["leaks"]["count"], scenario["cached_tokens"] > 0) == ("My", 0, True)
        assert 0.2 < shift["lo"] < shift["nats"] < shift["hi"] < 0.4
        assert shift["nats"] == pytest.approx(0.3, abs=0.04)


def only_if(needs, shift=None):
    """A server that never clears its cache, if `needs(history, request)`."""
    sent = []

    def fault(prompt, earlier):
        return earlier[-1] if earlier and needs(*sent[-2:]) else ""

    def answer(request):
        with lock:
            sent.append(request)
            return model(request)

    model, lock = Model(fault, shift), threading.Lock()
    return answer


@pytest.mark.parametrize("shift", [None, 0.3], ids=["text", "log-probabilities"])
@pytest.mark.parametrize(
    ("needs", "unusual", "words"),
    [
        (lambda history, _: history.get("stream"), {"streamed", "hang_up_after"}, "stream|hangs up"),
        (lambda _, request: request.get("tools"), {"tools"}, "tool"),
        (lambda history, _: history["max_tokens"] >= 40, {"generated_tokens", "hang_up_after"}, "history's answer"),
        (lambda old, new: len(prompt_of(new)) > len(prompt_of(old)), {"longer_by"}, "follow-up is longer"),
    ],
    ids=["stream", "tools", "long answer", "longer"],
)
def test_the_verdict_names_the_one_condition_that_a_fault_needs(serve, needs, unusual, words, shift):
    server = serve(only_if(needs, shift))
    # Narrowing takes the requests that the leads leave, and more trials leave it more.
    flags = ("--longest-tokens", 600, "--trials", 48)
    result = check(server, *only("rolled-back-turn", "changed-system", "deleted-turn"), *flags, code=1)
    pair = result["reproduction"]
    (needed,) = Conditions(**pair["conditions"]).unusual
    assert (needed in unusual, pair["is_narrowed"], pair["conditions"]["passage_tokens"]) == (True, True, 16)
    assert needs(pair["history"], pair["follow_up"])
    assert re.search(f"simplest trial found .* where [^.]*({words})", meaning(read_server_check(Path("run"))))


def test_the_verdict_brackets_the_length_from_which_a_fault_shows(serve):
    server = serve(only_if(lambda history, _: len(prompt_of(history).split()) >= 1024))
    pair = check(server, *only("rolled-back-turn"), code=1)["reproduction"]
    assert 700 < pair["not_seen_at"] < 1024 <= pair["tokens"] < 1500
    assert not Conditions(**pair["conditions"]).unusual


def test_a_fault_behind_replicas_that_take_turns_is_caught(serve):
    def same_job(prompt, earlier):
        return earlier[-1] if earlier and earlier[-1][:12] == prompt[:12] else ""

    replicas = cycle([Model(same_job) for _ in range(3)])
    result = check(serve(lambda request: next(replicas)(request)), *only("deleted-turn"), code=1)
    assert result["reproduction"]["conditions"]["repeats"] >= 2


def test_a_server_that_says_only_the_words_that_have_gone_is_stale(serve):
    earlier = [""]

    def answer(request):
        earlier.append(prompt := prompt_of(request))
        return completion((not code_word(prompt) and code_word(earlier[-2])) or "nothing")

    assert set(stale(checked(serve(answer), code=1))) == set(FIVE)


def test_a_sound_server_gets_none_found_with_what_was_covered_and_could_have_been_missed(serve):
    server = serve(Model(shift=0.3))
    printed = " ".join(invoke("check-server", server.url, "--out", "run", *BRIEF).stdout.split())
    assert printed.startswith(f"Up to 646 requests to {server.url}/v1")
    assert 500 < len(server.received) <= 646
    lengths = [len(prompt_of(request).split()) for request in server.chats if "in mind" in prompt_of(request)]
    assert re.search(rf"NONE-FOUND\. .* on prompts of \d+ to {max(lengths)} tokens, with", printed)
    assert "up to 17% of a scenario's answers, or that moves a likely token by up to 0.0" in printed
    # No leak in twenty has the exact upper bound 1 - .025 ** (1 / 20).
    assert checked(server)["could_have_missed"]["leak_rate"] == pytest.approx(1 - 0.025**0.05)


def test_text_only_asks_for_no_log_probabilities_and_says_what_that_misses(serve):
    server = serve(Model(shift=0.3))
    assert "had only text to go by" in invoke("check-server", server.url, "--text-only", *BRIEF).stdout
    assert not any("logprobs" in request for request in server.chats)


def test_a_model_that_lists_every_word_is_no_leak(serve):
    result = checked(serve(lambda _: completion(" ".join(KINDS[0] + KINDS[1]))))
    assert {(s["leaks"]["count"], s["leaks"]["p"]) for s in result["scenarios"]} == {(20, 1)}


def test_reasoning_counts_as_text(serve):
    model = Model(never_cleared)
    server = serve(lambda request: completion(None, reasoning=model(request)["choices"][0]["message"]["content"]))
    assert set(stale(checked(server, code=1))) == set(FIVE)


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda _: completion(""), "first 5 answers are empty"),
        (lambda _: completion("Let me think", {"Let": 0.0}), "Nothing shows that the secret reaches the model"),
        (lambda request: completion(code_word(prompt_of(request)) or ""), "first 5 answers are empty"),
    ],
)
def test_a_run_that_could_show_nothing_is_an_error(serve, answer, complaint):
    assert complaint in failure(serve(answer).url)


def test_too_few_trials_are_refused(serve):
    server = serve(Model())
    assert "20<=x" in failure(server.url, "--trials", 19)
    assert not server.received


def test_a_servers_text_stays_text(serve):
    server = serve(lambda request: completion(f"[bold]\x1b[2J {code_word(prompt_of(request))}"))
    assert r"[bold]\x1b[2J None" in invoke("check-server", server.url, *BRIEF).stdout


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_follow_up_is_the_same_whichever_word_was_hidden(name):
    for conditions in [Conditions(), *first_stage(name, 24, Scope(64, 300), seed=1)]:
        draws = [Draw(word, kind, "1", 60, 90, conditions) for kind in (0, 1) for word in KINDS[kind][:2]]
        first, *others = map(SCENARIOS[name].requests, draws)
        assert all((one.follow_up, one.follow_up_tools) == (first.follow_up, first.follow_up_tools) for one in others)
        assert named(str([first.follow_up, first.follow_up_tools]), KINDS[0] + KINDS[1]) == set()
        hidden = named(str([first.history, first.history_tools]).replace("\\n", " "), KINDS[0] + KINDS[1])
        assert hidden == (set() if name in ("rewritten-reply", "changed-model") else {KINDS[0][0]})


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "changed-model"])
def test_a_pair_shares_its_follow_up(name):
    drawn = first_stage(name, 24, Scope(64, 300), seed=2)
    follow_ups = [SCENARIOS[name].requests(Draw("fox", 0, "1", c.passage_tokens or 9, 90, c)).follow_up for c in drawn]
    assert follow_ups[0::2] == follow_ups[1::2]


def test_it_needs_neither_torch_nor_transformers(serve, tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, nnsight=None)\n"
        "from kvsplice.commands import main; main()"
    )
    command = [sys.executable, "-c", program, "check-server", serve(Model(shift=0)).url, "--out", tmp_path / "run"]
    command += map(str, BRIEF)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    # This process draws unseeded, so it may meet the one false alarm in a thousand.
    assert "Verdict: " in done.stdout, done.stderr
