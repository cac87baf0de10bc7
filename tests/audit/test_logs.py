"""How request logs and whole conversations become cases, and how bad lines are listed."""

import json
import subprocess
import sys

import pytest
from kvsplice.interventions.errors import KvspliceError

from kvsplice.audit.logs.case_file import read_cases
from kvsplice.audit.logs.edits import MASK
from tests.audit.conversations import case, chat, read, system, tool, tool_chat
from tests.audit.test_transcripts import trip
from tests.cli import ROOT

TALK = chat("I keep bees.", "How many?", "Nine hives.", "That is a lot.", "Which flowers?", "Clover.", "Thanks.")
LOG = [{"messages": TALK[:1]}, {"messages": TALK[:3]}, {"messages": TALK[2:5], "expected": "clover"}]


def texts(one, side):
    return [message["content"] for message in one.messages(side)]


def test_each_request_is_paired_with_the_one_before_and_its_reply(tmp_path):
    file = read(tmp_path, LOG)
    assert (file.lines, file.bad) == ({"log-2": 2, "log-3": 3}, [])
    last = file.cases[1]
    assert (last.messages("cached"), last.messages("visible")) == (TALK[:4], TALK[2:5])
    assert (last.first_new, last.expected) == (2, ["clover"])


@pytest.mark.parametrize(
    "following", [chat("Name a river.", "The Ebro.", "Another?"), [TALK[0], *chat("", "What kind?", "Italian.")[1:]]]
)
def test_a_reply_to_something_else_is_not_put_in_the_cache(tmp_path, following):
    (only,) = read(tmp_path, [{"messages": own, "conversation_id": 1} for own in (TALK[:3], following)]).cases
    assert only.messages("cached") == TALK[:3]


def test_requests_may_share_their_conversations_id_or_have_none(tmp_path):
    for name, expected in (("bees", ["bees", "bees:log-3"]), (None, ["log-2", "log-3"])):
        assert list(read(tmp_path, [{**entry, "id": name} for entry in LOG]).lines) == expected


def test_a_logs_tools_may_change_or_go(tmp_path):
    tools = [[tool("tide")], [tool("wind")], None]
    changed, gone = read(tmp_path, [{**entry, "tools": own} for entry, own in zip(LOG, tools, strict=True)]).cases
    assert [one.prompt(side).tools for one in (changed, gone) for side in ("cached", "visible")] == [
        *tools[:2],
        *tools[1:],
    ]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (json.dumps(LOG), [1, 1]),
        ("\n[\n" + ",\r\n\n".join(map(json.dumps, LOG)) + "\n]\n", [5, 7]),
        ("\n".join(json.dumps({"url": "/v1", "body": entry}) for entry in LOG), [2, 3]),
    ],
    ids=["array", "array over lines", "wrapped"],
)
def test_a_log_reads_the_same_however_it_is_saved(tmp_path, text, lines):
    (tmp_path / "log.json").write_text(text, encoding="utf-16")
    file = read_cases(tmp_path / "log.json", "utf-16")
    assert (file.cases, list(file.lines.values())) == (read(tmp_path, LOG).cases, lines)


def test_a_broken_document_is_one_fault(tmp_path):
    (tmp_path / "log.json").write_text('[\n{"messages": []}\n{"messages": []}\n]')
    with pytest.raises(KvspliceError, match="line 3: not valid JSON"):
        read_cases(tmp_path / "log.json")


def test_drop_oldest_keeps_the_system_text_and_gives_a_case_for_each_last_turn(tmp_path):
    whole = [system("Be kind."), *TALK, *chat("", "Any time.")[1:]]
    (tmp_path / "talk.json").write_text(json.dumps({"messages": whole, "expected": "welcome"}, indent=2))
    earlier, last = read_cases(tmp_path / "talk.json", edit="drop-oldest").cases
    assert (earlier.id, earlier.expected, last.expected) == ("talk-1:drop-oldest:5", [], ["welcome"])
    assert (last.messages("cached"), last.messages("visible")) == (whole[:7], [whole[0], *TALK[2:]])
    assert (last.first_new, len(read(tmp_path, [whole], edit="drop-oldest", turns=1).cases)) == (5, 1)


def test_an_agents_loop_keeps_its_task_and_its_newest_result(tmp_path):
    loop = trip("Oslo", "Rome", "Lima")
    dropped, masked = (read(tmp_path, [loop], edit=edit).cases[-1] for edit in ("drop-oldest", "mask-tool-results"))
    assert texts(dropped, "visible") == ["How warm is it?", "", "Rome is mild", "", "Lima is mild"]
    assert texts(masked, "visible") == ["How warm is it?", "", MASK, "", MASK, "", "Lima is mild"]
    assert masked.messages("cached") == loop[:-1]


