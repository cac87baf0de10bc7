"""A log gives the same cases however a proxy or a tracer has wrapped, ordered or mixed its requests."""

import json
import random

import pytest
from kvsplice.interventions.errors import KvspliceError

from kvsplice.audit.logs.case_file import read_cases
from kvsplice.audit.preparation import PreparedCase
from tests.audit import templates
from tests.audit.conversations import chat, read, system, tool, tool_chat
from tests.audit.test_formats import SETTINGS
from tests.cli import invoke, on, write_lines

RULE = system("You help a beekeeper.")
TALK = chat("I keep bees.", "How many?", "Nine hives.", "That is a lot.", "Which flowers?")
FIRST, SECOND = [RULE, *TALK[:3]], [RULE, *TALK[2:]]
EARLY, BETWEEN, LATE = "2026-05-01T09:00:01Z", "2026-05-01T09:00:02.5Z", "2026-05-01T10:00:03+01:00"
TOOLS = [tool("weather")]


def parts(messages):
    return [{"role": one["role"], "parts": [{"type": "text", "content": one["content"]}]} for one in messages]


def posted(time, path, body):
    request = {"url": f"http://localhost/v1/{path}", "headers": [{"name": "a", "value": "b"}]}
    return {"startedDateTime": time, "time": 12, "request": request | {"postData": {"text": json.dumps(body)}}}


def otlp_span(seconds, operation, messages):
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.system_instructions": json.dumps(parts([RULE])[0]["parts"]),
        "gen_ai.input.messages": json.dumps(parts(messages[1:])),
        "gen_ai.output.messages": json.dumps(parts(TALK[1:2])),
        "gen_ai.tool.definitions": json.dumps(TOOLS),
    }
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return {"startTimeUnixNano": str((1_800_000_000 + seconds) * 10**9), "attributes": pairs}


def observation(time, kind, given):
    return {"traceId": "t", "id": kind + time, "type": kind, "startTime": time, "latency": 2, "input": given}


def langchain_run(time, kind, messages):
    classes = {"system": "SystemMessage", "user": "HumanMessage", "assistant": "AIMessage"}
    batch = [
        [{"lc": 1, "id": ["langchain", classes[m["role"]]], "kwargs": {"content": m["content"]}} for m in messages]
    ]
    run = {"id": kind + time, "trace_id": "t", "inputs": {"messages": batch}}
    return run | {"run_type": kind, "start_time": time, "extra": {"invocation_params": {"tools": TOOLS}}}


def gemini(messages):
    turns = [{"role": m["role"].replace("assistant", "model"), "parts": [{"text": m["content"]}]} for m in messages[1:]]
    tools = [{"functionDeclarations": [TOOLS[0]["function"]]}]
    return {"systemInstruction": {"parts": [{"text": RULE["content"]}]}, "contents": turns, "tools": tools}


def body(messages):
    return {"messages": messages, "tools": TOOLS}


