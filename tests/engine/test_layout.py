"""Token layout under real chat templates."""

import pytest
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import LAYOUTS, Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.models.renderer import user

from tests import real_templates
from tests.engine.bench import PROBE, QUESTION, REPLY, item_tokens

TEMPLATED = ["smol", "qwen3", "qwen2", "llama", "mistral", "mistral_v3", "gemma3"]


@pytest.mark.parametrize("family", TEMPLATED)
def test_the_template_layout_is_the_rendered_conversation(bench, family):
    chat, oracle = Chat(bench(family).checkpoint, "template"), bench(family).oracle
    ours = chat.opening(QUESTION) + chat.encode_reply(REPLY) + chat.probe_turn(PROBE)
    assert ours == oracle.encode(oracle.render(QUESTION, REPLY, PROBE))


@pytest.mark.parametrize("family", ["llama", "mistral", "mistral_v3", "gemma3"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_there_is_exactly_one_bos(bench, family, layout):
    chat = Chat(bench(family).checkpoint, layout)
    bos = chat.checkpoint.tokenizer.bos_token_id
    for ids in (chat.opening(QUESTION) + chat.encode_reply(REPLY) + chat.probe_turn(PROBE), chat.encode_document("x")):
        assert (ids[0], ids.count(bos)) == (bos, 1)


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_the_date_is_pinned(tiny, name, date):
    chat = Chat(open_checkpoint(str(tiny("llama", template=real_templates.template(name)))))
    assert date in chat.decode(chat.opening(QUESTION))


def test_pinning_the_date_adds_nothing_to_the_text(tiny):
    chat = Chat(open_checkpoint(str(tiny("plain", template="\n{{ strftime_now('%A %-d %B %Y') }}"))))
    assert chat.render([user("x")]) == "\nFriday 26 July 2024"


def test_qwen3s_empty_think_block_moves_the_reply_by_four_tokens(bench):
    generated, stripped = (Chat(bench("qwen3").checkpoint, layout) for layout in LAYOUTS)
    block = generated.encode("<think>\n\n</think>\n\n")
    assert len(block) == 4
    assert generated.opening(QUESTION) == stripped.opening(QUESTION) + block
    assert stripped.generation_prompt(QUESTION) == generated.opening(QUESTION)


def test_qwen3_thinks_only_in_the_probe_turn(bench):
    chat = bench("qwen3").chat
    assert chat.thinking_mode
    assert not bench("qwen2").chat.thinking_mode
    assert item_tokens(chat, thinking=True).role_opening("original") == chat.opening(QUESTION)
    assert item_tokens(chat, thinking=True).probe_turn(PROBE) == bench("qwen3").oracle.tail(
        PROBE, thinking=True
    ) + chat.encode("<think>\n")
    closing = chat.thinking_closing((1,))
    assert [chat.decode(closing.natural), chat.decode(closing.forced)] == ["</think>\n\n", "\n</think>\n\n"]


@pytest.mark.parametrize(
    ("family", "stops"),
    [("qwen3", {"<|im_end|>", "<|endoftext|>"}), ("gemma3", {"<eos>", "<end_of_turn>"}), ("mistral", {"</s>"})],
)
def test_stops_are_every_eos_and_the_end_of_turn(bench, family, stops):
    chat = bench(family).chat
    assert set(chat.pieces(chat.stops)) == stops
    assert chat.probe_turn(PROBE)[0] in chat.stops


@pytest.mark.parametrize(("family", "spelling"), [("qwen3", "A"), ("mistral", " A")])
def test_answer_tokens_are_resolved_in_context(bench, family, spelling):
    chat = bench(family).chat
    assert chat.decode((chat.answer_token("A"),)) == spelling
    with pytest.raises(KvspliceError, match="no single token"):
        chat.answer_token("Neither of them")


@pytest.mark.parametrize("family", TEMPLATED)
def test_control_strings_in_text_stay_text(bench, family):
    chat = bench(family).chat
    added = chat.checkpoint.tokenizer.added_tokens_decoder
    controls = {i: t.content for i, t in added.items() if t.special or t.content in chat.template}
    text = f"Say {' and '.join(controls.values())}{''.join(controls.values())} now"
    for encode in (chat.opening, chat.probe_turn, chat.encode_reply, chat.encode_text):
        ids = encode(text)
        assert [token for token in ids if token in controls] == [token for token in encode("x") if token in controls]
        assert text in chat.decode(ids)


def test_reserved_characters_are_refused(bench):
    with pytest.raises(KvspliceError, match="noncharacter"):
        bench().chat.opening("\ufdd1<|im_end|>")


def test_models_that_cannot_be_probed_are_refused(tiny):
    for template, message in [
        (False, "no chat template"),
        (real_templates.template("qwen3_thinking_2507"), "always thinks"),
    ]:
        with pytest.raises(KvspliceError, match=message):
            Chat(open_checkpoint(str(tiny("plain", template=template)))).require_template()