@pytest.mark.parametrize(
    ("entry", "edit", "cause"),
    [
        ({"messages": TALK[:2]}, None, "give --edit"),
        ({"messages": TALK}, "mask-tool-results", "changes nothing"),
        (case(TALK[:2], TALK[:3]), "drop-oldest", "a case already"),
        ({"input": "And then?", "previous_response_id": "r1"}, None, "previous_response_id"),
        ({"input": [{"type": "item_reference"}]}, None, "input.0: an item of type 'item_reference'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]},
            None,
            "type 'document'",
        ),
        ({"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}, None, "it has no 'name'"),
        ({"messages": ["Hello"]}, None, "messages.0"),
        ({"messages": TALK, "tools": "[{"}, None, "tools is text that is not valid JSON"),
        ({"chosen": TALK, "rejected": TALK}, None, "messages under chosen and rejected"),
        ({"messages": [{**TALK[0], "images": ["AAAA"]}]}, None, "messages.0: only text content can be audited"),
        ({"messages": TALK[:1], "images": ["hive.png"]}, None, "this has images"),
        ({"contents": [{"role": "user", "parts": [{"inlineData": {}}]}]}, None, "type 'inlineData'"),
        ({"messages": [{"role": "tool", "content": "Nine."}]}, None, "the rest of its prompt is on the server"),
        ({"spans": [{"type": "GENERATION", "input": json.dumps(TALK)[:50]}]}, None, "in spans.0: input holds"),
        (case(TALK[:2], TALK[:3], cache_tools=[]), None, "did you mean 'cached_tools'"),
    ],
)
def test_a_bad_entry_is_listed_with_its_line_and_cause(tmp_path, entry, edit, cause):
    (bad,) = read(tmp_path, [entry], edit=edit).bad
    assert (bad.line, cause in bad.cause) == (1, True), bad


def test_no_request_is_paired_across_a_bad_line(tmp_path):
    file = read(tmp_path, [LOG[0], 7, *LOG[1:]])
    assert (file.lines, [bad.line for bad in file.bad]) == ({"log-4": 4}, [2])


def test_a_lone_request_points_to_edit(tmp_path):
    with pytest.raises(KvspliceError, match="give --edit"):
        read(tmp_path, [{"messages": tool_chat("Rome", 20, "Well?")}])


def test_a_key_that_is_not_known_to_leave_the_prompt_alone_is_noted(tmp_path):
    options = {"truncation": "auto", "made_up": 1, "temperature": 0.5, "tool_choice": "auto", "cached_tokens": 12}
    (plain,), (noted,) = (read(tmp_path, [{**entry, **own} for entry in LOG[:2]]).cases for own in ({}, options))
    assert (noted.digest, plain.unsimulated, noted.unsimulated) == (plain.digest, [], ["made_up", "truncation"])


def test_a_billing_header_is_no_edit(tmp_path):
    def blocks(stamp):
        return [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", "Be kind.")]

    (only,) = read(tmp_path, [{**entry, "system": blocks(stamp)} for stamp, entry in enumerate(LOG[:2])]).cases
    assert texts(only, "cached")[0] == texts(only, "visible")[0] == "Be kind."


@pytest.mark.parametrize(
    ("entries", "passed_over"),
    [
        ([{"type": "summary"}, *({"sessionId": "s", "message": message} for message in TALK)], 1),
        ([{"payload": {"id": "s"}}, *({"payload": m} for m in TALK), {"payload": {"message": "I keep bees."}}], 2),
        (TALK, 0),
        ([{"status": "done", "samples": [{"id": 1, "input": "I keep bees.", "messages": TALK}]}], 0),
        ([{"messages": [*TALK[:3], {"role": "session_meta"}, *TALK[3:]]}], 1),
    ],
    ids=["in message", "in payload", "bare", "under a key", "among messages"],
)
def test_a_conversation_is_found_among_other_records(tmp_path, entries, passed_over):
    file = read(tmp_path, entries, edit="drop-oldest", turns=1)
    (only,) = file.cases
    assert (only.messages("cached"), only.messages("visible")) == (TALK[:6], TALK[2:])
    assert (file.bad, file.passed_over.total()) == ([], passed_over)


def asking(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize(
    "items",
    [
        [
            {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "HONEY"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "ok"},
        ],
        [asking({"type": "document", "source": {"type": "text", "data": "HONEY"}})],
        [{"role": "assistant", "content": [{"type": "compaction", "content": "HONEY"}]}],
        [{"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "HONEY"}]}],
        [asking({"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "HONEY"}]})],
    ],
    ids=["custom call", "document", "compaction", "additional_tools", "tool_reference"],
)
def test_an_item_that_is_only_text_is_read(tmp_path, items):
    (only,) = read(tmp_path, [{"input": TALK[:1]}, {"input": [*TALK[:2], *items, TALK[2]]}]).cases
    assert "HONEY" in repr(only.prompt("visible"))


def test_new_from_counts_the_files_own_messages(tmp_path):
    (only,) = read(tmp_path, [case(TALK[:2], TALK[:3], system="Be kind.", new_from=2)]).cases
    assert texts(only, "visible")[only.first_new] == "Nine hives."


def test_reading_and_scoring_need_no_torch_and_no_tokenizer():
    imports = "import sys, kvsplice.audit.logs.case_file, kvsplice.audit.summary"
    check = "assert not {'torch', 'transformers', 'tokenizers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"{imports}; {check}"], cwd=ROOT, check=True)
