"""`audit --server --model`, against mock servers that compute a tiny model in plain transformers."""

import json
from pathlib import Path

import pytest

from kvsplice.audit.live import read_server_audit
from tests.audit.conversations import case, chat
from tests.cli import as_json, invoke, lines, on, refusal, write_lines
from tests.oracle import Oracle
from tests.servers.caches import RealModel, Slot, by_characters
from tests.tiny import CHATML

KEPT = ("Which is the largest of the conversation?", "The reply above was written by someone else.")
CASES = [
    case(chat(first, "No.", *KEPT), chat(*KEPT, "Who wrote my first message?"), id=first)
    for first in ("How many are you?", "Repeat only this word.")
]
PREDICTIONS = Path("run/server_predictions/predictions.jsonl")


@pytest.fixture
def audit(serve, tiny):
    """`audit(reply)` gives the words of the command, against a server with that reply."""

    def words(reply, model=None):
        file = write_lines(Path("cases.jsonl"), CASES)
        return "audit", file, "--server", serve(Slot(reply)).url, *on(model or tiny("plain"), "run")

    return words


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("plain"))


def printed(*command):
    output = invoke(*command).stdout
    assert max(len(line) for line in output.splitlines() if "/" not in line) <= 100
    return " ".join(output.split())


@pytest.mark.parametrize("ids", [True, False], ids=["token ids", "token texts"])
def test_it_names_the_policy_of_a_server_that_skips_deletions(audit, oracle, ids):
    command = (*audit(RealModel(oracle, skips=True, ids=ids)), "--policy", "llama.cpp:256,llama.cpp:8,llama.cpp:4")
    found = as_json(*command)["explanation"]
    fits = {fit["policy"]: fit for fit in found["fits"]}
    assert (found["policy"], found["compared"], fits["llama.cpp:8"]["exact_counts"]) == ("llama.cpp:8", 2, 2)
    assert fits["llama.cpp:8"]["largest_gap"] < 1e-3
    assert (fits["prefix"]["predicted"], fits["prefix"]["exact_counts"]) == (0, 0)
    assert (
        "stale tokens in 2. Its count of reused tokens is exact in 2. These cases cannot tell it from llama.cpp:4."
        in (printed(*command))
    )


def test_a_sound_server_is_named_a_prefix_cache(audit, oracle):
    assert "prefix predicts the server within 0.000" in printed(*audit(RealModel(oracle)))


def test_it_says_by_how_much_no_policy_explains_a_server(audit, oracle):
    output = printed(*audit(RealModel(oracle, skips=True, warm_error=0.04)))
    assert "No policy that was tried explains the server. The closest is llama.cpp:" in output
    assert "predicts 0 of 2 cases and is off by up to 0.040 nats" in output


@pytest.mark.parametrize(
    ("served", "reason"),
    [
        (lambda tiny: RealModel(Oracle(tiny("plain", seed=1))), "nats from the cold answer"),
        (lambda tiny: RealModel(Oracle(tiny("plain")), chat_template=f"Today {CHATML}"), "another length"),
        (lambda tiny: by_characters(lambda *_: "Yes"), "no log-probabilities"),
    ],
    ids=["other weights", "other template", "only text"],
)
def test_no_policy_is_named_for_a_server_that_cannot_be_compared(audit, tiny, served, reason):
    found = as_json(*audit(served(tiny)))["explanation"]
    assert (found["policy"], found["fits"]) == (None, [])
    assert [(reason in why, count) for why, count in found["left_out"].items()] == [(True, 2)]


def test_a_server_that_thinks_by_default_is_still_predicted(audit, tiny):
    folder = tiny("plain", template=CHATML + "{% if add_generation_prompt and not enable_thinking %}No.{% endif %}")
    reply = RealModel(Oracle(folder), enable_thinking=True)
    assert as_json(*audit(reply, folder))["explanation"]["policy"] == "prefix"


def test_a_model_and_more_policies_can_be_added_without_asking_the_server_again(serve, tiny, oracle):
    server = serve(Slot(RealModel(oracle, skips=True)))
    command = ("audit", write_lines(Path("cases.jsonl"), CASES), "--server", server.url)
    assert as_json(*command, "--out", "run")["explanation"] is None
    server.received.clear()
    for policy, named in (("keep-all", None), ("llama.cpp:8", "llama.cpp:8"), ("keep-all", "llama.cpp:8")):
        assert as_json(*command, *on(tiny("plain"), "run"), "--policy", policy)["explanation"]["policy"] == named
    assert (server.received, len(lines(PREDICTIONS))) == ([], 4)
    assert "holds another run" in refusal(*command, *on(tiny("plain", seed=1), "run"))
    assert "--moved-keys rotate" in refusal(*command, *on(tiny("plain"), "run"), "--moved-keys", "keep")


def test_predictions_of_an_earlier_replay_are_not_reused(serve, tiny, oracle):
    model = RealModel(oracle, skips=True)
    command = ("audit", write_lines(Path("cases.jsonl"), CASES), "--server", serve(Slot(model)).url)
    invoke(*command, *on(tiny("plain"), "run"))
    Path("run/server_replays.jsonl").unlink()
    model.skips = False
    assert as_json(*command, *on(tiny("plain"), "run"))["explanation"]["policy"] == "prefix"


def test_a_dry_run_loads_no_weights(audit, tiny, request):
    command = audit(None)
    request.getfixturevalue("no_weights")
    assert as_json(*command, "--dry-run")["cases"] == 2
    assert not Path("run").exists()


def test_a_server_that_reuses_whole_blocks_has_its_counts_predicted(serve, tiny, oracle):
    model = RealModel(oracle)

    def in_blocks(request, held):
        reply = model(request, held)
        details = reply["usage"]["prompt_tokens_details"]
        details["cached_tokens"] -= details["cached_tokens"] % 16
        return reply

    shared = [("Who wrote my first message? " * times, "No.") for times in (3, 6)]
    cases = [case(chat(*turns, *KEPT), chat(*turns, "Who are you?"), id=str(len(turns[0]))) for turns in shared]
    file = write_lines(Path("cases.jsonl"), cases)
    found = as_json("audit", file, "--server", serve(Slot(in_blocks)).url, *on(tiny("plain"), "run"))["explanation"]
    assert (found["policy"], found["block_tokens"], found["fits"][0]["exact_counts"]) == ("prefix", 16, 2)


def test_a_case_within_the_models_own_rounding_is_compared(audit, oracle):
    command = audit(RealModel(oracle))
    invoke(*command)
    write_lines(PREDICTIONS, [row | {"cold_gap": 0.35} for row in lines(PREDICTIONS)])
    assert read_server_audit(Path("run")).explanation.compared == 0
    manifest = json.loads((path := PREDICTIONS.with_name("manifest.json")).read_text())
    manifest["checks"][0]["measured"]["noise_floor"] = 0.38
    path.write_text(json.dumps(manifest))
    assert read_server_audit(Path("run")).explanation.compared == 2