# Each log's lines, and how many of its records are no chat requests.
LOGS = {
    "HAR": (
        [
            {
                "log": {
                    "entries": [
                        posted(LATE, "chat/completions", body(SECOND)),
                        posted(BETWEEN, "messages/count_tokens?beta=true", body(TALK[:1])),
                        {"request": {"method": "GET", "url": "http://localhost/v1/models"}},
                        posted(EARLY, "chat/completions", body(FIRST)),
                    ]
                }
            }
        ],
        2,
    ),
    "OTLP": (
        [
            {"resourceSpans": [{"scopeSpans": [{"spans": [otlp_span(*span)]}]}]}
            for span in ((3, "chat", SECOND), (1, "chat", FIRST), (0, "invoke_agent", FIRST[:2]))
        ],
        1,
    ),
    "Langfuse": (
        [
            {
                "input": FIRST[:2],
                "trace": {"input": json.dumps(json.dumps(FIRST[:2]))},
                "observations": [
                    observation(LATE, "GENERATION", json.dumps(body(SECOND))),
                    observation(EARLY, "GENERATION", json.dumps(FIRST)) | {"tools": TOOLS},
                    observation(BETWEEN, "TOOL", '{"city": "Lima"}'),
                    observation(EARLY, "AGENT", FIRST[:2]),
                ],
            }
        ],
        2,
    ),
    "LangSmith": (
        [
            {
                "post": [
                    langchain_run(EARLY, "chain", FIRST[:2]) | {"child_runs": [langchain_run(LATE, "llm", SECOND)]},
                    langchain_run(EARLY, "llm", FIRST),
                ],
                "patch": [{key: langchain_run(EARLY, "llm", FIRST)[key] for key in ("id", "trace_id", "inputs")}],
            }
        ],
        2,
    ),
    "batch": (
        [
            {"url": "/v1/chat/completions", "body": body(FIRST)},
            {"url": "/v1/embeddings", "body": {"model": "e5", "input": "bees"}},
            {"model": "e5", "input": "hives", "encoding_format": "base64"},
            {"model": "e5", "input": ["bees", "hives"]},
            {"url": "/v1/chat/completions", "body": body(SECOND)},
        ],
        3,
    ),
    "milliseconds": ([{**body(SECOND), "timestamp": 1.8e12 + 500}, {**body(FIRST), "timestamp": 1.8e9}], 0),
    "proxy": (
        [
            {"session_id": name, "messages": own, "choices": [{"message": TALK[1]}], "tools": TOOLS}
            for name, own in (("a", FIRST), ("b", SECOND))
        ],
        0,
    ),
    "tools among messages": ([[*own, {"role": "tool", "content": TOOLS[0]}] for own in (FIRST, SECOND)], 0),
    "any key": ([{"history": messages, "tools": TOOLS} for messages in (FIRST, SECOND)], 0),
    "Gemini": ([gemini(FIRST), gemini(SECOND)], 0),
}


def sides(file):
    return [(one.prompt("cached"), one.prompt("visible"), one.first_new, one.expected) for one in file.cases]


@pytest.mark.parametrize("name", LOGS)
def test_a_capture_or_a_trace_gives_the_cases_of_a_plain_log(tmp_path, name):
    entries, passed_over = LOGS[name]
    file = read(tmp_path, entries)
    assert sides(file) == sides(read(tmp_path, [body(FIRST), body(SECOND)])) != []
    assert (file.bad, file.requests, file.passed_over.total(), file.cases[0].unsimulated) == ([], 2, passed_over, [])


def test_it_prints_what_was_read_and_what_was_passed_over(tiny, tmp_path):
    file = write_lines(tmp_path / "trace.json", LOGS["Langfuse"][0])
    printed = " ".join(invoke("audit", file, *on(tiny("plain"), tmp_path / "run"), "--dry-run").stderr.split())
    assert "Read 2 requests in 1 conversation, for 1 case." in printed
    assert "1 tool span and 1 agent span" in printed


def conversation(rng, name):
    """Its requests, from an agent that adds, drops or takes back turns. All share their stock phrases."""
    turns = [f"{name} has a question on {name * 3}."]
    for step in range(rng.randint(2, 8)):
        yield {"id": f"{name}-{step}", "messages": [RULE, *chat(*turns)]}
        move = rng.choice(["add", "drop", "take back"]) if len(turns) > 3 else "add"
        turns = turns[:-1] if move == "take back" else [*turns[2 * (move == "drop") :], "Noted."]
        turns.append(f"{name}{step} {rng.random()}")


def test_conversations_are_told_apart_without_ids_however_they_are_mixed(tmp_path):
    rng = random.Random(0)
    for _ in range(50):
        logs = [list(conversation(rng, name)) for name in ("ada", "bo", "cy", "di")]
        apart = {one.id: one for log in logs for one in read(tmp_path, log).cases}
        assert len(apart) == sum(map(len, logs)) - len(logs)
        places = [log for log in logs for _ in log]
        rng.shuffle(places)
        mixed = read(tmp_path, [log.pop(0) for log in places])
        assert {one.id: (one.digest, one.follows) for one in mixed.cases} == {
            name: (one.digest, one.follows) for name, one in apart.items()
        }
        assert all(one.follows in (None, last.id) for last, one in zip(mixed.cases, mixed.cases[1:], strict=False))
        assert mixed.conversations == len({one.conversation for one in mixed.cases}) == 4


