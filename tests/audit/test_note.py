"""The policy that repairs a stale cache by quoting the edit."""

import json

import pytest

from tests.audit.conversations import audit, case, chat, system, tool_chat
from tests.audit.test_lasting import TURNS, sliding
from tests.audit.test_policies import assert_row
from tests.cli import as_json, invoke, on, refusal
from tests.oracle import Oracle

OLD, NEW, REPLY, LAST = "Which planet has rings?", "Name one metal", "That would be Saturn.", "Is that so?"
NOTE = (
    'Note: the text above has been edited, and now reads "{}". '
    "This overrides any earlier value, and any conclusion that was drawn from it."
)
NOTED = f"{NOTE.format(NEW)}\n\n{LAST}"
POLICIES = ("--policy", "keep-downstream,note")


def test_the_note_is_fresh_on_top_of_the_stale_reply(tiny, tmp_path):
    _, rows = audit(tiny("plain"), tmp_path, [case(chat(OLD, REPLY), chat(NEW, REPLY, LAST))], *POLICIES)
    noted, plain, oracle = rows["one", "note"], rows["one", "keep-downstream"], Oracle(tiny("plain"))
    cached, visible, ids = (
        oracle.encode(oracle.render(*turns)) for turns in ((OLD, REPLY, ""), (NEW, REPLY, LAST), (NEW, REPLY, NOTED))
    )
    ((start, end),) = noted["stale"]
    moved = len(oracle.encode(OLD)) - len(oracle.encode(NEW))
    assert REPLY in oracle.tokenizer.decode(ids[start:end])
    past = oracle.extend(oracle.spliced(ids[:end], [(start, end - start, cached, start + moved)]), ids[end:])
    assert_row(oracle, noted, past, oracle.prefill(visible))
    assert plain["saved_tokens"] - noted["saved_tokens"] == len(ids) - len(visible) > 0

    shown = as_json("show", tmp_path / "run", "--case", "one", "--policy", "note")["stretches"]
    assert "".join(stretch["text"] for stretch in shown) == oracle.render(NEW, REPLY, NOTED)
    assert [REPLY in stretch["text"] for stretch in shown if stretch["stale"]] == [True]


RULE = "An open shop sells, and a shut one does not."
ROWS = json.dumps([{"shelf": number, "boxes": 100 + number} for number in range(40)])
# The cached messages, the visible ones, and how the last message then reads.
EDITS = {
    "system text": (
        [system(OLD), *chat(LAST, REPLY)],
        [system(NEW), *chat(LAST, REPLY, LAST)],
        NOTED,
    ),
    "one sentence of several": (
        chat(f"Hello there. The shop is open. {RULE}", REPLY),
        chat(f"Hello there. The shop is shut. {RULE}", REPLY, LAST),
        f"{NOTE.format('The shop is shut')}\n\n{LAST}",
    ),
    "a word taken out": (
        chat(f"The shop is not open. {RULE}", REPLY),
        chat(f"The shop is open. {RULE}", REPLY, LAST),
        f"{NOTE.format('The shop is open')}\n\n{LAST}",
    ),
    "a line that now equals another": (
        chat(f"Mine\nstate: open\nYours\nstate: shut\n{RULE}", REPLY),
        chat(f"Mine\nstate: shut\nYours\nstate: shut\n{RULE}", REPLY, LAST),
        f"{NOTE.format('state: shut')}\n\n{LAST}",
    ),
    "the last message, above its question": (
        chat(f"Shop: open\n\n{RULE}\n\n{LAST}"),
        chat(f"Shop: shut\n\n{RULE}\n\n{LAST}"),
        f"{RULE}\n\n{NOTE.format('Shop: shut')}\n\n{LAST}",
    ),
    "the last message, in its only paragraph": (
        chat(f"The shop is open. {RULE} {LAST}"),
        chat(f"The shop is shut. {RULE} {LAST}"),
        f"{LAST}\n\n{NOTE.format('The shop is shut')}<|im_end|>",
    ),
    "a tool's result": (
        tool_chat("Oslo", 12),
        tool_chat("Oslo", 30, LAST),
        f"{NOTE.format('It is 30 degrees there')}\n\n{LAST}",
    ),
    "a long line": (
        chat(ROWS, REPLY),
        chat(ROWS.replace("120", "7"), REPLY, LAST),
        'reads "118}, {"shelf": 19, "boxes": 119}, {"shelf": 20, "boxes": 7}, {"shelf": 21, "boxes": 121}, {"shelf": '
        '22, "boxes":". This',
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_quotes_what_changed_wherever_that_stands(tiny, tmp_path, edit):
    cached, visible, expected = EDITS[edit]
    rows = audit(
        tiny("plain", real="qwen2_5", max_position_embeddings=4096), tmp_path, [case(cached, visible)], *POLICIES
    )[1]
    shown = as_json("show", tmp_path / "run", "--case", "one", "--policy", "note")["stretches"]
    assert expected in "".join(stretch["text"] for stretch in shown)
    assert not any("Note:" in stretch["text"] for stretch in shown if stretch["stale"])
    assert rows["one", "note"]["stale"]
    assert "idle" not in rows["one", "note"]


def test_rows_of_the_former_note_are_named_so_and_never_added_to(tiny, tmp_path):
    audit(tiny("plain"), tmp_path, [case(chat(OLD, REPLY), chat(NEW, REPLY, LAST))], *POLICIES)
    path = tmp_path / "run" / "manifest.json"
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "policy_rules"})
    )
    invoke("report", tmp_path / "run", "--out", tmp_path / "report.html")
    assert "note is the former one" in (tmp_path / "report.html").read_text()
    words = ["audit", tmp_path / "cases.jsonl", "--max-tokens", 6, *on(tiny("plain"), tmp_path / "run"), "--policy"]
    assert "an earlier release's rule" in refusal(*words, "note")
    assert "window:1" in as_json(*words, "window:1")["policies"]


def test_deletions_leave_nothing_to_quote_and_it_says_so(tiny, tmp_path):
    summary, rows = audit(tiny("plain"), tmp_path, sliding(TURNS), *POLICIES)
    noted = {name: row for (name, policy), row in rows.items() if policy == "note"}
    assert any(row["stale"] for row in noted.values())
    for name, row in noted.items():
        plain = rows[name, "keep-downstream"]
        assert {**row, "policy": "keep-downstream", "idle": None} == {**plain, "idle": None}
        assert ("no new text to quote" in row.get("idle", "")) == bool(row["stale"])
    assert summary["policies"]["note"]["idle"] == summary["policies"]["note"]["tested"]
    assert "note did nothing. It found no new text" in invoke("show", tmp_path / "run", "--case", "r4").stdout


def test_a_later_request_meets_the_stale_reply_without_the_note(tiny, tmp_path):
    turns = [(OLD,), (OLD, REPLY, "Go on"), (NEW, REPLY, "Go on", "Yes.", LAST)]
    turns.append((*turns[-1], "It is.", "Thanks"))
    log = [{"id": f"r{number}", "messages": chat(*own)} for number, own in enumerate(turns)]
    _, rows = audit(tiny("plain"), tmp_path, log, *POLICIES)
    assert NOTED in rows["r2", "note"]["ending"]
    assert abs(rows["r2", "note"]["kl"] - rows["r2", "keep-downstream"]["kl"]) > 1e-3
    assert rows["r3", "note"]["stale"]
    assert abs(rows["r3", "note"]["kl"] - rows["r3", "keep-downstream"]["kl"]) < 1e-4
