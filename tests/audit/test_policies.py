"""Each policy against a plain-transformers splice whose spans are spelled out token by token."""

import pytest

from tests.audit.conversations import audit, case, chat, tool_chat
from tests.cli import as_json, invoke, items, measurements, on, write_lines
from tests.engine.bench import slow
from tests.oracle import Oracle
from tests.tiny import SMOL

CACHED = chat("My code is red today, so keep it.", "Noted, with thanks.", "I live in Rome these days.", "Good to know.")
VISIBLE = chat(
    "My code is pale sky blue today, so keep it.",
    "Noted, with thanks.",
    "I live in Oslo these days.",
    "Good to know.",
    "Well?",
)
KEEPING = "keep-all,keep-downstream,keep-replies,window:4,window:16,window:64"
TO_REPLY, TO_USER = "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n<|im_start|>user\n"


def stale_text(folder, policy):
    return [
        s["text"]
        for s in as_json("show", folder / "run", "--case", "one", "--policy", policy)["stretches"]
        if s["stale"]
    ]


def assert_row(oracle, row, past, reference, choices=()):
    ours, theirs = oracle.log_probs(past).double(), oracle.log_probs(reference).double()
    assert row["kl"] == pytest.approx((theirs.exp() * (theirs - ours)).sum().item(), abs=1e-4)
    ids, expected = (oracle.greedy(state, 6, oracle.tail("x")[:1]) for state in (past, reference))
    assert (tuple(row["token_ids"]), row["differs"]) == (ids, ids != expected)
    for choice in choices:
        assert row["choice_log_probs"][choice] == pytest.approx(oracle.score(past, oracle.encode(choice)), abs=1e-3)


@pytest.mark.parametrize(("family", "moved"), [("qwen3", "rotate"), ("qwen3", "keep"), slow("smol", "rotate")])
def test_every_policy_matches_the_oracle(tiny, tmp_path, family, moved):
    model, choices = SMOL if family == "smol" else tiny(family), ["red", "pale sky blue"]
    policies = ["--policy", "keep-all,keep-downstream,keep-replies,window:2", "--moved-keys", moved]
    summary, rows = audit(model, tmp_path, [case(CACHED, VISIBLE, expected="Red.", choices=choices)], *policies)
    oracle = Oracle(model)
    old = oracle.tokenizer.apply_chat_template(CACHED, tokenize=False, enable_thinking=False)
    new = oracle.render(*(message["content"] for message in VISIBLE))
    cached, visible = oracle.encode(old), oracle.encode(new)

    def span(text, skip=0):
        start, source = (len(oracle.encode(whole[: whole.index(text)])) + skip for whole in (new, old))
        return start, len(oracle.encode(text)) - skip, cached, source

    # Qwen3's template drops the last reply's think block, which cuts the last stretch in two.
    last = [f" these days.{TO_REPLY}", "Good to know.<|im_end|>\n"]
    unchanged = [
        f" today, so keep it.{TO_REPLY}Noted, with thanks.{TO_USER}I live in",
        *(last if family == "qwen3" else ["".join(last)]),
    ]
    spans = {
        "recompute": [],
        "keep-downstream": [span(text) for text in unchanged],
        "window:2": [span(text, 2) for text in unchanged],
        "keep-replies": [span("Noted, with thanks."), span("Good to know.")],
    }
    reference = oracle.prefill(visible)
    for policy, stale in spans.items():
        assert_row(oracle, rows["one", policy], oracle.spliced(visible, stale, moved == "rotate"), reference, choices)
    kept = oracle.prefill(cached + oracle.encode(new[new.rindex("<|im_start|>user") :]))
    assert_row(oracle, rows["one", "keep-all"], kept, reference, choices)
    assert stale_text(tmp_path, "keep-downstream") == unchanged
    assert rows["one", "keep-downstream"]["kl"] > 1e-4
    assert all(row["choice_correct"] == (row["choice"] == "red") for row in rows.values())
    assert (summary["cases"][0]["user_edits"], summary["cases"][0]["template_edits"]) == (2, family == "qwen3")


