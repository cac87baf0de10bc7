"""`check-server` against caches with the kinds of fault that users have reported, and against sound ones."""

import subprocess
import sys

import pytest
from rapidfuzz.distance import Prefix

from kvsplice.servers.scenarios import SCENARIOS, Draw
from kvsplice.servers.words import KINDS, named
from tests.cli import ROOT, invoke
from tests.servers.commands import BRIEF, FIVE, checked, failure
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
    """Another conversation is restored into every fourth new one."""
    return (
        earlier[-1]
        if earlier and len(prompt) < 500 and sum(len(text) < 500 and "code word" in text for text in earlier) % 4 == 0
        else ""
    )


def oldest_slot(prompt, earlier):
    """A new conversation inherits a slot that was filled two trials ago."""
    return earlier[-5] if len(prompt) < 500 and len(earlier) > 5 else ""


def stale(result):
    return {scenario["name"]: scenario for scenario in result["scenarios"] if scenario["verdict"] == "STALE"}


@pytest.mark.parametrize(
    ("fault", "where", "leaks", "lag"),
    [
        (never_cleared, set(FIVE), 20, 0),
        (trimmed_too_little, set(FIVE), 20, 0),
        (chunks_reused, {"deleted-turn", "edited-turn", "reordered-passages"}, 20, 0),
        (now_and_then, {"fresh-conversation"}, 5, 0),
        (oldest_slot, {"fresh-conversation"}, 18, 2),
    ],
)
def test_a_fault_is_caught_from_text_alone(serve, fault, where, leaks, lag):
    result = checked(serve(Model(fault)), code=1)
    assert (next(iter(result)), result["verdict"], result["could_have_missed"]) == ("verdict", "STALE", None)
    assert set(stale(result)) == where
    for scenario in stale(result).values():
        assert (scenario["leaks"]["count"], scenario["leaks"]["lag"], scenario["log_probs"]) == (leaks, lag, None)
        assert scenario["example"]["answer"] == f"It is {scenario['example']['word']}."


def test_a_fault_that_leaves_the_text_alone_is_caught_and_sized_by_log_probabilities(serve):
    result = checked(serve(Model(chunks_reused, shift=0.3)), code=1)
    assert set(stale(result)) == {"deleted-turn", "edited-turn", "reordered-passages"}
    for scenario in stale(result).values():
        shift = scenario["log_probs"]["shift"]
        assert (shift["token"], scenario["leaks"]["count"], scenario["cached_tokens"] > 0) == ("My", 0, True)
        assert 0.2 < shift["lo"] < shift["nats"] < shift["hi"] < 0.4
        assert shift["nats"] == pytest.approx(0.3, abs=0.04)


def test_a_sound_server_gets_none_found_with_what_could_have_been_missed(serve):
    server = serve(Model(shift=0.3))
    printed = invoke("check-server", server.url, "--out", "run", *BRIEF).stdout
    assert printed.startswith(f"Up to 241 requests to {server.url}/v1")
    assert 200 < len(server.received) <= 241
    assert "Verdict: NONE-FOUND" in printed
    assert "up to 17% of answers, or that moves a likely token by up to 0.0" in printed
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
    model = Model(now_and_then)
    server = serve(lambda request: completion(None, reasoning=model(request)["choices"][0]["message"]["content"]))
    assert set(stale(checked(server, code=1))) == {"fresh-conversation"}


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
    requests = [SCENARIOS[name](Draw(word, kind, "1", 600, 90)) for kind in (0, 1) for word in KINDS[kind]]
    assert all(one.follow_up == requests[0].follow_up for one in requests)
    assert named(str(requests[0].follow_up), KINDS[0] + KINDS[1]) == set()
    assert named(prompt_of({"messages": requests[0].history}), KINDS[0] + KINDS[1]) == (
        {KINDS[0][0]} if name != "rewritten-reply" else set()
    )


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
