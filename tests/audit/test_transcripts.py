"""Which messages count as new, and which tokens as unchanged, in conversations as they really change."""

import pytest
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint

from kvsplice.audit.cases import Case
from kvsplice.audit.preparation import PreparedCase, differences
from kvsplice.audit.rows import Difference
from kvsplice.policies.serving import serve
from kvsplice.store.manifest import AuditSettings
from tests.audit import templates
from tests.audit.conversations import case, chat, read, system


def call(*cities):
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(city, text="mild"):
    return {"role": "tool", "tool_call_id": city, "content": f"{city} is {text}" if text == "mild" else text}


def trip(*cities):
    return [*chat("How warm is it?"), *(message for city in cities for message in (call(city), result(city)))]


@pytest.fixture(scope="module")
def qwen(tiny):
    return Chat(open_checkpoint(str(tiny("qwen3"))))


def aligned(model, cached, visible, **fields):
    return Case.model_validate(case(cached, visible, **fields)).transcript(model)


def stale(model, transcript, policy="keep-downstream"):
    served = serve(policy, transcript)
    return [model.decode(served.state.ids[start:end]) for start, end in served.stale]


@pytest.mark.parametrize(
    ("cached", "visible", "first_new"),
    [
        (chat("Q one?", "R."), chat("Something else?", "R.", "Probe?"), 2),
        (chat("Where?", "Paris"), chat("Where?", "Rome", "Sure?"), 2),
        (chat("My code is red.", "Your code is red."), chat("My code is blue.", "Your code is blue.", "Well?"), 2),
        (chat("Book the red room.", "Done. What else?"), chat("My word is walrus.", "Noted. What else?", "Well?"), 0),
        (chat("I like tea.", "OK.", "2+2?", "OK.", "3+3?"), chat("2+2?", "OK.", "3+3?", "OK.", "4+4?"), 3),
        (chat("A.", "OK."), chat("B.", "OK.", "C.", "OK.", "D."), 2),
        (chat("A.", "Yes.", "B.", "OK."), chat("A.", "Yes.", "C.", "No.", "D.", "OK.", "E."), 2),
        (chat("Why?", "So."), chat("Why?"), 0),
        (chat("It opens at 9, so when?"), chat("It opens at 11, so when?"), 1),
        (chat("It opens at 9, so when?"), chat("Name a fruit."), 0),
        (trip("Oslo", "Rome"), trip("Rome", "Lima"), 3),
        (trip("Oslo", "Rome"), trip("Oslo", "Lima"), 3),
        (trip("Oslo"), [*trip("Oslo")[:2], result("Oslo", "cancelled")], 3),
    ],
)
def test_keep_all_encodes_exactly_the_new_messages(qwen, cached, visible, first_new):
    assert Case.model_validate(case(cached, visible)).first_new == first_new
    transcript = aligned(qwen, cached, visible)
    turns = qwen.decode(transcript.visible).split("<|im_start|>")[1:]
    assert qwen.decode(transcript.new_turns) == "".join(f"<|im_start|>{turn}" for turn in turns[first_new:])


def test_a_case_may_say_what_is_new(qwen):
    transcript = aligned(qwen, chat("Where?", "Paris"), chat("Where?", "Rome", "Sure?"), new_from=1)
    assert qwen.decode(transcript.new_turns).startswith("<|im_start|>assistant\nRome")


def test_editing_the_last_question_and_regenerating_keeps_its_rest_stale(qwen):
    rest = " o'clock, and I must be there on time. When should I leave?"
    transcript = aligned(qwen, chat(f"It opens at nine{rest}", "At eight."), chat(f"It opens at ten{rest}"))
    assert stale(qwen, transcript) == [f"{rest}<|im_end|>\n"]
    assert Difference(cause="user", cached=" nine", visible=" ten") in differences(transcript)


def test_a_truncated_loop_takes_its_cache_from_the_identical_turns(qwen):
    transcript = aligned(qwen, trip("Oslo", "Rome"), trip("Rome", "Lima"))
    (text,) = stale(qwen, transcript)
    assert ("Rome is mild" in text, "Lima" in text, len(differences(transcript))) == (True, False, 1)


def test_a_second_parallel_result_is_no_edit(qwen):
    cached = [*chat("How warm is it?"), call("Oslo", "Rome"), result("Oslo")]
    transcript = aligned(qwen, cached, [*cached, result("Rome")])
    assert [difference.cause for difference in differences(transcript)] == ["template"]
    assert serve("keep-all", transcript) == serve("prefix", transcript)
    edited = aligned(qwen, cached, [*chat("How cold is it?"), *cached[1:], result("Rome")])
    assert stale(qwen, edited)[0].endswith("Oslo is mild\n</tool_response>")


