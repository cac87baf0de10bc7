"""What holds under every real chat template, with `apply_chat_template` as the oracle."""

import json
import random
import re
from datetime import datetime
from itertools import pairwise, product, takewhile
from types import SimpleNamespace

import pytest
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.call_syntax import Call
from kvsplice.interventions.models.replies import ReplyFormat, Said

from kvsplice.audit.cases import Case
from kvsplice.audit.preparation import Earlier, PreparedCase
from kvsplice.conversation.rendering import require_conversations, shared
from kvsplice.policies.serving import serve
from tests import real_templates
from tests.audit.conversations import read
from tests.audit.templates import STRICT, real_chat
from tests.audit.test_formats import SETTINGS

POLICIES = ("keep-all", "keep-downstream", "keep-replies", "window:4", "llama.cpp:4", "chunks:2")
# These show only content that is a list of parts, as a vision model's processor gives it.
UNSERVED = [f"{name}{end}" for name in ("idefics2", "idefics3", "llava_next", "smolvlm") for end in ("", "_training")]
# Those made for training are nearly the same as the others.
COMMONEST = ("qwen3", "qwen2_5", "llama3_1", "llama3_2", "gemma3", "gptoss", "phi3", "glm4moe", "deepseekv3")
SERVED = [
    pytest.param(name, marks=[] if name in COMMONEST else [pytest.mark.slow])
    for name in real_templates.names()
    if name not in UNSERVED
]
PROPERTIES = {"part": {"type": "string", "description": "Its name"}, "bin": {"type": "integer", "description": "Where"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["part"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts a part.", "parameters": SCHEMA}}]


@pytest.fixture(autouse=True)
def _on_the_pinned_day(monkeypatch):
    day = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", day)


@pytest.fixture(scope="module", params=[*SERVED, *STRICT])
def chat(request, tmp_path_factory):
    own = STRICT.get(request.param)
    return real_chat("mistral_medium_3_5" if own else request.param, tmp_path_factory.mktemp("template"), own)


def call(number, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "stock", "arguments": arguments}}


def conversation(rng, with_system, with_calls):
    """Each text is a word that names its role and its place, such as USER3X."""
    messages = []

    def add(role, **fields):
        messages.append({"role": role, "content": f"{role.upper()}{len(messages)}X says this and that.", **fields})

    if with_system:
        add("system")
    for _ in range(rng.randint(2, 3)):
        add("user")
        for _ in range(rng.randint(0, 2) if with_calls else 0):
            add("assistant", content="", tool_calls=[call(len(messages), part=f"CALL{len(messages)}X")])
            add("tool", tool_call_id=messages[-1]["tool_calls"][0]["id"])
        add("assistant")
    return messages


def rendered(chat, messages, tools=None, *, prompt=True, thinking=False):
    """None if the template takes the calls' arguments neither as objects nor as text."""
    as_text = json.loads(json.dumps(messages))
    for made in (made for message in as_text for made in message.get("tool_calls", [])):
        made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
    switches = dict.fromkeys(chat.thinking_switches, thinking)
    for given in (messages, as_text):
        try:
            text = chat.checkpoint.tokenizer.apply_chat_template(
                given, tools, add_generation_prompt=prompt, tokenize=False, **switches
            )
        except Exception:  # Templates raise all kinds.
            continue
        if "{'part'" not in text or given is as_text:
            return text
    return None


def words(text, kinds):
    return re.findall(rf"(?:{kinds})\d+X", text)


@pytest.mark.parametrize("name", UNSERVED)
def test_a_template_that_cannot_be_served_is_refused_by_name(name, tmp_path):
    with pytest.raises(KvspliceError, match=f"chat template of .*{name} cannot be audited"):
        require_conversations(real_chat(name, tmp_path / name))


def test_what_a_template_takes_is_audited_in_its_tokens(chat):
    rng, audited = random.Random(chat.template), 0
    require_conversations(chat)
    for with_system, with_calls, _ in product((False, True), repeat=3):
        tools, held = TOOLS if with_calls else None, conversation(rng, with_system, with_calls)
        new = [{"role": "user", "content": "NEW0X asks."}]
        cached = [{**m, "content": "An older question."} if m is held[with_system] else m for m in held]
        text = rendered(chat, held + new, tools)
        if text is None or rendered(chat, cached, tools, prompt=False) is None:
            continue
        audited += 1
        case = Case.model_validate({"id": 1, "cached": cached, "visible": held + new, "tools": tools})
        prepared = PreparedCase(chat, case, SETTINGS)
        prepared.vet(POLICIES)
        assert list(prepared.transcript.visible) == chat.checkpoint.tokenizer.encode(text, add_special_tokens=False)
        assert "".join(prepared.describe().visible_tokens) == text

        stale = {}
        for policy in POLICIES:
            served = serve(policy, prepared.transcript)
            assert all(start < end for start, end in served.stale)
            assert all(one[1] <= other[0] for one, other in pairwise(served.stale))
            stale[policy] = "\n".join(chat.decode(served.state.ids[start:end]) for start, end in served.stale)
            assert "NEW0X" not in stale[policy], policy
        later = text[text.index(words(text, "USER")[0]) + 1 :]
        assert words(stale["keep-replies"], "[A-Z]+") == words(later, "ASSISTANT|CALL"), stale["keep-replies"]
        assert words(stale["keep-downstream"], "USER|ASSISTANT") == words(later, "USER|ASSISTANT")

        # After the last reply, keep-all has just what the template puts there.
        kept = chat.decode(serve("keep-all", prepared.transcript).state.ids)
        assert "An older question." in kept
        last = held[-1]["content"]
        assert kept.partition(last)[2].replace("<|return|>", "<|end|>") == text.partition(last)[2]
    assert audited


def test_a_rendered_trace_and_call_are_read_back(chat):
    reader = ReplyFormat(chat)
    asked, thought = [{"role": "user", "content": "Count the bolts."}], "Is it 9035? No."
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    one, two = call(1, part="hex bolt, M8", bin=12), call(2, part="washer")
    replies = [
        {"content": "It is 4172."},
        {"content": "", "tool_calls": [one]},
        {"content": "", "tool_calls": [one, two]},
    ]
    for reply in ({"role": "assistant", **reply, **extra} for reply in replies for extra in ({}, reasoning)):
        tools, thinking = TOOLS if "tool_calls" in reply else None, "reasoning" in reply
        prompt = rendered(chat, asked, tools, thinking=thinking)
        whole = rendered(chat, [*asked, reply], tools, prompt=False, thinking=thinking)
        if whole and reader.is_in_trace(prompt) and whole.startswith(prompt + "It is"):
            # Such a template takes reasoning only as part of the content.
            whole = whole.replace("It is", f"{thought}{reader.trace_tags[1]}It is")
        shown = [made for made in reply.get("tool_calls", []) if made["function"]["arguments"]["part"] in (whole or "")]
        if not (prompt and whole and (shown or reply["content"])):
            continue
        # Where a template writes a reply after another opening than its prompt's, the model met that opening.
        ids = chat.encode(whole)
        start = shared(chat.encode(prompt), ids)
        written = chat.decode(tuple(takewhile(lambda token: token not in reader.stops, ids[start:])))
        calls = tuple(Call(**made["function"]) for made in shown)
        assert reader.read(written, chat.decode(ids[:start]), tools) == Said(reply["content"], calls), written


def test_a_tool_loop_is_audited_at_every_request_that_the_template_takes(chat, tmp_path):
    held = conversation(random.Random(3), with_system=False, with_calls=True)
    requests = [held[: index + 1] for index, message in enumerate(held) if message["role"] != "assistant"]
    assert any(request[-1]["role"] == "tool" for request in requests)
    taken = list(takewhile(lambda request: rendered(chat, request, TOOLS), requests))
    earlier, log = None, [{"messages": request, "tools": TOOLS} for request in [requests[0], *taken]]
    for case, request in zip(read(tmp_path, log).cases, taken, strict=True) if taken else ():
        prepared = PreparedCase(chat, case, SETTINGS)
        prepared.vet(POLICIES)
        earlier = Earlier(prepared.transcript, prepared.served(POLICIES, earlier))
        text = rendered(chat, request, TOOLS)
        assert "".join(prepared.describe().visible_tokens) == text
        kept = chat.decode(earlier.served["keep-all"].state.ids)
        assert words(kept, "USER|TOOL|ASSISTANT") == words(text, "USER|TOOL|ASSISTANT"), kept