def test_a_stock_reply_does_not_join_conversations_that_the_log_meets_midway(tmp_path):
    openings = [
        chat(ask, "Noted.", more) for ask, more in (("I keep bees.", "Nine."), ("Name a river.", "A long one."))
    ]
    log = [{"messages": turns} for own in openings for turns in (own, [*own, *chat("", "Noted.", "Well?")[1:]])]
    assert list(read(tmp_path, log).lines) == ["log-2", "log-4"]


@pytest.mark.parametrize("key", ["user", "model", "conversation_id"])
def test_requests_of_two_users_models_or_sessions_are_never_paired(tmp_path, key):
    log = [
        {"id": f"{name}{len(turns)}", key: name, "messages": turns} for turns in (TALK[:1], TALK[:3]) for name in "ab"
    ]
    assert [(one.id, one.conversation) for one in read(tmp_path, log).cases] == [("a3", "log-1"), ("b3", "log-2")]


def test_unrelated_requests_are_paired_only_within_a_session(tmp_path):
    log = [{"messages": TALK}, {"messages": chat("In sum: someone wants to know about flowers for nine hives.")}]
    with pytest.raises(KvspliceError, match="give them one conversation_id"):
        read(tmp_path, log)
    assert len(read(tmp_path, [{**entry, "conversation_id": 1} for entry in log]).cases) == 1


@pytest.mark.parametrize("later", [chat("I keep wasps."), chat("I keep wasps.", "How many?", "Two.")])
def test_a_request_whose_every_turn_is_edited_still_follows_its_own(tmp_path, later):
    (only,) = read(tmp_path, [{"messages": TALK[:1]}, {"messages": chat("Name a river.")}, {"messages": later}]).cases
    assert only.messages("cached")[0] == TALK[0]


def test_a_bad_request_of_another_user_parts_no_pair(tmp_path):
    picture = {"user": "b", "messages": [{**TALK[0], "images": ["AAAA"]}]}
    file = read(tmp_path, [{"user": "a", "messages": FIRST}, picture, {"user": "a", "messages": SECOND}])
    assert (len(file.cases), len(file.bad)) == (1, 1)


def test_a_bad_request_parts_no_more_than_the_pair_that_it_came_between(tmp_path):
    names, picture = ("ada", "bo", "cy"), {"messages": [{**TALK[0], "images": ["AAAA"]}]}
    talks = [chat(*(f"{name} {step} {name * 3}" for step in range(5))) for name in names]
    later = [{"messages": talk[:3]} for talk in talks[:2]] + [{"messages": talks[2]}]
    file = read(tmp_path, [*({"messages": talk[:1]} for talk in talks), picture, *later])
    assert (list(file.lines), file.conversations) == (["log-5", "log-6"], 3)


def test_an_agent_that_keeps_only_its_task_and_its_last_step_edits_at_every_step(tmp_path):
    steps = [
        [{**CALLING, "call_id": f"c{n}"}, {**RESULT, "call_id": f"c{n}", "output": f"{n} " * 50}] for n in range(40)
    ]
    cases = read(tmp_path, [{"input": [TALK[0], *step]} for step in [[], *steps]]).cases
    assert [one.messages("cached")[-1].get("tool_call_id") for one in cases] == [None, *(f"c{n}" for n in range(39))]


def test_a_request_on_the_side_does_not_come_between_a_conversation_and_its_summary(tmp_path):
    title, summary = [system("Give a title."), *chat("Bees")], [RULE, *chat("In sum: nine hives.")]
    (only,) = read(tmp_path, [{"session_id": "s", "messages": own} for own in (FIRST, title, summary)]).cases
    assert (only.messages("cached"), only.messages("visible")) == (FIRST, summary)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name, own: {
            "run_type": "llm",
            "session_id": "project",
            "extra": {"metadata": {"thread_id": name}},
            "inputs": own,
        },
        lambda name, own: {"run_type": "llm", "extra": {"invocation_params": {"model": name}}, "inputs": own},
        lambda name, own: {"url": f"http://localhost/models/{name}:generateContent", "body": own},
        lambda name, own: {"metadata": {"user_id": name}, **own},
        lambda name, own: {"user": name, "chat_completion_request": own},
    ],
    ids=["thread", "model of a run", "model in a URL", "user in metadata", "user of a wrapper"],
)
def test_similar_prompts_of_two_threads_models_or_users_are_no_edit(tmp_path, wrapped):
    def log(names):
        return [wrapped(name, {"messages": chat(f"Where is hive {n}?")}) for n, name in enumerate(names)]

    assert len(read(tmp_path, log("aa")).cases) == 1
    with pytest.raises(KvspliceError, match="same session, user and model"):
        read(tmp_path, log("ab"))