@pytest.mark.parametrize("family", ["mistral", "gemma3", "llama"])
@pytest.mark.parametrize("held", [1, 2, 3])
def test_keep_all_is_the_old_conversation_continued(tiny, family, held):
    model = Chat(open_checkpoint(str(tiny(family))))
    old, new = (chat(f"My code is {code}, so keep it.", "Noted.", "Sure?", "Yes.", "Well?") for code in ("red", "blue"))
    assert serve("keep-all", aligned(model, old[:held], new)).state.ids == model.encode(model.render(old))


def test_characters_that_span_tokens_are_shown_whole(tiny):
    model = Chat(open_checkpoint(str(tiny("plain"))))
    assert "".join(model.pieces(model.encode("a 🦙 鬱."))) == "a 🦙 鬱."


@pytest.mark.parametrize("rule", ["Be brief.", "You mind a lighthouse on a rock, and you log every ship that passes."])
def test_dropping_the_oldest_exchange_is_one_deletion_where_the_system_text_shares_its_turn(tiny, rule):
    model = templates.chat_of(tiny("plain", template=templates.MERGED_SYSTEM))
    old = chat("The lamp burns oil.", "Noted.", "Order more of it soon.", "I shall.")
    transcript = aligned(model, [system(rule), *old], [system(rule), *old[2:], *chat("Of what?")])
    assert [difference.visible for difference in differences(transcript)] == [""]
    assert stale(model, transcript) == ["Order more of it soon.<|im_end|>\n<|im_start|>assistant\nI shall.<|im_end|>\n"]


def test_a_summary_is_shown_in_place_of_the_turns_that_it_replaces(tiny):
    model, summary = templates.chat_of(tiny("plain")), "So far: oil lamp, fog at dawn."
    old = chat("The lamp burns oil.", "Noted.", "Fog comes at dawn.", "I will watch.")
    (difference,) = differences(aligned(model, old, chat(summary, "Right.", "Which ship?")))
    assert ("Fog comes" in difference.cached, summary in difference.visible) == (True, True)
    assert "Which ship?" not in difference.visible


def prepared(model, entries, folder):
    (only,) = read(folder, entries).cases
    return PreparedCase(model, only, AuditSettings(layout="as-generated", moved_keys="rotate", max_tokens=6))


def test_a_cached_reply_follows_the_empty_thought_that_it_was_generated_after(tmp_path):
    model, talk = templates.real_chat("gemma4_v10", tmp_path), chat("Name a moth.", "The hawk moth is one.", "More?")
    row = prepared(model, [{"messages": talk[:1]}, {"messages": talk}], tmp_path).describe()
    assert "".join(row.cached_tokens).endswith("<|channel>thought\n<channel|>The hawk moth is one.")
    assert [difference.cause for difference in row.differences] == ["template"]


@pytest.mark.parametrize(("name", "marker"), [("glm4moe", "<|user|>"), ("gptoss", "<|end|><|start|>user<|message|>")])
def test_keep_all_has_one_marker_before_the_new_turn(tmp_path, name, marker):
    model = templates.real_chat(name, tmp_path)
    state = serve("keep-all", aligned(model, chat("Red.", "Noted."), chat("Tan.", "Noted.", "Which?"))).state
    assert model.decode(state.ids).partition("Noted.")[2].partition("Which?")[0].strip() == marker


def test_a_second_call_that_the_template_drops_is_a_hidden_edit(tmp_path):
    entry = case([*chat("Warm?"), call("Oslo", "Rome")], [*chat("Cold?"), call("Oslo", "Lima"), result("Oslo")])
    with pytest.raises(KvspliceError, match=r"cached\.1\.tool_calls"):
        prepared(templates.real_chat("gptoss", tmp_path), [entry], tmp_path).vet(["keep-all"])


def test_reasoning_that_is_in_the_prompt_is_not_noted_as_left_out(tmp_path):
    reply = {**call("Oslo"), "reasoning_content": "Look north."}
    entry = case([*chat("Warm?"), reply], [*chat("Cold?"), reply, result("Oslo")])
    row = prepared(templates.real_chat("gptoss", tmp_path), [entry], tmp_path).describe()
    assert ("Look north." in "".join(row.visible_tokens), row.notes) == (True, [])
