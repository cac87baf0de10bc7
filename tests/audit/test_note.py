"""The policy that repairs a stale cache by quoting the edit."""

from tests.audit.conversations import audit, case, chat, system
from tests.audit.test_lasting import TURNS, sliding
from tests.audit.test_policies import assert_row
from tests.cli import as_json
from tests.oracle import Oracle

OLD, NEW, REPLY, LAST = "Which planet has rings?", "Name one metal", "That would be Saturn.", "Is that so?"
NOTED = f'Note: my question above has been edited, and now reads "{NEW}" {LAST}'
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


def test_another_role_is_quoted_as_a_message(tiny, tmp_path):
    edited = case([system(OLD), *chat(LAST, REPLY)], [system(NEW), *chat(LAST, REPLY, LAST)])
    ending = audit(tiny("plain"), tmp_path, [edited], *POLICIES)[1]["one", "note"]["ending"]
    assert f'Note: a message above has been edited, and now reads "{NEW}" {LAST}' in ending


def test_deletions_leave_nothing_to_quote(tiny, tmp_path):
    _, rows = audit(tiny("plain"), tmp_path, sliding(TURNS), *POLICIES)
    noted = {name: row for (name, policy), row in rows.items() if policy == "note"}
    assert any(row["stale"] for row in noted.values())
    for name, row in noted.items():
        assert {**row, "policy": "keep-downstream", "ending": None} == {"ending": None, **rows[name, "keep-downstream"]}


def test_a_later_request_meets_the_stale_reply_without_the_note(tiny, tmp_path):
    turns = [(OLD,), (OLD, REPLY, "Go on"), (NEW, REPLY, "Go on", "Yes.", LAST)]
    turns.append((*turns[-1], "It is.", "Thanks"))
    log = [{"id": f"r{number}", "messages": chat(*own)} for number, own in enumerate(turns)]
    _, rows = audit(tiny("plain"), tmp_path, log, *POLICIES)
    assert NOTED in rows["r2", "note"]["ending"]
    assert abs(rows["r2", "note"]["kl"] - rows["r2", "keep-downstream"]["kl"]) > 1e-3
    assert rows["r3", "note"]["stale"]
    assert abs(rows["r3", "note"]["kl"] - rows["r3", "keep-downstream"]["kl"]) < 1e-4