def test_a_span_without_its_messages_is_a_bad_case(tmp_path):
    spans = [observation(EARLY, "GENERATION", None), observation(LATE, "GENERATION", "<truncated due to size …>")]
    assert ["no list of messages" in bad.cause for bad in read(tmp_path, spans).bad] == [True, True]


@pytest.mark.parametrize("key", ["history", "traj"])
def test_a_whole_conversation_may_stand_under_any_key(tmp_path, key):
    under_key, usual = (read(tmp_path, [{name: TALK}], edit="drop-oldest") for name in (key, "messages"))
    assert sides(under_key) == sides(usual) != []


@pytest.mark.parametrize(
    "document",
    [
        {"steps": [{"source": "user", "message": "I keep bees."}]},
        [{"mapping": {"a": {"message": {"author": {"role": "user"}, "content": {"parts": ["I keep bees."]}}}}}],
    ],
    ids=["steps", "tree"],
)
def test_a_file_without_messages_gets_an_example_that_is_read(tmp_path, document):
    with pytest.raises(KvspliceError) as refused:
        read_cases(write_lines(tmp_path / "log.json", [document]))
    advice = str(refused.value)
    example = json.loads(advice[advice.index("{") : advice.rindex("}") + 1])
    assert len(read(tmp_path, [example, {"messages": [*example["messages"], *TALK[1:3]]}]).cases) == 1


SAYING = {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]}
THINKING = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look it up."}]}
CALLING = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"city": "Lima"}'}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "19"}
IN_PARTS = [
    {"type": "reasoning", "content": "Look it up."},
    {"type": "text", "content": "One moment."},
    {"type": "tool_call", "id": "c", "name": "weather", "arguments": {"city": "Lima"}},
]


@pytest.mark.parametrize(
    "items",
    [
        [SAYING, THINKING, CALLING, RESULT],
        [THINKING, CALLING, SAYING, RESULT],
        [CALLING, SAYING, THINKING, RESULT],
        [{**SAYING, "content": [{"type": "reasoning", "text": "Look it up."}, *SAYING["content"]]}, CALLING, RESULT],
        [
            {"role": "assistant", "parts": IN_PARTS},
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "19"}]},
        ],
    ],
    ids=["text first", "text last", "reasoning last", "reasoning part", "OpenTelemetry"],
)
def test_a_replys_reasoning_text_and_calls_are_one_turn(tmp_path, items):
    (only,) = read(tmp_path, [{"input": TALK[:1]}, {"input": [TALK[0], *items]}]).cases
    _, reply, result = only.messages("visible")
    assert (reply["reasoning_content"], reply["content"], result["content"]) == ("Look it up.", "One moment.", "19")
    assert [call["function"] for call in reply["tool_calls"]] == [{"name": "weather", "arguments": {"city": "Lima"}}]


def test_instructions_and_a_developers_message_are_one_system_message(tmp_path):
    developer = {"role": "developer", "content": "Be brief."}
    (only,) = read(tmp_path, [{"instructions": "Be kind.", "input": [developer, *TALK[:n]]} for n in (1, 3)]).cases
    assert only.messages("visible") == [system("Be kind.\n\nBe brief."), *TALK[:3]]


@pytest.mark.parametrize("kept", [0, 1], ids=["fewer turns", "as many"])
def test_a_compaction_is_tested_under_a_template_that_leaves_calls_out(tiny, tmp_path, kept):
    whole = [*tool_chat("Rome", 31), *TALK[:3]]
    compacted = [*chat("In sum: Rome is warm.", "Understood."), *whole[2 : 2 + 2 * kept], *TALK]
    (only,) = read(tmp_path, [{"messages": whole}, {"messages": compacted}]).cases
    prepared = PreparedCase(templates.chat_of(tiny("plain")), only, SETTINGS)
    prepared.vet(["keep-downstream"])
    assert prepared.served(["keep-downstream"])["keep-downstream"].stale