@pytest.mark.parametrize("family", ["plain", "llama", "gemma3", "mistral", "mistral_v3"])
def test_each_template_marks_the_same_replies_and_a_prefix_never_diverges(tiny, tmp_path, family):
    longer = [*CACHED, *chat("Well?")]
    prefixes = [{**case(cached, longer), "id": index} for index, cached in enumerate((CACHED[:1], CACHED, longer))]
    _, rows = audit(tiny(family), tmp_path, [case(CACHED, VISIBLE), *prefixes], "--policy", KEEPING)
    assert [text.strip() for text in stale_text(tmp_path, "keep-replies")] == ["Noted, with thanks.", "Good to know."]
    assert {(row["kl"], row["differs"], row["stale_tokens"]) for row in rows.values() if row["case"] != "one"} == {
        (0, False, 0)
    }


def test_a_rollback_is_kept_only_by_keep_all(tiny, tmp_path):
    rolled_back = case(CACHED, [*CACHED[:2], *chat("Which pet?", "A cat.", "Sure?")])
    _, rows = audit(tiny("plain"), tmp_path, [rolled_back], "--policy", KEEPING)
    assert [policy for (_, policy), row in rows.items() if row["kl"] > 0.02] == ["keep-all"]
    stretches = as_json("show", tmp_path / "run", "--policy", "keep-all")["stretches"]
    assert stretches[1] == {"text": f"I live in Rome these days.{TO_REPLY}Good to know.<|im_end|>\n", "stale": True}
    assert stretches[2]["text"] == f"<|im_start|>user\nWhich pet?{TO_REPLY}A cat.{TO_USER}Sure?{TO_REPLY}"


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_a_tool_call_is_part_of_a_reply(tiny, tmp_path, family):
    visible = tool_chat("Rome", 31, "And now?")
    visible[0] = chat("How cold is it?")[0]
    audit(tiny(family), tmp_path, [case(tool_chat("Rome", 31), visible)], "--policy", "keep-replies")
    call, reply = stale_text(tmp_path, "keep-replies")
    assert ('{"city": "Rome"}' in call, "degrees" in call, reply.strip()) == (True, False, "I have the figure.")


@pytest.mark.parametrize("family", ["qwen3", slow("smol")])
def test_keep_replies_on_a_study_item_is_off_cached(tiny, tmp_path, family):
    model, out = SMOL if family == "smol" else tiny(family), tmp_path / "bed"
    oracle, options = Oracle(model), ["--items", 1, "--layout", "template", *on(model, out)]
    invoke("sweep", "--over", "kv", *options)
    # A random model's own reply need not re-encode to its ids, so the item is given one that does.
    item = {**items(out)["main-000"], "reply": "It is Paris.", "reply_ids": oracle.encode("It is Paris.")}
    write_lines(out / "items.jsonl", [item])
    (out / "measurements.jsonl").unlink()
    invoke("sweep", "--over", "kv", *options)
    expected = measurements(out)["main-000", "off_cached", "fit", 0]

    study = case(
        chat(item["question"], item["reply"]),
        chat(item["edited_question"], item["reply"], expected["prompt"]),
        choices=["A", "B"],
    )
    summary, rows = audit(model, tmp_path, [study], "--policy", "keep-replies", "--layout", "template", "--probes")
    scores = rows["one", "keep-replies"]["choice_log_probs"]
    assert scores["A"] - scores["B"] == pytest.approx(expected["log_odds"], abs=1e-3)
    fit = next(row for row in summary["probes"] if (row["probe"], row["policy"]) == ("fit", "keep-replies"))
    other = measurements(out)["main-000", "off_cached", "fit", 1]
    assert fit["log_odds"]["value"] == pytest.approx((expected["log_odds"] + other["log_odds"]) / 2, abs=1e-3)


@pytest.mark.slow
def test_a_transcript_of_eight_thousand_tokens(tiny, tmp_path):
    model = tiny("plain", max_position_embeddings=9000)
    filler = " ".join(f"the question {index}" for index in range(1370))
    cached, visible = chat(f"Use A. {filler}", "Yes."), chat(f"Use B or No. {filler}", "Yes.", "Which?")
    _, rows = audit(model, tmp_path, [case(cached, visible)], "--policy", "window:4")
    row, oracle = rows["one", "window:4"], Oracle(model)
    ids, source = (
        oracle.encode(oracle.render(*(m["content"] for m in visible))),
        oracle.encode(oracle.render(*(m["content"] for m in cached), "x")),
    )
    ((start, end),) = row["stale"]
    assert end - start > 8000
    assert_row(oracle, row, oracle.spliced(ids, [(start, end - start, source, start - 2)]), oracle.prefill(ids))
